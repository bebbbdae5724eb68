"""One global batch, from the collator's output to reduced gradients or to predictions."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from hf_parallel.context.collator import WHOLE, obstacle, tokens_of
from hf_parallel.devices import to_host
from hf_parallel.modules import evaluating, map_tensors
from hf_parallel.parallelize import ParallelModel
from hf_parallel.pipeline.microbatch import media_follow_rows, scatter_inputs
from hf_parallel.seeds import mix
from hf_parallel.training.data import Filler, counted
from hf_parallel.training.gradients import reduce_gradients, set_aside
from hf_parallel.training.guards import disagreement, watching_the_loss
from hf_parallel.training.overlap import OverlappedSum
from hf_parallel.training.probe import ClassWeights, ClassWeightWatcher, find_reduction
from hf_parallel.training.regrouping import regrouped
from hf_parallel.training.weighing import (
    Inputs,
    ItemCount,
    PartlyCounted,
    Reduction,
    Size,
    has_half_an_answer,
    most_targets,
    rows_of,
    with_one_label,
)

logger = logging.getLogger("hf_parallel")
# Both take a micro-batch, which is a `Filler` if it holds no sample, and its share of `num_items_in_batch`.
LossFunction = Callable[[dict[str, Any], float], Tensor]
Predictor = Callable[[dict[str, Any], float], tuple[Tensor | None, Any]]  # the loss if there is one, and the rest
# Notes what a loss function has recorded so far, such as metrics, and returns a function that goes back there.
Bookmark = Callable[[], Callable[[], None]]


@dataclass(frozen=True)
class _Piece:
    """A micro-batch. One of size zero runs like any other, and counts for nothing."""

    inputs: dict[str, Any]
    on_host: dict[str, Any]  # the same, to be read without waiting for a GPU
    size: Size
    weight: float = 1.0  # of its loss, in that of the global batch

    @property
    def is_cut(self) -> bool:
        """Whether the collator has cut its sequences."""
        return WHOLE in self.on_host

    @property
    def whole(self) -> dict[str, Any]:
        """On the host, and with whole sequences."""
        return self.on_host.get(WHOLE, self.on_host)

    def for_the_loss(self, inputs: Inputs | None = None) -> dict[str, Any]:
        """A copy, as a loss may change what it is given."""
        return (dict if self.size.rows else Filler)(inputs or self.inputs)


class Stepper:
    """`custom_loss` says that the loss is the user's own, and may reduce its terms in any way, or as `reduction`."""

    def __init__(
        self,
        model: ParallelModel,
        *,
        shifts_labels: bool,
        custom_loss: bool,
        full_precision: bool,
        reduction: Reduction | None = None,
        bookmark: Bookmark = lambda: lambda: None,
    ) -> None:
        self.model, self._mesh = model, model.mesh
        self.microbatches = 0  # of the running step, over all data ranks
        self._shifts_labels, self._custom_loss, self._bookmark = shifts_labels, custom_loss, bookmark
        self._tolerance = 1e-4 if full_precision else 1e-2
        self._is_foreign = custom_loss and reduction is None  # Nothing is known of what it does.
        self._reduction, self._reduction_is_known = reduction or Reduction(), not self._is_foreign
        self._overlap = OverlappedSum(model.weights) if OverlappedSum.suits(model.weights) else None
        self._guessed = False  # whether a loss was weighted without knowing its reduction

    def train(
        self,
        batches: Sequence[Inputs],
        loss_of: LossFunction,
        seed: int,
        loss_scale: float = 1.0,
        window: Sequence[Inputs] = (),
    ) -> Tensor:
        """Add the gradient of the global batch, times `loss_scale`, to the parameters'. Returns its loss.

        If `batches` are only a part of the step's `window`, both are their share of the whole.
        """
        with set_aside(self.model.weights):
            return self._train_anew(batches, loss_of, seed, loss_scale, window)

    def _train_anew(
        self, batches: Sequence[Inputs], loss_of: LossFunction, seed: int, loss_scale: float, window: Sequence[Inputs]
    ) -> Tensor:
        groups = regrouped(self.model, batches) if self._shifts_labels and not self._custom_loss else None
        (pieces, _), rewind = self._cut(groups or batches, window, keep_whole=groups is not None), self._bookmark()
        with self.model.accumulator.training():
            loss = self._train(pieces, loss_of, seed, loss_scale)
        if self._guessed and self._learn_reduction(pieces, len(batches), loss_of):
            self.model.module.zero_grad()
            rewind()
            return self._train_anew(batches, loss_of, seed, loss_scale, window)
        if self.model.fsdp:
            self.model.fsdp.drop_unused_gradients()
        reduce_gradients(self.model.weights, over_copies=self._overlap is None)
        return loss

    def evaluate(
        self, batch: Inputs, predict: Predictor, *, in_lockstep: bool = False
    ) -> tuple[Tensor | None, list[Any]]:
        """The loss of the global batch, and what `predict` gave for each micro-batch of this replica.

        `in_lockstep` gives the whole batch to `predict` on every rank, so it may generate, or call the model twice.
        """
        (pieces, total), rewind = self._cut([batch], keep_whole=in_lockstep), self._bookmark()

        def predict_and_weigh(piece: _Piece) -> tuple[Tensor | None, Any]:
            loss, output = predict(piece.for_the_loss(), self._share_of_count(piece))
            return None if loss is None else self._weighted(loss, piece)[1], output

        # A pass that met a fault gives a placeholder, and the sum over ranks then raises.
        results = self._infer(pieces, predict_and_weigh, in_lockstep=in_lockstep)
        results = [result if isinstance(result, tuple) else (None, None) for result in results]
        losses, outputs = zip(*results, strict=True)
        has_loss = all(loss is not None for loss in losses)
        loss = self._sum_over_ranks(losses if has_loss and self._mesh.pp.rank == 0 else [])  # Every stage has them.
        if self._guessed and self._learn_reduction(pieces, 1, lambda *given: predict(*given)[0], in_lockstep):
            rewind()
            return self.evaluate(batch, predict, in_lockstep=in_lockstep)
        real = [output for piece, output in zip(pieces, outputs, strict=True) if piece.size.rows]
        # A filler still has to show the shapes.
        return (loss if total.labels else loss * math.nan) if has_loss else None, real or [outputs[0]]

    def _cut(
        self, batches: Sequence[Inputs], window: Sequence[Inputs] = (), *, keep_whole: bool = False
    ) -> tuple[list[_Piece], Size]:
        """This rank's micro-batches, and the size of the global batch."""
        chunks = 1 if keep_whole else self.model.config.chunks(len(batches), router_loss=self.model.has_router_loss)
        pieces: list[_Piece] = []
        with self._mesh.data.failing_together():
            for batch, copy in zip(batches, to_host([dict(batch) for batch in batches], only=_is_read), strict=True):
                self._check(copy, is_cut=len(batches) * chunks * self._mesh.data.size > 1)
                can_cut = media_follow_rows(copy, getattr(self.model.module, "config", None))
                both = (scatter_inputs(each, rows_of(batch), chunks if can_cut else 1) for each in (batch, copy))
                for inputs, on_host in zip(*both, strict=True):
                    inputs.pop(WHOLE, None)
                    size = self._reduction.size(on_host.get(WHOLE, on_host), shifts_labels=self._shifts_labels)
                    pieces.append(_Piece(inputs, on_host, Size() if isinstance(batch, Filler) else size))

        real = [piece for piece in pieces if piece.size.rows]
        reach = max((_last_position(piece.whole) for piece in real), default=0) if self.model.rope.needed else 0
        parts = [self._reduction.size(counted(batch), shifts_labels=self._shifts_labels) for batch in window]
        mine = len(pieces), len(real), sum(parts or (piece.size for piece in pieces), Size()), reach
        counts, reals, sizes, reaches = zip(*self._mesh.data.gather_objects(mine), strict=True)
        self.model.rope.last_position, total, self.microbatches = max(reaches), sum(sizes, Size()), sum(reals)
        if self.model.fsdp or self._custom_loss:  # Then data ranks talk in each pass, so all must run as many.
            pieces += [replace(pieces[-1], size=Size())] * (max(counts) - len(pieces))
        return [replace(piece, weight=self._reduction.weight(piece.size, total)) for piece in pieces], total

    def _check(self, batch: Inputs, *, is_cut: bool) -> None:
        if self.model.context and (reason := obstacle(batch.get(WHOLE, batch))):
            raise ValueError(f"cp_size cannot cut this batch: {reason}. Or use tp_size or dp_shard_size.")
        if is_cut and has_half_an_answer(batch):
            raise ValueError(
                "An answer starts inside its input and ends beyond it, so the two halves of the loss cannot be "
                "weighted together. Put both positions inside or both outside, or use tp_size alone."
            )

    def _train(self, pieces: list[_Piece], loss_of: LossFunction, seed: int, loss_scale: float) -> Tensor:
        model, losses = self.model, []

        def objective(piece: _Piece) -> Tensor:
            unlabelled = self._custom_loss and not piece.size.labels
            inputs = piece.for_the_loss(with_one_label(piece.inputs) if unlabelled else None)
            loss = loss_of(inputs, self._share_of_count(piece))
            weighted, value = self._weighted(loss * 0 if unlabelled else loss, piece)
            losses.append(value)
            return weighted * loss_scale

        def forward(stage: int, number: int, received: Tensor | None) -> Tensor:
            return self._run(objective, pieces[number], stage, received, mix(seed, number))

        if model.pipeline is None or model.stages is None:
            for number in range(len(pieces)):
                loss = forward(0, number, None)
                with (
                    self._overlap.around_last_backward()
                    if self._overlap and number == len(pieces) - 1
                    else nullcontext()
                ):
                    loss.backward()
        else:
            model.stages.first_trained = min(self._mesh.pp.gather_objects(model.stages.first_trained_here()))
            # Putting off the weights' gradients would keep the activations that checkpointing is to save.
            recomputes = any(getattr(module, "gradient_checkpointing", False) for module in model.module.modules())
            with model.fsdp.one_reduction() if model.fsdp else nullcontext():
                model.pipeline.train(forward, self._boundaries(pieces), split_backward=not recomputes)
        return self._sum_over_ranks(losses)

    def _infer(self, pieces: list[_Piece], function: Callable[[_Piece], Any], *, in_lockstep: bool) -> list[Any]:
        model = self.model
        if in_lockstep:
            with torch.no_grad():
                return model.run_in_lockstep(lambda: list(map(function, pieces)))

        def forward(stage: int, number: int, received: Tensor | None) -> Any:
            return self._run(function, pieces[number], stage, received, seed=number)

        with torch.no_grad():
            if model.pipeline is None:
                results = [forward(0, number, None) for number in range(len(pieces))]
            else:
                results = map_tensors(Tensor.cpu, model.pipeline.infer(forward, self._boundaries(pieces)))
                results = model.mesh.pp.broadcast_object(results, source=model.pipeline.ranks[-1])
        if model.fsdp:
            model.fsdp.reshard()
        return map_tensors(lambda tensor: tensor.to(model.mesh.device), results)

    def _run(
        self, function: Callable[[_Piece], Any], piece: _Piece, stage: int, received: Tensor | None, seed: int
    ) -> Any:
        def whole_model() -> Any:
            with watching_the_loss(self.model) if self._is_foreign else nullcontext():
                return function(piece)

        return self.model.run(
            whole_model,
            piece.whole,
            is_cut=piece.is_cut,
            most_targets=None if self._custom_loss else most_targets(piece.on_host),
            seed=seed,
            custom_loss=self._custom_loss,
            stage=stage,
            received=received,
        )

    def _boundaries(self, pieces: list[_Piece]) -> list[list[int]]:
        """For each micro-batch, the number of values that each stage receives."""
        assert self.model.stages is not None
        shapes = [self.model.shapes(piece.whole, is_cut=piece.is_cut) for piece in pieces]
        return [[each.packed_size(places.start) for places in self.model.stages.cutting.stages] for each in shapes]

    def _share_of_count(self, piece: _Piece) -> float:
        return (piece.weight or 1.0) if self._reduction.shares_count else 1.0

    def _weighted(self, loss: Tensor, piece: _Piece) -> tuple[Tensor, Tensor]:
        """The piece's term of the global loss: to differentiate, and to report."""
        is_counted = isinstance(loss, ItemCount) and not self._reduction.shares_count
        # A router loss is added for each micro-batch, as in the stock Trainer.
        adds_up = is_counted and (not isinstance(loss, PartlyCounted) or self.model.has_router_loss)
        self._guessed |= not (adds_up or self._reduction_is_known or piece.weight == 1)
        weight = float(piece.size.rows > 0) if is_counted else piece.weight
        if not piece.is_cut:  # Then each context-parallel rank has computed the same loss.
            weight /= self._mesh.cp.size
        weighted = loss.as_subclass(Tensor) * weight
        value = weighted.detach().float().reshape(())
        return weighted, value if weight else torch.zeros_like(value)

    def _sum_over_ranks(self, losses: Sequence[Tensor]) -> Tensor:
        """The global loss. On the way, ranks learn of each other's faults and guesses."""
        mesh, fault = self._mesh, self.model.stages.take_fault() if self.model.stages else None
        mine = torch.stack([*losses]).sum() if losses else torch.zeros((), device=mesh.device)
        if self._custom_loss:
            fault = disagreement(mine, mesh, self._tolerance) or fault
        report = torch.tensor([0, fault is not None, self._guessed], dtype=torch.float32, device=mesh.device)
        if mesh.tp.rank == 0:
            report[0] = mine
        _, faults, guesses = mesh.world.sum_(report).tolist()
        self._guessed = guesses > 0
        if faults:
            self.model.module.zero_grad()
            raise ValueError(next(filter(None, mesh.world.gather_objects(fault))))
        return report[0].clone()

    def _learn_reduction(
        self, pieces: list[_Piece], batches: int, loss_of: Callable[..., Any], in_lockstep: bool = False
    ) -> bool:
        """Find out how the user's loss reduces. Returns whether the guess was wrong."""
        mesh, self._guessed, rewind = self._mesh, False, self._bookmark()

        def watched(piece: _Piece) -> tuple[float, ClassWeights]:
            with ClassWeightWatcher() as watcher:
                return float(loss_of(dict(piece.inputs), piece.weight)), watcher.weights

        def trial(inputs: Inputs, share: float) -> tuple[float, ClassWeights]:
            (result,) = self._infer(
                [_Piece(dict(inputs), dict(inputs), Size(), share)], watched, in_lockstep=in_lockstep
            )
            return mesh.world.broadcast_object(result)

        # All ranks try one batch and see one result, so that they make the same calls.
        offers = mesh.data.gather_objects(map_tensors(Tensor.cpu, [(p.size.labels, p.inputs) for p in pieces]))
        _, fullest = max((offer for rank in offers for offer in rank), key=lambda offer: offer[0])
        with evaluating(self.model.module):
            inputs = map_tensors(lambda tensor: tensor.to(mesh.device), fullest)
            found = find_reduction(inputs, trial, shifts_labels=self._shifts_labels, tolerance=self._tolerance)
        rewind()
        if found is None:
            cause = (
                "The loss is neither a sum nor a mean over labels, rows or a mask, so it depends on how a batch is cut."
            )
            if len(pieces) > batches and self.model.config.num_microbatches is None:
                self.model.module.zero_grad()
                raise ValueError(
                    f"{cause} Set num_microbatches=1 to keep each batch whole, and fill the pipeline by accumulation."
                )
            logger.warning("%s Each micro-batch is weighted by its labels.", cause)
        self._reduction, self._reduction_is_known = found or Reduction(), True
        return self._reduction != Reduction()


def _is_read(tensor: Tensor) -> bool:
    """Tokens, labels, masks and positions are; images and embeddings only have a shape."""
    return tensor.ndim <= (2 if tensor.is_floating_point() else 3)


def _last_position(inputs: Inputs) -> int:
    positions = inputs.get("position_ids")
    return tokens_of(inputs).shape[1] - 1 if positions is None else int(positions.max())
