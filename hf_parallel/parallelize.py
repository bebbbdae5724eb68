"""The one place that says in which order a model is transformed."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn

from hf_parallel import launch, refusals
from hf_parallel.config import ParallelConfig
from hf_parallel.context.attention import ContextParallel
from hf_parallel.context.rope import RopeReach
from hf_parallel.layout import Layout
from hf_parallel.mesh import Axis, Mesh
from hf_parallel.modules import around_forward, embedding_of, temporarily, without_adapters
from hf_parallel.pipeline.partition import partition
from hf_parallel.pipeline.schedules import SCHEDULES, Pipeline
from hf_parallel.pipeline.stages import Stages
from hf_parallel.plans.apply import apply_rules, describe
from hf_parallel.plans.plan import Decoder
from hf_parallel.plans.registry import plan_for
from hf_parallel.plans.resolve import Rule, resolve
from hf_parallel.seeds import seeded
from hf_parallel.tensor.sequence import SequenceParallel
from hf_parallel.tensor.sharding import Sharding
from hf_parallel.tensor.styles import DataParallel
from hf_parallel.tensor.vocabulary import Head, Vocabulary
from hf_parallel.weights import placement
from hf_parallel.weights.fsdp import FullySharded
from hf_parallel.weights.sharded import ShardedWeights, first_names, stored_tensors

logger = logging.getLogger("hf_parallel")


@dataclass(frozen=True)
class ParallelModel:
    """A transformed model, and the parts that run it. A part is None if its axis is not in use."""

    module: nn.Module
    config: ParallelConfig
    mesh: Mesh
    weights: ShardedWeights
    head: Head | None
    rope: RopeReach
    sequence: SequenceParallel | None
    context: ContextParallel | None
    stages: Stages | None
    pipeline: Pipeline | None
    fsdp: FullySharded | None
    matrix_parameters: int  # of the whole model, without embeddings
    forward_was_replaced: bool  # by the script, on the instance

    def run(self, function: Callable[[], Any], seed: int, whole: dict[str, Any] | None) -> Any:
        """Run `function`, which calls the model on one micro-batch. `whole` is that batch if the collator cut it."""
        with ExitStack() as stack:
            stack.enter_context(seeded(seed, self.mesh.device))
            stack.enter_context(temporarily(self.rope, "in_step", True))
            if self.head:
                stack.enter_context(self.head.deferring())
            if self.context:
                stack.enter_context(self.context.active(whole))
            return self.fsdp.run(function) if self.fsdp else function()


def parallelize(
    model: nn.Module,
    config: ParallelConfig,
    device: torch.device,
    timeout: timedelta,
    optimizer: torch.optim.Optimizer | None = None,
) -> ParallelModel:
    """Transform `model` in place, and re-point `optimizer` if there is one."""
    # Decide and refuse first, while the model is untouched.
    inner, sizes = without_adapters(model), config.sizes(launch.world_size())
    refusals.check_model(model, config, launch.world_size())
    rules = resolve(inner, config.plan or {}, config.tp_size) if config.tp_size > 1 else {}
    decoder = plan_for(inner).decoder if refusals.sequence_axes(config) else None
    blocks = inner.base_model.get_submodule(decoder.blocks) if decoder else nn.ModuleList()
    if decoder:
        refusals.check_rules(rules, next(name for name, module in inner.named_modules() if module is blocks), config)
    schedule = _schedule_name(config, len(blocks))
    tensors = stored_tensors(model)
    names = first_names(tensors)
    tensors = {name: tensors[name] for name in names.values()}
    if optimizer is not None:
        refusals.check_optimizer(optimizer, model.parameters(), config)
    optimizer_names = {tensor: name for name, tensor in tensors.items() if optimizer is not None}
    forward_was_replaced = "forward" in vars(inner)
    matrix_parameters = model.num_parameters(exclude_embeddings=True) if hasattr(model, "num_parameters") else 0

    mesh = Mesh(sizes, device, timeout, last_stage_first=not SCHEDULES[schedule].v_shaped)
    logger.info("Layout: %s", mesh)
    placement.start_from_rank_zero(tensors, mesh)
    stages = _cut_stages(inner, decoder, blocks, schedule, mesh) if decoder and config.pp_size > 1 else None

    # Attach the communication, and learn from it how each parameter is cut.
    sequence = SequenceParallel(mesh.tp) if "sequence_parallel" in refusals.sequence_axes(config) else None
    head = _attach_head(inner, rules, mesh)
    sharding = apply_rules(inner, rules, mesh.tp, sequence, blocks)
    if rules:
        logger.info("Tensor-parallel plan:\n  %s", "\n  ".join(describe(rules)))
    context = ContextParallel(inner, mesh.cp) if config.cp_size > 1 else None
    rope = RopeReach(inner)
    _refuse_partial_outputs(inner, config)
    weights = _describe_weights(model, tensors, names, sharding, stages, mesh)

    # Drop the other stages, shard what is left on the meta device, and only then fill it.
    pipeline = None
    if stages:
        dtype = inner.dtype
        shapes = {tensor: weights.layouts[name].shard_shape(mesh.tp.rank) for name, tensor in tensors.items()}
        stages.keep_only(mesh.pp.rank, shapes, device)
        stages.enter = sequence.begin if sequence else stages.enter
        pipeline = Pipeline(SCHEDULES[schedule], mesh.pp, device, dtype, model.parameters)
        del shapes
    del tensors
    originals = placement.hollow_out(weights, everything=config.dp_shard_size > 1)
    fsdp = FullySharded(model, mesh) if config.dp_shard_size > 1 else None
    if optimizer is not None:
        placement.repoint(optimizer, optimizer_names, weights)
    optimizer_names.clear()
    placement.fill_shards(weights, originals)
    return ParallelModel(
        model,
        config,
        mesh,
        weights,
        head,
        rope,
        sequence,
        context,
        stages,
        pipeline,
        fsdp,
        matrix_parameters,
        forward_was_replaced,
    )


def _schedule_name(config: ParallelConfig, blocks: int) -> str:
    name = config.pp_schedule
    if name == "auto":
        name = "zbv" if blocks >= 2 * config.pp_size else "1f1b"
    stages = config.pp_size * SCHEDULES[name].stages_per_rank
    if config.pp_size > 1 and stages > blocks:
        remedy = "pp_schedule='1f1b'" if config.pp_size <= blocks else f"a pp_size of at most {blocks}"
        raise ValueError(
            f"pp_size={config.pp_size} with the {name} schedule makes {stages} stages, "
            f"but the model has only {blocks} blocks. Use {remedy}."
        )
    return name


def _cut_stages(model: Any, decoder: Decoder, blocks: nn.ModuleList, schedule: str, mesh: Mesh) -> Stages:
    ranks = SCHEDULES[schedule].ranks(mesh.pp.size)
    ranges = partition([_cost(block) for block in blocks], _cost(embedding_of(model, "output")), len(ranks))
    logger.info("Pipeline: the %s schedule, with %s blocks in the stages", schedule, [len(span) for span in ranges])
    modules = dict(model.base_model.named_modules())
    before = [
        module for name, module in modules.items() if isinstance(module, nn.Embedding) or name in decoder.before_blocks
    ]
    return Stages(
        model, blocks, [*before, model.get_input_embeddings()], ranges, ranks, returns_tuple=decoder.returns_tuple
    )


def _cost(module: Any) -> int:
    """Multiplications for each token: one for each weight, but a token meets only some of the experts."""
    if module is None:
        return 0
    own = sum(parameter.numel() for parameter in module.parameters(recurse=False))
    if hasattr(module, "is_concatenated"):
        own = own * module.config.num_experts_per_tok // module.num_experts
    return own + sum(map(_cost, module.children()))


def _attach_head(model: nn.Module, rules: dict[str, Rule], mesh: Mesh) -> Head | None:
    layer = embedding_of(model, "output")
    if type(layer) is not nn.Linear or "forward" in vars(layer):
        return None
    styles = {model.get_submodule(name): rule.style for name, rule in rules.items()}
    if isinstance(styles.get(layer), Vocabulary):
        return Head(layer, mesh.tp)
    is_claimed = any(isinstance(style, DataParallel) and layer in module.modules() for module, style in styles.items())
    return None if is_claimed or layer in styles and styles[layer].label != "NonParallel" else Head(layer, Axis())


def _refuse_partial_outputs(model: nn.Module, config: ParallelConfig) -> None:
    def checked(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        refusals.check_outputs(kwargs, config)
        return forward(*args, **kwargs)

    around_forward(getattr(model, "base_model", model), checked)


def _describe_weights(
    model: nn.Module,
    tensors: dict[str, Tensor],
    names: dict[str, str],
    sharding: Sharding,
    stages: Stages | None,
    mesh: Mesh,
) -> ShardedWeights:
    holders = stages.holders() if stages else {}
    # What lies outside the model proper, such as a PEFT wrapper's own state, is on every stage.
    everywhere = tuple(range(mesh.pp.size))
    layouts = {
        name: Layout(t.shape, t.dtype, sharding.cuts.get(t), t in sharding.partial, holders.get(t, everywhere))
        for name, t in tensors.items()
    }
    sharding.forget_parameters()
    parameters = tuple(name for name, tensor in tensors.items() if isinstance(tensor, nn.Parameter))
    return ShardedWeights(model, mesh, layouts, names, parameters)
