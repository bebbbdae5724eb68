"""One matrix product for many experts, each on its own run of rows."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm

from hf_parallel.distributed.collectives import refuse_second_order
from hf_parallel.utils.precision import autocast_dtype, cast

WORD = 16  # Grouped matrix products want rows of whole words of so many bytes.


class Runs(NamedTuple):
    """Of rows, one for each expert."""

    ends: Tensor  # on the device
    lengths: list[int]


def grouped_linear(rows: Tensor, weight: Tensor, runs: Runs, *, is_transposed: bool) -> Tensor:
    """`weight` is [experts, out, in], or [experts, in, out] if it `is_transposed`.

    Unlike torch's product, it follows autocast, takes any width, and never makes the host wait.
    """
    rows = cast(rows, autocast_dtype(rows) or weight.dtype).contiguous()
    return _GroupedProduct.apply(rows, weight if is_transposed else weight.mT, runs)


def has_grouped_kernel(rows: Tensor) -> bool:
    """Elsewhere torch would fetch the runs from the device, and then loop over them as we do."""
    return rows.is_cuda and rows.dtype == torch.bfloat16 and torch.cuda.get_device_capability(rows.device)[0] in (9, 10)


class _GroupedProduct(torch.autograd.Function):
    """Keeps no 16-bit copy of the weight."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, runs: Runs) -> Tensor:
        ctx.save_for_backward(rows if weight.requires_grad else None, weight)
        ctx.runs = runs
        return _times(rows, weight, runs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        (rows, weight), gradient, to_weight = ctx.saved_tensors, gradient.contiguous(), None
        to_rows = _times(gradient, weight.mT, ctx.runs) if ctx.needs_input_grad[0] else None
        if ctx.needs_input_grad[1]:  # It is laid out like the weight, so that autograd need not copy it.
            is_plain = weight.is_contiguous()
            to_weight = (
                _outer_products(rows, gradient, ctx.runs) if is_plain else _outer_products(gradient, rows, ctx.runs).mT
            )
        return to_rows, None if to_weight is None else cast(to_weight, weight.dtype), None


def _times(rows: Tensor, weight: Tensor, runs: Runs) -> Tensor:
    weight = cast(weight, rows.dtype)
    if _takes_kernel(rows, weight.shape[2]):
        return grouped_mm(rows, weight, offs=runs.ends)
    product = rows.new_empty(len(rows), weight.shape[2])
    for matrix, (mine, output) in zip(weight, _by_expert(runs, rows, product), strict=True):
        torch.mm(mine, matrix, out=output)
    return product


def _outer_products(left: Tensor, right: Tensor, runs: Runs) -> Tensor:
    if _takes_kernel(left, right.shape[1]):
        return grouped_mm(left.T, right, offs=runs.ends)
    products = left.new_empty(len(runs.lengths), left.shape[1], right.shape[1])
    for output, (of_left, of_right) in zip(products, _by_expert(runs, left, right), strict=True):
        torch.mm(of_left.T, of_right, out=output)
    return products


def _takes_kernel(rows: Tensor, outputs: int) -> bool:
    is_aligned = not any(width * rows.itemsize % WORD for width in (rows.shape[1], outputs))
    return len(rows) > 0 and is_aligned and has_grouped_kernel(rows)


def _by_expert(runs: Runs, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(tensor.split(runs.lengths) for tensor in tensors), strict=True)
