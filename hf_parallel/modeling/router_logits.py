"""Where Transformers collects a MoE model's router logits for its load-balancing loss, and hidden states."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import output_capturing


def has_router_loss(model: Any) -> bool:
    config = getattr(model, "config", None)
    return any(getattr(part, "output_router_logits", False) for part in (config, getattr(config, "text_config", None)))


def start_recording(model: nn.Module) -> None:
    """Transformers adds the hooks that record `output_*` on first use, when they may not find every block."""
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and part.base_model is part:
            output_capturing.maybe_install_capturing_hooks(part)


def is_recording_hook(hook: Callable[..., Any]) -> bool:
    return getattr(hook, "__module__", None) == output_capturing.__name__


def recorded_router_logits() -> list[Tensor]:
    """The list in which the running forward pass collects them for its router loss."""
    return (output_capturing._active_collector.get() or {}).get("router_logits", [])


def recorded_hidden_states() -> list[Tensor]:
    return (output_capturing._active_collector.get() or {}).get("hidden_states", [])


def record_call(block: nn.Module, args: tuple[Any, ...], output: Any) -> None:
    """As if the block had been called here."""
    for hook in filter(is_recording_hook, block._forward_hooks.values()):
        hook(block, args, output)
