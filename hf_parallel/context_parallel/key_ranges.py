"""Which keys each query may see, in memory that grows with the sequence and not with its square."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor

from hf_parallel.context_parallel.block_sparse import BlockSparseMask
from hf_parallel.context_parallel.collator import tokens_of
from hf_parallel.context_parallel.load_balance import document_starts
from hf_parallel.utils.host_copy import to_host
from hf_parallel.utils.padding import pad

MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # of Transformers: row, head, query, key
_CHECKED_QUERIES = 32


class KeyRanges:
    """A query sees the keys from `first` up to `stop` that `mask` keeps. All are [rows, positions], on the CPU.

    That covers causal and bidirectional attention, padding, packed documents, sliding windows and chunks.
    A query that sees nothing gets zeros; with `blind_see_all`, as in eager attention, the mean of all values.
    """

    def __init__(self, first: Tensor, stop: Tensor, mask: Tensor | None, *, blind_see_all: bool = False) -> None:
        length = first.shape[1]
        self._real = real = torch.ones_like(first, dtype=torch.bool) if mask is None else mask.cpu() != 0
        # Padding at either end shortens the ranges, so that only gaps need an explicit mask.
        self._first = first.maximum(real.int().argmax(1, keepdim=True))
        self._stop = stop.minimum(length - real.flip(1).int().argmax(1, keepdim=True))
        before = torch.nn.functional.pad(real.cumsum(1), (1, 0))
        self._blind = (before.gather(1, stop) == before.gather(1, first)) & blind_see_all
        self._first, self._stop = self._first.masked_fill(self._blind, 0), self._stop.masked_fill(self._blind, length)

    @classmethod
    def causal(cls, batch: Mapping[str, Any], window: int | None, **options: bool) -> Self:
        """What a usual decoder makes of a batch."""
        rows, length = tokens_of(batch).shape[:2]
        places = torch.arange(length, device="cpu").expand(rows, -1)
        starts = document_starts(batch, length)
        first = torch.zeros_like(places) if starts is None else (starts * places).cummax(1).values
        first = first if window is None else first.maximum(places - window + 1)
        return cls(first, places + 1, batch.get("attention_mask"), **options)

    @classmethod
    def of_function(
        cls, sees: MaskFunction, rows: int, length: int, mask: Tensor | None, device: torch.device, **options: bool
    ) -> Self:
        """Bisect for each query's range, then check whole rows of the mask for a sample of queries."""
        row, head = torch.arange(rows, device=device)[:, None], torch.zeros((), dtype=torch.long, device=device)
        places = torch.arange(length, device=device).expand(rows, -1)

        def last_seen(unseen: int) -> Tensor:
            inside, outside = places, torch.full_like(places, unseen)
            for _ in range(length.bit_length()):
                middle = inside + (outside - inside).div(2, rounding_mode="trunc")
                is_seen = sees(row, head, places, middle)
                inside, outside = middle.where(is_seen, inside), outside.where(is_seen, middle)
            return inside

        first = last_seen(-1)
        stop = (last_seen(length) + 1).where(sees(row, head, places, places), first)  # An unused window may be 0.
        is_ragged = torch.zeros((), dtype=torch.bool, device=device)
        for query in torch.linspace(0, length - 1, _CHECKED_QUERIES, device="cpu").long().unique().tolist():
            expected = (places >= first[:, query, None]) & (places < stop[:, query, None])
            is_ragged |= (sees(row, head, torch.full_like(places, query), places) != expected).any()
        first, stop, mask, is_ragged = to_host((first, stop, mask, is_ragged))
        if is_ragged:
            raise ValueError("Under cp_size a token must attend to one run of tokens. Use tp_size.")
        return cls(first, stop, mask, **options)

    def between(self, rows: Tensor, queries: Tensor, keys: Tensor) -> BlockSparseMask:
        """For rising positions, [rows or 1, tokens]. Those past the sequence's end neither see nor are seen."""
        length, beyond = self._first.shape[1], 1 + int(max(queries.max(), keys.max()))
        queries, keys = (places.expand(len(rows), -1).contiguous() for places in (queries, keys))

        def at(values: Tensor, places: Tensor) -> Tensor:
            return pad(values[rows], 1, max(length, beyond)).gather(1, places)

        low, high = (torch.searchsorted(keys, at(edge, queries)) for edge in (self._first, self._stop))
        return BlockSparseMask(low, high.maximum(low), at(self._real, keys), at(self._blind, queries), length)
