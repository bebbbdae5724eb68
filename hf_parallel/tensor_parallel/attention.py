"""Attention, split by heads."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from hf_parallel.distributed.collectives import all_reduce, all_reduce_grad
from hf_parallel.distributed.head_sharding import Heads, Packing, Share
from hf_parallel.distributed.mesh import Axis
from hf_parallel.distributed.shard_spec import Shards
from hf_parallel.tensor_parallel.column_row import ColumnRow
from hf_parallel.tensor_parallel.linear import Linear, too_few
from hf_parallel.tensor_parallel.sequence import SequenceParallel
from hf_parallel.tensor_parallel.style import Sharding
from hf_parallel.utils.patching import around_forward, on_input, on_output

_HEAD_COUNTS: dict[str, Callable[[Share], int]] = {
    **dict.fromkeys(["num_heads", "n_heads", "num_attention_heads"], lambda mine: len(mine.queries)),
    **dict.fromkeys(["num_key_value_heads", "num_kv_heads"], lambda mine: len(mine.keys)),
    "num_key_value_groups": lambda mine: len(mine.queries) // len(mine.keys),
}


@dataclass(kw_only=True)
class Attention(ColumnRow):
    """Shards attention by heads. `columns` names the query, key and value projections, or one fused projection.

    `row` names the output projection. The other options name attributes of the module that holds the columns.
    """

    label = "split by heads"
    mixes_tokens = True
    packing: Packing | None = None
    gated: bool = False  # each head's query is followed by as many features of a gate
    head_size: str = "head_dim"
    widths: Sequence[str] = ()  # numbers that must become the width of this rank's queries
    reads_config: bool = False  # it counts its heads in `self.config`
    head_norms: Sequence[str] = ()  # applied to each head alike
    wide_norms: Sequence[str] = ()  # applied to all queries, and to all keys, at once
    head_tables: Sequence[str] = ()  # embeddings with a column for each head, where present
    head_vectors: Sequence[str] = ()  # parameters with a value for each head

    def obstacle(self, module: nn.Module, tp_size: int) -> str | None:
        if reason := super().obstacle(module, tp_size):
            return reason
        if not hasattr(self._attention(module), self.head_size):
            return f"it has no attribute {self.head_size} that gives the size of a head"
        return too_few(self._heads(module).queries, "heads", tp_size)

    def shard(self, module: nn.Module, sharding: Sharding, sequence: SequenceParallel | None = None) -> None:
        axis, attention, heads = sharding.axis, self._attention(module), self._heads(module)
        queries, keys = heads.query_spans(axis.size), heads.key_spans(axis.size)
        columns = [heads.fused_spans(axis.size, self.packing) if self.packing else queries, keys, keys]
        if self.gated:
            columns[0] = heads.query_spans(axis.size, per_head=2 * heads.size)
        self._connect(module, [*columns[: len(self.columns)], queries], sharding, sequence)

        self._set_head_counts(attention, heads.shares(axis.size)[axis.rank])
        _shard_masks_by_head(attention, heads.queries, heads.shares(axis.size)[axis.rank].queries)
        for name in (*self.head_norms, *self.wide_norms):
            sharding.all_reduce_gradients(attention.get_submodule(name).parameters())
        for name, spans in zip(self.wide_norms, (queries, keys), strict=False):
            _run_on_all_heads(attention.get_submodule(name), Shards(0, spans), axis)
        single_heads = heads.query_spans(axis.size, per_head=1)
        for name in self.head_tables:
            if hasattr(attention, name):
                sharding.shard(getattr(attention, name).weight, Shards(1, single_heads))
                sharding.heads[heads.queries] = len(single_heads[axis.rank][0])
        for name in self.head_vectors:
            sharding.shard(getattr(attention, name), Shards(0, single_heads))

    def _attention(self, module: nn.Module) -> nn.Module:
        return module.get_submodule(self.columns[0].rpartition(".")[0])

    def _heads(self, module: nn.Module) -> Heads:
        size = getattr(self._attention(module), self.head_size)
        queries = Linear(module.get_submodule(self.row)).inputs // size
        all_heads = sum(Linear(module.get_submodule(name)).outputs for name in self.columns) // size
        return Heads(queries, (all_heads - queries * (1 + self.gated)) // 2, size)

    def _set_head_counts(self, attention: Any, mine: Share) -> None:
        counts = {name: count(mine) for name, count in _HEAD_COUNTS.items()}
        vars(attention).update({name: count for name, count in counts.items() if name in vars(attention)})
        vars(attention).update(dict.fromkeys(self.widths, mine.width))
        if self.reads_config:
            attention.config = _ConfigView(attention.config, counts)


class _ConfigView:
    """A config with some values changed for one reader. The model's own config is saved, so it stays as it is."""

    def __init__(self, config: object, changes: Mapping[str, int]) -> None:
        vars(self).update(changes, _config=config)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_config"), name)


def _shard_masks_by_head(attention: nn.Module, heads: int, mine: range) -> None:
    """A mask may differ from head to head, as it does with ALiBi."""

    def my_heads(mask: Any) -> Any:
        per_head = isinstance(mask, Tensor) and mask.ndim == 4 and mask.shape[1] == heads
        return mask[:, mine.start : mine.stop] if per_head else mask

    places = {at for at, name in enumerate(inspect.signature(attention.forward).parameters) if name.endswith("mask")}

    def with_my_heads(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return forward(
            *[my_heads(value) if at in places else value for at, value in enumerate(args)],
            **{name: my_heads(value) if name.endswith("mask") else value for name, value in kwargs.items()},
        )

    around_forward(attention, with_my_heads)


def _run_on_all_heads(norm: nn.Module, shards: Shards, axis: Axis) -> None:
    (mine,), width = shards.spans[axis.rank], shards.spans[-1][0].stop
    counted = all(ranks[0] == axis.rank for ranks in shards.holders.values() if axis.rank in ranks)

    def all_heads(values: Tensor) -> Tensor:
        placed = nn.functional.pad(values * counted, (mine.start, width - mine.stop))
        return all_reduce_grad(all_reduce(placed, axis), axis)

    on_input(norm, all_heads)
    on_output(norm, lambda values: values[..., mine.start : mine.stop].contiguous())
