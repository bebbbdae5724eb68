"""Running a loss whose way of reducing is not known: traced in each micro-batch, and on trial when that shows news."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_parallel.engine.loss_probe import GradientProbe
from hf_parallel.engine.loss_reduction import ReductionFinder
from hf_parallel.engine.loss_trace import LossTracer, Trace, with_floats
from hf_parallel.engine.loss_weights import Inputs, Reduction, Size, rows_of, with_one_label
from hf_parallel.engine.microbatches import MicroBatch
from hf_parallel.engine.passes import Passes
from hf_parallel.modeling.introspection import is_library_layer
from hf_parallel.pipeline_parallel.lockstep import NeedsLockstep
from hf_parallel.utils.bookmark import Bookmark
from hf_parallel.utils.patching import temporarily
from hf_parallel.utils.profiling import phase
from hf_parallel.utils.pytree import map_tensors

logger = logging.getLogger("hf_parallel")
# Takes a micro-batch and its share of `num_items_in_batch`. Gives the loss if there is one, and anything else.
Predictor = Callable[[dict[str, Any], float], tuple[Tensor | None, Any]]


class _CountsOnOtherRanks(Exception):
    """The loss gathers, and has kept its rank or the number of ranks from before it was called."""


class CheckedLoss:
    """In training or in evaluation, as a loss may differ between the two."""

    def __init__(self, passes: Passes, bookmark: Bookmark, *, is_training: bool) -> None:
        self._is_training = is_training
        self._passes, self._model, self._bookmark = passes, passes.model, bookmark
        self.finder = ReductionFinder(passes.model, passes.tolerance)
        model, optional = passes.model, passes.model.structure.optional_modules()
        ranks_meet = (
            (model.data_ranks_meet or model.router_loss.ranks_meet) and not model.stages and model.mesh.dp.size > 1
        )
        self._sharded = [each for each in model.backbones.modules if ranks_meet and each not in optional]
        self._traces: dict[int, Trace] = {}  # by the identity of a micro-batch
        self._is_split = self._differentiates = self._runs_as_under_ddp = False

    @contextmanager
    def step(self, *, is_split: bool) -> Iterator[None]:
        """Around the passes."""
        self._traces, self._is_split, hides = {}, is_split, self.finder.hides_data_ranks or not is_split
        with self._model.one_process.shown(hides_data_ranks=hides, gathers_metrics=True):
            yield

    def term(self, microbatch: MicroBatch, predict: Predictor) -> tuple[Tensor | None, Any]:
        """The micro-batch's term of the global loss, and what else `predict` gave."""
        weight, is_void = microbatch.weight, not microbatch.weight and torch.is_grad_enabled()
        # Copies, as the step may run again, and a loss may change its batch in place.
        inputs = map_tensors(Tensor.clone, with_one_label(microbatch.inputs) if is_void else dict(microbatch.inputs))
        inputs, tracer = (
            microbatch.for_the_loss(inputs),
            LossTracer(self._model, inputs, may_silence=microbatch.size.is_empty),
        )
        try:
            loss, output = self._traced(tracer, predict, inputs, self.finder.reduction.share_of_count(weight))
        except Exception as error:
            is_a_part = self._is_split or not microbatch.size.rows
            if not (is_a_part and tracer.outputs and _may_want_more_rows(error, tracer)):
                raise
            if self._sharded:
                self._keep_in_step(0)
            self._model.defer(NeedsLockstep(f"The loss fails on a part of the batch ({error!r}).", ""))
            # The other ranks still go through the backward pass.
            return torch.stack([each.sum().float() for each in tracer.outputs]).sum(), None
        if loss is None:
            return None, output
        self._traces[id(microbatch)], loss = tracer.trace(loss), loss.as_subclass(Tensor)
        tracer.is_silenced = not weight or (microbatch.size.is_empty and bool(loss.isnan()))
        return loss.nan_to_num() * 0 if tracer.is_silenced else loss * weight, output

    def is_confirmed(self, microbatches: list[MicroBatch], predict: Predictor, *, in_lockstep: bool = False) -> bool:
        """Whether the terms of the step that has just run add up to the loss of its global batch."""
        if self._runs_as_under_ddp:
            return True
        mine = [self._traces[id(each)] for each in microbatches if each.size.rows and id(each) in self._traces]
        if not (traces := self._of_all_data_ranks(with_floats(mine))):
            return True
        with phase("loss_check"), suppress(_CountsOnOtherRanks):
            return self.finder.confirms(microbatches, traces, lambda *given: self._trial(predict, in_lockstep, *given))
        logger.warning(
            "The loss gathers from other ranks, and fails in a world of one. So it runs as under DDP, on one batch of "
            "each rank at a time. To give it the global batch, ask for the rank and the world size inside the loss."
        )
        self._runs_as_under_ddp, self.finder.reduction, self.finder.hides_data_ranks = True, Reduction("rows"), False
        return False

    def _traced(
        self,
        tracer: LossTracer,
        predict: Predictor,
        inputs: dict[str, Any],
        share: float,
        probe: GradientProbe | None = None,
    ) -> Any:
        def around(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if module in self._sharded:
                tracer.passing_over(self._keep_in_step, self._sharded.index(module) + 1)
            return tracer.passing_over(partial(probe.around, module, forward) if probe else forward, *args, **kwargs)

        with temporarily(self._model.backbones, "wrapper", around), tracer:
            result = predict(inputs, share)
        if self._sharded:
            self._keep_in_step(0)
        self._differentiates |= tracer.differentiates
        return result

    def _keep_in_step(self, call: int) -> None:
        """Ranks that meet in the model would hang if a loss called the model for some micro-batches only."""
        mesh = self._model.mesh
        if len(set(mesh.dp.all_gather(torch.tensor(call, device=mesh.device)).tolist())) > 1:
            raise NeedsLockstep("The loss calls the model more often for some batches than for others.", "")

    def _trial(self, predict: Predictor, in_lockstep: bool, inputs: Inputs, share: float) -> Trace:
        model, rewind, traces = self._model, self._bookmark(), list[Trace]()

        def traced(microbatch: MicroBatch) -> Tensor | None:
            inputs = map_tensors(Tensor.clone, microbatch.for_the_loss())
            tracer = LossTracer(model, inputs)
            probe = GradientProbe(model.structure.head) if self._is_training and not self._differentiates else None
            try:
                loss, _ = self._traced(tracer, predict, inputs, share, probe)
            except Exception as error:
                if not _may_want_more_rows(error, tracer):
                    raise
                if not (model.one_process.gathers and model.mesh.model_parallel.size == 1):
                    model.defer(NeedsLockstep(f"The loss fails on a part of the batch ({error!r}).", ""))
                return None
            # A checkpoint of the user's own runs the model again for this.
            with (
                temporarily(model.backbones, "wrapper", probe and probe.around),
                temporarily(model.backbones, "on_backward", None),
            ):
                gradient = probe and probe.gradient(loss.as_subclass(Tensor), tracer.weights)
            traces.append(replace(tracer.trace(loss), gradient=gradient))
            return loss.as_subclass(Tensor).detach()

        on_device = map_tensors(lambda tensor: tensor.to(model.mesh.device), dict(inputs))
        microbatch = MicroBatch(on_device, dict(inputs), Size(rows_of(inputs)))
        with (
            model.one_process.shown(),
            model.router_loss.left_out(),
            _without_dropout(model.module, model.structure.model),
        ):
            self._passes.infer([microbatch], traced, in_lockstep=in_lockstep, with_graph=self._is_training)
        rewind()
        self._passes.all_reduce_loss([])
        if len(traces := self._of_all_data_ranks(with_floats(traces))) < model.mesh.dp.size:
            raise _CountsOnOtherRanks
        return traces[0]

    def _of_all_data_ranks(self, traces: list[Trace]) -> list[Trace]:
        mesh, pipeline = self._model.mesh, self._model.pipeline
        reports = mesh.tp.rank == mesh.cp.rank == 0 and mesh.pp.rank == (pipeline.ranks[-1] if pipeline else 0)
        return [trace for theirs in mesh.world.all_gather_object(traces if reports else []) for trace in theirs]


def _may_want_more_rows(error: Exception, tracer: LossTracer) -> bool:
    """As a loss does that takes the top 4 of them, or pairs them up. If it is at fault, it fails on all rows too."""
    is_of_shapes = type(error) in (IndexError, ValueError, ZeroDivisionError, AssertionError)
    return is_of_shapes or (type(error) is RuntimeError and tracer.operation_failed)


@contextmanager
def _without_dropout(*models: nn.Module) -> Iterator[None]:
    """The model stays in its mode, as do a user's modules, since a loss may ask for it. Stock layers do not."""
    with ExitStack() as stack:
        for module in models[0].modules():
            if module.training and is_library_layer(module) and module not in models:
                stack.enter_context(temporarily(module, "training", False))
        yield
