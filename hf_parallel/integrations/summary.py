"""The few lines in which rank 0 says what is about to run: the layout, the global batch, and each rank's weights."""

import logging
import sys
from collections.abc import Iterator, Sequence
from dataclasses import fields
from itertools import groupby

from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.parallelize.model import ParallelModel
from hf_parallel.weights import counts

_MOST_LINES_OF_RANKS = 4
_SHOWN_ELSEWHERE = ("pp_schedule", "pp_partition", "plan")


def announce(model: ParallelModel, rows: Sequence[int], *, is_automatic: bool = False, is_silent: bool = False) -> None:
    """All ranks call this when training starts. `rows` are those of each batch that this rank loads for a step.

    It is printed, since the default log level hides all but warnings, and this is none.
    """
    if model.weights.is_spread:
        model.weights.refresh()
    counts.share_what_is_trained(model.weights)
    ranks = model.mesh.world.all_gather_object((counts.held_by_this_rank(model.weights), list(rows)))
    if model.mesh.world.rank > 0 or is_silent or logging.getLogger("hf_parallel").level > logging.INFO:
        return
    held, batches = zip(*ranks, strict=True)
    lines = [*_options(model.config), *_schedule(model, rows), ("global batch", _global_batch(model, batches))]
    lines += [("model", _parameters(counts.totals_of(model.weights))), *_ranks(held)]
    width = max(len(label) for label, _ in lines) + 1
    title = f"{_many(len(ranks), 'rank')} as {model.mesh.dims}" if len(ranks) > 1 else "one process"
    text = "".join(f"  {label + ':':{width}} {line}\n" for label, line in lines)
    print(f"hf_parallel: {title}{', chosen by auto' * is_automatic}\n{text}", end="", file=sys.stderr, flush=True)


def changed_options(config: ParallelConfig) -> dict[str, object]:
    """Those that are not the default, and no axis's size."""
    given = {field.name: getattr(config, field.name) for field in fields(ParallelConfig)}
    changed = {name: value for name, value in given.items() if value != getattr(ParallelConfig, name)}
    return {name: value for name, value in changed.items() if not name.endswith("_size")}


def _options(config: ParallelConfig) -> Iterator[tuple[str, str]]:
    options = {name: value for name, value in changed_options(config).items() if name not in _SHOWN_ELSEWHERE}
    words = [name if value is True else f"{name}={str(value).lower()}" for name, value in options.items()]
    if words := words + ["a plan of your own"] * bool(config.plan):
        yield "options", ", ".join(words)


def _schedule(model: ParallelModel, rows: Sequence[int]) -> Iterator[tuple[str, str]]:
    if not (model.pipeline and (assignment := model.decisions.assignment)):
        return
    chunks = model.config.chunks(len(rows), router_loss=model.has_router_loss)
    count = sum(min(chunks, max(each, 1)) for each in rows)
    microbatches, blocks = _many(count, "micro-batch", "es"), "+".join(str(len(stage)) for stage in assignment.stages)
    if fallback := model.pipeline.schedule.fallback_for(model.mesh.pp.size, count):
        schedule = f"{fallback} schedule, as {assignment.schedule} cannot take {microbatches}"
    else:
        schedule = f"{assignment.schedule} schedule, {microbatches}"
    yield "pipeline", f"{schedule} in a step, stages of {blocks} blocks"


def _global_batch(model: ParallelModel, batches: Sequence[Sequence[int]]) -> str:
    rows = [each for of_rank in batches for each in of_rank]
    total = _many(sum(rows) // model.mesh.model_parallel.size, "row")
    if len(set(rows)) > 1:
        return f"{total} in the first step"
    steps, ranks = _many(len(batches[0]), "accumulation step"), _many(model.mesh.dp.size, "data-parallel rank")
    return f"{total} = {rows[0]:,} per device x {steps} x {ranks}"


def _parameters(totals: counts.Totals) -> str:
    parts = ["all trained" if totals.trained == totals.every else f"{totals.trained:,} trained"]
    parts += [f"{totals.in_experts:,} in experts"] * bool(totals.in_experts)
    parts += [f"{totals.quantized:,} quantized"] * bool(totals.quantized)
    return f"{totals.every:,} parameters, {', '.join(parts)}"


def _ranks(held: Sequence[counts.Held]) -> Iterator[tuple[str, str]]:
    """Neighbours that hold as much share a line. If that makes many lines, one gives the range."""
    runs = [list(ranks) for _, ranks in groupby(range(len(held)), held.__getitem__)]
    if len(runs) > _MOST_LINES_OF_RANKS:
        sizes, stored = zip(*held, strict=True)
        most = f"{_bytes(min(stored))} to {_bytes(max(stored))}, most on rank {stored.index(max(stored))}"
        yield "each rank", f"{min(sizes):,} to {max(sizes):,} parameters in {most}"
        return
    for first, *others in runs:
        label = "each rank" if len(runs) == 1 else f"ranks {first}-{others[-1]}" if others else f"rank {first}"
        yield label, f"{held[first].parameters:,} parameters in {_bytes(held[first].nbytes)}"


def _bytes(count: int) -> str:
    power = min(max((count.bit_length() - 1) // 10, 1), 3)
    return f"{count / 1024**power:,.2f} {'KMG'[power - 1]}iB"


def _many(count: int, noun: str, ending: str = "s") -> str:
    return f"{count:,} {noun}{ending * (count != 1)}"
