"""The one place that says in which order a model is transformed."""

import logging
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.config.step_shape import StepShape
from hf_parallel.context_parallel.apply import ContextParallel
from hf_parallel.context_parallel.collator import SequenceCollator
from hf_parallel.context_parallel.load_balance import shard_length
from hf_parallel.context_parallel.rope import RopeReach
from hf_parallel.data_parallel.fsdp import FullySharded
from hf_parallel.distributed import launch
from hf_parallel.distributed.mesh import Mesh
from hf_parallel.modeling.causal_loss import shifts_labels
from hf_parallel.modeling.introspection import patchers_of
from hf_parallel.modeling.kernels import LIGER
from hf_parallel.modeling.router_logits import has_router_loss
from hf_parallel.ops.linear import LEAST_BYTES, GradAccumulator
from hf_parallel.parallelize import validate
from hf_parallel.parallelize.decide import Decisions, decide
from hf_parallel.pipeline_parallel.lockstep import Lockstep
from hf_parallel.pipeline_parallel.schedules import SCHEDULES, Forward, Pipeline, Sizes
from hf_parallel.pipeline_parallel.stage import Stages
from hf_parallel.pipeline_parallel.stage_io import Shapes, extents_of
from hf_parallel.plans.apply import apply_rules, attach_head, describe
from hf_parallel.plans.registry import plan_for
from hf_parallel.tensor_parallel.sequence import SequenceParallel
from hf_parallel.tensor_parallel.style import Sharding
from hf_parallel.tensor_parallel.whole_head import WholeHead
from hf_parallel.utils.patching import around_forward, temporarily
from hf_parallel.utils.rewrapping import WrapperKeeper
from hf_parallel.utils.rng import mix, seeded
from hf_parallel.weights import materialize
from hf_parallel.weights.sharded import ShardedWeights

logger = logging.getLogger("hf_parallel")


