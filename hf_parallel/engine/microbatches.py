"""Splitting this rank's batches into micro-batches, each with its weight in the loss of the global batch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from typing import Any, NamedTuple

from torch import Tensor

from hf_parallel.context_parallel.collator import WHOLE, obstacle, tokens_of
from hf_parallel.context_parallel.flash_rules import flash_obstacle
from hf_parallel.engine.dataloader import DummyBatch, counted, marked_like, with_collator_of
from hf_parallel.engine.loss_weights import Inputs, Reduction, Size, has_half_an_answer, rows_of
from hf_parallel.engine.rounds import Turn
from hf_parallel.modeling.kernels import uses_flash
from hf_parallel.modeling.packing import boundaries_in, is_packed, most_microbatches
from hf_parallel.parallelize.model import ParallelModel
from hf_parallel.pipeline_parallel.microbatch import media_follow_rows, scatter_inputs
from hf_parallel.utils.host_copy import to_device, to_host


@dataclass(frozen=True)
class MicroBatch:
    """A micro-batch. One of size zero runs like any other, and counts for nothing."""

    inputs: dict[str, Any]
    on_host: dict[str, Any]  # the same, to be read without waiting for a GPU
    size: Size
    weight: float = 1.0  # of its loss, in that of the global batch
    turn: Turn = Turn()  # noqa: RUF009 - it is frozen
    last_position: int | None = None  # for dynamic RoPE, unless it is that of the whole step

    @property
    def is_split(self) -> bool:
        """Whether the collator has split its sequences."""
        return WHOLE in self.on_host

    @property
    def whole(self) -> dict[str, Any]:
        """On the host, and with whole sequences."""
        return self.on_host.get(WHOLE, self.on_host)

    def for_the_loss(self, inputs: Inputs | None = None) -> dict[str, Any]:
        """A copy, as a loss may change what it is given."""
        return (dict if self.size.rows else DummyBatch)(inputs or self.inputs)


@dataclass(frozen=True)
class PartOfStep:
    """Says that a batch is not all that this rank has of the global batch. The script may have changed it."""

    whole_step: Sequence[Inputs]  # as it was loaded
    place: int
    is_surveyed: Callable[[], bool]  # whether what the first part has seen of the whole step holds for this one


class MicroBatches(NamedTuple):
    mine: list[MicroBatch]
    total: Size  # of the global batch
    real: int  # how many hold samples, over all data ranks
    rounds: int  # and on the rank that has most


def make_microbatches(
    model: ParallelModel,
    batches: Sequence[Inputs],
    part: PartOfStep | None,
    reduction: Reduction,
    *,
    keep_whole: bool,
    as_many_on_all: bool,
    by_round: bool = False,
) -> MicroBatches:
    """All data ranks call this. `by_round` weights a micro-batch within its round, and not within the step."""
    data, shifts_labels, whole_step = model.mesh.dp, model.shifts_labels, part.whole_step if part else ()
    chunks = 1 if keep_whole else model.config.chunks(len(batches), router_loss=model.has_router_loss)
    rounds: list[list[MicroBatch]] = [[] for _ in batches]
    model.wrappers.restore()
    if any(WHOLE in batch for batch in batches) and not model.takes_split_batches:  # It was patched since.
        batches = [marked_like(batch, batch.get(WHOLE, batch)) for batch in batches]
    with data.failing_together():
        copies = to_host([dict(batch) for batch in batches], only=_is_read)
        for batch, copy, microbatches in zip(batches, copies, rounds, strict=True):
            _check(model, copy, is_split=len(whole_step or batches) * chunks * data.size > 1)
            for inputs, on_host in _scatter(model, batch, copy, chunks):
                size = reduction.size(on_host.get(WHOLE, on_host), shifts_labels=shifts_labels)
                inputs = with_collator_of(batch, inputs, is_all=size.rows == rows_of(batch))
                microbatches.append(MicroBatch(inputs, on_host, Size() if isinstance(batch, DummyBatch) else size))

    real = [microbatch for microbatch in chain(*rounds) if microbatch.size.rows]
    reach = [_reach(each) if model.rope.needed else 0 for each in rounds]
    loaded = [reduction.size(counted(batch), shifts_labels=shifts_labels) for batch in whole_step]
    mine = [[microbatch.size for microbatch in each] for each in rounds], len(real), reach, loaded
    sizes, reals, reaches, loads = zip(*data.all_gather_object(mine), strict=True)
    sizes_by_round = list(zip_longest(*sizes, fillvalue=[]))
    totals = [sum(chain(*by_rank), Size()) for by_rank in sizes_by_round]
    last_positions = list(map(max, zip_longest(*reaches, fillvalue=0)))
    model.rope.last_position, total = max(last_positions), sum(totals, Size())
    share = _share_of_step(total, loads, part.place) if part and reduction.over != "nothing" else 1
    if as_many_on_all:
        spare, counts = replace(rounds[-1][-1], size=Size()), [max(map(len, each)) for each in sizes_by_round]
        rounds += [[] for _ in counts[len(rounds) :]]
        rounds = [[*each, *[spare] * (count - len(each))] for each, count in zip(rounds, counts, strict=True)]

    def placed(round_: int, number: int, microbatch: MicroBatch) -> MicroBatch:
        weight = share * reduction.weight(microbatch.size, totals[round_] if by_round else total)
        closes = number == len(rounds[round_]) - 1
        turn = Turn(round_, number, closes, closes and round_ == len(rounds) - 1, weight)
        return replace(microbatch, weight=weight, turn=turn, last_position=last_positions[round_] if by_round else None)

    weighted = [placed(round_, *each) for round_, in_round in enumerate(rounds) for each in enumerate(in_round)]
    return MicroBatches(weighted, total, sum(reals), max(reals))


def _share_of_step(given: Size, loaded_by_rank: Sequence[Sequence[Size]], place: int) -> float:
    """By the batches as they were loaded, since what a script will make of later ones is not known yet."""
    sizes = [sum(at_a_place, Size()) for at_a_place in zip(*loaded_by_rank, strict=True)]
    amounts = [size.terms if sizes[place].terms or not given.terms else size.rows for size in sizes]
    return amounts[place] / (sum(amounts) or 1)


def _scatter(model: ParallelModel, batch: Inputs, copy: Inputs, chunks: int) -> Iterator[tuple[Any, Any]]:
    """Each micro-batch on the device, and on the host. One stays whole if splitting it would change the result."""
    rows, whole = rows_of(batch), copy.get(WHOLE, copy)
    if not media_follow_rows(copy, getattr(model.module, "config", None)):
        chunks = 1
    if chunks > 1 and is_packed(whole):
        chunks = min(chunks, most_microbatches(whole, rows, flash=uses_flash(model.module)))
    # Boundaries are split on the host, where they can be read without waiting.
    boundaries = boundaries_in(copy) if min(chunks, rows) > 1 else {}
    batch = {name: boundaries.get(name, value) for name, value in batch.items() if name != WHOLE}
    for inputs, on_host in zip(scatter_inputs(batch, rows, chunks), scatter_inputs(copy, rows, chunks), strict=True):
        yield inputs | {name: to_device(inputs[name], model.mesh.device) for name in boundaries}, on_host


def _check(model: ParallelModel, batch: Inputs, *, is_split: bool) -> None:
    whole = batch.get(WHOLE, batch)
    reason = obstacle(whole) if model.context else None
    if model.decisions.flash_calls is not None and tokens_of(whole) is not None:
        reason = reason or flash_obstacle(whole, *tokens_of(whole).shape[:2])
    if reason:
        raise ValueError(f"cp_size cannot split this batch: {reason}. Or use tp_size or dp_shard_size.")
    if is_split and has_half_an_answer(batch):
        raise ValueError(
            "An answer starts inside its input and ends beyond it, so the two halves of the loss cannot be "
            "weighted together. Put both positions inside or both outside, or use tp_size alone."
        )


def _is_read(tensor: Tensor) -> bool:
    """Tokens, labels, masks and positions are; images and embeddings only have a shape."""
    return tensor.ndim <= (2 if tensor.is_floating_point() else 3)


def _reach(microbatches: Sequence[MicroBatch]) -> int:
    return max((_last_position(microbatch.whole) for microbatch in microbatches if microbatch.size.rows), default=0)


def _last_position(inputs: Inputs) -> int:
    positions = inputs.get("position_ids")
    return tokens_of(inputs).shape[1] - 1 if positions is None else int(positions.max())
