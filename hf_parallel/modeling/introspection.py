"""Small ways to look at a module, and to run code around its own `forward`."""

import functools
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils import _pytree
from transformers import PreTrainedModel
from transformers.utils import output_capturing

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

# What a tensor subclass can answer without having its values.
METADATA = {"shape", "dtype", "device", "ndim", "requires_grad", "is_cuda", "size", "dim", "numel", "is_floating_point"}


def function_name(func: Any) -> str:
    """The name of the function, method or property that `__torch_function__` was called for."""
    return func.__self__.__name__ if func.__name__ in ("__get__", "__set__") else func.__name__


def changes_in_place(func: Any) -> bool:
    name = function_name(func)
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


@contextmanager
def temporarily(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def refuse_second_order() -> None:
    """For a backward function that autograd cannot follow in its turn."""
    if torch.is_grad_enabled():
        raise ValueError(
            "create_graph=True cannot pass through split layers, ring attention or the chunked loss. Use "
            "dp_replicate_size, and compute the loss from `outputs.logits.clone()`."
        )


def around_forward(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    """Make `module.forward(...)` call `wrapper(forward, ...)`, and keep the signature that the Trainer inspects.

    Wrappers nest, the latest outermost. All of them run inside the module's hooks, and so inside FSDP's.
    """
    module.forward = functools.update_wrapper(functools.partial(wrapper, module.forward), module.forward)


def replace_own_forward(module: nn.Module, replacement: Callable[[Any], Any]) -> None:
    """Put `replacement(forward)` in place of the module's own `forward`, inside all that `around_forward` has added."""
    wrappers = []
    forward: Any = module.forward
    while isinstance(forward, functools.partial) and forward.args == (getattr(forward, "__wrapped__", None),):
        wrappers.append(forward.func)
        (forward,) = forward.args
    module.forward = replacement(forward)
    for wrapper in reversed(wrappers):
        around_forward(module, wrapper)


def map_instances(kind: type, function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` to each `kind` in nested tuples, lists, dicts and model outputs."""
    return _pytree.tree_map_only(kind, function, tree, is_leaf=lambda node: isinstance(node, kind))


def instances_in(kind: type, tree: Any) -> list[Any]:
    leaves = _pytree.tree_leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [leaf for leaf in leaves if isinstance(leaf, kind)]


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    return _pytree.tree_map_only(Tensor, function, tree)


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in _pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def checksum(tree: Any) -> int:
    """Of the shapes and values of all tensors."""
    total = 0
    for tensor in tensors_in(tree):
        values = tensor.detach().cpu().flatten().clone().view(torch.uint8)
        total = zlib.crc32(values.numpy().data, total + sum(tensor.shape))
    return total


def register_tensor_holder(dataclass: Any, field: str) -> None:
    """Let `map_tensors` reach the tensor in one field of a dataclass."""
    _pytree.register_pytree_node(
        dataclass,
        lambda holder: ([getattr(holder, field)], holder),
        lambda tensors, holder: replace(holder, **{field: next(iter(tensors))}),
    )


def map_input(function: Callable[[Tensor], Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """Apply `function` to the hidden states among a layer's arguments."""
    if args:
        return (function(args[0]), *args[1:]), kwargs
    name = "hidden_states" if "hidden_states" in kwargs else next(iter(kwargs))
    return args, {**kwargs, name: function(kwargs[name])}


def map_output(function: Callable[[Tensor], Tensor], output: Any) -> Any:
    """Apply `function` to the hidden states that a layer returned, alone or first in a tuple."""
    return (function(output[0]), *output[1:]) if isinstance(output, tuple) else function(output)


def on_input(module: nn.Module, function: Callable[[Tensor], Tensor]) -> None:
    def with_new_input(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = map_input(function, args, kwargs)
        return forward(*args, **kwargs)

    around_forward(module, with_new_input)


def on_output(module: nn.Module, function: Callable[[Tensor], Tensor]) -> None:
    around_forward(module, lambda forward, /, *args, **kwargs: map_output(function, forward(*args, **kwargs)))


def parameter_slots(module: nn.Module) -> Iterator[tuple[nn.Module, str, nn.Parameter]]:
    """Every place below `module` that refers to a parameter. A tied parameter has several."""
    for owner in module.modules():
        for name, parameter in list(owner.named_parameters(recurse=False, remove_duplicate=False)):
            yield owner, name, parameter


def without_adapters(model: Any) -> Any:
    """The Transformers model inside a PEFT wrapper."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def embedding_of(model: Any, which: Literal["input", "output"]) -> nn.Module | None:
    """The model's input embedding or its language-model head, if it has one."""
    try:
        return getattr(model, f"get_{which}_embeddings")()
    except (AttributeError, NotImplementedError):
        return None


def stacks_of(module: nn.Module) -> list[nn.ModuleList]:
    """The outermost lists of blocks: of modules that have layers with weights."""
    if isinstance(module, nn.ModuleList) and len(module) and all(map(_is_block, module)):
        return [module]
    return list(dict.fromkeys(stack for child in module.children() for stack in stacks_of(child)))


def _is_block(module: nn.Module) -> bool:
    has_weights = any(next(layer.parameters(), None) is not None for layer in module.children())
    return has_weights and not isinstance(module, nn.ModuleList | nn.ModuleDict)


def body_of(model: nn.Module, blocks: nn.ModuleList) -> Any:
    """The innermost Transformers model that holds `blocks`, if there is one."""
    bodies = [part for part in model.modules() if isinstance(part, PreTrainedModel) and blocks in part.modules()]
    return bodies[-1] if bodies else None


def has_tower(model: Any) -> bool:
    """Whether it is a language model that is also given images or audio."""
    config = getattr(model, "config", None)
    return hasattr(config, "text_config") and (hasattr(config, "vision_config") or hasattr(config, "audio_config"))


def is_stock(module: nn.Module) -> bool:
    """Whether the module itself, whatever it holds, is as torch, Transformers or PEFT made it."""
    return "forward" not in vars(module) and type(module).__module__.startswith(("torch.", "transformers.", "peft."))


def has_users_hook(module: nn.Module) -> bool:
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    libraries = ("torch.", "transformers.", "accelerate.", "peft.", "hf_parallel.")
    return any(not str(getattr(hook, "func", hook).__module__).startswith(libraries) for hook in hooks)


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
