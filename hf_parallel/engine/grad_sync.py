"""Summing gradients over the ranks that computed parts of them, and their norm."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from hf_parallel.distributed.mesh import Axis
from hf_parallel.distributed.shard_spec import box_shape, index, local, overlap
from hf_parallel.weights.sharded import ShardedWeights

_BUCKET_BYTES = 2**24
_SENT_ALONE = 2**20  # Copying a larger tensor into a bucket would cost more than a call of its own.


def reduce_gradients(weights: ShardedWeights, *, over_copies: bool = True) -> None:
    """Leave on each rank the gradient of the global batch, for the values that it holds. FSDP has done its part."""
    mesh, layouts = weights.mesh, weights.layouts
    if mesh.world.size == 1:
        return
    gradients = _gradients_that_any_rank_has(weights)
    _sum(mesh.tp, (gradient for name, gradient in gradients.items() if layouts[name].partial))
    for name, gradient in gradients.items():
        _sum_shared_heads(weights, name, gradient)
    for holders in sorted({layouts[name].pp_ranks for name in weights.parameter_names}):
        _sum(
            mesh.among(holders), (gradient for name, gradient in gradients.items() if layouts[name].pp_ranks == holders)
        )
    _sum(mesh.shards, (gradient for gradient in gradients.values() if not isinstance(gradient, DTensor)))
    if over_copies:
        _sum(mesh.copies, gradients.values())


@contextmanager
def set_aside(weights: ShardedWeights) -> Iterator[None]:
    """Gradients that are there were reduced already. They are added to the body's at its end."""
    earlier = {parameter: parameter.grad for parameter in weights.parameters().values() if parameter.grad is not None}
    for parameter in earlier:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in earlier.items():
            parameter.grad = gradient if parameter.grad is None else gradient.add_(parameter.grad)


def gradient_norm(weights: ShardedWeights) -> Tensor:
    """The norm of the whole model's gradient. Each copy adds its share, so that a non-finite one is seen by all."""
    squares = [torch.zeros((), device=weights.mesh.device)]
    for name, parameter in weights.parameters().items():
        for block in weights.blocks(name, parameter.grad) if parameter.grad is not None else ():
            squares.append(_sum_of_squares(block.values) / block.copies)
    return weights.mesh.world.sum_(torch.stack(squares).sum()).sqrt()


def scale_gradients(weights: ShardedWeights, factor: Tensor) -> None:
    gradients = [local(parameter.grad) for parameter in weights.parameters().values() if parameter.grad is not None]
    if gradients:
        torch._foreach_mul_(gradients, factor)


def _sum_of_squares(values: Tensor) -> Tensor:
    # By rows first: one long fp32 sum on a CPU loses digits, and by how much would depend on the layout.
    return torch.linalg.vector_norm(values, dim=-1 if values.ndim else None, dtype=torch.float32).square().sum()


def _gradients_that_any_rank_has(weights: ShardedWeights) -> dict[str, Tensor]:
    """A parameter that only some ranks used gets zeros on the others. One that none used keeps no gradient."""
    parameters = weights.parameters()
    mine = [name in parameters and parameters[name].grad is not None for name in weights.parameter_names]
    users = weights.mesh.world.sum_(torch.tensor(mine, dtype=torch.int32, device=weights.mesh.device)).tolist()
    gradients = {}
    for name, count in zip(weights.parameter_names, users, strict=True):
        if count and name in parameters:
            parameter = parameters[name]
            parameter.grad = gradients[name] = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    return gradients


def _sum_shared_heads(weights: ShardedWeights, name: str, gradient: Tensor) -> None:
    """A key head that several ranks hold may lie anywhere in their shards, so it is summed in a buffer of its own."""
    for box in weights.layouts[name].summed_boxes():
        total = local(gradient).new_zeros(box_shape(box))
        mine = [block for block in weights.blocks(name, gradient) if all(overlap(block.box, box))]
        for block in mine:
            total[index(block.box, box)] = block.values
        weights.mesh.shards.sum_(weights.mesh.tp.sum_(total))
        for block in mine:
            block.values.copy_(total[index(block.box, box)])


def _sum(axis: Axis, gradients: Iterable[Tensor]) -> None:
    if axis.size == 1:
        return
    for bucket in buckets([local(gradient) for gradient in gradients]):
        start_sum(axis, bucket)()


def start_sum(axis: Axis, bucket: list[Tensor]) -> Callable[[], None]:
    """Sum each tensor over the ranks, in place. The result is there once the returned function has been called."""
    is_direct = len(bucket) == 1 and bucket[0].is_contiguous()
    totals = axis.widened(bucket[0] if is_direct else torch.cat([values.flatten() for values in bucket]))
    transfer = dist.all_reduce(totals, group=axis.group, async_op=True)

    def finish() -> None:
        transfer.wait()
        if totals is not bucket[0]:
            for values, total in zip(bucket, totals.flatten().split([v.numel() for v in bucket]), strict=True):
                values.copy_(total.view(values.shape))

    return finish


def buckets(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if tensor.nbytes >= _SENT_ALONE:
            yield [tensor]
            continue
        if bucket and (size + tensor.nbytes > _BUCKET_BYTES or tensor.dtype != bucket[0].dtype):
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        size += tensor.nbytes
    if bucket:
        yield bucket
