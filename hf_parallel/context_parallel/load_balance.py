"""Which tokens of a batch each context rank holds.

Each document is split into 2 x degree chunks, and a rank takes an early one and its mirror. All ranks then have one
share of every document's attention, however uneven the documents are. A row that is not packed is one document.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor

from hf_parallel.context_parallel.zigzag import chunks_of
from hf_parallel.distributed.shard_spec import balanced
from hf_parallel.modeling.packing import has_flash_arguments
from hf_parallel.utils.host_copy import to_device
from hf_parallel.utils.padding import pad


@dataclass(frozen=True)
class Split:
    length: int  # of the sequences, which are padded to equal shards
    places: Tensor  # [ranks, rows or 1, tokens of a shard]: rising positions in the padded sequence, on the CPU

    @classmethod
    def of(cls, length: int, degree: int, starts: Tensor | None) -> Self:
        """`starts` is true where a document starts, or None if rows are not packed."""
        padded = shard_length(length, degree) * degree
        if starts is None:
            return cls(length, _balance([0, padded], degree)[:, None])
        # A row of one document is split as if no row were packed, since a micro-batch may hold only such rows.
        edges = [[*row.nonzero()[:, 0].tolist(), length, padded] if row[1:].any() else [0, padded] for row in starts]
        return cls(length, torch.stack([_balance(row, degree) for row in edges], 1))

    @classmethod
    def of_batch(cls, inputs: Mapping[str, Any], rows: int, length: int, degree: int) -> Self:
        """By all that may start a document for some attention kernel. A wrong guess would cost only balance.

        Each row is judged alone, so that a micro-batch finds the split that the collator gave its rows.
        """
        starts, mask = (
            document_starts({"position_ids": inputs.get("position_ids")}, length),
            inputs.get("attention_mask"),
        )
        if starts is not None and isinstance(mask, Tensor):
            starts = starts & mask.cpu().bool().reshape(len(mask), -1).all(1, keepdim=True)
        if has_flash_arguments(inputs):
            marked = boundary_starts(inputs, rows, length)
            starts = marked if starts is None else starts | marked
        return cls.of(length, degree, starts if starts is not None and starts[:, 1:].any() else None)

    def of_rows(self, rows: Tensor) -> Self:
        return self if self.places.shape[1] == 1 else type(self)(self.length, self.places[:, rows])

    def take(self, tensor: Tensor, rank: int, padding_value: float = 0) -> Tensor:
        """The shard of `rank`, of a tensor whose second dimension is the sequence."""
        return reorder(self._padded(tensor, padding_value), self.places[rank])

    def in_order(self, shards: Tensor) -> Tensor:
        """The sequence, from all ranks' shards side by side."""
        return reorder(shards, self.slots()[:, : self.length])

    def slots(self) -> Tensor:
        """For each position in the padded sequence, its index among all ranks' shards side by side."""
        return self._by_rank().argsort(1)

    def by_rank(self, tensor: Tensor) -> Tensor:
        """Undo `in_order`."""
        return reorder(self._padded(tensor, 0), self._by_rank())

    def _padded(self, tensor: Tensor, padding_value: float) -> Tensor:
        return pad(tensor, 1, max(self.length, self.places[:, 0].numel()), padding_value)

    def _by_rank(self) -> Tensor:
        return self.places.transpose(0, 1).flatten(1)


def shard_length(length: int, degree: int) -> int:
    return 2 * -(-length // (2 * degree))


def document_starts(inputs: Mapping[str, Any], length: int) -> Tensor | None:
    """Like Transformers' masks, read packed documents from positions that start again, if no mask is given."""
    positions = inputs.get("position_ids")
    if inputs.get("attention_mask") is not None or positions is None or positions.shape[1:] != (length,):
        return None
    starts = torch.nn.functional.pad(positions.cpu().diff(dim=1) != 1, (1, 0), value=True)
    return starts if starts[:, 1:].any() else None


def boundary_starts(inputs: Mapping[str, Any], rows: int, length: int) -> Tensor:
    """True where `cu_seq_lens_q` starts a document, and at the start of each row."""
    places = torch.arange(rows * length, device="cpu").view(rows, length)
    return torch.isin(places, inputs["cu_seq_lens_q"].cpu()) | (places % length == 0)


def _balance(edges: list[int], degree: int) -> Tensor:
    """[ranks, tokens] for one row. Where a document does not divide, its spare tokens go to the ranks with fewest."""
    places: list[list[int]] = [[] for _ in range(degree)]
    work = [0] * degree
    for start, stop in sorted(pairwise(edges), key=lambda document: document[0] - document[1]):
        # Counted from the end, so that the longer chunks are the late ones.
        chunks = [range(stop - span.stop, stop - span.start) for span in reversed(balanced(stop - start, 2 * degree))]
        hands = [[place for chunk in chunks_of(rank, degree) for place in chunks[chunk]] for rank in range(degree)]
        hands.sort(key=lambda hand: (-len(hand), -sum(hand)))
        for rank, hand in zip(sorted(range(degree), key=lambda r: (len(places[r]), work[r])), hands, strict=True):
            places[rank] += hand
            work[rank] += sum(hand) - len(hand) * (start - 1)
    return torch.tensor(places, device="cpu").sort(1).values


def reorder(tensor: Tensor, places: Tensor) -> Tensor:
    """The tokens at `places`, which is [rows or 1, tokens] and on the CPU."""
    places = to_device(places, tensor.device)
    if len(places) == 1:
        return tensor.index_select(1, places[0])
    rows = torch.arange(len(places), device=tensor.device)[:, None]
    return tensor.expand(len(places), *tensor.shape[1:])[rows, places]
