"""The part of a shard that each replica updates, and the two halves of an all-reduce that go with it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor

from hf_parallel.distributed import roll_call
from hf_parallel.distributed.buckets import buckets
from hf_parallel.distributed.mesh import Axis
from hf_parallel.distributed.shard_spec import Box, balanced, box_shape, index, whole
from hf_parallel.utils.torch_compat import ALL_GATHER, REDUCE_SCATTER


@dataclass(frozen=True)
class Portions:
    """For each rank of `replicas`, a box of the values that all of them store, or None."""

    replicas: Axis
    boxes: tuple[Box | None, ...]

    @classmethod
    def even(cls, replicas: Axis, shape: torch.Size, first: int) -> Self:
        """Rank `first` gets one of the longer portions, if they cannot all be equal."""
        full, ranks = whole(shape), replicas.size
        dim = next((dim for dim, size in enumerate(shape) if size % ranks == 0), shape.index(max(shape)))
        boxes = [(*full[:dim], span, *full[dim + 1 :]) for span in balanced(shape[dim], ranks)]
        turned = (boxes[(rank - first) % ranks] for rank in range(ranks))
        return cls(replicas, tuple(box if box_shape(box).numel() else None for box in turned))

    @classmethod
    def all_for(cls, replicas: Axis, shape: torch.Size, rank: int) -> Self:
        return cls(replicas, tuple(whole(shape) if each == rank else None for each in range(replicas.size)))

    @property
    def mine(self) -> Box | None:
        return self.boxes[self.replicas.rank]

    def of(self, values: Tensor, rank: int) -> Tensor:
        return values.new_empty(0) if (box := self.boxes[rank]) is None else values[index(box)]

    def zero_the_others(self, values: Tensor) -> None:
        for rank in range(self.replicas.size):
            if rank != self.replicas.rank and self.boxes[rank] is not None:
                self.of(values, rank).zero_()


Portioned = Sequence[tuple[Tensor, Portions]]


def start_reduce_scatter(replicas: Axis, bucket: Portioned) -> Callable[[], None]:
    """Once the returned function has been called, each tensor holds the sum in this rank's portion, and else zeros."""
    views = _views(replicas, bucket)
    sizes, terms = [sum(view.numel() for view in each) for each in views], _flat([v for each in views for v in each])
    start = _start_by_all_to_all if _sends_whole_sums(terms) else _start_by_reduction
    wait = start(replicas, terms, sizes)

    def finish() -> None:
        total = wait()
        torch._foreach_zero_([values for values, _ in bucket])
        _unflatten_into(views[replicas.rank], total)

    return finish


def all_gather_(tensors: Portioned) -> None:
    """Fill the other replicas' portions of each tensor. All replicas call this with the same."""
    portions = {id(values): each for values, each in tensors}
    for replicas in dict.fromkeys(each.replicas for each in portions.values() if each.replicas.size > 1):
        roll_call.count(replicas.group)
        for bucket in buckets(values for values, each in tensors if each.replicas == replicas):
            _all_gather_bucket(replicas, _views(replicas, [(values, portions[id(values)]) for values in bucket]))


def _all_gather_bucket(replicas: Axis, views: list[list[Tensor]]) -> None:
    sizes, mine = [sum(view.numel() for view in each) for each in views], _flat(views[replicas.rank])
    everyone = mine.new_empty(sum(sizes))
    parts = everyone.split(sizes)
    if len(set(sizes)) == 1:
        getattr(replicas.group, ALL_GATHER)(everyone, mine).wait()
    else:  # Padding would be more to send.
        parts[replicas.rank].copy_(mine)
        for rank in (rank for rank, size in enumerate(sizes) if size):
            dist.broadcast(parts[rank], group=replicas.group, group_src=rank)
    for rank in set(range(replicas.size)) - {replicas.rank}:
        _unflatten_into(views[rank], parts[rank])


def _sends_whole_sums(terms: Tensor) -> bool:
    """Gloo's reduce-scatter sends as much as its all-reduce."""
    return terms.is_cpu


def _start_by_all_to_all(replicas: Axis, terms: Tensor, sizes: list[int]) -> Callable[[], Tensor]:
    size = sizes[replicas.rank]
    arrived = terms.new_empty(replicas.size * size)
    transfer = dist.all_to_all_single(arrived, terms, [size] * replicas.size, sizes, replicas.group, async_op=True)

    def wait() -> Tensor:
        transfer.wait()
        return arrived.view(replicas.size, size).sum(0)

    return wait


def _start_by_reduction(replicas: Axis, terms: Tensor, sizes: list[int]) -> Callable[[], Tensor]:
    terms = replicas.widened(terms)
    parts = terms.split(sizes)
    if len(set(sizes)) == 1:
        total = torch.empty_like(parts[0])
        transfers = [getattr(replicas.group, REDUCE_SCATTER)(total, terms)]
    else:
        total, roots = parts[replicas.rank], (rank for rank, size in enumerate(sizes) if size)
        transfers = [dist.reduce(parts[rank], group=replicas.group, group_dst=rank, async_op=True) for rank in roots]

    def wait() -> Tensor:
        for transfer in transfers:
            transfer.wait()
        return total

    return wait


def _views(replicas: Axis, bucket: Portioned) -> list[list[Tensor]]:
    return [[portions.of(values, rank) for values, portions in bucket] for rank in range(replicas.size)]


def _flat(views: list[Tensor]) -> Tensor:
    return torch.cat([view.reshape(-1) for view in views])


def _unflatten_into(views: list[Tensor], flat: Tensor) -> None:
    parts = flat.split([view.numel() for view in views])
    torch._foreach_copy_(views, [part.view_as(view) for part, view in zip(parts, views, strict=True)])
