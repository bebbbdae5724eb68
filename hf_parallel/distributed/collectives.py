"""Collectives that autograd can pass through.

A tensor that is the same on every rank carries its whole gradient on every rank. These keep that rule.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hf_parallel.distributed.mesh import Axis
from hf_parallel.modeling.introspection import refuse_second_order
from hf_parallel.utils import torch_compat

Operation = Callable[[Tensor], Tensor]


def share(tensor: Tensor, axis: Axis) -> Tensor:
    """Hand a common tensor to work that differs on each rank: the gradients are summed."""
    return _paired(tensor, axis, _identity, partial(_sum, axis=axis))


def total(tensor: Tensor, axis: Axis) -> Tensor:
    """The sum of every rank's tensor."""
    return _paired(tensor, axis, partial(_sum, axis=axis), _identity)


def split(tensor: Tensor, axis: Axis, dim: int, sizes: Sequence[int]) -> Tensor:
    """This rank's part of a common tensor."""
    return _paired(tensor, axis, partial(_take, axis, dim, sizes), partial(_join, axis, dim, sizes))


def join(tensor: Tensor, axis: Axis, dim: int, sizes: Sequence[int]) -> Tensor:
    """Every rank's part, joined into a common tensor."""
    return _paired(tensor, axis, partial(_join, axis, dim, sizes), partial(_take, axis, dim, sizes))


def join_and_share(tensor: Tensor, axis: Axis, dim: int) -> Tensor:
    """`share(join(...))` of equal parts, with a reduce-scatter for a backward pass."""
    sizes = [tensor.shape[dim]] * axis.size
    return _paired(tensor, axis, partial(_join, axis, dim, sizes), partial(_sum_and_take, axis, dim))


def total_and_split(tensor: Tensor, axis: Axis, dim: int) -> Tensor:
    """`split(total(...))` into equal parts, as one reduce-scatter."""
    sizes = [tensor.shape[dim] // axis.size] * axis.size
    return _paired(tensor, axis, partial(_sum_and_take, axis, dim), partial(_join, axis, dim, sizes))


def trade(values: Tensor, axis: Axis, sent: list[int], received: list[int]) -> Tensor:
    """All-to-all on a flat tensor, with the number of values that go to each rank and that come from each."""
    return _paired(values, axis, partial(_trade, axis, sent, received), partial(_trade, axis, received, sent))


def pad(tensor: Tensor, dim: int, length: int, value: float = 0) -> Tensor:
    """Extend `tensor` at the end of `dim` to `length`."""
    shape = list(tensor.shape)
    shape[dim] = length - shape[dim]
    return torch.cat([tensor, tensor.new_full(shape, value)], dim) if shape[dim] else tensor


class _Paired(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, forward: Operation, backward: Operation) -> Tensor:
        ctx.operation = backward
        return forward(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        refuse_second_order()
        return ctx.operation(gradient), None, None


def _paired(tensor: Tensor, axis: Axis, forward: Operation, backward: Operation) -> Tensor:
    return tensor if axis.size == 1 else _Paired.apply(tensor, forward, backward)


def _identity(tensor: Tensor) -> Tensor:
    return tensor


def _sum(tensor: Tensor, axis: Axis) -> Tensor:
    return axis.sum_(tensor.clone(memory_format=torch.contiguous_format))


def _take(axis: Axis, dim: int, sizes: Sequence[int], tensor: Tensor) -> Tensor:
    return tensor.split(list(sizes), dim)[axis.rank].clone(memory_format=torch.contiguous_format)


def _join(axis: Axis, dim: int, sizes: Sequence[int], tensor: Tensor) -> Tensor:
    parts = axis.stack(pad(tensor, dim, max(sizes)))
    return torch.cat([part.narrow(dim, 0, size) for part, size in zip(parts, sizes, strict=True)], dim)


def _sum_and_take(axis: Axis, dim: int, tensor: Tensor) -> Tensor:
    parts = axis.widened(torch.stack(tensor.chunk(axis.size, dim)))
    mine = parts.new_empty(parts.shape[1:])
    torch_compat.reduce_scatter_single(mine.view(-1), parts.view(-1), axis.group)
    return mine.to(tensor.dtype)


def _trade(axis: Axis, sent: list[int], received: list[int], values: Tensor) -> Tensor:
    arrived = values.new_empty(sum(received))
    dist.all_to_all_single(arrived, values.contiguous(), received, sent, group=axis.group)
    return arrived
