"""Layers around a scan or a convolution, split by heads as attention is."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hf_parallel.distributed.collectives import all_reduce, all_reduce_grad
from hf_parallel.distributed.head_sharding import Heads, Share
from hf_parallel.distributed.mesh import Axis
from hf_parallel.distributed.shard_spec import Shards, Spans
from hf_parallel.tensor_parallel.column_row import ColumnRow
from hf_parallel.tensor_parallel.linear import Linear, row_obstacle, too_few
from hf_parallel.tensor_parallel.sequence import SequenceParallel
from hf_parallel.tensor_parallel.style import Sharding
from hf_parallel.utils.patching import around_forward, temporarily
from hf_parallel.utils.torch_function import function_name


@dataclass(kw_only=True)
class Mixer(ColumnRow):
    """`sections` says what lies side by side in the outputs of each column, and in each other weight and buffer.

    A section is a letter: H for the features of all heads, G for those of all groups, h for a value for each head, g
    for one for each group, and * for an equal part for each group. Ranks that share a group each hold its weights.
    """

    label = "split by heads"
    mixes_tokens = True
    sections: Mapping[str, str]
    heads: str  # These four name attributes of the layer. Without the last three, it has single channels.
    head_size: str | None = None
    groups: str | None = None
    group_size: str | None = None
    widths: Mapping[str, str] = field(default_factory=dict)  # attributes that must become those of this rank
    shared: Sequence[str] = ()  # layers that treat all heads alike
    before: Sequence[str] = ()  # layers that all ranks compute whole, before a column
    inner_row: str | None = None  # a layer that sums over the heads, and whose result goes to all of them
    group_norm: str | None = None  # an RMS norm over the features of each group

    def obstacle(self, module: Any, tp_size: int) -> str | None:
        if reason := super().obstacle(module, tp_size):
            return reason
        for name in filter(None, (self.heads, self.head_size, self.groups, self.group_size)):
            if not isinstance(_attribute(module, name), int):
                return f"it has no attribute {name}"
        known = (*self.sections, *self.shared, *self.before, self.row, self.inner_row or self.row)
        for name, _ in (*module.named_parameters(), *module.named_buffers()):
            if not any(f"{name}.".startswith(f"{owner}.") for owner in known):
                return f"it is not known how {name} goes with the heads"
        if self.inner_row and (reason := row_obstacle(module.get_submodule(self.inner_row))):
            return f"{self.inner_row}: {reason}"
        heads = self._heads(module)
        for name, tensor, dim in self._others(module):
            if tensor.shape[dim] != self._spans(module, self.sections[name], 1, tensor.shape[dim])[0][-1].stop:
                return f"{name} does not have a part for each head"
        if any(hasattr(_attribute(module, name), "base_layer") for name in self.sections.keys() - {*self.columns}):
            return "a layer whose weights it reads has an adapter"
        if "*" in self.sections.values():
            return too_few(heads.keys, "key heads", tp_size)
        return too_few(min(len(share.queries) for share in heads.shares(tp_size)) * tp_size, "heads", tp_size)

    def shard(self, module: Any, sharding: Sharding, sequence: SequenceParallel | None = None) -> None:
        axis, spans = sharding.axis, partial(self._spans, module, ranks=sharding.axis.size)
        columns = [
            spans(self.sections[name], width=Linear(module.get_submodule(name)).outputs) for name in self.columns
        ]
        features = spans("H")
        for name, tensor, dim in self._others(module):
            shards = Shards(dim, spans(self.sections[name], width=tensor.shape[dim]))
            if isinstance(tensor, nn.Parameter):
                sharding.shard(tensor, shards)
            else:
                around_forward(module, partial(_with_my_part, module, name, dim, shards.spans[axis.rank]))
        if self.inner_row:
            Linear(module.get_submodule(self.inner_row)).shard_inputs(features, sharding, partial(_summed, axis))
        for name in (*self.shared, *(self.before if sequence else ())):
            sharding.all_reduce_gradients(module.get_submodule(name).parameters())
        if self.group_norm and next((norm := module.get_submodule(self.group_norm)).parameters(), None) is not None:
            _shard_group_norm(norm, features, axis)
        widths = {name: sum(map(len, spans(sections)[axis.rank])) for name, sections in self.widths.items()}
        self._connect(module, [*columns, features], sharding, sequence)
        for path, width in widths.items():
            owner, _, name = path.rpartition(".")
            setattr(module.get_submodule(owner), name, width)

    def _heads(self, module: nn.Module) -> Heads:
        count = _attribute(module, self.heads)
        return Heads(count, _attribute(module, self.groups) if self.groups else count, 1)

    def _others(self, module: nn.Module) -> list[tuple[str, Tensor, int]]:
        """The tensors that are no column's, each with the dimension that has the heads."""
        tensors = (*module.named_parameters(), *module.named_buffers())
        return [
            (owner, tensor, next((dim for dim, size in enumerate(tensor.shape) if size > 1), 0))
            for owner in self.sections
            for name, tensor in tensors
            if owner not in self.columns and f"{name}.".startswith(f"{owner}.")
        ]

    def _spans(self, module: nn.Module, sections: str, ranks: int, width: int = 0) -> Spans:
        heads = self._heads(module)
        head_size, group_size = (_attribute(module, name) if name else 1 for name in (self.head_size, self.group_size))
        sizes = {"H": head_size, "h": 1, "G": group_size, "g": 1, "*": width // heads.keys}

        def of_rank(share: Share) -> tuple[range, ...]:
            start, spans = 0, []
            for letter in sections:
                mine, count = (share.queries, heads.queries) if letter in "Hh" else (share.keys, heads.keys)
                spans.append(range(start + mine.start * sizes[letter], start + mine.stop * sizes[letter]))
                start += count * sizes[letter]
            return tuple(spans)

        return tuple(map(of_rank, heads.shares(ranks)))


def _attribute(module: Any, path: str) -> Any:
    for name in path.split("."):
        module = getattr(module, name, None)
    return module


def _summed(axis: Axis, terms: Tensor) -> Tensor:
    """For work that differs on each rank."""
    return all_reduce_grad(all_reduce(terms, axis), axis)


def _with_my_part(
    module: Any, name: str, dim: int, spans: Sequence[range], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Of a buffer, which stays whole in the model."""
    mine = torch.cat([module._buffers[name].narrow(dim, span.start, len(span)) for span in spans], dim)
    with temporarily(module, "_buffers", module._buffers | {name: mine}):
        return forward(*args, **kwargs)


def _shard_group_norm(norm: Any, features: Spans, axis: Axis) -> None:
    """A rank has whole groups, or a part of one. In that case the norm's mean of squares is taken over its ranks."""
    (mine,), width = features[axis.rank], features[-1][0].stop
    size = getattr(norm, "group_size", None) or width // getattr(norm, "n_groups", 1)
    local = {"group_size": min(size, len(mine)), "n_groups": max(len(mine) // size, 1)}
    vars(norm).update({name: value for name, value in local.items() if name in vars(norm)})
    if all(len(span) % size == 0 for (span,) in features):
        return

    def with_whole_means(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with _MeanOverRanks(axis, mine.start // size, width // size, len(mine) / size) as mode:
            output = forward(*args, **kwargs)
        if mode.calls != 1:
            raise ValueError(
                f"A kernel has replaced {type(norm).__name__}, whose groups tp_size has split. Load the model without "
                f"it, or use a tp_size that divides {width // size}."
            )
        return output

    around_forward(norm, with_whole_means)


class _MeanOverRanks(TorchFunctionMode):
    def __init__(self, axis: Axis, group: int, groups: int, share: float) -> None:
        super().__init__()
        self._axis, self._group, self._groups, self._share, self.calls = axis, group, groups, share, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if function_name(func) != "mean":
            return result
        self.calls += 1
        placed = functional.pad(result * self._share, (self._group, self._groups - self._group - 1))
        return _summed(self._axis, placed)[..., self._group, None]
