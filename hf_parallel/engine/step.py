"""One global batch, from the loader to gradients that are ready for the optimizer. Start at `Engine.train`."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hf_parallel.engine.grad_norm import refuse_torch_clipping
from hf_parallel.engine.grad_sync import GradSync
from hf_parallel.engine.loss_checks import disagreement, watching_the_loss
from hf_parallel.engine.loss_reduction import NOT_ADDITIVE, learn_reduction
from hf_parallel.engine.loss_weights import (
    Inputs,
    LossWeights,
    Reduction,
    Size,
    most_targets,
    with_one_label,
)
from hf_parallel.engine.microbatches import MicroBatch, make_microbatches
from hf_parallel.engine.rebalance import rebalance
from hf_parallel.parallelize.model import ParallelModel
from hf_parallel.utils.cpu_malloc import keep_freed_memory
from hf_parallel.utils.pytree import map_tensors
from hf_parallel.utils.rng import mix

logger = logging.getLogger("hf_parallel")
# Both take a micro-batch, which is a `DummyBatch` if it holds no sample, and its share of `num_items_in_batch`.
LossFunction = Callable[[dict[str, Any], float], Tensor]
Predictor = Callable[[dict[str, Any], float], tuple[Tensor | None, Any]]  # the loss if there is one, and the rest
Pass = Callable[[MicroBatch], Any]
# Notes what a loss function has recorded so far, such as metrics, and returns a function that goes back there.
Bookmark = Callable[[], Callable[[], None]]


class Engine:
    """`custom_loss` says that the loss is the user's own, and may reduce its terms in any way, or as `reduction`."""

    def __init__(
        self,
        model: ParallelModel,
        *,
        custom_loss: bool,
        full_precision: bool,
        reduction: Reduction | None = None,
        bookmark: Bookmark = lambda: lambda: None,
    ) -> None:
        self.model, self._mesh, self.custom_loss, self._bookmark = model, model.mesh, custom_loss, bookmark
        self.microbatches = 0  # of the running step, over all data ranks
        self._tolerance = 1e-4 if full_precision else 1e-2
        self._is_foreign = custom_loss and reduction is None  # Nothing is known of what it does.
        self._weights = LossWeights(reduction or Reduction(), not self._is_foreign, model.has_router_loss)
        self._grad_sync = GradSync(model)

    def train(
        self,
        batches: Sequence[Inputs],
        loss_of: LossFunction,
        seed: int,
        loss_scale: float = 1.0,
        whole_step: Sequence[Inputs] = (),
    ) -> Tensor:
        """Add the gradient of the global batch, times `loss_scale`, to the parameters'. Returns its loss.

        If `batches` are only a part of the `whole_step`, both are their share of the whole.
        """
        model, weights, rewind, losses = self.model, self._weights, self._bookmark(), list[Tensor]()
        if self._mesh.device.type == "cpu":
            keep_freed_memory()

        # 1. Trim padding and even out the data ranks' work. Then split into micro-batches, each with its loss weight.
        rebalanced = rebalance(model, batches) if model.shifts_labels and not self.custom_loss else None
        microbatches, _ = self._split(rebalanced or batches, whole_step, keep_whole=rebalanced is not None)

        # 2. Each runs the model's own forward, and its loss is scaled. From here on, everything is a plain sum.
        def objective(microbatch: MicroBatch) -> Tensor:
            unlabelled = self.custom_loss and not microbatch.size.labels
            inputs = microbatch.for_the_loss(with_one_label(microbatch.inputs) if unlabelled else None)
            loss = loss_of(inputs, weights.share_of_count(microbatch.weight))
            scaled, value = self._scale(loss * 0 if unlabelled else loss, microbatch)
            losses.append(value)
            return scaled * loss_scale

        def forward(stage: int, number: int, received: Tensor | None) -> Tensor:
            return self._run(objective, microbatches[number], stage, received, mix(seed, number))

        with self._grad_sync.earlier_gradients_set_aside() as parameters:
            # 3. Run forward and backward passes. FSDP reduce-scatters in them, and replicas all-reduce in the last.
            overlapping = self._grad_sync.overlapping(parameters, len(microbatches))
            with model.accumulator.training(), model.attending(), overlapping:
                if model.pipeline:
                    model.train_pipeline(forward, self._boundaries(microbatches))
                else:
                    for number in range(len(microbatches)):
                        forward(0, number, None).backward()

            # 4. All-reduce the loss and the remaining gradients, which are then ready for clipping and the optimizer.
            self._grad_sync.finish(parameters)
            loss = self._all_reduce_loss(losses)
            if not (weights.guessed and self._learn_reduction(microbatches, len(batches), loss_of)):
                refuse_torch_clipping(model.weights)
                return loss
            model.module.zero_grad()

        # Once in a run, the user's loss may turn out to need other weights.
        rewind()
        return self.train(batches, loss_of, seed, loss_scale, whole_step)

    def evaluate(
        self, batch: Inputs, predict: Predictor, *, in_lockstep: bool = False
    ) -> tuple[Tensor | None, list[Any]]:
        """The loss of the global batch, and what `predict` gave for each micro-batch of this replica.

        `in_lockstep` gives the whole batch to `predict` on every rank, so it may generate, or call the model twice.
        """
        (microbatches, total), rewind = self._split([batch], keep_whole=in_lockstep), self._bookmark()

        def predict_and_scale(microbatch: MicroBatch) -> tuple[Tensor | None, Any]:
            loss, output = predict(microbatch.for_the_loss(), self._weights.share_of_count(microbatch.weight))
            return None if loss is None else self._scale(loss, microbatch)[1], output

        # A pass that met a fault gives a placeholder, and the all-reduce of the loss then raises.
        results = self._infer(microbatches, predict_and_scale, in_lockstep=in_lockstep)
        losses, outputs = zip(*(each if isinstance(each, tuple) else (None, None) for each in results), strict=True)
        has_loss = all(loss is not None for loss in losses)
        loss = self._all_reduce_loss(losses if has_loss and self._mesh.pp.rank == 0 else [])  # Every stage has them.
        if self._weights.guessed and self._learn_reduction(microbatches, 1, lambda *x: predict(*x)[0], in_lockstep):
            rewind()
            return self.evaluate(batch, predict, in_lockstep=in_lockstep)
        real = [output for microbatch, output in zip(microbatches, outputs, strict=True) if microbatch.size.rows]
        # A dummy batch still has to show the shapes.
        return (loss if total.labels else loss * math.nan) if has_loss else None, real or [outputs[0]]

    def _split(
        self, batches: Sequence[Inputs], whole_step: Sequence[Inputs] = (), *, keep_whole: bool
    ) -> tuple[list[MicroBatch], Size]:
        in_step = self.model.fsdp is not None or self.custom_loss  # Then data ranks talk in each pass.
        microbatches, total, self.microbatches = make_microbatches(
            self.model, batches, whole_step, self._weights.reduction, keep_whole=keep_whole, as_many_on_all=in_step
        )
        return microbatches, total

    def _scale(self, loss: Tensor, microbatch: MicroBatch) -> tuple[Tensor, Tensor]:
        copies = 1 if microbatch.is_split else self._mesh.cp.size
        return self._weights.scale(loss, microbatch.size, microbatch.weight, copies)

    def _infer(self, microbatches: list[MicroBatch], function: Pass, *, in_lockstep: bool) -> list[Any]:
        model = self.model

        def forward(stage: int, number: int, received: Tensor | None) -> Any:
            return self._run(function, microbatches[number], stage, received, seed=number)

        with torch.no_grad():
            if in_lockstep:
                return model.run_in_lockstep(lambda: list(map(function, microbatches)))
            if model.pipeline is None:
                results = [forward(0, number, None) for number in range(len(microbatches))]
            else:
                results = map_tensors(Tensor.cpu, model.pipeline.infer(forward, self._boundaries(microbatches)))
                results = model.mesh.pp.broadcast_object(results, source=model.pipeline.ranks[-1])
        if model.fsdp:
            model.fsdp.reshard()
        return map_tensors(lambda tensor: tensor.to(model.mesh.device), results)

    def _run(self, function: Pass, microbatch: MicroBatch, stage: int, received: Tensor | None, seed: int) -> Any:
        def whole_model() -> Any:
            with watching_the_loss(self.model) if self._is_foreign else nullcontext():
                return function(microbatch)

        return self.model.run(
            whole_model,
            microbatch.whole,
            is_split=microbatch.is_split,
            most_targets=None if self.custom_loss else most_targets(microbatch.on_host),
            seed=seed,
            custom_loss=self.custom_loss,
            stage=stage,
            received=received,
        )

    def _boundaries(self, microbatches: list[MicroBatch]) -> list[list[int]]:
        """For each micro-batch, the number of values that each stage receives."""
        assert self.model.stages is not None
        shapes = [self.model.shapes(each.whole, is_split=each.is_split) for each in microbatches]
        return [[each.packed_size(places.start) for places in self.model.stages.assignment.stages] for each in shapes]

    def _all_reduce_loss(self, losses: Sequence[Tensor]) -> Tensor:
        """The global loss. On the way, ranks learn of each other's faults and guesses."""
        mesh, fault = self._mesh, self.model.stages.take_fault() if self.model.stages else None
        mine = torch.stack([*losses]).sum() if losses else torch.zeros((), device=mesh.device)
        if self.custom_loss:
            fault = disagreement(mine, mesh, self._tolerance) or fault
        report = torch.tensor([0, fault is not None, self._weights.guessed], dtype=torch.float32, device=mesh.device)
        if mesh.tp.rank == 0:
            report[0] = mine
        _, faults, guesses = mesh.world.all_reduce_(report).tolist()
        self._weights.guessed = guesses > 0
        if faults:
            self.model.module.zero_grad()
            raise ValueError(next(filter(None, mesh.world.all_gather_object(fault))))
        return report[0].clone()

    def _learn_reduction(
        self, microbatches: list[MicroBatch], batches: int, loss_of: Callable[..., Any], in_lockstep: bool = False
    ) -> bool:
        """Find out how the user's loss reduces. Returns whether the guess was wrong."""
        weights, rewind, infer = self._weights, self._bookmark(), partial(self._infer, in_lockstep=in_lockstep)
        weights.guessed, found = False, learn_reduction(self.model, microbatches, loss_of, infer, self._tolerance)
        rewind()
        if found is None:
            if len(microbatches) > batches and self.model.config.num_microbatches is None:
                self.model.module.zero_grad()
                remedy = "Set num_microbatches=1 to keep each batch whole, and fill the pipeline by accumulation."
                raise ValueError(f"{NOT_ADDITIVE} {remedy}")
            logger.warning("%s Each micro-batch is weighted by its labels.", NOT_ADDITIVE)
        weights.reduction, weights.is_known = found or Reduction(), True
        return weights.reduction != Reduction()
