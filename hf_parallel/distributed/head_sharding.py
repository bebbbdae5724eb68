"""Sharding attention heads (MHA, GQA or MQA) over ranks, whether or not their numbers divide."""

from dataclasses import dataclass
from typing import Literal

from hf_parallel.distributed.shard_spec import Spans, balanced

# How one projection orders its outputs: all queries, keys, values; or for each key head its queries, key and value.
Packing = Literal["stacked", "grouped"]


@dataclass(frozen=True)
class Share:
    """The heads of one rank. Each of its key heads serves equally many of its query heads, as the kernels expect."""

    queries: range
    keys: range
    head_size: int

    @property
    def width(self) -> int:
        return len(self.queries) * self.head_size


@dataclass(frozen=True)
class Heads:
    queries: int
    keys: int
    size: int

    def shares(self, tp_size: int) -> list[Share]:
        """Whole groups for each rank. If groups run out, several ranks hold a key head and split its queries."""
        group = self.queries // self.keys
        if self.keys >= tp_size:
            return [Share(_scaled(keys, group), keys, self.size) for keys in balanced(self.keys, tp_size)]
        return [
            Share(_moved(queries, key * group), range(key, key + 1), self.size)
            for key, ranks in enumerate(balanced(tp_size, self.keys))
            for queries in balanced(group, len(ranks))
        ]

    def query_spans(self, tp_size: int, *, per_head: int | None = None) -> Spans:
        return tuple((_scaled(share.queries, per_head or self.size),) for share in self.shares(tp_size))

    def key_spans(self, tp_size: int) -> Spans:
        return tuple((_scaled(share.keys, self.size),) for share in self.shares(tp_size))

    def fused_spans(self, tp_size: int, packing: Packing) -> Spans:
        return tuple(
            tuple(_scaled(heads, self.size) for heads in self._fused_heads(share, packing))
            for share in self.shares(tp_size)
        )

    def _fused_heads(self, share: Share, packing: Packing) -> list[range]:
        if packing == "stacked":
            return [share.queries, _moved(share.keys, self.queries), _moved(share.keys, self.queries + self.keys)]
        group = self.queries // self.keys
        groups = _scaled(share.keys, group + 2)
        if len(share.queries) == group * len(share.keys):
            return [groups]
        return [_moved(share.queries, 2 * share.keys.start), groups[-2:]]


def _scaled(span: range, factor: int) -> range:
    return range(span.start * factor, span.stop * factor)


def _moved(span: range, by: int) -> range:
    return range(span.start + by, span.stop + by)
