"""Column-parallel layers that feed a row-parallel one, with no communication between them."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from hf_parallel.distributed.collectives import all_gather_scatter_grad, all_reduce, all_reduce_grad, reduce_scatter
from hf_parallel.distributed.mesh import Axis
from hf_parallel.distributed.shard_spec import Spans
from hf_parallel.tensor_parallel.linear import Linear, even_spans, linear_obstacle, row_obstacle, too_few
from hf_parallel.tensor_parallel.sequence import SequenceParallel
from hf_parallel.tensor_parallel.style import Sharding, Style
from hf_parallel.utils.patching import around_forward
from hf_parallel.utils.rng import draw, mix, seeded


@dataclass
class ColumnRow(Style):
    """Applies to the module that holds its layers, which it names relative to that module."""

    columns: Sequence[str]
    row: str
    dropouts: Sequence[str] = field(default=(), kw_only=True)  # those between the columns and the row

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
        self,
        owner: nn.Module,
        spans: Sequence[Spans],
        sharding: Sharding,
        enter: Callable[[Tensor], Tensor],
        leave: Callable[[Tensor], Tensor],
        *,
        splits_tokens: bool,
    ) -> None:
        """`spans` has an entry for each column and one for the row."""
        *columns, row = (Linear(owner.get_submodule(name)) for name in (*self.columns, self.row))
        passage = _Passage(owner, sharding.axis, enter)
        for column, column_spans in zip(columns, spans[:-1], strict=True):
            column.shard_outputs(column_spans, sharding)
            around_forward(column.layer, passage.through_column)
        row.shard_inputs(spans[-1], sharding, leave, splits_tokens=splits_tokens)
        # Also after an exception: that is how activation checkpointing ends a recomputation early.
        for module in (row.layer, owner):
            module.register_forward_hook(passage.close, always_call=True)
        sharding.parallel_inputs.update(owner.get_submodule(name) for name in self.dropouts)


class _Passage:
    """One forward pass through a region. Inside it each rank has its own random stream, for every kind of dropout."""

    def __init__(self, owner: nn.Module, axis: Axis, enter: Callable[[Tensor], Tensor]) -> None:
        self._owner, self._axis, self._enter = owner, axis, enter
        self._last: tuple[Tensor, Tensor] | None = None
        self._stream = ExitStack()

    def through_column(self, forward: Callable[..., Tensor], hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self._stream.close()
        # Columns with one input share one collective.
        if self._last is None or self._last[0] is not hidden:
            self._last = hidden, self._enter(hidden)
        output = forward(self._last[1], *args, **kwargs)
        if self._owner.training:
            self._stream.enter_context(seeded(mix(draw(), self._axis.rank), hidden.device))
        return output

    def close(self, *_: object) -> None:
        self._last = None
        self._stream.close()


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
        self._connect(
            module,
            [*spans, row_spans],
            sharding,
            enter=lambda hidden: (
                all_gather_scatter_grad(hidden, axis, -2) if sequence else all_reduce_grad(hidden, axis)
            ),
            leave=lambda output: reduce_scatter(output, axis, -2) if sequence else all_reduce(output, axis),
            splits_tokens=sequence is not None,
        )

    def _features(self, module: nn.Module) -> int:
        return Linear(module.get_submodule(self.row)).inputs


def side_by_side(spans: Spans, width: int) -> Spans:
    """The same spans in each of the projections that a layer of `width` outputs holds."""
    features = spans[-1][0].stop
    return tuple(tuple(range(at + span.start, at + span.stop) for at in range(0, width, features)) for (span,) in spans)
