"""Covering what is visible between some queries and keys with few tiles, most of which need no mask."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor

from hf_parallel.utils.host_copy import to_device

LARGEST_MASK = 1024  # the side of a tile that has an explicit mask or explicit scores
_WORTH_A_MASK = 0.8  # a tile of which this much is visible is not split further


@dataclass(frozen=True)
class Tile:
    rows: slice
    queries: slice
    keys: slice
    causal: bool = False  # the kernel's own mask
    masked: bool = False
    blind: bool = False  # it has a query that weighs all keys alike

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(span.stop - span.start for span in (self.rows, self.queries, self.keys))


@dataclass(frozen=True)
class BlockSparseMask:
    """Query i sees the keys from `low[:, i]` up to `high[:, i]` that are `real`, or all of those if it is `blind`."""

    low: Tensor
    high: Tensor
    real: Tensor
    blind: Tensor
    length: int  # of the whole sequence

    @cached_property
    def tiles(self) -> list[Tile]:
        return list(self._cover(bounded=False))

    @cached_property
    def small_tiles(self) -> list[Tile]:
        """For a kernel that holds its scores."""
        return list(self._cover(bounded=True))

    def masks(self, tile: Tile, device: torch.device) -> tuple[Tensor, Tensor]:
        """Where a query sees a key, [rows, 1, queries, keys]; and which queries are blind, [rows, 1, queries, 1]."""
        low, high, blind = (
            to_device(values[tile.rows, None, tile.queries, None], device)
            for values in (self.low, self.high, self.blind)
        )
        real = to_device(self.real[tile.rows, None, None, tile.keys], device)
        keys = torch.arange(tile.keys.start, tile.keys.stop, device=device)
        return (keys >= low) & (keys < high) & (real | blind), blind

    def _cover(self, *, bounded: bool) -> Iterator[Tile]:
        largest = min(LARGEST_MASK, -(-self.length // 2))
        smallest = max(64, self.low.shape[1] // 16)
        waiting = [Tile(slice(0, len(self.low)), slice(0, self.low.shape[1]), slice(0, self.real.shape[1]))]
        while waiting:
            if (tile := self._trimmed(waiting.pop())) is None:
                continue
            (low, high), (rows, queries, keys) = self._edges(tile), tile.shape
            blind, fits = bool(self.blind[tile.rows, tile.queries].any()), max(queries, keys) <= largest
            plain = not blind and self.real[tile.rows, tile.keys].all() and not low.any()
            causal = plain and queries == keys and (high == torch.arange(1, keys + 1, device="cpu")).all()
            if (causal or (plain and (high == keys).all())) and (fits or not bounded):
                yield replace(tile, causal=bool(causal))
            elif fits and (queries * keys <= smallest**2 or (high - low).sum() > _WORTH_A_MASK * rows * queries * keys):
                yield replace(tile, masked=True, blind=blind)
            else:
                waiting += self._parts(tile, low, high)

    def _edges(self, tile: Tile) -> tuple[Tensor, Tensor]:
        """`low` and `high`, counted from the tile's first key."""
        low, high = (edge[tile.rows, tile.queries] - tile.keys.start for edge in (self.low, self.high))
        return low.clamp(0, tile.shape[2]), high.clamp(0, tile.shape[2])

    def _trimmed(self, tile: Tile) -> Tile | None:
        """Without the queries and keys at its borders that see nothing and are not seen."""
        low, high = self._edges(tile)
        sees = high > low
        if not sees.any():
            return None
        seeing = sees.any(0).nonzero()
        queries = _within(tile.queries, int(seeing[0]), int(seeing[-1]) + 1)
        return Tile(tile.rows, queries, _within(tile.keys, int(low[sees].min()), int(high[sees].max())))

    def _parts(self, tile: Tile, low: Tensor, high: Tensor) -> list[Tile]:
        """Split between rows that differ, at the edge of a document or chunk, around a full rectangle, or in halves."""
        rows, queries, keys = tile.shape
        if (low != low[:1]).any() or (high != high[:1]).any():
            return [replace(tile, rows=_within(tile.rows, row, row + 1)) for row in range(rows)]
        steps = (low[0].diff().abs() + high[0].diff().abs() > 2).nonzero()[:, 0] + 1
        full = int(low.max()), int(high.min()) - 1  # The last of these keys starts a causal triangle.
        if len(steps):
            axis, inner_edges = "queries", [int(steps[(steps - queries // 2).abs().argmin()])]
        elif keys // 4 < full[1] - full[0] < keys - 1:
            axis, inner_edges = "keys", list(full)
        else:
            axis, inner_edges = ("queries", [queries // 2]) if queries >= keys else ("keys", [keys // 2])
        span = getattr(tile, axis)
        edges = pairwise([0, *inner_edges, span.stop - span.start])
        return [replace(tile, **{axis: _within(span, *edge)}) for edge in edges if edge[0] < edge[1]]  # type: ignore[arg-type]


def _within(span: slice, start: int, stop: int) -> slice:
    return slice(span.start + start, span.start + stop)
