"""Ring attention: queries stay, while keys and values travel from rank to rank."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import torch
from torch import Tensor

from hf_parallel.context.kernels import Kernel, Unfused, fused_kernel
from hf_parallel.context.visibility import Tile, Visibility
from hf_parallel.context.zigzag import chunks_of
from hf_parallel.mesh import Axis, exchange, wait
from hf_parallel.modules import register_tensor_holder
from hf_parallel.seeds import draw, mix

Place = tuple[slice, slice, slice]  # an index into [rows, heads, local positions]


@dataclass
class Ring:
    """The ring for one batch. Models pass it to their attention layers where a mask would go."""

    axis: Axis
    visibility: Visibility
    rows: Tensor  # those of the batch that the layer is given, as [rows, 1, 1, 1]
    _tiles: dict[tuple[int, bool], list[tuple[Tile, Place, Place]]] = field(default_factory=dict)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float = 0, softcap: float | None = None
    ) -> Tensor:
        options = Kernel(scale, dropout=dropout, softcap=softcap, seed=draw() if dropout else 0)
        with torch.autocast(query.device.type, enabled=False):
            return _RingAttention.apply(query, key, value, self, options)

    def circulate(self, key: Tensor, value: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Yield each rank's keys and values in turn. The next are on their way while the caller computes."""
        pair = torch.stack([key, value])
        for step in range(self.axis.size):
            arriving, transfers = self.pass_on(pair) if step < self.axis.size - 1 else (pair, [])
            yield (self.axis.rank - step) % self.axis.size, pair
            wait(transfers)
            pair = arriving

    def pass_on(self, tensor: Tensor) -> tuple[Tensor, list[Any]]:
        axis, arriving = self.axis, torch.empty_like(tensor)
        if axis.size == 1:
            return tensor, []
        after, before = (axis.rank + 1) % axis.size, (axis.rank - 1) % axis.size
        return arriving, exchange([axis.send(tensor, after), axis.receive(arriving, before)])

    def kernels(self, source: int, query: Tensor, options: Kernel) -> Iterator[tuple[Kernel, Place, Place]]:
        """A kernel for each tile between our queries and the keys of `source` in which anything is visible."""
        unfused = bool(options.dropout or options.softcap)
        if (source, unfused) not in self._tiles:
            self._tiles[source, unfused] = [
                (tile, _place(tile.queries, query_shift), _place(tile.keys, key_shift))
                for (queries, query_shift), (keys, key_shift) in product(*map(self._chunks, (self.axis.rank, source)))
                for tile in self.visibility.tiles(queries, keys, bounded=unfused)
            ]
        for tile, at_queries, at_keys in self._tiles[source, unfused]:
            kind = Unfused if unfused else fused_kernel(query, masked=tile.masked)
            mask = self.visibility.mask(tile, self.rows.flatten()) if tile.masked else None
            seed = mix(options.seed, tile) if options.dropout else 0
            yield kind(options.scale, tile.causal, mask, options.dropout, options.softcap, seed), at_queries, at_keys

    def _chunks(self, rank: int) -> Iterator[tuple[range, int]]:
        """A rank's chunks as positions in the whole sequence, each with its shift to local positions."""
        size = self.visibility.length // (2 * self.axis.size)
        for slot, chunk in enumerate(chunks_of(rank, self.axis.size)):
            yield range(chunk * size, (chunk + 1) * size), (slot - chunk) * size


# A layer that is data-parallel cuts the tensors among its arguments by rows, and so must see `rows`.
register_tensor_holder(Ring, "rows")


def _place(span: range, shift: int) -> Place:
    return slice(None), slice(None), slice(span.start + shift, span.stop + shift)


class _RingAttention(torch.autograd.Function):
    """Running sums stay in fp32, so that rounding does not grow with the size of the ring."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, ring: Ring, options: Kernel) -> Tensor:
        out = torch.zeros_like(query, dtype=torch.float32)
        lse = out.new_full(query.shape[:-1], -math.inf)
        for source, (keys, values) in ring.circulate(key, value):
            for kernel, at_queries, at_keys in ring.kernels(source, query, options):
                tile_out, tile_lse = kernel.forward(query[at_queries], keys[at_keys], values[at_keys])
                if kernel.mask is not None:  # Kernels disagree on what a query that sees nothing gets.
                    blind = ~kernel.mask.any(-1)
                    tile_out, tile_lse = (
                        tile_out.masked_fill(blind[..., None], 0),
                        tile_lse.masked_fill(blind, -math.inf),
                    )
                lse[at_queries] = merged = lse[at_queries].logaddexp(tile_lse)
                out[at_queries].lerp_(tile_out.float(), (tile_lse - merged).exp().nan_to_num()[..., None])
        out = out.to(query.dtype)
        ctx.save_for_backward(query, key, value, out, lse.nan_to_num(nan=math.nan, neginf=0.0))
        ctx.ring, ctx.options = ring, options
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, out, lse = ctx.saved_tensors
        ring: Ring = ctx.ring
        grad_query = torch.zeros_like(query, dtype=torch.float32)
        # The gradients of keys and values follow them around the ring, one step behind, and so end at home.
        arriving: Tensor | None = None
        transfers: list[Any] = []
        for source, (keys, values) in ring.circulate(key, value):
            grad_pair = grad_query.new_zeros(2, *key.shape)
            for kernel, at_queries, at_keys in ring.kernels(source, query, ctx.options):
                tile_grads = kernel.backward(
                    grad[at_queries],
                    query[at_queries],
                    keys[at_keys],
                    values[at_keys],
                    out[at_queries],
                    lse[at_queries],
                )
                sums = (grad_query[at_queries], grad_pair[0][at_keys], grad_pair[1][at_keys])
                for running, tile_grad in zip(sums, tile_grads, strict=True):
                    running.add_(tile_grad)
            wait(transfers)
            arriving, transfers = ring.pass_on(grad_pair if arriving is None else grad_pair.add_(arriving))
        wait(transfers)
        assert arriving is not None
        return grad_query.to(query.dtype), *arriving.to(key.dtype), None, None
