"""The one place that says in which order a model is transformed."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.context_parallel.apply import ContextParallel
from hf_parallel.context_parallel.load_balance import shard_length
from hf_parallel.context_parallel.rope import RopeReach
from hf_parallel.data_parallel.fsdp import FullySharded
from hf_parallel.distributed import launch
from hf_parallel.distributed.mesh import Mesh
from hf_parallel.modeling.introspection import around_forward, has_router_loss, temporarily, without_adapters
from hf_parallel.ops.linear import Accumulator
from hf_parallel.parallelize import validate
from hf_parallel.parallelize.decide import Blueprint, draw_blueprint
from hf_parallel.pipeline_parallel.assignment import Window
from hf_parallel.pipeline_parallel.lockstep import Relay
from hf_parallel.pipeline_parallel.schedules import SCHEDULES, Pipeline
from hf_parallel.pipeline_parallel.stage import Stages
from hf_parallel.pipeline_parallel.stage_io import Shapes, extents_of
from hf_parallel.plans.apply import apply_rules, attach_head, describe
from hf_parallel.tensor_parallel.sequence import SequenceParallel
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
        window: Window,
        optimizer: Optimizer | None = None,
    ) -> None:
        # 1. Decide and refuse, while the model is untouched.
        blueprint = draw_blueprint(model, config, launch.world_size(), window)
        if optimizer is not None:
            validate.check_optimizer(optimizer, model.parameters(), config)
        inner, cutting = without_adapters(model), blueprint.cutting
        schedule = SCHEDULES[cutting.schedule if cutting else "gpipe"]
        self.module, self.config, self.cuts_in_collator = model, config, blueprint.cuts_in_collator
        self.has_router_loss = has_router_loss(inner)
        self.is_running, self.reads_only_backwards = False, blueprint.reads_only_backwards
        self.forward_was_replaced = "forward" in vars(inner)
        self.matrix_parameters = (
            model.num_parameters(exclude_embeddings=True) if hasattr(model, "num_parameters") else 0
        )
        self.mesh = mesh = Mesh(blueprint.sizes, device, timeout, last_stage_first=not schedule.v_shaped)
        materialize.start_from_rank_zero(model, mesh)
        _log(blueprint, mesh)

        # 2. Attach the communication of each axis, and learn from it where each parameter goes.
        self.sequence = SequenceParallel(mesh.tp) if config.splits_tokens else None
        self.stages = Stages(inner, cutting, mesh.pp.rank, device) if cutting else None
        self.head = attach_head(inner, blueprint.rules, mesh.tp)
        self.accumulator = Accumulator(model)
        if self.head:
            self.head.accumulator = self.accumulator
        sharding = apply_rules(inner, blueprint.rules, mesh.tp, self.sequence, blueprint.blocks)
        self._heads, self.context = sharding.heads, None
        if blueprint.blocks and config.cp_size > 1:
            self.context = ContextParallel(inner, blueprint.blocks, mesh.cp, config.cp_method, self.refuse)
        self.rope = RopeReach(inner)
        around_forward(getattr(inner, "base_model", inner), self._with_whole_outputs_only)
        self.weights = ShardedWeights.of(
            model, mesh, sharding.cuts, sharding.partial, self.stages.holders() if self.stages else None
        )
        optimizer_names = {} if optimizer is None else {p: name for name, p in self.weights.parameters().items()}

        # 3. Drop the other stages, shard what is left on the meta device, and only then fill it.
        self.pipeline = None
        if self.stages:
            dtype = next(parameter.dtype for parameter in model.parameters() if parameter.is_floating_point())
            self.pipeline = Pipeline(schedule, mesh.pp, device, dtype, self.accumulator)
            self.stages.keep_only_mine(self.weights.shard_shapes())
            self.weights.all_modules = self.stages.all_modules
        sharding.forget_parameters()
        originals = materialize.hollow_out(self.weights, everything=config.dp_shard_size > 1)
        self.fsdp = FullySharded(model, mesh) if config.dp_shard_size > 1 else None
        if optimizer is not None:
            materialize.repoint(optimizer, optimizer_names, self.weights)
        del optimizer_names  # the last reference to the whole parameters but `originals`
        materialize.fill_shards(self.weights, originals)

    def run(
        self,
        function: Callable[[], Any],
        inputs: Mapping[str, Any],
        *,
        is_cut: bool,
        most_targets: int | None,
        seed: int,
        custom_loss: bool,
        stage: int,
        received: Tensor | None,
    ) -> Any:
        """Run `function`, which calls the model on one micro-batch: on `inputs`, or on their shard if `is_cut`."""
        mesh, stages = self.mesh, self.stages
        with ExitStack() as stack:
            # Ranks that compute the same share a stream. Styles and blocks part it where activations differ.
            stack.enter_context(seeded(mix(seed, mesh.data.rank, mesh.cp.rank * is_cut), mesh.device))
            stack.enter_context(temporarily(self, "is_running", True))
            stack.enter_context(self.accumulator.forward_pass())
            stack.enter_context(temporarily(self.rope, "in_step", True))
            # A user's loss may look at logits on some ranks only, and those of a split head take all ranks to compute.
            if self.head and not (custom_loss and self.head.is_split):
                stack.enter_context(temporarily(self.head, "defers", True))
                stack.enter_context(temporarily(self.head, "most_targets", most_targets))
            if self.context:
                stack.enter_context(self.context.active(inputs if is_cut else None))
            if stages:
                shapes = self.shapes(inputs, is_cut=is_cut)
                if self.sequence:
                    self.sequence.expect(self._context_length(extents_of(inputs)["source"]))
                function = partial(stages.run, stage, function, shapes, received, custom_loss=custom_loss)
            return self.fsdp.run(function) if self.fsdp else function()

    def run_in_lockstep(self, function: Callable[[], Any]) -> Any:
        """Run `function` whole on every rank of a replica. It may call the model in any way, but not train it."""

        def relayed() -> Any:
            with self.stages.relaying(Relay(self.mesh.pp, self.mesh.device)) if self.stages else nullcontext():
                return function()

        if self.is_running:
            return function()
        with temporarily(self, "is_running", True):
            if self.fsdp is None:
                return relayed()
            try:
                return self.fsdp.run(relayed)
            finally:
                self.fsdp.reshard()

    def shapes(self, inputs: Mapping[str, Any], *, is_cut: bool) -> Shapes:
        """Of what passes between the blocks of a pipeline."""
        assert self.stages is not None
        extents = extents_of(inputs)
        if is_cut:
            extents["source"] = self._context_length(extents["source"])

        def between_blocks(length: int) -> int:
            length = length if is_cut else self._context_length(length)
            return self.sequence.shard_length(length) if self.sequence else length

        return Shapes(self.stages.cutting.flow, extents, between_blocks, self._heads)

    def refuse(self, message: str) -> NoReturn:
        """From inside a step. Raising on one stage would leave the others waiting, so a pipeline does it at the end."""
        if self.stages:
            self.stages.abort(message)
        raise ValueError(message)

    def _context_length(self, length: int) -> int:
        return shard_length(length, self.mesh.cp.size) if self.context else length

    def _with_whole_outputs_only(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.sequence and self.stages and self.stages.is_relaying:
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


def _log(blueprint: Blueprint, mesh: Mesh) -> None:
    logger.info("Layout: %s", mesh)
    if cutting := blueprint.cutting:
        sizes = [len(blocks) for blocks in cutting.stages]
        logger.info("Pipeline: the %s schedule, with %s blocks in the stages", cutting.schedule, sizes)
    if blueprint.rules:
        logger.info("Tensor-parallel plan:\n  %s", "\n  ".join(describe(blueprint.rules)))
