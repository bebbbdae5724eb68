"""One matrix product for many experts, each on its own run of rows."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm

from hf_parallel.distributed.collectives import refuse_second_order
from hf_parallel.utils.padding import pad
from hf_parallel.utils.precision import autocast_dtype, cast

WORD = 16  # Grouped matrix products want rows of whole words of so many bytes.


def grouped_linear(rows: Tensor, weight: Tensor, ends: Tensor, *, is_transposed: bool) -> Tensor:
    """`weight` is [experts, out, in], or [experts, in, out] if it `is_transposed`. `ends` are those of the runs.

    Unlike torch's product, it follows autocast, and takes any width.
    """
    rows = cast(rows, autocast_dtype(rows) or weight.dtype)
    weight, unit = weight if is_transposed else weight.mT, WORD // rows.itemsize
    inputs, outputs = weight.shape[1:]
    for dim, size in ((1, inputs), (2, outputs)):
        weight = pad(weight, dim, size + -size % unit)
    product = _GroupedProduct.apply(pad(rows, 1, weight.shape[1]).contiguous(), weight, ends)
    return product if product.shape[1] == outputs else product[:, :outputs]


class _GroupedProduct(torch.autograd.Function):
    """Keeps no 16-bit copy of the weight."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        ctx.save_for_backward(rows if weight.requires_grad else None, weight, ends)
        return _times(rows, weight, ends)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        (rows, weight, ends), gradient = ctx.saved_tensors, gradient.contiguous()
        to_rows = _times(gradient, weight.mT, ends) if ctx.needs_input_grad[0] else None
        return to_rows, _outer_products(rows, gradient, ends, weight) if ctx.needs_input_grad[1] else None, None


def _times(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    if not len(rows):
        return rows.new_empty(0, weight.shape[2])
    return grouped_mm(rows, cast(weight, rows.dtype), offs=ends)


def _outer_products(rows: Tensor, gradient: Tensor, ends: Tensor, weight: Tensor) -> Tensor:
    """Laid out like `weight`, so that autograd need not copy them."""
    if not len(rows):
        return torch.zeros_like(weight)
    if weight.is_contiguous():
        return cast(grouped_mm(rows.T, gradient, offs=ends), weight.dtype)
    return cast(grouped_mm(gradient.T, rows, offs=ends), weight.dtype).mT
