"""Changing an object for a while, and running code around a module's own `forward`."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from hf_parallel.utils.pytree import map_input, map_output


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
    """Not by `eval()`, which would also swap Hub kernels for ones that have no backward pass."""
    modes = {module: module.training for module in model.modules()}
    for module in modes:
        module.training = False
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def around_forward(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    """Make `module.forward(...)` call `wrapper(forward, ...)`, and keep the signature that the Trainer inspects.

    Wrappers nest, the latest outermost. All of them run inside the module's hooks, and so inside FSDP's.
    """
    module.forward = functools.update_wrapper(functools.partial(wrapper, module.forward), module.forward)


def replace_own_forward(module: nn.Module, replacement: Callable[[Any], Any]) -> None:
    """Put `replacement(forward)` in place of the module's own `forward`, inside all that `around_forward` has added."""
    wrappers = []
    forward: Any = module.forward
    while isinstance(forward, functools.partial) and forward.args[-1:] == (getattr(forward, "__wrapped__", None),):
        *bound, inner = forward.args  # A partial of a partial is flattened.
        wrappers.append(functools.partial(forward.func, *bound, **forward.keywords))
        forward = inner
    module.forward = replacement(forward)
    for wrapper in reversed(wrappers):
        around_forward(module, wrapper)


def around_own_forward(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    """Like `around_forward`, but inside the wrappers that are there."""
    replace_own_forward(module, lambda forward: functools.update_wrapper(functools.partial(wrapper, forward), forward))


def layers_of(function: Any) -> Iterator[Any]:
    """A function, and all that it says it wraps."""
    while function is not None:
        yield function
        function = getattr(function, "__wrapped__", None)


def packages_behind(function: Any) -> set[str]:
    """Whose code a function and its decorators are. `__module__` would not tell, as `functools.wraps` copies it."""
    packages = set()
    for layer in layers_of(function):
        while isinstance(layer, functools.partial | MethodType):
            layer = layer.__func__ if isinstance(layer, MethodType) else layer.func
        name = layer.__globals__.get("__name__", "") if isinstance(layer, FunctionType) else type(layer).__module__
        packages.add(name.partition(".")[0])
    return packages


def on_input(module: nn.Module, function: Callable[[Tensor], Tensor]) -> None:
    def with_new_input(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = map_input(function, args, kwargs)
        return forward(*args, **kwargs)

    around_forward(module, with_new_input)


def on_output(module: nn.Module, function: Callable[[Tensor], Tensor]) -> None:
    around_forward(module, lambda forward, /, *args, **kwargs: map_output(function, forward(*args, **kwargs)))
