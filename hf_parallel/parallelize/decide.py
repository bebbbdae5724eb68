"""All that is decided about a model before it is touched, so that a refusal leaves it as it was."""

from dataclasses import dataclass

from torch import nn

from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.context_parallel.validate import has_stock_ends
from hf_parallel.modeling.introspection import has_router_loss, is_stock, stacks_of, start_recording, without_adapters
from hf_parallel.parallelize import validate
from hf_parallel.pipeline_parallel.assignment import Cutting, Window, cut
from hf_parallel.plans.registry import plan_for
from hf_parallel.plans.resolve import Rule, resolve


@dataclass(frozen=True)
class Blueprint:
    sizes: dict[str, int]  # of the mesh
    rules: dict[str, Rule]  # the tensor-parallel style of each module that has one
    blocks: nn.ModuleList | None  # between which tokens are split, under cp_size or sequence_parallel
    cuts_in_collator: bool  # whether the whole model, not just its blocks, is known to work on a shard of the sequence
    reads_only_backwards: bool  # whether a token's output is known to depend on nothing but it and those before it
    cutting: Cutting | None  # None without a pipeline


def _reads_only_backwards(model: nn.Module) -> bool:
    inner, adapters = without_adapters(model), getattr(model, "peft_config", {}).values()
    is_plain_lora = all(adapter.peft_type == "LORA" and not adapter.alora_invocation_tokens for adapter in adapters)
    return validate.is_causal_decoder(inner) and is_plain_lora and all(map(is_stock, inner.modules()))


def draw_blueprint(model: nn.Module, config: ParallelConfig, world_size: int, window: Window) -> Blueprint:
    inner, sizes = without_adapters(model), config.sizes(world_size)
    validate.check_model(model, config, world_size)
    # At tp_size=1 a plan does nothing, but its mistakes are still reported.
    rules = resolve(inner, config.plan or {}, config.tp_size) if config.tp_size > 1 or config.plan else {}
    rules = rules if config.tp_size > 1 else {}
    validate.check_rules(inner, rules, config)
    if has_router_loss(inner):
        start_recording(inner)

    blocks = stacks_of(inner)[0] if config.cp_size > 1 or config.splits_tokens else None
    cuts_in_collator = (
        blocks is not None
        and plan_for(inner).takes_positions
        and validate.is_causal_decoder(inner)
        and has_stock_ends(inner, blocks)
        and not has_router_loss(inner)
    )
    cutting = cut(inner, config, window) if config.pp_size > 1 else None
    return Blueprint(sizes, rules, blocks, cuts_in_collator, _reads_only_backwards(model), cutting)
