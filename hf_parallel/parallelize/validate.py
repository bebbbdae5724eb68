"""What a model must be like for a layout to give one process's result."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.context_parallel.flash_rules import FlashCalls, learn_flash_calls
from hf_parallel.context_parallel.validate import obstacle as context_obstacle
from hf_parallel.modeling.experts import is_on_interface
from hf_parallel.modeling.introspection import has_layerdrop, patchers_of
from hf_parallel.modeling.kernels import LIGER, has_flash_rules
from hf_parallel.modeling.quantized import is_quantized
from hf_parallel.modeling.router_logits import has_router_loss
from hf_parallel.modeling.structure import ModelStructure
from hf_parallel.plans.apply import sequence_regions
from hf_parallel.plans.families import FAMILIES
from hf_parallel.plans.registry import model_type_of, plan_for
from hf_parallel.plans.resolve import Rule
from hf_parallel.tensor_parallel.replicated import DataParallel
from hf_parallel.tensor_parallel.validate import Unsplittable, blocks_with_other_inputs

_INSTEAD = "dp_shard_size or dp_replicate_size"


def sequence_axes(config: ParallelConfig) -> list[str]:
    """The options in use that reach between the blocks."""
    used = {
        "pp_size": config.pp_size > 1,
        "cp_size": config.cp_size > 1,
        "sequence_parallel": config.splits_tokens,
    }
    return [option for option, is_used in used.items() if is_used]


def check_model(model: Any, structure: ModelStructure, config: ParallelConfig, world_size: int) -> None:
    inner, axes = structure.model, sequence_axes(config)
    kind = model_type_of(inner)
    settings = getattr(getattr(inner, "config", None), "__dict__", {})

    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError("The model has weights on the meta device. Use plugin.from_pretrained or plugin.from_config.")
    if (
        getattr(inner, "is_distributed_loading_by_transformers", False)
        or len(set(getattr(inner, "hf_device_map", {}).values())) > 1
    ):
        raise ValueError("The model is spread over devices already. Load it without device_map or distributed_config.")
    if config.cp_size > 1 and (reason := _context_obstacle(structure)):
        raise ValueError(
            f"cp_size does not work for this {kind!r} model: {reason}. Use tp_size, pp_size or dp_shard_size."
        )
    adapters = getattr(model, "peft_config", {}).values()
    if config.cp_size > 1 and any(getattr(adapter, "alora_invocation_tokens", None) for adapter in adapters):
        raise ValueError("Activated LoRA counts tokens from the end, which cp_size has split. Use tp_size or pp_size.")
    kinds = {adapter.peft_type for adapter in adapters}
    if "ADALORA" in kinds and (world_size > 1 or (config.num_microbatches or 1) > 1):
        raise ValueError("AdaLoRA adds a penalty to each micro-batch's loss, and ranks all adapters at once. Use LoRA.")
    if "PREFIX_TUNING" in kinds and config.tp_size > 1:
        raise ValueError("Prefix tuning makes keys for all heads, and a rank has only some. Use dp_replicate_size.")
    learns_prompts = any(adapter.is_prompt_learning for adapter in adapters)
    if learns_prompts and axes:
        raise ValueError(
            f"Prompt tuning lengthens the sequence, which {axes[0]} does not foresee. Use tp_size, or {_INSTEAD}."
        )
    if has_layerdrop(inner) and (axes or config.uses_fsdp or config.ep_size > 1):
        raise ValueError("With layerdrop, ranks would skip different blocks. Set it to 0, or use dp_replicate_size.")
    norms = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
    splits_batch = world_size > config.tp_size or (config.num_microbatches or 1) > 1
    if splits_batch and (name := next((n for n, m in model.named_modules() if isinstance(m, norms)), None)):
        raise ValueError(f"{name} is a batch norm, whose statistics change when the batch is split. Use tp_size alone.")
    if cause := partial_output(settings, config):
        raise ValueError(cause)


def check_sequence_parallel(structure: ModelStructure, rules: Mapping[str, Rule]) -> set[nn.Module]:
    """Returns the blocks whose other inputs must be split too."""
    model, stacks = structure.model, structure.main_stacks
    try:
        if len(stacks) != 1:
            raise Unsplittable(f"it has {len(stacks)} lists of blocks, and the tokens can be split in only one")
        is_patched = any(patchers_of(block) - {LIGER} for block in stacks[0])
        if is_patched and (reason := _context_obstacle(structure)):
            raise ValueError(
                f"sequence_parallel gives a replaced `forward` a part of the tokens, and {reason}. Use a hook."
            )
        is_known = is_causal_decoder(model) and (model_type_of(model) in FAMILIES or _is_trusted(model))
        return set() if is_known else blocks_with_other_inputs(structure, sequence_regions(structure, rules))
    except Unsplittable as cause:
        raise ValueError(
            f"sequence_parallel does not work for this {model_type_of(model)!r} model: {cause}. Use tp_size alone."
        ) from None


def is_causal_decoder(model: Any) -> bool:
    settings = getattr(getattr(model, "config", None), "__dict__", {})
    is_altered = settings.get("add_cross_attention") or settings.get("use_bidirectional_attention")
    return plan_for(model).decoder and settings.get("is_causal", True) and not is_altered


def _context_obstacle(structure: ModelStructure) -> str | None:
    stacks = structure.main_stacks
    if len(stacks) != 1:
        return f"it has {len(stacks)} lists of blocks, and the sequence can be split in only one"
    return None if _is_trusted(structure.model) else context_obstacle(structure)


def _is_trusted(model: Any) -> bool:
    """The quantized layers of other libraries cannot run on fake weights."""
    is_foreign = getattr(model, "hf_quantizer", None) is not None and not any(map(is_quantized, model.modules()))
    return is_foreign and is_causal_decoder(model)


def flash_calls_of(structure: ModelStructure) -> FlashCalls | None:
    """For a model that passed `check_model` under cp_size. None if its attention is not flash."""
    body = structure.body(structure.main_stacks[0])
    if not has_flash_rules(body.config._attn_implementation):
        return None
    try:
        return {} if _is_trusted(structure.model) else learn_flash_calls(body, structure.mixers)
    except Exception as error:  # The model's own code may raise anything.
        raise ValueError(
            f"cp_size cannot follow how this {model_type_of(structure.model)!r} model uses flash attention: {error}. "
            "Load it with attn_implementation='sdpa' or 'eager'; under cp_size that is as fast."
        ) from error


def partial_output(requests: Mapping[str, Any], config: ParallelConfig) -> str | None:
    """Why `output_attentions`, of a config or of a call, cannot be met, if it cannot."""
    causes = [*sequence_axes(config), *["tp_size"] * (config.tp_size > 1)]
    if causes and (any(requests.get(f"{prefix}output_attentions") for prefix in ("", "_"))):
        return f"Under {causes[0]}, output_attentions would cover only a shard. Turn it off, or use {_INSTEAD}."
    return None


def check_rules(structure: ModelStructure, rules: Mapping[str, Rule], config: ParallelConfig) -> None:
    model, stacks = structure.model, structure.stacks if sequence_axes(config) else []
    for name in (name for name, rule in rules.items() if isinstance(rule.style, DataParallel)):
        module, *inside = model.get_submodule(name).modules()
        if any(stack in inside or (config.splits_tokens and module in stack) for stack in stacks):
            raise ValueError(
                f"{name} cannot be DataParallel under {sequence_axes(config)[-1]}, which splits what passes between "
                "blocks. Name the layers inside a block instead."
            )
        if has_router_loss(model) and any(map(is_on_interface, inside)):
            raise ValueError(
                f"{name} cannot be DataParallel with output_router_logits: the router loss would see only one rank's "
                "rows. Use 'non_parallel'."
            )


def check_optimizer(optimizer: torch.optim.Optimizer, parameters: Iterable[nn.Parameter]) -> None:
    if not {parameter for group in optimizer.param_groups for parameter in group["params"]} <= {*parameters}:
        raise ValueError(
            "The optimizer holds parameters that are not the model's, and they would get no proper gradient. Make them "
            "part of the model, and give the optimizer to the Trainer as `optimizers`, or build it after the Trainer."
        )
