"""Collectives that autograd and `torch.compile` can pass through.

A tensor that is the same on every rank carries its whole gradient on every rank. These keep that rule. Like Megatron's,
they add 16-bit activations in 16 bits. They run in every block, so they call the process group itself: the functions
of `torch.distributed` would first check what cannot be wrong here.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import _functional_collectives as traceable

from hf_parallel.distributed.mesh import Axis
from hf_parallel.utils.padding import pad
from hf_parallel.utils.torch_compat import ALL_GATHER, ALL_TO_ALL, REDUCE_SCATTER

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
    return _after(_group(axis).allreduce([tensor]), tensor)


def start_all_gather(tensor: Tensor, axis: Axis, dim: int) -> Handle:
    """The result is no view, so an autograd function may return it to be changed in place."""
    part, dim = tensor.contiguous(), dim % tensor.ndim
    if torch.compiler.is_compiling():
        parts = traceable.all_gather_tensor(part.view(-1), 0, _group(axis)).view(axis.size, *part.shape)
        return _done(parts.movedim(0, dim).flatten(dim, dim + 1).contiguous().detach())
    rows, *others = part.shape
    parts = part.new_empty(axis.size * rows, *others)
    work = getattr(axis.group, ALL_GATHER)(parts, part)

    def wait() -> Tensor:
        work.wait()
        if part.shape[:dim].numel() == 1:  # The parts are in order already.
            return parts.view(_resized(part, dim, axis.size * part.shape[dim])).detach()
        return torch.cat(parts.chunk(axis.size), dim)

    return wait


def start_reduce_scatter(tensor: Tensor, axis: Axis, dim: int) -> Handle:
    dim %= tensor.ndim
    shape = _resized(tensor, dim, tensor.shape[dim] // axis.size)
    if torch.compiler.is_compiling():
        parts = tensor.unflatten(dim, (axis.size, shape[dim])).movedim(dim, 0).contiguous()
        return _done(traceable.reduce_scatter_tensor(parts.view(-1), "sum", 0, _group(axis)).view(shape))
    if tensor.shape[:dim].numel() == 1:
        parts = tensor.reshape(axis.size * shape[0], *shape[1:])
    else:
        parts = torch.cat(tensor.chunk(axis.size, dim))
    mine = tensor.new_empty(shape)
    return _after(getattr(axis.group, REDUCE_SCATTER)(mine, parts.contiguous()), mine)


def start_passing_on(tensor: Tensor, axis: Axis) -> Handle:
    """To the next rank of a ring. Gives the tensor of the rank before.

    As an all-to-all this is one call, from which NCCL makes the same send and receive as from a batch of two.
    """
    sent, received, arriving = [0] * axis.size, [0] * axis.size, tensor.new_empty(tensor.shape)
    sent[(axis.rank + 1) % axis.size] = received[axis.rank - 1] = tensor.shape[0]
    return _after(getattr(axis.group, ALL_TO_ALL)(arriving, tensor.contiguous(), received, sent), arriving)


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


def _resized(tensor: Tensor, dim: int, size: int) -> list[int]:
    shape = list(tensor.shape)
    shape[dim] = size
    return shape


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
        return _OPERATIONS[forward[0]](tensor, axis, *forward[1:])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        refuse_second_order()
        name, *arguments = ctx.operation
        return _OPERATIONS[name](gradient, ctx.axis, *arguments), None, None, None


def _paired(tensor: Tensor, axis: Axis, forward: tuple[Any, ...], backward: tuple[Any, ...]) -> Tensor:
    return tensor if axis.size == 1 else _Paired.apply(tensor, axis, forward, backward)


def _identity(tensor: Tensor, axis: Axis) -> Tensor:
    return tensor.view_as(tensor)


def _all_reduce(tensor: Tensor, axis: Axis) -> Tensor:
    return start_all_reduce_(tensor.clone(memory_format=torch.contiguous_format), axis)()


def _take(tensor: Tensor, axis: Axis, dim: int, sizes: Sequence[int]) -> Tensor:
    return tensor.split(list(sizes), dim)[axis.rank].clone(memory_format=torch.contiguous_format)


def _all_gather(tensor: Tensor, axis: Axis, dim: int, sizes: Sequence[int] = ()) -> Tensor:
    if all(size == sizes[0] for size in sizes):
        return start_all_gather(tensor, axis, dim)()
    parts = start_all_gather(pad(tensor, dim, max(sizes)), axis, dim)().chunk(axis.size, dim)
    return torch.cat([part.narrow(dim, 0, size) for part, size in zip(parts, sizes, strict=True)], dim)


def _reduce_scatter(tensor: Tensor, axis: Axis, dim: int) -> Tensor:
    return start_reduce_scatter(tensor, axis, dim)()


def _all_to_all(values: Tensor, axis: Axis, sent: list[int], received: list[int]) -> Tensor:
    if torch.compiler.is_compiling():
        return traceable.all_to_all_single(values.contiguous(), received, sent, _group(axis))
    arrived = values.new_empty(sum(received))
    getattr(axis.group, ALL_TO_ALL)(arrived, values.contiguous(), received, sent).wait()
    return arrived


_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "identity": _identity,
    "all_reduce": _all_reduce,
    "take": _take,
    "all_gather": _all_gather,
    "reduce_scatter": _reduce_scatter,
    "all_to_all": _all_to_all,
}
