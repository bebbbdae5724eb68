"""All-reducing many gradients in few calls."""

from collections.abc import Callable, Iterable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from hf_parallel.distributed.mesh import Axis

_BUCKET_BYTES = 2**24
_SENT_ALONE = 2**20  # Copying a larger tensor into a bucket would cost more than a call of its own.


def start_all_reduce(axis: Axis, bucket: list[Tensor]) -> Callable[[], None]:
    """All-reduce each tensor in place. The result is there once the returned function has been called."""
    is_direct = len(bucket) == 1 and bucket[0].is_contiguous()
    totals = axis.widened(bucket[0] if is_direct else _flatten_dense_tensors(bucket))
    transfer = dist.all_reduce(totals, group=axis.group, async_op=True)

    def finish() -> None:
        transfer.wait()
        if totals is not bucket[0]:
            torch._foreach_copy_(bucket, _unflatten_dense_tensors(totals.view(-1), bucket))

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
