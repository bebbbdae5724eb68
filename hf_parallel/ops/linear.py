"""Adding the gradient of a weight to the one that is there, inside the matrix product that computes it.

Autograd would make each micro-batch's gradient as a new tensor, and add that. Since we compute these products
ourselves, a zero-bubble schedule can also put them off until its rank would wait in the pipeline bubble.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from hf_parallel.ops.onednn import add_outer_products, linear, outer_products, prefers_onednn, times
from hf_parallel.ops.recompute import Recomputation
from hf_parallel.utils.patching import around_forward, temporarily
from hf_parallel.utils.precision import autocast_dtype, cast

Work = Callable[[], None]
# Our product costs the host a tenth of a millisecond more than torch's. Where a layer's input and weight have fewer
# bytes than this, the step waits for the host, and there is little memory to save.
LEAST_BYTES = {"cpu": 2**18, "accelerator": 2**23}


class GradAccumulator:
    """Outside `training()` every layer runs as it always did."""

    def __init__(self, model: nn.Module, least_bytes: int = 0) -> None:
        self.least_bytes = least_bytes
        self._is_training = False
        self._is_ours = False  # whether a backward pass is the step's, and not one that a loss runs for its own ends
        self._postponed: list[Work] | None = None
        self.postponed = Counter[Tensor]()  # the products that each weight's gradient still lacks
        self.on_added: Work = lambda: None  # called after each of those
        self.after_forward: Work = lambda: None
        self.recomputation = Recomputation(least_bytes // 8)  # Most of a layer's bytes may be its weight's.
        self.layers = {layer for layer in model.modules() if is_product(layer) and "forward" not in vars(layer)}
        for layer in model.modules():
            if layer in self.layers:
                around_forward(layer, partial(self._linear, layer))
            elif type(layer) is nn.Embedding and "forward" not in vars(layer):
                around_forward(layer, partial(self._embedding, layer))

    @contextmanager
    def training(self) -> Iterator[None]:
        """Around the passes of a step."""
        with (
            temporarily(self, "_is_training", True),
            temporarily(self, "_is_ours", True),
            temporarily(self.recomputation, "drops_factors", True),
        ):
            yield
        self.recomputation.forget()  # what the last activation checkpoint has left

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        with temporarily(self, "_is_ours", False):
            yield
        self.after_forward()

    @contextmanager
    def postponing(self) -> Iterator[list[Work]]:
        """Gives the products that a backward pass in the body has left to do."""
        work: list[Work] = []
        with temporarily(self, "_postponed", work):
            yield work

    def is_large(self, inputs: Tensor, weight: Tensor) -> bool:
        return inputs.numel() * inputs.itemsize + weight.nbytes >= self.least_bytes  # Its size may be symbolic.

    def takes(self, weight: Tensor, *, frozen_too: bool = False) -> bool:
        """A hook on a weight expects to see its gradient pass."""
        return (
            self._is_training
            and torch.is_grad_enabled()
            and type(weight) is nn.Parameter
            and (weight.requires_grad or frozen_too)
            and weight.dtype in (torch.float32, torch.bfloat16, torch.float16)
            and not (weight._backward_hooks or weight._post_accumulate_grad_hooks)
        )

    def add_product(self, weight: Tensor, left: Tensor, right: Tensor) -> Tensor | None:
        """Add `left.T @ right` to the weight's gradient. Returns what a backward function must still give autograd."""
        if not self._is_ours or torch.is_grad_enabled():
            return outer_products(left, right).to(weight.dtype)
        if self._postponed is None:
            _add_product(weight, left, right)
        else:
            self.postponed[weight] += 1
            self._postponed.append(partial(self._add_postponed, weight, left.detach(), right.detach()))
        return None

    def add(self, weight: Tensor, gradient: Tensor) -> Tensor | None:
        """The same for a gradient that is computed already, and that the caller gives away."""
        if not self._is_ours or not weight.is_contiguous():
            return gradient
        weight.grad = gradient.to(weight.dtype) if weight.grad is None else weight.grad.add_(gradient)
        return None

    def add_rows(self, weight: Tensor, ids: Tensor, rows: Tensor) -> Tensor | None:
        if not self._is_ours:
            return torch.zeros_like(weight).index_add(0, ids, rows)
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        weight.grad.index_add_(0, ids, rows)
        return None

    @torch.no_grad()
    def _add_postponed(self, weight: Tensor, left: Tensor, right: Tensor) -> None:
        _add_product(weight, left, right)
        self.postponed[weight] -= 1
        self.on_added()

    def _linear(self, layer: Any, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        if torch.compiler.is_compiling() or not _is_plain(args, kwargs):
            return forward(*args, **kwargs)
        (inputs,), weight = args, layer.weight
        if type(weight) is not nn.Parameter or not self.is_large(inputs, weight):
            return forward(inputs)
        dtype, bias = autocast_dtype(inputs), layer.bias
        frozen_too = not weight.requires_grad and (dtype or prefers_onednn(weight))
        if not self.takes(weight, frozen_too=bool(frozen_too)):
            return forward(inputs)
        recipe, sources = self.recomputation.recipe_for(inputs) if weight.requires_grad else (None, ())
        if dtype:
            inputs, bias = inputs.to(dtype), None if bias is None else bias.to(dtype)
        elif inputs.dtype != weight.dtype:
            return forward(inputs)  # for its error
        return _Product.apply(inputs, weight, bias, (type(layer) is Conv1D, self, recipe, sources))

    def _embedding(self, layer: Any, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        weight = layer.weight
        # Rows are added one by one. That would round 16-bit sums too often, and on a GPU come in no fixed order.
        is_exact = weight.dtype == torch.float32 and weight.is_cpu
        is_usual = not (layer.max_norm or layer.scale_grad_by_freq or layer.sparse) and _is_plain(args, kwargs)
        if torch.compiler.is_compiling() or not (is_exact and is_usual and self.takes(weight)):
            return forward(*args, **kwargs)
        return _Lookup.apply(args[0], weight, layer.padding_idx, self)


def is_product(layer: nn.Module) -> bool:
    """Whether it is a layer whose matrix product an `GradAccumulator` takes over."""
    return type(layer) in (nn.Linear, Conv1D)


def _is_plain(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return len(args) == 1 and not kwargs and type(args[0]) is Tensor and args[0].numel() > 0


def _add_product(weight: Tensor, left: Tensor, right: Tensor) -> None:
    if weight.grad is None and weight.is_contiguous():
        weight.grad = cast(outer_products(left, right), weight.dtype)
    elif weight.grad is None:  # Optimizers want a gradient to be laid out like its weight.
        weight.grad = torch.empty_like(weight).copy_(outer_products(left, right))
    else:
        add_outer_products(weight.grad, left, right)


class _Product(torch.autograd.Function):
    """Keeps no 16-bit copy of the weight, and no inputs that a `recipe` can give again from its `sources`."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, options: tuple[Any, ...]) -> Tensor:
        transposed, accumulator, recipe, sources = options
        ctx.save_for_backward(weight, *sources if recipe else [inputs] * weight.requires_grad)
        ctx.options = weight, transposed, accumulator, recipe
        if recipe:
            recipe.users += 1
        return linear(inputs, cast(weight.T if transposed else weight, inputs.dtype), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (weight, *kept), (parameter, transposed, accumulator, recipe) = ctx.saved_tensors, ctx.options
        wants_inputs, wants_weight, wants_bias, _ = ctx.needs_input_grad
        rows, to_inputs, to_weight = gradient.reshape(-1, gradient.shape[-1]), None, None
        if wants_inputs:
            to_inputs = times(rows, cast(weight.T if transposed else weight, rows.dtype)).view(*gradient.shape[:-1], -1)
        if wants_weight:
            inputs = cast(recipe.compute(*kept) if recipe else kept[0], rows.dtype).reshape(rows.shape[0], -1)
            to_weight = accumulator.add_product(parameter, *((inputs, rows) if transposed else (rows, inputs)))
        return to_inputs, to_weight, rows.sum(0) if wants_bias else None, None


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding: int | None, accumulator: GradAccumulator) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.parameter, ctx.padding, ctx.accumulator = weight, padding, accumulator
        return functional.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, ids, rows = ctx.parameter, ctx.saved_tensors[0].flatten(), gradient.reshape(-1, gradient.shape[-1])
        if ctx.padding is not None:
            rows = rows.masked_fill(ids[:, None] == ctx.padding, 0)
        return None, ctx.accumulator.add_rows(weight, ids, rows), None, None
