"""Which keys each query may see, and the tiles of the attention matrix that are worth computing."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hf_parallel.collectives import pad
from hf_parallel.context.collator import padded_length, tokens_of

# A tile that needs an explicit mask is at most this long, so no mask grows with the square of the sequence.
MASKED_TILE = 1024


@dataclass(frozen=True)
class Tile:
    queries: range  # positions in the whole sequence
    keys: range
    masked: bool  # whether it needs more than the kernel's own causal mask

    @property
    def causal(self) -> bool:
        return not self.masked and self.queries == self.keys


class Visibility:
    """A query sees the keys from `first_key` up to itself that are not padding.

    That covers causal attention, padding on either side, packed documents and sliding windows.
    """

    def __init__(self, batch: Mapping[str, Any], degree: int, window: int | None) -> None:
        tokens, mask, positions = tokens_of(batch), batch.get("attention_mask"), batch.get("position_ids")
        rows, length = tokens.shape[:2]
        self.length = padded_length(length, degree)
        places = torch.arange(self.length, device="cpu")
        first_key = torch.zeros(rows, self.length, dtype=torch.long, device="cpu")
        # Like Transformers, read documents from the positions only when there is no mask.
        if mask is None and positions is not None:
            starts = pad(positions.cpu().diff(dim=-1) != 1, 1, self.length - 1)
            first_key[:, 1:] = (starts * places[1:]).cummax(dim=-1).values
        if window is not None:
            first_key = first_key.maximum(places - window + 1)
        # Our own padding comes last, where causality hides it from every real token.
        real = torch.ones_like(first_key, dtype=torch.bool) if mask is None else pad(mask.cpu() != 0, 1, self.length, 1)
        self._first_key, self._real = first_key, real
        self._on_device = first_key.to(tokens.device), real.to(tokens.device)

    def tiles(self, queries: range, keys: range, *, bounded: bool) -> Iterator[Tile]:
        """Cover all that is visible between two ranges that are equal or disjoint. `bounded` keeps every tile small."""
        first_key, real = self._first_key[:, queries.start : queries.stop], self._real[:, keys.start : keys.stop]
        if keys.start >= queries.stop or first_key.min() >= keys.stop or not real.any():
            return
        masked = bool(first_key.max() > keys.start or not real.all())
        if (masked or bounded) and max(len(queries), len(keys)) > MASKED_TILE:
            for query_half in _halves(queries):
                for key_half in _halves(keys):
                    yield from self.tiles(query_half, key_half, bounded=bounded)
        else:
            yield Tile(queries, keys, masked)

    def mask(self, tile: Tile, rows: Tensor) -> Tensor:
        """True where a query sees a key, as [rows, 1, queries, keys]."""
        first_key, real = (values[rows] for values in self._on_device)
        queries, keys = (torch.arange(span.start, span.stop, device=real.device) for span in (tile.queries, tile.keys))
        return ((keys <= queries[:, None]) & (keys >= first_key[:, queries, None]) & real[:, None, keys])[:, None]


def _halves(span: range) -> list[range]:
    return [half for half in (span[: len(span) // 2], span[len(span) // 2 :]) if half]
