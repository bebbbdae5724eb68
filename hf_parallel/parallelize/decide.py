"""All that is decided about a model before it is touched, so that a refusal leaves it as it was."""

from dataclasses import dataclass

from torch import nn

from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.config.step_shape import StepShape
from hf_parallel.context_parallel.flash_rules import FlashCalls
from hf_parallel.context_parallel.validate import has_stock_ends
from hf_parallel.distributed.parallel_dims import ParallelDims
from hf_parallel.expert_parallel.validate import check_experts
from hf_parallel.modeling.experts import MoeLayer, moe_layers
from hf_parallel.modeling.introspection import is_stock, without_adapters
from hf_parallel.modeling.router_logits import has_router_loss, start_recording
from hf_parallel.modeling.structure import ModelStructure
from hf_parallel.parallelize import validate
from hf_parallel.parallelize.mlp_tiles import Mlps
from hf_parallel.pipeline_parallel.assignment import StageAssigner, StageAssignment
from hf_parallel.plans.registry import plan_for
from hf_parallel.plans.resolve import Rule, resolve


@dataclass(frozen=True)
class Decisions:
    dims: ParallelDims
    structure: ModelStructure
    rules: dict[str, Rule]  # the tensor-parallel style of each module that has one
    assignment: StageAssignment | None  # None without a pipeline
    splits_in_collator: bool  # whether the whole model, not just its blocks, is known to work on a sequence shard
    reads_only_backwards: bool  # whether a token's output is known to depend on nothing but it and those before it
    flash_calls: FlashCalls | None  # under cp_size, if the model has flash attention
    moe_layers: list[MoeLayer]  # whose experts are dealt out
    blocks_with_other_inputs: set[nn.Module]  # which sequence parallelism splits with the hidden states
    mlps: Mlps | None  # under mlp_tiles


def reads_only_backwards(model: nn.Module) -> bool:
    inner, adapters = without_adapters(model), getattr(model, "peft_config", {}).values()
    is_plain_lora = all(adapter.peft_type == "LORA" and not adapter.alora_invocation_tokens for adapter in adapters)
    return validate.is_causal_decoder(inner) and is_plain_lora and all(map(is_stock, inner.modules()))


def decide(model: nn.Module, config: ParallelConfig, world_size: int, step: StepShape) -> Decisions:
    dims, structure, inner = ParallelDims.of(config, world_size), ModelStructure(model), without_adapters(model)
    validate.check_model(model, structure, config, world_size)
    layers = moe_layers(structure) if config.ep_size > 1 else []
    if config.ep_size > 1:
        check_experts(structure, layers, dims)
    # At tp_size=1 a plan does nothing, but its mistakes are still reported.
    rules = resolve(inner, config.plan or {}, config.tp_size) if config.tp_size > 1 or config.plan else {}
    rules = rules if config.tp_size > 1 else {}
    validate.check_rules(structure, rules, config)
    others = validate.check_sequence_parallel(structure, rules) if config.splits_tokens else set()
    if has_router_loss(inner):
        start_recording(inner)

    splits_in_collator = (
        config.cp_size > 1
        and plan_for(inner).takes_positions
        and validate.is_causal_decoder(inner)
        and has_stock_ends(structure)
        and not has_router_loss(inner)
    )
    assignment = StageAssigner(structure).assign(config, step) if config.pp_size > 1 else None
    flash_calls = validate.flash_calls_of(structure) if config.cp_size > 1 else None
    mlps = Mlps.of(model, structure) if config.mlp_tiles > 1 else None
    is_causal = reads_only_backwards(model)
    return Decisions(
        dims, structure, rules, assignment, splits_in_collator, is_causal, flash_calls, layers, others, mlps
    )
