"""Column-parallel layers that feed a row-parallel one, with no communication between them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from torch import nn

from hf_parallel.distributed.shard_spec import Spans
from hf_parallel.tensor_parallel.linear import (
    Colwise,
    Linear,
    Rowwise,
    even_spans,
    linear_obstacle,
    row_obstacle,
    too_few,
)
from hf_parallel.tensor_parallel.region import Region
from hf_parallel.tensor_parallel.sequence import SequenceParallel
from hf_parallel.tensor_parallel.style import Sharding, Style
from hf_parallel.utils.patching import around_forward


@dataclass
class ColumnRow(Style):
    """Applies to the module that holds its layers, which it names relative to that module."""

    mixes_tokens = False

    columns: Sequence[str]
    row: str
    dropouts: Sequence[str] = field(default=(), kw_only=True)  # those between the columns and the row

    def members(self, owner: str = "") -> dict[str, type[Style]]:
        """The names of its layers in the module named `owner`, each with the style that it would have on its own."""
        prefix = f"{owner}." if owner else ""
        return {**{prefix + column: Colwise for column in self.columns}, prefix + self.row: Rowwise}

    def obstacle(self, module: nn.Module, tp_size: int) -> str | None:
        names = dict(module.named_modules())
        for name in (*self.columns, self.row):
            check = row_obstacle if name == self.row else linear_obstacle
            if reason := check(names[name]) if name in names else "there is no such layer":
                return f"{name}: {reason}"
        return None

    def shard(self, module: nn.Module, sharding: Sharding, sequence: SequenceParallel | None = None) -> None:
        """With `sequence`, the module takes and returns a shard of the tokens."""
        raise NotImplementedError

    def _connect(
        self, owner: nn.Module, spans: Sequence[Spans], sharding: Sharding, sequence: SequenceParallel | None
    ) -> None:
        """`spans` has an entry for each column and one for the row."""
        *columns, row = (Linear(owner.get_submodule(name)) for name in (*self.columns, self.row))
        region = Region(owner, [column.layer for column in columns], sharding, sequence, self.mixes_tokens)
        for number, (column, column_spans) in enumerate(zip(columns, spans[:-1], strict=True)):
            column.shard_outputs(column_spans, sharding)
            around_forward(column.layer, partial(region.run_column, number))
        row.shard_inputs(spans[-1], sharding, region.leave, splits_tokens=sequence is not None)
        around_forward(row.layer, region.run_row)
        around_forward(owner, region.run_owner)
        sharding.parallel_inputs.update(owner.get_submodule(name) for name in self.dropouts)
        sharding.regions.update({linear.layer: region for linear in (*columns, row)})
        sharding.reseeding.update(linear.layer for linear in (*columns, row))


@dataclass
class FeedForward(ColumnRow):
    """Shards an MLP by features. `columns` names its first linear layers, and `row` its last.

    What lies between them must treat each feature on its own. A column may hold a fused gate and up projection.
    """

    label = "split by features"

    def obstacle(self, module: nn.Module, tp_size: int) -> str | None:
        return super().obstacle(module, tp_size) or too_few(self._features(module), "features", tp_size)

    def shard(self, module: nn.Module, sharding: Sharding, sequence: SequenceParallel | None = None) -> None:
        axis, features = sharding.axis, self._features(module)
        row_spans = even_spans(features, axis.size)
        spans = [side_by_side(row_spans, Linear(module.get_submodule(name)).outputs) for name in self.columns]
        self._connect(module, [*spans, row_spans], sharding, sequence)

    def _features(self, module: nn.Module) -> int:
        return Linear(module.get_submodule(self.row)).inputs


def layers_of_regions(regions: Mapping[nn.Module, ColumnRow]) -> set[nn.Module]:
    return {owner.get_submodule(name) for owner, region in regions.items() for name in ("", *region.members())}


def side_by_side(spans: Spans, width: int) -> Spans:
    """The same spans in each of the projections that a layer of `width` outputs holds."""
    features = spans[-1][0].stop
    return tuple(tuple(range(at + span.start, at + span.stop) for at in range(0, width, features)) for (span,) in spans)
