"""Collectives that autograd and `torch.compile` can pass through.

A tensor that is the same on every rank carries its whole gradient on every rank. These keep that rule. Like Megatron's,
they add 16-bit activations in 16 bits.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import _functional_collectives as traceable

from hf_parallel.distributed.mesh import Axis
from hf_parallel.utils import torch_compat
from hf_parallel.utils.padding import pad

Handle = Callable[[], Tensor]  # waits for a collective that was started, and gives its result


def all_reduce_grad(tensor: Tensor, axis: Axis) -> Tensor:
    """Hand a common tensor to work that differs on each rank: the gradients are all-reduced."""
    return _paired(tensor, axis, ("identity",), ("all_reduce",))


def all_reduce(tensor: Tensor, axis: Axis) -> Tensor:
    return _paired(tensor, axis, ("all_reduce",), ("identity",))


def take_shard(tensor: Tensor, axis: Axis, dim: int, sizes: Sequence[int]) -> Tensor:
    """This rank's part of a common tensor."""
    return _paired(tensor, axis, ("take", dim, tuple(sizes)), ("all_gather", dim, tuple(sizes)))


def all_gather(tensor: Tensor, axis: Axis, dim: int, sizes: Sequence[int]) -> Tensor:
    """Every rank's part, as one common tensor."""
    return _paired(tensor, axis, ("all_gather", dim, tuple(sizes)), ("take", dim, tuple(sizes)))


def all_gather_scatter_grad(tensor: Tensor, axis: Axis, dim: int) -> Tensor:
    """`all_reduce_grad(all_gather(...))` of equal parts, with a reduce-scatter for a backward pass."""
    return _paired(tensor, axis, ("all_gather", dim), ("reduce_scatter", dim))


def reduce_scatter(tensor: Tensor, axis: Axis, dim: int) -> Tensor:
    """Into equal parts."""
    return _paired(tensor, axis, ("reduce_scatter", dim), ("all_gather", dim))


def all_to_all(values: Tensor, axis: Axis, sent: list[int], received: list[int]) -> Tensor:
    """Of a flat tensor, with the number of values that go to each rank and that come from each."""
    return _paired(values, axis, ("all_to_all", sent, received), ("all_to_all", received, sent))


def start_all_reduce_(tensor: Tensor, axis: Axis) -> Handle:
    """The caller gives `tensor` away. The `start_*` functions are outside autograd."""
    if torch.compiler.is_compiling():
        return _done(traceable.all_reduce(tensor, "sum", _group(axis)))
    return _after(dist.all_reduce(tensor, group=axis.group, async_op=True), tensor)


def start_all_gather(tensor: Tensor, axis: Axis, dim: int) -> Handle:
    part, dim = tensor.contiguous().view(-1), dim % tensor.ndim
    if torch.compiler.is_compiling():
        handle = _done(traceable.all_gather_tensor(part, 0, _group(axis)))
    else:
        parts = part.new_empty(axis.size * len(part))
        handle = _after(torch_compat.all_gather_single(parts, part, axis.group, async_op=True), parts)
    return lambda: handle().view(axis.size, *tensor.shape).movedim(0, dim).flatten(dim, dim + 1)


def start_reduce_scatter(tensor: Tensor, axis: Axis, dim: int) -> Handle:
    parts = (
        tensor.unflatten(dim, (axis.size, tensor.shape[dim] // axis.size)).movedim(dim % tensor.ndim, 0).contiguous()
    )
    if torch.compiler.is_compiling():
        return _done(traceable.reduce_scatter_tensor(parts.view(-1), "sum", 0, _group(axis)).view(parts.shape[1:]))
    mine = parts.new_empty(parts.shape[1:])
    return _after(torch_compat.reduce_scatter_single(mine.view(-1), parts.view(-1), axis.group, async_op=True), mine)


def refuse_second_order() -> None:
    """For a backward function that autograd cannot follow in its turn."""
    if torch.is_grad_enabled():
        raise ValueError(
            "create_graph=True cannot pass through split layers, ring attention or the chunked loss. Use "
            "dp_replicate_size, and compute the loss from `outputs.logits.clone()`."
        )


def _group(axis: Axis) -> dist.ProcessGroup:
    assert axis.group is not None
    return axis.group


def _done(result: Tensor) -> Handle:
    return lambda: result


def _after(work: Any, result: Tensor) -> Handle:
    def wait() -> Tensor:
        work.wait()
        return result

    return wait


class _Paired(torch.autograd.Function):
    """An operation is its name and its arguments, which Dynamo can keep for the backward pass."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, axis: Axis, forward: tuple[Any, ...], backward: tuple[Any, ...]) -> Tensor:
        ctx.axis, ctx.operation = axis, backward
        return _run(tensor, axis, *forward)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        refuse_second_order()
        return _run(gradient, ctx.axis, *ctx.operation), None, None, None


def _paired(tensor: Tensor, axis: Axis, forward: tuple[Any, ...], backward: tuple[Any, ...]) -> Tensor:
    return tensor if axis.size == 1 else _Paired.apply(tensor, axis, forward, backward)


def _run(tensor: Tensor, axis: Axis, name: str, *arguments: Any) -> Tensor:
    return tensor.view_as(tensor) if name == "identity" else _OPERATIONS[name](tensor, axis, *arguments)


def _all_reduce(tensor: Tensor, axis: Axis) -> Tensor:
    return start_all_reduce_(tensor.clone(memory_format=torch.contiguous_format), axis)()


def _take(tensor: Tensor, axis: Axis, dim: int, sizes: Sequence[int]) -> Tensor:
    return tensor.split(list(sizes), dim)[axis.rank].clone(memory_format=torch.contiguous_format)


def _all_gather(tensor: Tensor, axis: Axis, dim: int, sizes: Sequence[int] = ()) -> Tensor:
    if all(size == sizes[0] for size in sizes):
        return start_all_gather(tensor, axis, dim)().contiguous().detach()  # No view: the model may change it in place.
    parts = start_all_gather(pad(tensor, dim, max(sizes)), axis, dim)().chunk(axis.size, dim)
    return torch.cat([part.narrow(dim, 0, size) for part, size in zip(parts, sizes, strict=True)], dim)


def _reduce_scatter(tensor: Tensor, axis: Axis, dim: int) -> Tensor:
    return start_reduce_scatter(tensor, axis, dim)()


def _all_to_all(values: Tensor, axis: Axis, sent: list[int], received: list[int]) -> Tensor:
    if torch.compiler.is_compiling():
        return traceable.all_to_all_single(values.contiguous(), received, sent, _group(axis))
    arrived = values.new_empty(sum(received))
    dist.all_to_all_single(arrived, values.contiguous(), received, sent, group=axis.group)
    return arrived


_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "all_reduce": _all_reduce,
    "take": _take,
    "all_gather": _all_gather,
    "reduce_scatter": _reduce_scatter,
    "all_to_all": _all_to_all,
}
