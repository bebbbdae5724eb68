"""The columns of a real batch that a user's own `forward` needs beside the tokens, resized for a made-up batch."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

Dimension = tuple[str, int]  # of a column


@dataclass(frozen=True)
class Columns:
    """Only its size tells that a dimension runs along the tokens. One that is `fixed` has that size by chance."""

    values: Mapping[str, Any]
    rows: int
    source: int
    target: int | None = None  # the length of a decoder's sequence
    fixed: Dimension | None = None
    optional: frozenset[str] = frozenset()  # the model also runs without these

    def readings(self) -> Iterator["Columns"]:
        """The likeliest first."""
        yield self
        for name, value in self.values.items():
            for dim in range(1, getattr(value, "ndim", 0)):
                if self._length(name, value.shape[dim], 1, 1) is not None:
                    yield replace(self, fixed=(name, dim))

    def resized(self, rows: int, source: int, target: int) -> dict[str, Any]:
        def resize(name: str, value: Any) -> Any:
            if isinstance(value, Mapping):
                return {key: resize(name, entry) for key, entry in value.items()}
            if isinstance(value, list | tuple) and len(value) == self.rows:
                return [value[row % self.rows] for row in range(rows)]
            if not isinstance(value, Tensor) or value.shape[:1] != (self.rows,):
                return value
            for dim, size in enumerate(value.shape):
                length = self._length(name, size, source, target) if dim else rows
                if length is not None and size and (name, dim) != self.fixed:
                    value = value.index_select(dim, torch.arange(length, device=value.device) % size)
            may_be_places = value.dtype in (torch.int32, torch.int64) and bool((value <= self.source).all())
            return value.clamp(max=source - 1) if may_be_places and source < self.source else value

        return {name: resize(name, value) for name, value in self.values.items()}

    def _length(self, name: str, size: int, source: int, target: int) -> int | None:
        """A column may also have a value for each token but the first."""
        if size == self.target and (size != self.source or name.startswith(("label", "decoder"))):
            return target
        return source + size - self.source if size in (self.source, self.source - 1) else None


# Tiny models and the planner's copies are of the same class, and are run deep inside other code.
_shown: ContextVar[tuple[type, Columns] | None] = ContextVar("shown", default=None)


@contextmanager
def showing(kind: type, columns: Columns) -> Iterator[None]:
    """In the body, made-up batches for models of this class have `columns`."""
    token = _shown.set((kind, columns))
    try:
        yield
    finally:
        _shown.reset(token)


def extra_columns(model: Any, rows: int, source: int, target: int) -> dict[str, Any]:
    return _columns_of(model).resized(rows, source, target)


def needed_columns(model: Any, rows: int, source: int, target: int) -> dict[str, Any]:
    columns = extra_columns(model, rows, source, target)
    return {name: value for name, value in columns.items() if name not in _columns_of(model).optional}


def _columns_of(model: Any) -> Columns:
    shown = _shown.get()
    return shown[1] if shown and type(model) is shown[0] else Columns({}, 0, 0)
