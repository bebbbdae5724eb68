"""One global batch, from the collator's output to reduced gradients or to predictions."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from hf_parallel.data_parallel.grad_overlap import OverlappedSum
from hf_parallel.engine.grad_sync import reduce_gradients, set_aside
from hf_parallel.engine.loss_checks import disagreement, watching_the_loss
from hf_parallel.engine.loss_reduction import ClassWeights, ClassWeightWatcher, find_reduction
from hf_parallel.engine.loss_weights import (
    Inputs,
    ItemCount,
    PartlyCounted,
    Reduction,
    Size,
    most_targets,
    with_one_label,
)
from hf_parallel.engine.microbatches import Piece, cut_into_pieces
from hf_parallel.engine.rebalance import regrouped
from hf_parallel.modeling.introspection import evaluating, map_tensors
from hf_parallel.parallelize.model import ParallelModel
from hf_parallel.utils.cpu_malloc import keep_freed_memory
from hf_parallel.utils.rng import mix

logger = logging.getLogger("hf_parallel")
# Both take a micro-batch, which is a `Filler` if it holds no sample, and its share of `num_items_in_batch`.
LossFunction = Callable[[dict[str, Any], float], Tensor]
Predictor = Callable[[dict[str, Any], float], tuple[Tensor | None, Any]]  # the loss if there is one, and the rest
# Notes what a loss function has recorded so far, such as metrics, and returns a function that goes back there.
Bookmark = Callable[[], Callable[[], None]]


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
        if self._mesh.device.type == "cpu":
            keep_freed_memory()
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

        def predict_and_weigh(piece: Piece) -> tuple[Tensor | None, Any]:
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
        self, batches: Sequence[Inputs], window: Sequence[Inputs] = (), *, keep_whole: bool
    ) -> tuple[list[Piece], Size]:
        pieces, total, self.microbatches = cut_into_pieces(
            self.model,
            batches,
            self._reduction,
            shifts_labels=self._shifts_labels,
            keep_whole=keep_whole,
            as_many_on_all=self.model.fsdp is not None or self._custom_loss,  # Then data ranks talk in each pass.
            window=window,
        )
        return pieces, total

    def _train(self, pieces: list[Piece], loss_of: LossFunction, seed: int, loss_scale: float) -> Tensor:
        model, losses = self.model, []

        def objective(piece: Piece) -> Tensor:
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

    def _infer(self, pieces: list[Piece], function: Callable[[Piece], Any], *, in_lockstep: bool) -> list[Any]:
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
        self, function: Callable[[Piece], Any], piece: Piece, stage: int, received: Tensor | None, seed: int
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

    def _boundaries(self, pieces: list[Piece]) -> list[list[int]]:
        """For each micro-batch, the number of values that each stage receives."""
        assert self.model.stages is not None
        shapes = [self.model.shapes(piece.whole, is_cut=piece.is_cut) for piece in pieces]
        return [[each.packed_size(places.start) for places in self.model.stages.cutting.stages] for each in shapes]

    def _share_of_count(self, piece: Piece) -> float:
        return (piece.weight or 1.0) if self._reduction.shares_count else 1.0

    def _weighted(self, loss: Tensor, piece: Piece) -> tuple[Tensor, Tensor]:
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
        self, pieces: list[Piece], batches: int, loss_of: Callable[..., Any], in_lockstep: bool = False
    ) -> bool:
        """Find out how the user's loss reduces. Returns whether the guess was wrong."""
        mesh, self._guessed, rewind = self._mesh, False, self._bookmark()

        def watched(piece: Piece) -> tuple[float, ClassWeights]:
            with ClassWeightWatcher() as watcher:
                return float(loss_of(dict(piece.inputs), piece.weight)), watcher.weights

        def trial(inputs: Inputs, share: float) -> tuple[float, ClassWeights]:
            (result,) = self._infer(
                [Piece(dict(inputs), dict(inputs), Size(), share)], watched, in_lockstep=in_lockstep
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
