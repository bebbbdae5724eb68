"""Putting our wrappers back around a `forward` that someone else has replaced.

With Hub kernels, `train()` and `eval()` set or delete each layer's `forward`. Liger does so when training starts.
"""

import functools
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from hf_parallel.utils.patching import around_forward, layers_of

_DEPTH = 6  # of references through which one function is taken to call another


@dataclass(frozen=True)
class _Seen:
    forward: Any  # of the instance
    of_class: Any
    wrappers: list[functools.partial[Any]]  # of `around_forward`, the outermost first


class WrapperKeeper:
    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._modules = list(dict.fromkeys(modules))
        self.note()

    def note(self) -> None:
        """Take the wrappers that are there now as the ones to keep."""
        self._seen = {module: seen for module in self._modules if (seen := _look_at(module)).wrappers}

    def restore(self) -> None:
        for module, seen in self._seen.items():
            if vars(module).get("forward") is not seen.forward or type(module).forward is not seen.of_class:
                _restore(module, seen)
                self._seen[module] = _look_at(module)

    def restore_after(self, module: nn.Module, *names: str) -> None:
        """After each call of these methods, from now on."""
        for name in names:
            if method := getattr(module, name, None):
                setattr(module, name, functools.update_wrapper(functools.partial(self._call, method), method))

    def _call(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        self.restore()
        return result


def _look_at(module: nn.Module) -> _Seen:
    forward = vars(module).get("forward")
    return _Seen(forward, type(module).forward, list(filter(_is_wrapper, layers_of(forward))))


def _is_wrapper(layer: Any) -> bool:
    # `partial` flattens a wrapper that is one itself, so `forward` may not be the only argument.
    return isinstance(layer, functools.partial) and layer.args[-1:] == (getattr(layer, "__wrapped__", None),)


def _restore(module: nn.Module, seen: _Seen) -> None:
    now, outermost = _look_at(module), seen.wrappers[0]
    is_there = any(wrapper.func == outermost.func for wrapper in now.wrappers)
    if not (is_there or _may_call(now.forward, outermost, module, _DEPTH)):
        for wrapper in reversed(seen.wrappers):
            around_forward(module, functools.partial(wrapper.func, *wrapper.args[:-1], **wrapper.keywords))
        return
    innermost: Any = (now.wrappers if is_there else seen.wrappers)[-1]
    if now.of_class is not seen.of_class and getattr(innermost.__wrapped__, "__func__", None) is seen.of_class:
        # The class was patched. In place, since Accelerate's autocast may hold the wrappers by now.
        own = MethodType(now.of_class, module)
        state = {**vars(innermost), "__wrapped__": own}
        innermost.__setstate__((innermost.func, (*innermost.args[:-1], own), innermost.keywords, state))


def _may_call(function: Any, target: Any, module: nn.Module, depth: int) -> bool:
    """A patch that keeps the earlier `forward`, and calls it, must not get our wrappers a second time."""
    if function is target:
        return True
    if depth == 0 or not callable(function) or isinstance(function, nn.Module | type):
        return False
    held = [*getattr(function, "__dict__", {}).values(), getattr(function, "__func__", None)]
    if isinstance(function, functools.partial):
        held += [function.func, *function.args, *function.keywords.values()]
    elif isinstance(function, FunctionType):
        names = inspect.getclosurevars(function)
        held += [*names.nonlocals.values(), *names.globals.values(), *(function.__defaults__ or ())]
        held += [*(function.__kwdefaults__ or {}).values(), *map(vars(module).get, names.unbound - {"forward"})]
    return any(_may_call(each, target, module, depth - 1) for each in held)
