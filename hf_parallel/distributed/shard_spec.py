"""Which blocks of a parameter each rank holds, and over which groups its gradient is all-reduced.

A shard is a plain tensor made of slices of the original. DTensor placements cannot say "these query heads, and a key
head that a neighbour holds too", or "a third of each of Q, K and V"; `Shards` can. FSDP2 may shard that tensor once
more. The gradient norm, loading and saving work on `Block`s, in the original's coordinates, whatever the layout.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise, product

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from hf_parallel.distributed.mesh import Mesh
from hf_parallel.utils.padding import pad

Spans = tuple[tuple[range, ...], ...]  # ranges of indices for each rank of a group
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
    tensor = tensor.detach() if tensor.requires_grad else tensor
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@dataclass(frozen=True)
class Shards:
    """For each rank of a group, the ranges along `dim` that it joins into its shard. Ranks may overlap."""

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
class ShardSpec:
    """How one parameter lies on the mesh. Groups go by their names in `ParallelDims`, and shard different dims."""

    shape: torch.Size
    dtype: torch.dtype
    shards: Mapping[str, Shards] = field(default_factory=dict)
    is_partial: bool = False  # whether tensor-parallel ranks each compute a term of the gradient, as those below do
    pp_ranks: tuple[int, ...] = (0,)

    @property
    def fsdp(self) -> str:
        """The group over which FSDP shards it."""
        return "expert_fsdp" if "ep" in self.shards else "fsdp"

    @property
    def replicate(self) -> str:
        """The group whose ranks hold the same values of it, and different tokens."""
        return "expert_replicate" if "ep" in self.shards else "replicate"

    def shard_shape(self, **ranks: int) -> torch.Size:
        """Before FSDP, for the given rank of each group."""
        sizes = {shards.dim: shards.size(ranks[group]) for group, shards in self.shards.items()}
        return torch.Size(sizes.get(dim, size) for dim, size in enumerate(self.shape))

    def shared_boxes(self) -> Iterator[tuple[str, Box]]:
        """The boxes that several ranks of a group hold, like a GQA key head. Each computes a term of the gradient."""
        for group, shards in self.shards.items():
            for part in (part for part, ranks in shards.holders.items() if len(ranks) > 1):
                yield group, self._box({shards.dim: part})

    def blocks(self, tensor: Tensor, mesh: Mesh, portion: tuple[Box, Tensor] | None = None) -> Iterator[Block]:
        """The blocks of the parameter, or of a gradient or optimizer state that is sharded like it.

        Or those of a `portion`: a box of what this rank stores of `tensor`, and values for it that no replica has.
        """
        values, stored = local(tensor), whole(tensor.shape)
        groups = "tp", self.fsdp, self.replicate
        holders = {group: range(mesh[group].size) for group in groups} | {"pp": self.pp_ranks}
        if isinstance(tensor, DTensor):
            dim, fsdp = _fsdp_dim(tensor), mesh[self.fsdp]
            first = -(-tensor.shape[dim] // fsdp.size) * fsdp.rank
            stored = (*stored[:dim], range(first, first + values.shape[dim]), *stored[dim + 1 :])
            holders[self.fsdp] = (fsdp.rank,)
        if portion:
            stored = tuple(span[part] for span, part in zip(stored, index(portion[0]), strict=True))
            values, holders[self.replicate] = portion[1], (mesh[self.replicate].rank,)
        for parts in product(*(shards.parts(mesh[group].rank) for group, shards in self.shards.items())):
            spans, places = {}, {}
            for (group, shards), (part, position) in zip(self.shards.items(), parts, strict=True):
                spans[shards.dim], places[shards.dim] = part, range(position, position + len(part))
                holders[group] = tuple(shards.holders[part])
            box, in_shard = self._box(spans), self._box(places)
            if all(here := overlap(in_shard, stored)):
                yield Block(
                    tuple(span[part] for span, part in zip(box, index(here, in_shard), strict=True)),
                    values[index(here, stored)],
                    math.prod(map(len, holders.values())),
                    all(mesh[group].rank == ranks[0] for group, ranks in holders.items()),
                )

    def all_gather(self, tensor: Tensor, mesh: Mesh) -> Tensor:
        """The whole of a tensor that is sharded like the parameter, in new memory, on all ranks of its stage."""
        values = local(tensor).to(mesh.device)
        if isinstance(tensor, DTensor):
            dim, fsdp = _fsdp_dim(tensor), mesh[self.fsdp]
            everyone = fsdp.all_gather(pad(values, dim, -(-tensor.shape[dim] // fsdp.size)))
            values = everyone.movedim(0, dim).flatten(dim, dim + 1).narrow(dim, 0, tensor.shape[dim])
        for group, shards in self.shards.items():
            dim, ranks = shards.dim, range(mesh[group].size)
            everyone = mesh[group].all_gather(pad(values, dim, max(map(shards.size, ranks))))
            parts = {part: everyone[r].narrow(dim, at, len(part)) for r in ranks for part, at in shards.parts(r)}
            values = torch.cat([parts[part] for part in shards.holders], dim)
        return values.to(tensor.device, copy=not (self.shards or isinstance(tensor, DTensor)))

    def _box(self, spans: Mapping[int, range]) -> Box:
        return tuple(spans.get(dim, range(size)) for dim, size in enumerate(self.shape))


def _fsdp_dim(tensor: DTensor) -> int:
    return tensor.placements[0].dim  # type: ignore[attr-defined]
