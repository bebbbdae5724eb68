"""The few tokens that a causal convolution needs from other ranks: those just before each run of this rank's own."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from hf_parallel.context_parallel.load_balance import Split, reorder
from hf_parallel.distributed.collectives import all_gather_scatter_grad
from hf_parallel.distributed.mesh import Axis


@dataclass(frozen=True)
class Halo:
    """An extended shard has each token right after all that it reads. Indices are [rows or 1, tokens]."""

    axis: Axis
    sent: Tensor  # of this rank's tokens, those that another reads
    sources: Tensor  # of the extended shard, among this rank's tokens followed by what all ranks have sent
    places: Tensor  # of the extended shard, in the sequence
    mine: Tensor  # of this rank's tokens, in the extended shard

    @classmethod
    def of(cls, split: Split, axis: Axis, reach: int) -> Self:
        """Each token reads the `reach` before it."""
        length, slots = split.places.shape[2], split.slots()
        owners, indices = slots // length, slots % length
        readers = torch.cat([owners, owners[:, -1:].expand(-1, reach)], 1).unfold(1, reach + 1, 1)
        is_sent, is_needed = (readers != owners[..., None]).any(2), (readers == axis.rank).any(2)

        sent_by_rank = is_sent.expand(axis.size, -1, -1).gather(2, split.places)
        most = max(int(sent_by_rank.sum(2).max()), 1)
        numbers = (sent_by_rank.cumsum(2) - 1).clamp(min=0).transpose(0, 1).flatten(1).gather(1, slots)
        sources = indices.where(owners == axis.rank, length + owners * most + numbers)
        places = _true_first(is_needed, int(is_needed.sum(1).max()))  # What fills up a row comes last, and is not read.
        mine = (is_needed.cumsum(1) - 1).gather(1, split.places[axis.rank])
        return cls(axis, _true_first(sent_by_rank[axis.rank], most), sources.gather(1, places), places, mine)

    def extend(self, shard: Tensor) -> Tensor:
        everyones = all_gather_scatter_grad(reorder(shard, self.sent), self.axis, 1)
        return reorder(torch.cat([shard, everyones], 1), self.sources)

    def take(self, whole: Tensor) -> Tensor:
        """The extended shard of what every rank has for all tokens."""
        return reorder(whole, self.places.clamp(max=whole.shape[1] - 1))

    def trim(self, extended: Tensor) -> Tensor:
        return reorder(extended, self.mine)


def _true_first(flags: Tensor, count: int) -> Tensor:
    return flags.int().argsort(dim=1, descending=True, stable=True)[:, :count]
