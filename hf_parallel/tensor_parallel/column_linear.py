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
from hf_parallel.ops.linear import GradAccumulator
from hf_parallel.ops.onednn import linear, outer_products, sum_of_products
from hf_parallel.ops.recompute import Recipe
from hf_parallel.utils.padding import pad
from hf_parallel.utils.precision import cast, narrowed


class Route(NamedTuple):
    axis: Axis
    splits_tokens: bool
    transposed: bool  # The weights are [inputs, outputs], as in GPT-2.
    accumulator: GradAccumulator | None  # if it takes the weights' gradients
    recipe: Recipe | None  # if the input is not kept, but `kept`
    kept: tuple[Tensor, ...]


def column_linears(
    layers: Sequence[Any], source: Tensor, gathered: Tensor | None, axis: Axis, accumulator: GradAccumulator
) -> list[Tensor]:
    """Each layer's output for `source`. Under sequence parallelism that is a shard, and `gathered` has all tokens."""
    weights, biases, inputs = [layer.weight for layer in layers], [layer.bias for layer in layers], narrowed(source)
    takes = not torch.compiler.is_compiling() and all(map(accumulator.takes, weights))
    recipe, kept = accumulator.recomputation.recipe_for(source) if takes else (None, ())
    route = Route(axis, gathered is not None, type(layers[0]) is Conv1D, accumulator if takes else None, recipe, kept)
    outputs = _Columns.apply(inputs, None if gathered is None else gathered.detach(), route, *weights, *biases)
    shape = (inputs if gathered is None else gathered).shape[:-1]
    return [output.view(*shape, output.shape[-1]) for output in outputs]


class _Columns(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, gathered: Tensor | None, route: Route, *parameters: Any
    ) -> tuple[Tensor, ...]:
        whole, count = inputs if gathered is None else gathered, len(parameters) // 2
        rows, weights, biases = whole.reshape(-1, whole.shape[-1]), parameters[:count], parameters[count:]
        trains = any(weight.requires_grad for weight in weights)
        ctx.save_for_backward(*weights, *(route.kept if route.recipe else [inputs] if trains else []))
        ctx.route, ctx.shape = Route(*route[:-1], ()), whole.shape
        ctx.length = inputs.shape[-2] if route.splits_tokens else 0
        ctx.count, ctx.dtype, ctx.weights = count, inputs.dtype, weights if route.accumulator else ()
        if route.recipe:
            route.recipe.users += 1
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)  # A layer that the model did not call gets no gradient.
        return tuple(
            linear(
                rows, cast(w.T if route.transposed else w, rows.dtype), None if bias is None else bias.to(rows.dtype)
            )
            for w, bias in zip(weights, biases, strict=True)
        )

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        route, count, saved = ctx.route, ctx.count, ctx.saved_tensors
        wants_inputs, _, _, *wants = ctx.needs_input_grad
        axis, weights, kept = route.axis, saved[:count], saved[count:]
        used = [(number, gradient) for number, gradient in enumerate(gradients) if gradient is not None]
        results: list[Tensor | None] = [None] * (2 * count)
        if kept:
            inputs = cast(route.recipe.compute(*kept) if route.recipe else kept[0], ctx.dtype)
            gathering = start_all_gather(inputs, axis, -2) if route.splits_tokens else None
        if wants_inputs:
            matrices = [cast(weights[n].T if route.transposed else weights[n], ctx.dtype) for n, _ in used]
            to_inputs = sum_of_products([gradient for _, gradient in used], matrices).view(ctx.shape)
            if route.splits_tokens:
                reducing = start_reduce_scatter(pad(to_inputs, -2, ctx.length * axis.size), axis, -2)
            else:
                reducing = start_all_reduce_(to_inputs, axis)
        if kept:
            rows = (gathering()[..., : ctx.shape[-2], :] if gathering else inputs).reshape(-1, ctx.shape[-1])
        for number, gradient in used:
            if wants[number]:
                factors = (rows, gradient) if route.transposed else (gradient, rows)
                results[number] = (
                    route.accumulator.add_product(ctx.weights[number], *factors)
                    if route.accumulator
                    else outer_products(*factors).to(weights[number].dtype)
                )
            if wants[count + number]:
                results[count + number] = gradient.sum(0)
        return reducing() if wants_inputs else None, None, None, *results
