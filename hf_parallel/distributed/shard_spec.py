"""Which blocks of a parameter each rank holds.

Under tensor parallelism a parameter is a plain tensor made of slices of the original. DTensor placements cannot say
"these query heads, and a key head that a neighbour holds too", or "a third of each of Q, K and V"; a `Cut` can.
FSDP2 may shard that tensor once more. Gradient reduction, the norm, loading and saving all work on `Block`s, in the
coordinates of the original parameter, and so none of them depends on the layout.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from hf_parallel.distributed.mesh import Mesh

Spans = tuple[tuple[range, ...], ...]  # ranges of indices for each tensor-parallel rank
Box = tuple[range, ...]  # one range of indices for each dimension


def balanced(total: int, parts: int) -> list[range]:
    """Consecutive ranges whose lengths differ by at most one, the longer first."""
    sizes = [total // parts + (part < total % parts) for part in range(parts)]
    return [range(start, stop) for start, stop in pairwise([0, *accumulate(sizes)])]


def whole(shape: Sequence[int]) -> Box:
    return tuple(range(size) for size in shape)


def overlap(first: Box, second: Box) -> Box:
    return tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True))


def box_shape(box: Box) -> torch.Size:
    return torch.Size(len(span) for span in box)


def index(box: Box, within: Box | None = None) -> tuple[slice, ...]:
    """The index that takes `box` from a tensor which covers `within`, by default the whole parameter."""
    origin = [span.start for span in within] if within else [0] * len(box)
    return tuple(slice(span.start - at, span.start - at + len(span)) for span, at in zip(box, origin, strict=True))


def slabs(box: Box, elements: int = 2**22) -> Iterator[Box]:
    """`box` in runs of rows, each small enough to copy without a thought for memory."""
    if not box:
        yield box
        return
    rows = max(1, elements // max(box_shape(box[1:]).numel(), 1))
    for start in range(0, len(box[0]), rows):
        yield (box[0][start : start + rows], *box[1:])


def local(tensor: Tensor) -> Tensor:
    """The values that this rank stores, sharing their memory."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@dataclass(frozen=True)
class Cut:
    """For each tensor-parallel rank, the ranges along `dim` that it joins into its shard. Ranks may overlap."""

    dim: int
    spans: Spans

    def size(self, rank: int) -> int:
        return sum(map(len, self.spans[rank]))

    @cached_property
    def holders(self) -> dict[range, list[int]]:
        """The finest ranges that the spans are made of, and the ranks that hold each."""
        edges = sorted({edge for spans in self.spans for span in spans for edge in (span.start, span.stop)})
        return {
            range(start, stop): [rank for rank, spans in enumerate(self.spans) if any(start in s for s in spans)]
            for start, stop in pairwise(edges)
        }

    def parts(self, rank: int) -> Iterator[tuple[range, int]]:
        """The finest ranges of a rank, each with the place where it starts in the shard."""
        position = 0
        for span in self.spans[rank]:
            for part in self.holders:
                if part.start in span:
                    yield part, position
                    position += len(part)


@dataclass(frozen=True)
class Block:
    """A box of the original parameter, and this rank's memory for it."""

    box: Box
    values: Tensor
    copies: int  # how many ranks hold these values
    primary: bool  # true on exactly one of them


@dataclass(frozen=True)
class Layout:
    """How one parameter is spread over the mesh."""

    shape: torch.Size
    dtype: torch.dtype
    cut: Cut | None = None
    partial: bool = False  # not cut, yet each tensor-parallel rank computes only a part of the gradient
    pp_ranks: tuple[int, ...] = (0,)

    def shard_shape(self, tp_rank: int) -> torch.Size:
        shape = list(self.shape)
        if self.cut:
            shape[self.cut.dim] = self.cut.size(tp_rank)
        return torch.Size(shape)

    def summed_boxes(self) -> list[Box]:
        """The boxes that a cut gives to several ranks, each of which computes a part of their gradient."""
        return [self._box(part) for part, ranks in self.cut.holders.items() if len(ranks) > 1] if self.cut else []

    def blocks(self, tensor: Tensor, mesh: Mesh) -> Iterator[Block]:
        """The blocks of the parameter, or of a gradient or optimizer state that is sharded like it."""
        values, stored = local(tensor), whole(tensor.shape)
        copies = mesh.copies.size * len(self.pp_ranks)
        primary = mesh.copies.rank == 0 and mesh.pp.rank == self.pp_ranks[0]
        if isinstance(tensor, DTensor):
            first_row = -(-len(tensor) // mesh.shards.size) * mesh.shards.rank
            stored = (range(first_row, first_row + len(values)), *stored[1:])
        else:
            copies, primary = copies * mesh.shards.size, primary and mesh.shards.rank == 0

        for box, in_shard, tp_ranks in self._tensor_parallel_boxes(mesh):
            here = overlap(in_shard, stored)
            if all(here):
                yield Block(
                    tuple(span[part] for span, part in zip(box, index(here, in_shard), strict=True)),
                    values[index(here, stored)],
                    copies * len(tp_ranks),
                    primary and mesh.tp.rank == tp_ranks[0],
                )

    def _tensor_parallel_boxes(self, mesh: Mesh) -> Iterator[tuple[Box, Box, Sequence[int]]]:
        """Each box as it lies in the parameter and in this rank's shard, and the ranks that hold it."""
        if self.cut is None:
            yield whole(self.shape), whole(self.shape), range(mesh.tp.size)
            return
        for part, position in self.cut.parts(mesh.tp.rank):
            yield self._box(part), self._box(range(position, position + len(part))), self.cut.holders[part]

    def _box(self, span: range) -> Box:
        assert self.cut is not None
        return tuple(span if dim == self.cut.dim else range(size) for dim, size in enumerate(self.shape))
