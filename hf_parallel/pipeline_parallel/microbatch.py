"""Splitting a batch into micro-batches, and concatenating them again: `scatter` and `gather`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hf_parallel.distributed.shard_spec import balanced
from hf_parallel.modeling.packing import boundaries_of_rows


@dataclass(frozen=True, eq=False)
class NoChunk:
    """Marks a tensor that `scatter` hands whole to every micro-batch."""

    tensor: Tensor

    def __post_init__(self) -> None:
        if not isinstance(self.tensor, Tensor):
            raise TypeError(f"NoChunk wraps a tensor, not {type(self.tensor).__name__}; other values are never split.")


class Batch:
    """One tensor (it is then `atomic`), or several values of which at least one is a tensor."""

    def __init__(self, values: Tensor | Iterable[Any]) -> None:
        self[:] = values

    @property
    def tensor(self) -> Tensor:
        if not self.atomic:
            raise AttributeError("This batch holds several values: use `values` or an index.")
        return self._values[0]

    @property
    def values(self) -> Any:
        """The tensor, or a tuple of the values."""
        return self._values[0] if self.atomic else tuple(self._values)

    def call(self, function: Callable[..., Any]) -> "Batch":
        """The batch of what `function` returns, given the values as its arguments."""
        result, unchunked = Batch(function(*self)), [self._values[place] for place in self._unchunked]
        result._unchunked = {place for place, value in enumerate(result) if any(value is each for each in unchunked)}
        return result

    def __len__(self) -> int:
        return len(self._values)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._values)

    def __getitem__(self, index: int | slice) -> Any:
        return tuple(self._values)[index]

    def __setitem__(self, index: int | slice, value: Any) -> None:
        if index == slice(None):
            values = [value] if isinstance(value, Tensor) else list(value)
            _tensors(values)
            self._values: list[Any] = values
            self.atomic = isinstance(value, Tensor) or (len(values) == 1 and getattr(self, "atomic", False))
            self._unchunked: set[int] = set()
        elif isinstance(index, int):
            values = list(self._values)
            values[index] = value
            _tensors(values)
            self._values = values
            self._unchunked.discard(index % len(values))
        else:
            raise NotImplementedError("Assign to one index, or to all values with [:].")

    def __repr__(self) -> str:
        return f"Batch({self.values!r})"


def scatter(*inputs: Any, chunks: int) -> list[Batch]:
    """Split tensors along their first dimension into `chunks` micro-batches, or one for each row if rows are fewer.

    Every micro-batch gets the other values, and `NoChunk` tensors, whole.
    """
    if type(chunks) is not int or chunks < 1:
        raise ValueError(f"chunks must be a whole number of at least 1, not {chunks!r}.")
    unchunked = {place for place, value in enumerate(inputs) if isinstance(value, NoChunk)}
    values = [value.tensor if isinstance(value, NoChunk) else value for value in inputs]
    devices = {str(tensor.device) for tensor in _tensors(values)}
    if len(devices) > 1:
        raise ValueError(f"All tensors must be on one device, but they are on {' and '.join(sorted(devices))}.")
    shapes = [tuple(value.shape) for value in inputs if isinstance(value, Tensor)]
    if () in shapes or len({shape[0] for shape in shapes}) != 1:
        raise ValueError(
            f"scatter needs tensors with one batch size to split, but got the shapes {shapes}. "
            "Wrap in NoChunk those, and only those, that have no batch dimension."
        )

    batches = []
    for rows in _row_slices(shapes[0][0], chunks):
        part = [value[rows] if isinstance(inputs[place], Tensor) else value for place, value in enumerate(values)]
        batches.append(Batch(part[0] if len(part) == 1 else part))
        batches[-1]._unchunked = set(unchunked)
    return batches


def gather(batches: Sequence[Batch]) -> Any:
    """Undo `scatter`: a tensor for atomic batches, else a tuple.

    What was handed whole to every micro-batch comes back once; other values that differ come back as a list.
    """
    if len({len(batch) for batch in batches}) != 1:
        raise ValueError(f"gather needs batches with equally many values, but got {[len(batch) for batch in batches]}.")
    joined = []
    for place, column in enumerate(zip(*batches, strict=True)):
        are_tensors = {isinstance(value, Tensor) for value in column}
        if len(are_tensors) > 1:
            raise TypeError(f"Value {place} is a tensor in some batches and not in others.")
        if are_tensors == {False}:
            joined.append(column[0] if all(value is column[0] for value in column) else list(column))
        else:
            joined.append(column[0] if all(place in batch._unchunked for batch in batches) else torch.cat(column))
    return joined[0] if batches[0].atomic else tuple(joined)


def scatter_inputs(inputs: Mapping[str, Any], rows: int, chunks: int) -> list[dict[str, Any]]:
    """Split a collator's output: each tensor or list with one entry for each of `rows` samples, at any depth.

    The boundaries of packed documents go with their rows.
    """

    def take(value: Any, part: slice) -> Any:
        if isinstance(value, Mapping):
            return {key: take(entry, part) for key, entry in value.items()} | boundaries_of_rows(value, rows, part)
        is_per_sample = (isinstance(value, list) or getattr(value, "ndim", 0) > 0) and len(value) == rows
        return value[part] if is_per_sample else value

    return [take(inputs, part) for part in _row_slices(rows, chunks)]


def is_media(name: str) -> bool:
    """Beside text, such an entry is listed by image, clip or patch, and not by row."""
    return name.startswith(("pixel_", "image_", "video_", "audio_", "input_features")) and not name.endswith("_mask")


def media_follow_rows(inputs: Mapping[str, Any], config: Any) -> bool:
    """Whether the images or audio that a batch has beside its text, if any, can be split by rows with it."""
    tokens, media = inputs.get("input_ids"), [v for name, v in inputs.items() if is_media(name) and v is not None]
    if tokens is None or not media:
        return True
    ids = [getattr(config, f"{kind}_token_id", None) for kind in ("image", "video", "audio")]
    counts = [set((tokens == token).sum(-1).tolist()) for token in ids if token is not None]
    rows_are_alike = all(len(each) == 1 for each in counts) and any(each != {0} for each in counts)
    return rows_are_alike and all(isinstance(value, Tensor) and len(value) == len(tokens) for value in media)


def _row_slices(rows: int, chunks: int) -> list[slice]:
    return [slice(span.start, span.stop) for span in balanced(rows, max(1, min(chunks, rows)))]


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    tensors = [value for value in values if isinstance(value, Tensor)]
    if not tensors:
        raise TypeError(f"A batch needs at least one tensor, but got {[type(value).__name__ for value in values]}.")
    return tensors