class ParallelModel:
    """Transforms `model` in place, re-points `optimizer`, and keeps the parts. A part whose axis is unused is None."""

    def __init__(
        self,
        model: Any,
        config: ParallelConfig,
        device: torch.device,
        timeout: timedelta,
        step: StepShape,
        optimizer: Optimizer | None = None,
        autocast: torch.dtype | None = None,
    ) -> None:
        # 1. Decide and refuse, while the model is untouched.
        decisions = decide(model, config, launch.world_size(), step)
        if optimizer is not None:
            validate.check_optimizer(optimizer, model.parameters(), config)
        self.structure = structure = decisions.structure
        inner, assignment = structure.model, decisions.assignment
        schedule = SCHEDULES[assignment.schedule if assignment else "gpipe"]
        self.module, self.config, self.decisions, self.is_running = model, config, decisions, False
        self.has_router_loss = has_router_loss(inner)
        self.shifts_labels = shifts_labels(inner, is_known_decoder=plan_for(inner).decoder)
        self.matrix_parameters = (
            model.num_parameters(exclude_embeddings=True) if hasattr(model, "num_parameters") else 0
        )
        self.mesh = mesh = Mesh(decisions.dims, device, timeout, last_stage_first=not schedule.v_shaped)
        materialize.start_from_rank_zero(model, mesh)
        _log(decisions)

        # 2. Attach the communication of each axis, and learn from it where each parameter goes.
        self.sequence = SequenceParallel(mesh.tp) if config.splits_tokens else None
        self.stages = Stages(inner, assignment, mesh.pp.rank, device) if assignment else None
        self.head = attach_head(structure, decisions.rules, mesh.tp)
        least_bytes = LEAST_BYTES["cpu" if device.type == "cpu" else "accelerator"]
        self.accumulator = GradAccumulator(model, 0 if self.stages else least_bytes)  # A schedule may postpone any.
        if self.head:
            self.head.accumulator = self.accumulator
        self.sharding = sharding = apply_rules(
            structure, decisions.rules, Sharding(mesh.tp, self.accumulator), self.sequence
        )
        self.accumulator.recomputation.watch(structure.blocks)
        self.context = None
        if config.cp_size > 1:
            self.context = ContextParallel(structure, mesh.cp, config.cp_method, self.refuse, decisions.flash_calls)
        self.whole_head = WholeHead(structure, mesh.tp) if self.head and self.head.is_split else None
        self.rope = RopeReach(inner)
        around_forward(getattr(inner, "base_model", inner), self._with_whole_outputs_only)
        self.weights = ShardedWeights.of(model, mesh, sharding.spec_of, self.stages.holders() if self.stages else None)
        optimizer_names = {} if optimizer is None else {p: name for name, p in self.weights.parameters().items()}

        # 3. Drop the other stages, shard what is left on the meta device, and only then fill it.
        self.pipeline = None
        if self.stages:
            dtype = next(parameter.dtype for parameter in model.parameters() if parameter.is_floating_point())
            self.pipeline = Pipeline(schedule, mesh.pp, device, dtype, self.accumulator)
            self.stages.keep_only_mine(self.weights.shard_shapes())
            self.weights.all_modules = self.stages.all_modules
        sharding.forget_parameters()
        originals = materialize.to_meta_shards(self.weights, everything=config.uses_fsdp)
        self.fsdp = None
        if config.uses_fsdp:
            self.fsdp = FullySharded(model, structure, mesh, autocast, is_plain_decoder=decisions.reads_only_backwards)
        if optimizer is not None:
            materialize.repoint(optimizer, optimizer_names, self.weights)
        del optimizer_names  # the last reference to the whole parameters but `originals`
        materialize.fill_shards(self.weights, originals)
        self.wrappers = WrapperKeeper([*structure.names, *model.modules()])
        self.wrappers.restore_after(inner, "train", "set_use_kernels", "reset_kernels")

    @property
    def has_own_loss(self) -> bool:
        """Whether the model's loss is now anything but what Transformers wrote, or Liger's fusion of that."""
        inner = self.structure.model
        is_stock = type(inner).__module__.startswith("transformers.models.") and "_loss_function" not in vars(inner)
        return not (is_stock and patchers_of(inner) <= ({LIGER} if self.head else set()))

    @property
    def takes_split_batches(self) -> bool:
        """Whether model and loss are known to work on a shard of the sequence."""
        is_known = self.decisions.splits_in_collator and self.shifts_labels
        return is_known and not (self.has_own_loss or patchers_of(self.structure.model))

    def splitting_collator(self, collator: Callable[[Any], Any], *, stock_loss: bool) -> Callable[[Any], Any]:
        """Under cp_size it splits the sequence, if model and loss are known to allow it. Else the first block does."""
        if stock_loss and self.takes_split_batches:
            return SequenceCollator(collator, self.mesh.cp.rank, self.mesh.cp.size)
        return collator

    def run(
        self,
        function: Callable[[], Any],
        inputs: Mapping[str, Any],
        *,
        is_split: bool,
        most_targets: int | None,
        seed: int,
        custom_loss: bool,
        stage: int,
        received: Tensor | None,
    ) -> Any:
        """Run `function`, which calls the model on one micro-batch: on `inputs`, or on their shard if `is_split`."""
        mesh, stages = self.mesh, self.stages
        with ExitStack() as stack:
            # Ranks that compute the same share a stream. Styles and blocks part it where activations differ.
            stack.enter_context(seeded(mix(seed, mesh.dp.rank, mesh.cp.rank * is_split), mesh.device))
            stack.enter_context(temporarily(self, "is_running", True))
            stack.enter_context(self.accumulator.forward_pass())
            stack.enter_context(temporarily(self.rope, "in_step", True))
            # A user's loss may look at logits on some ranks only, and those of a split head take all ranks to compute.
            if self.head and not (custom_loss and self.head.is_split):
                stack.enter_context(temporarily(self.head, "is_lazy", True))
                stack.enter_context(temporarily(self.head, "most_targets", most_targets))
            if self.context:
                stack.enter_context(self.context.active(inputs if is_split else None))
            if self.whole_head:
                function = partial(self.whole_head.run, function)
            if stages:
                shapes = self.shapes(inputs, is_split=is_split)
                if self.sequence:
                    self.sequence.expect(self._context_length(extents_of(inputs)["source"]))
                function = partial(stages.run, stage, function, shapes, received, custom_loss=custom_loss)
            return self.fsdp.run(function, stock_loss=not custom_loss) if self.fsdp else function()

    def attending(self) -> AbstractContextManager[None]:
        """Around the forward and backward passes of a step."""
        return self.context.attending() if self.context else nullcontext()

    def train_pipeline(self, forward: Forward, sizes: Sizes) -> None:
        """Run all micro-batches of a step through the schedule, forward and backward."""
        assert self.stages is not None and self.pipeline is not None
        self.stages.first_trained = min(self.mesh.pp.all_gather_object(self.stages.first_trained_here()))
        # Putting off the weights' gradients would keep the activations that checkpointing is to save.
        recomputes = any(getattr(module, "gradient_checkpointing", False) for module in self.module.modules())
        with self.fsdp.one_reduction() if self.fsdp else nullcontext():
            self.pipeline.train(forward, sizes, split_backward=not recomputes)

    def run_in_lockstep(self, function: Callable[[], Any]) -> Any:
        """Run `function` whole on every rank of a replica. It may call the model in any way, but not train it."""

        def in_lockstep() -> Any:
            with self.stages.in_lockstep(Lockstep(self.mesh.pp, self.mesh.device)) if self.stages else nullcontext():
                return self.whole_head.run(function) if self.whole_head else function()

        if self.is_running:
            return function()
        with temporarily(self, "is_running", True):
            if self.fsdp is None:
                return in_lockstep()
            try:
                return self.fsdp.run(in_lockstep)
            finally:
                self.fsdp.reshard()

    def shapes(self, inputs: Mapping[str, Any], *, is_split: bool) -> Shapes:
        """Of what passes between the blocks of a pipeline."""
        assert self.stages is not None
        extents = extents_of(inputs)
        if is_split:
            extents["source"] = self._context_length(extents["source"])

        def between_blocks(length: int) -> int:
            length = length if is_split else self._context_length(length)
            return self.sequence.shard_length(length) if self.sequence else length

        return Shapes(self.stages.assignment.flow, extents, between_blocks, self.sharding.heads)

    def refuse(self, message: str) -> NoReturn:
        """From inside a step. Raising on one stage would leave the others waiting, so a pipeline does it at the end."""
        if self.stages:
            self.stages.abort(message)
        raise ValueError(message)

    def _context_length(self, length: int) -> int:
        return shard_length(length, self.mesh.cp.size) if self.context else length

    def _with_whole_outputs_only(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.sequence and self.stages and self.stages.is_in_lockstep:
            self.sequence.expect(extents_of({"input_ids": args[0]} if args else kwargs)["source"])
        if cause := validate.partial_output(kwargs, self.config):
            self.refuse(cause)
        wants_router_logits = kwargs.get("output_router_logits") or has_router_loss(self.module)
        if wants_router_logits and not self.has_router_loss and (self.stages or self.context):
            self.refuse(
                "Under pp_size or cp_size, output_router_logits must be set in the model's config before the Trainer "
                "is built."
            )
        return forward(*args, **kwargs)


def _log(decisions: Decisions) -> None:
    logger.info("Layout: %s", decisions.dims)
    if assignment := decisions.assignment:
        sizes = [len(blocks) for blocks in assignment.stages]
        logger.info("Pipeline: the %s schedule, with %s blocks in the stages", assignment.schedule, sizes)
    if decisions.rules:
        logger.info("Tensor-parallel plan:\n  %s", "\n  ".join(describe(decisions.rules)))
