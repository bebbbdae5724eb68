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
from hf_parallel.utils import torch_compat
from hf_parallel.utils.padding import pad

Operation = Callable[[Tensor], Tensor]


def all_reduce_grad(tensor: Tensor, axis: Axis) -> Tensor:
    """Hand a common tensor to work that differs on each rank: the gradients are summed."""
    return _paired(tensor, axis, _identity, partial(_all_reduce, axis=axis))


def all_reduce(tensor: Tensor, axis: Axis) -> Tensor:
    """The sum of every rank's tensor."""
    return _paired(tensor, axis, partial(_all_reduce, axis=axis), _identity)


def take_shard(tensor: Tensor, axis: Axis, dim: int, sizes: Sequence[int]) -> Tensor:
    """This rank's part of a common tensor."""
    return _paired(tensor, axis, partial(_take_shard, axis, dim, sizes), partial(_all_gather, axis, dim, sizes))


def all_gather(tensor: Tensor, axis: Axis, dim: int, sizes: Sequence[int]) -> Tensor:
    """Every rank's part, joined into a common tensor."""
    return _paired(tensor, axis, partial(_all_gather, axis, dim, sizes), partial(_take_shard, axis, dim, sizes))


def all_gather_scatter_grad(tensor: Tensor, axis: Axis, dim: int) -> Tensor:
    """`all_reduce_grad(all_gather(...))` of equal parts, with a reduce-scatter for a backward pass."""
    sizes = [tensor.shape[dim]] * axis.size
    return _paired(tensor, axis, partial(_all_gather, axis, dim, sizes), partial(_reduce_scatter, axis, dim))


def reduce_scatter(tensor: Tensor, axis: Axis, dim: int) -> Tensor:
    """`take_shard(all_reduce(...))` into equal parts, as one reduce-scatter."""
    sizes = [tensor.shape[dim] // axis.size] * axis.size
    return _paired(tensor, axis, partial(_reduce_scatter, axis, dim), partial(_all_gather, axis, dim, sizes))


def all_to_all(values: Tensor, axis: Axis, sent: list[int], received: list[int]) -> Tensor:
    """All-to-all on a flat tensor, with the number of values that go to each rank and that come from each."""
    return _paired(values, axis, partial(_all_to_all, axis, sent, received), partial(_all_to_all, axis, received, sent))


def refuse_second_order() -> None:
    """For a backward function that autograd cannot follow in its turn."""
    if torch.is_grad_enabled():
        raise ValueError(
            "create_graph=True cannot pass through split layers, ring attention or the chunked loss. Use "
            "dp_replicate_size, and compute the loss from `outputs.logits.clone()`."
        )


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


def _all_reduce(tensor: Tensor, axis: Axis) -> Tensor:
    return axis.all_reduce_(tensor.clone(memory_format=torch.contiguous_format))


def _take_shard(axis: Axis, dim: int, sizes: Sequence[int], tensor: Tensor) -> Tensor:
    return tensor.split(list(sizes), dim)[axis.rank].clone(memory_format=torch.contiguous_format)


def _all_gather(axis: Axis, dim: int, sizes: Sequence[int], tensor: Tensor) -> Tensor:
    parts = axis.all_gather(pad(tensor, dim, max(sizes)))
    return torch.cat([part.narrow(dim, 0, size) for part, size in zip(parts, sizes, strict=True)], dim)


def _reduce_scatter(axis: Axis, dim: int, tensor: Tensor) -> Tensor:
    parts = axis.widened(torch.stack(tensor.chunk(axis.size, dim)))
    mine = parts.new_empty(parts.shape[1:])
    torch_compat.reduce_scatter_single(mine.view(-1), parts.view(-1), axis.group)
    return mine.to(tensor.dtype)


def _all_to_all(axis: Axis, sent: list[int], received: list[int], values: Tensor) -> Tensor:
    arrived = values.new_empty(sum(received))
    dist.all_to_all_single(arrived, values.contiguous(), received, sent, group=axis.group)
    return arrived
