"""Small questions about a module: its adapters, its embeddings, and whether a user has changed it."""

import inspect
from collections.abc import Iterator
from typing import Any, Literal

from torch import nn


def parameter_slots(module: nn.Module) -> Iterator[tuple[nn.Module, str, nn.Parameter]]:
    """Every place below `module` that refers to a parameter. A tied parameter has several."""
    for owner in module.modules():
        for name, parameter in list(owner.named_parameters(recurse=False, remove_duplicate=False)):
            yield owner, name, parameter


def without_adapters(model: Any) -> Any:
    """The Transformers model inside a PEFT wrapper."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def accepts_loss_kwargs(model: Any) -> bool:
    """Whether the Trainer would give it `num_items_in_batch`."""
    inner = without_adapters(model)
    takes_any = any(p.kind is p.VAR_KEYWORD for p in inspect.signature(type(inner).forward).parameters.values())
    return getattr(inner, "accepts_loss_kwargs", takes_any)


def embedding_of(model: Any, which: Literal["input", "output"]) -> nn.Module | None:
    """The model's input embedding or its language-model head, if it has one."""
    try:
        return getattr(model, f"get_{which}_embeddings")()
    except (AttributeError, NotImplementedError):
        return None


def is_stock(module: nn.Module) -> bool:
    """Whether the module itself, whatever it holds, is as torch, Transformers or PEFT made it."""
    return "forward" not in vars(module) and type(module).__module__.startswith(("torch.", "transformers.", "peft."))


def has_users_hook(module: nn.Module) -> bool:
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    libraries = ("torch.", "transformers.", "accelerate.", "peft.", "hf_parallel.")
    return any(not str(getattr(hook, "func", hook).__module__).startswith(libraries) for hook in hooks)
