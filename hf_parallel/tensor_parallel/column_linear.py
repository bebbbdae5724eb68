"""The column-parallel layers that share an input, as one autograd node that overlaps communication and compute.

As in Megatron, the input's gradient is reduced while the weights' gradients are computed. Under sequence parallelism
only the input's shard is kept, and it is all-gathered again while the input's gradient is computed.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from hf_parallel.distributed.collectives import (
    refuse_second_order,
    start_all_gather,
    start_all_reduce_,
    start_reduce_scatter,
)
from hf_parallel.distributed.mesh import Axis
from hf_parallel.ops.factors import Recipe
from hf_parallel.ops.linear import GradAccumulator
from hf_parallel.ops.onednn import linear, outer_products, sum_of_products
from hf_parallel.utils.padding import pad
from hf_parallel.utils.precision import cast, narrowed


class Route(NamedTuple):
    axis: Axis
    splits_tokens: bool
    transposed: bool  # The weights are [inputs, outputs], as in GPT-2.
    accumulator: GradAccumulator | None  # if it takes the weights' gradients
    recipe: Recipe | None  # if the input is computed again, and not kept


def column_linears(
    layers: Sequence[Any],
    source: Tensor,
    gathered: Tensor | None,
    axis: Axis,
    accumulator: GradAccumulator,
    *,
    splits_tokens: bool,
) -> tuple[Tensor, ...]:
    """Each layer's output for all tokens. With `splits_tokens`, `source` is a shard, perhaps `gathered` already."""
    weights, biases = [layer.weight for layer in layers], [layer.bias for layer in layers]
    is_large = not torch.compiler.is_compiling() and accumulator.is_large(source, weights[0])
    takes = is_large and all(map(accumulator.takes, weights))
    recipe, kept = accumulator.recomputation.recipe_for(source) if takes else (None, ())
    route = Route(axis, splits_tokens, type(layers[0]) is Conv1D, accumulator if takes else None, recipe)
    whole = gathered.detach() if splits_tokens and gathered is not None else None
    return _Columns.apply(narrowed(source), whole, (route, kept), *weights, *biases)


class _Columns(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, whole: Tensor | None, options: tuple[Route, Any], *parameters: Any
    ) -> tuple[Tensor, ...]:
        (route, kept), count, dtype = options, len(parameters) // 2, inputs.dtype
        weights, biases = parameters[:count], parameters[count:]
        if whole is None:
            whole = start_all_gather(inputs, route.axis, -2)() if route.splits_tokens else inputs
        trains = any(weight.requires_grad for weight in weights)
        ctx.save_for_backward(*weights, *(kept if route.recipe else [inputs] if trains else []))
        ctx.route, ctx.shape, ctx.dtype = route, whole.shape, dtype
        ctx.padded_length = inputs.shape[-2] * route.axis.size if route.splits_tokens else 0
        ctx.weights = weights if route.accumulator else ()
        if route.recipe:
            route.recipe.users += 1
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)  # A layer that the model did not call gets no gradient.
        return tuple(
            linear(whole, cast(w.T if route.transposed else w, dtype), None if bias is None else cast(bias, dtype))
            for w, bias in zip(weights, biases, strict=True)
        )

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        route, shape, count, saved = ctx.route, ctx.shape, len(gradients), ctx.saved_tensors
        wants_inputs, _, _, *wants = ctx.needs_input_grad
        axis, weights, kept = route.axis, saved[:count], saved[count:]
        used = {number: _rows(gradient) for number, gradient in enumerate(gradients) if gradient is not None}
        results: list[Tensor | None] = [None] * (2 * count)
        if has_inputs := bool(kept or route.recipe):
            inputs = cast(route.recipe.compute(*kept) if route.recipe else kept[0], ctx.dtype)
            gathering = start_all_gather(inputs, axis, -2) if route.splits_tokens else None
        if wants_inputs:
            matrices = [cast(weights[n].T if route.transposed else weights[n], ctx.dtype) for n in used]
            to_inputs = sum_of_products(list(used.values()), matrices).view(*shape)
            if route.splits_tokens:
                reducing = start_reduce_scatter(pad(to_inputs, -2, ctx.padded_length), axis, -2)
            else:
                reducing = start_all_reduce_(to_inputs, axis)
        if has_inputs:
            inputs = gathering() if gathering else inputs
            rows = _rows(inputs if inputs.shape == shape else inputs.narrow(-2, 0, shape[-2]))
        for number, gradient in used.items():
            if wants[number]:
                factors = (rows, gradient) if route.transposed else (gradient, rows)
                results[number] = (
                    route.accumulator.add_product(ctx.weights[number], *factors)
                    if route.accumulator
                    else cast(outer_products(*factors), weights[number].dtype)
                )
            if wants[count + number]:
                results[count + number] = gradient.sum(0)
        return reducing() if wants_inputs else None, None, None, *results


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])
