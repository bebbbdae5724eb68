"""Logits that are computed only if someone looks at them.

The head returns a `LazyLogits`, and the model's own `forward` goes on with it. Scaling, capping, reshaping and
shifting are noted down, and `cross_entropy` runs in chunks. Any other use computes the real tensor.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hf_parallel.ops.cross_entropy import Logits
from hf_parallel.utils.pytree import map_tensors
from hf_parallel.utils.torch_function import METADATA, function_name

_ELEMENTWISE = {"float", "contiguous", "tanh", "mul", "__rmul__", "div", "to"}
_RESHAPES = {"view", "reshape", "flatten"}


class LazyLogits(Tensor):
    _recipe: Logits
    _real: Callable[[], Tensor]
    _sources: tuple[Tensor, ...]
    _looked_at: list[bool]  # shared by all that derive from one head, as the real tensor may be changed in place

    @classmethod
    def of(cls, recipe: Logits) -> Tensor:
        bias = recipe.weight.new_zeros(()) if recipe.bias is None else recipe.bias
        # Aliases, so that `_Shell` finds the gradient through the head alone, even if its weight is tied.
        hidden, weight, bias = (source.view_as(source) for source in (recipe.hidden, recipe.weight, bias))
        recipe = replace(recipe, hidden=hidden, weight=weight, bias=None if recipe.bias is None else bias)
        return _lazy(recipe, recipe.dtype, recipe.compute, [], (hidden, weight, bias))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = function_name(func)
        if name in METADATA:
            with torch.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if args and isinstance(first := args[0], LazyLogits) and not first._looked_at:
            result = first._without_computing(name, func, args[1:], kwargs)
            if result is not None:
                return result
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = map_tensors(computed, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _without_computing(self, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        if func is functional.cross_entropy:
            return self._cross_entropy(*args, **kwargs)
        recipe, real = self._recipe, self._real
        if not torch.is_grad_enabled() and self.requires_grad:
            return None

        def step(logits: Tensor) -> Tensor:
            return func(logits, *args, **kwargs)

        dtype = self.dtype
        if name in _ELEMENTWISE and not any(isinstance(value, Tensor) for value in (*args, *kwargs.values())):
            sample = step(torch.empty(1, dtype=dtype, device=self.device))
            if sample.device != self.device or not sample.is_floating_point():
                return None
            recipe, dtype = replace(recipe, steps=(*recipe.steps, step)), sample.dtype
        elif name == "add" and not kwargs and _is_fixed_bias(args[0], self):
            bias = args[0].flatten()[recipe.span.start : recipe.span.stop]
            recipe = replace(recipe, steps=(*recipe.steps, lambda logits: logits + bias))
            dtype = torch.promote_types(dtype, bias.dtype)
        elif name in _RESHAPES and (shape := step(torch.empty(self.shape, device="meta")).shape)[-1] == self.shape[-1]:
            recipe = replace(recipe, hidden=recipe.hidden.reshape(*shape[:-1], recipe.hidden.shape[-1]))
        elif name == "__getitem__" and _selects_tokens(args[0], self.ndim):
            recipe = replace(recipe, hidden=step(recipe.hidden))
        else:
            return None
        return _lazy(recipe, dtype, lambda: step(real()), self._looked_at, self._sources)

    def _cross_entropy(
        self, target: Tensor, *, ignore_index: int, reduction: str, label_smoothing: float, **rarer: Any
    ) -> Tensor | None:
        usual = label_smoothing == 0 and reduction != "none" and all(value is None for value in rarer.values())
        if not usual or self.ndim != 2 or target.shape != self.shape[:1]:
            return None
        loss = self._recipe.summed_cross_entropy(target, ignore_index)
        return loss if reduction == "sum" else loss / (target != ignore_index).sum().clamp(min=1)


def computed(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, LazyLogits):
        return tensor
    tensor._looked_at[:] = [True]
    return tensor._real()


def _lazy(
    recipe: Logits,
    dtype: torch.dtype,
    compute: Callable[[], Tensor],
    looked_at: list[bool],
    sources: tuple[Tensor, ...],
) -> Tensor:
    with_gradient = torch.is_grad_enabled()

    @cache
    def real() -> Tensor:
        with torch.set_grad_enabled(with_gradient), torch.autocast(recipe.hidden.device.type, enabled=False):
            return compute()

    logits = _Shell.apply(recipe.shape, dtype, real, *sources)
    logits._recipe, logits._real, logits._looked_at, logits._sources = recipe, real, looked_at, sources
    return logits


class _Shell(torch.autograd.Function):
    """A custom autograd function gets lazy logits without our hearing of it. Its gradient comes back here."""

    @staticmethod
    def forward(
        ctx: Any, shape: torch.Size, dtype: torch.dtype, real: Callable[[], Tensor], *sources: Tensor
    ) -> Tensor:
        ctx.real, ctx.sources = real, sources
        return Tensor._make_wrapper_subclass(LazyLogits, shape, dtype=dtype, device=sources[0].device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        with_graph, wanted = torch.is_grad_enabled(), [source for source in ctx.sources if source.requires_grad]
        found = iter(torch.autograd.grad(ctx.real(), wanted, gradient, retain_graph=True, create_graph=with_graph))
        return None, None, None, *(next(found) if source.requires_grad else None for source in ctx.sources)


def _is_fixed_bias(value: object, logits: Tensor) -> bool:
    if type(value) is not Tensor or value.requires_grad or not 0 < value.ndim <= logits.ndim:
        return False
    return value.numel() == value.shape[-1] == logits.shape[-1]


def _selects_tokens(index: Any, ndim: int) -> bool:
    """Whether `index` leaves the vocabulary, the last dimension, as it is."""
    parts = index if isinstance(index, tuple) else (index,)
    if len(parts) > 1 and isinstance(parts[-1], slice) and parts[-1] == slice(None):
        return True
    return (
        not any(part is Ellipsis for part in parts) and sum(max(getattr(part, "ndim", 1), 1) for part in parts) < ndim
    )
