"""Small questions about a module: its adapters, its embeddings, and whether a user has changed it."""

import inspect
from collections.abc import Iterator
from typing import Any, Literal

from torch import nn

from hf_parallel.modeling.kernels import LIGER, has_kernel_forward
from hf_parallel.modeling.quantized import LIBRARIES, is_packed
from hf_parallel.utils.patching import packages_behind

# Whose code a `forward` may be, with its decorators, and still be the stock one.
_STOCK = {"torch", "transformers", "peft", "accelerate", "kernels", "huggingface_hub", "contextlib", "hf_parallel"}
HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def modules_by_prefix(model: nn.Module) -> dict[str, nn.Module]:
    """For code that runs in every step: torch's nested generators take several times as long."""
    found = [("", model)]
    for prefix, module in found:
        if module._modules:
            found += [(f"{prefix}{name}.", child) for name, child in module._modules.items() if child is not None]
    return dict(found)


def parameter_slots(module: nn.Module) -> Iterator[tuple[nn.Module, str, nn.Parameter]]:
    """Every place below `module` that refers to a parameter. A tied parameter has several."""
    for owner in module.modules():
        for name, parameter in list(owner.named_parameters(recurse=False, remove_duplicate=False)):
            yield owner, name, parameter


def without_adapters(model: Any) -> Any:
    """The Transformers model inside a PEFT wrapper."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def arguments_of(model: Any) -> dict[str, inspect.Parameter]:
    """Of its `forward`. A patch that takes any keyword hands it to that of the class."""
    given = dict(inspect.signature(model.forward).parameters)
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in given.values()):
        return dict(list(inspect.signature(type(model).forward).parameters.items())[1:]) | given
    return given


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


def has_layerdrop(model: nn.Module) -> bool:
    """Whether its own config has it skip blocks at random. That of a tower inside it does not count."""
    settings = getattr(getattr(model, "config", None), "__dict__", {})
    return any(rate for name, rate in settings.items() if name.endswith("layerdrop"))


def is_library_layer(module: nn.Module) -> bool:
    """Whether its class is not the user's own. A script may still have replaced its `forward`."""
    return type(module).__module__.partition(".")[0] in {*_STOCK, LIGER, *LIBRARIES}


def is_stock(module: nn.Module) -> bool:
    """Whether the module itself, whatever it holds, computes what torch, Transformers or PEFT wrote. A kernel does."""
    is_known = type(module).__module__.startswith(("torch.", "transformers.", "peft.", f"{LIGER}.")) or is_packed(
        module
    )
    is_replaced = "forward" in vars(module) and not has_kernel_forward(module)
    return is_known and not is_replaced and packages_behind(type(module).forward) <= {*_STOCK, LIGER}


def patchers_of(module: nn.Module) -> set[str]:
    """The other packages that have a hand in the module's `forward`, on its class or on the instance."""
    return (packages_behind(module.forward) | packages_behind(type(module).forward)) - _STOCK


def is_users_hook(hook: Any) -> bool:
    libraries = ("torch.", "transformers.", "accelerate.", "peft.", "hf_parallel.")
    hook = getattr(hook, "func", getattr(hook, "hook", hook))  # of a partial, and of torch's wrapper
    return not str(hook.__module__).startswith(libraries)


def has_users_hook(module: nn.Module) -> bool:
    """In the forward pass."""
    return any(map(is_users_hook, (*module._forward_pre_hooks.values(), *module._forward_hooks.values())))
