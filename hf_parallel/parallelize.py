"""The one place that says in which order a model is transformed."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from hf_parallel import launch, refusals
from hf_parallel.blueprint import Blueprint, blocks_of, draw_blueprint
from hf_parallel.config import ParallelConfig
from hf_parallel.context.attention import ContextParallel
from hf_parallel.context.rope import RopeReach
from hf_parallel.mesh import Mesh
from hf_parallel.modules import around_forward, temporarily, without_adapters
from hf_parallel.pipeline.schedules import SCHEDULES, Pipeline
from hf_parallel.pipeline.stages import Stages
from hf_parallel.plans.apply import apply_rules, attach_head, describe
from hf_parallel.seeds import seeded
from hf_parallel.tensor.sequence import SequenceParallel
from hf_parallel.weights import placement
from hf_parallel.weights.fsdp import FullySharded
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
        optimizer: Optimizer | None = None,
    ) -> None:
        # 1. Decide and refuse, while the model is untouched.
        blueprint = draw_blueprint(model, config, launch.world_size())
        if optimizer is not None:
            refusals.check_optimizer(optimizer, model.parameters(), config)
        inner, schedule = without_adapters(model), SCHEDULES[blueprint.schedule]
        self.module, self.config = model, config
        self.forward_was_replaced = "forward" in vars(inner)
        self.matrix_parameters = (
            model.num_parameters(exclude_embeddings=True) if hasattr(model, "num_parameters") else 0
        )
        self.fault: str | None = None  # why the running step must be refused, once all ranks can hear of it
        self.mesh = mesh = Mesh(blueprint.sizes, device, timeout, last_stage_first=not schedule.v_shaped)
        placement.start_from_rank_zero(model, mesh)
        _log(blueprint, mesh)

        # 2. Attach the communication of each axis, and learn from it where each parameter goes.
        self.sequence = SequenceParallel(mesh.tp) if "sequence_parallel" in refusals.sequence_axes(config) else None
        self.stages = self._cut_stages(inner, blueprint) if blueprint.stages else None
        self.head = attach_head(inner, blueprint.rules, mesh.tp)
        sharding = apply_rules(inner, blueprint.rules, mesh.tp, self.sequence, blocks_of(inner, blueprint.decoder))
        self.context = ContextParallel(inner, mesh.cp) if config.cp_size > 1 else None
        self.rope = RopeReach(inner)
        around_forward(getattr(inner, "base_model", inner), self._with_whole_outputs_only)
        self.weights = ShardedWeights.of(
            model, mesh, sharding.cuts, sharding.partial, self.stages.holders() if self.stages else None
        )
        optimizer_names = {} if optimizer is None else {p: name for name, p in self.weights.parameters().items()}

        # 3. Drop the other stages, shard what is left on the meta device, and only then fill it.
        self.pipeline = None
        if self.stages:
            self.pipeline = Pipeline(schedule, mesh.pp, device, inner.dtype, model.parameters)
            self.stages.keep_only(mesh.pp.rank, self.weights.shard_shapes(), device)
            self.weights.all_modules = self.stages.all_modules
        sharding.forget_parameters()
        originals = placement.hollow_out(self.weights, everything=config.dp_shard_size > 1)
        self.fsdp = FullySharded(model, mesh) if config.dp_shard_size > 1 else None
        if optimizer is not None:
            placement.repoint(optimizer, optimizer_names, self.weights)
        del optimizer_names  # the last reference to the whole parameters but `originals`
        placement.fill_shards(self.weights, originals)

    @property
    def has_router_loss(self) -> bool:
        return getattr(getattr(self.module, "config", None), "output_router_logits", False)

    def run(self, function: Callable[[], Any], seed: int, whole: dict[str, Any] | None, *, custom_loss: bool) -> Any:
        """Run `function`, which calls the model on one micro-batch. `whole` is that batch if the collator cut it."""
        with ExitStack() as stack:
            stack.enter_context(seeded(seed, self.mesh.device))
            stack.enter_context(temporarily(self.rope, "in_step", True))
            # A user's loss may look at logits on some ranks only, and those of a split head take all ranks to compute.
            if self.head and not (custom_loss and self.head.is_split):
                stack.enter_context(temporarily(self.head, "defers", True))
            if self.context:
                stack.enter_context(self.context.active(whole))
            return self.fsdp.run(function) if self.fsdp else function()

    def note_fault(self, cause: str, instead: str = "dp_shard_size or dp_replicate_size") -> None:
        """Raising on one stage would leave the others waiting, so there the step goes on and is refused at its end."""
        if not self.stages:
            raise ValueError(f"{cause} Use {instead}.")
        self.fault = self.fault or f"{cause} Use {instead}."

    def _cut_stages(self, model: Any, blueprint: Blueprint) -> Stages:
        decoder = blueprint.decoder
        assert decoder is not None
        modules = model.base_model.named_modules()
        before = [
            module for name, module in modules if isinstance(module, nn.Embedding) or name in decoder.before_blocks
        ]
        return Stages(
            model,
            blocks_of(model, decoder),
            before=[*before, model.get_input_embeddings()],
            ranges=blueprint.stages,
            ranks=SCHEDULES[blueprint.schedule].ranks(self.mesh.pp.size),
            returns_tuple=decoder.returns_tuple,
            enter=self.sequence.begin if self.sequence else lambda hidden: hidden,
            note_fault=self.note_fault,
        )

    def _with_whole_outputs_only(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if cause := refusals.partial_output(kwargs, self.config):
            self.note_fault(cause)
        return forward(*args, **kwargs)


def _log(blueprint: Blueprint, mesh: Mesh) -> None:
    logger.info("Layout: %s", mesh)
    if blueprint.stages:
        sizes = [len(blocks) for blocks in blueprint.stages]
        logger.info("Pipeline: the %s schedule, with %s blocks in the stages", blueprint.schedule, sizes)
    if blueprint.rules:
        logger.info("Tensor-parallel plan:\n  %s", "\n  ".join(describe(blueprint.rules)))
