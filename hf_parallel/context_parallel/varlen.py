"""Covering what is visible with a few calls of a variable-length kernel, however many documents and rows there are."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from hf_parallel.context_parallel.block_sparse import BlockSparseMask
from hf_parallel.utils.host_copy import to_device

_FEW_CALLS = 8  # Up to here it is not worth finding the tiles to count them.
# The keys that a query sees to its left and right, or -1 for all. A run's last query is level with its last key.
Window = tuple[int, int]
_JUMP = -1


@dataclass(frozen=True)
class VarlenBatch:
    """Runs of queries, each with its own run of keys, laid end to end. No query or key is in it twice."""

    window: Window
    queries: Tensor  # [2, tokens]: the row of each, and its place there
    keys: Tensor
    query_edges: Tensor  # where each run starts, and the last ends
    key_edges: Tensor
    longest: tuple[int, int]  # the most queries and the most keys of a run


class _Run(NamedTuple):
    queries: range
    keys: range
    window: Window


@dataclass
class _Chain:
    window: Window
    runs: list[_Run] = field(default_factory=list)


def varlen_batches_of(block_mask: BlockSparseMask, device: torch.device) -> list[VarlenBatch] | None:
    """None where tiles do better: if one without a mask covers all, or if they are fewer."""
    if block_mask.blind.any():
        return None
    # Number the real keys through all rows, and leave out the queries that see none.
    rows, width = block_mask.real.shape
    before = torch.nn.functional.pad(block_mask.real.flatten().cumsum(0), (1, 0))
    row_starts = width * torch.arange(rows, device="cpu")[:, None]
    low, high = before[block_mask.low + row_starts], before[block_mask.high + row_starts]
    sees = high > low

    chains: list[_Chain] = []
    for run in _runs(low[sees], high[sees]):
        free = (chain for chain in chains if chain.window == run.window and chain.runs[-1].keys.stop <= run.keys.start)
        if (chain := next(free, None)) is None:
            chains.append(chain := _Chain(run.window))
        chain.runs.append(run)
        if len(chains) > _FEW_CALLS and len(chains) > len(block_mask.tiles):
            return None
    if len(chains) == 1 and len(chains[0].runs) <= rows and [tile.masked for tile in block_mask.tiles] == [False]:
        return None
    return [_varlen_batch(chain, sees.nonzero(), block_mask.real.nonzero(), device) for chain in chains]


def _runs(low: Tensor, high: Tensor) -> Iterator[_Run]:
    """From each query of a run to the next, either edge of the keys always stays, or always moves on by one."""
    if not len(low):
        return
    left, right = low.diff(), high.diff()
    moves = (2 * left + right).where((left.minimum(right) >= 0) & (left.maximum(right) <= 1), _JUMP)
    kinds, counts = torch.nn.functional.pad(moves, (0, 1), value=_JUMP).unique_consecutive(return_counts=True)
    lows, highs, start = low.tolist(), high.tolist(), 0
    for kind, end in zip(kinds.tolist(), counts.cumsum(0).tolist(), strict=True):
        if kind == _JUMP:
            spans = [range(query, query + 1) for query in range(start, end)]
        else:
            spans = [range(start, end + 1)] if start < end else []
        for span in spans:
            last = span[-1]
            left_moves, right_moves = lows[last] > lows[start], highs[last] > highs[start]
            window = highs[last] - lows[last] - 1 if left_moves else -1, 0 if right_moves else -1
            yield _Run(span, range(lows[start], highs[last]), window)
            start = span.stop


def _varlen_batch(chain: _Chain, queries: Tensor, keys: Tensor, device: torch.device) -> VarlenBatch:
    def end_to_end(places: Tensor, spans: list[range]) -> tuple[Tensor, Tensor, int]:
        lengths = [len(span) for span in spans]
        edges = torch.tensor([0, *lengths], device="cpu").cumsum(0).int()
        joined = torch.cat([places[span.start : span.stop] for span in spans])
        return to_device(joined.T, device), to_device(edges, device), max(lengths)

    at_queries, query_edges, most_queries = end_to_end(queries, [run.queries for run in chain.runs])
    at_keys, key_edges, most_keys = end_to_end(keys, [run.keys for run in chain.runs])
    return VarlenBatch(chain.window, at_queries, at_keys, query_edges, key_edges, (most_queries, most_keys))
