"""Scaling each micro-batch's loss, so that the losses of all ranks add up to that of the global batch.

A loss that was divided by the global `num_items_in_batch` simply adds up. Any other is weighted by its share of the
batch. Whether a model uses that number cannot be read from its signature, so we watch what happens to it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from hf_parallel.context_parallel.collator import IGNORED_LABEL
from hf_parallel.utils.pytree import tensors_in

Inputs = Mapping[str, Any]


class ItemCount(Tensor):
    """`num_items_in_batch`. Torch gives all that is computed from it this type too, a loss included."""


@dataclass(frozen=True)
class Size:
    rows: int = 0
    labels: int = 0
    terms: float = 0  # what the loss takes its mean over

    @property
    def is_empty(self) -> bool:
        """Whether a mean may have nothing to divide by."""
        return not (self.labels and self.terms)

    def __add__(self, other: "Size") -> "Size":
        return Size(self.rows + other.rows, self.labels + other.labels, self.terms + other.terms)


@dataclass(frozen=True)
class Reduction:
    """What a loss does with its terms: a sum, or a mean over labels, rows or the entries of a column of the batch."""

    over: Literal["labels", "rows", "column", "nothing"] = "labels"
    column: str = ""
    positions: tuple[int | None, int | None] = (None, None)  # the slice of the column's tokens
    ignored: int | None = None  # The entries that differ from this are counted. With None, the entries are summed.
    class_weights: tuple[float, ...] | None = None  # that each counted entry has
    factors: str = ""  # another column, by which each is multiplied
    # Another term divides by `num_items_in_batch`. It is given its share of that number, which undoes the weight.
    shares_count: bool = False

    def size(self, inputs: Inputs, *, shifts_labels: bool) -> Size:
        rows, labels = rows_of(inputs), _labels_of(inputs, shifts_labels)
        count = rows if labels is None else len(labels)
        if self.over == "column" and {self.column, self.factors} - {""} <= inputs.keys():
            return Size(rows, count, self._column_total(inputs) if rows else 0)
        return Size(rows, count, {"labels": count, "nothing": min(rows, 1)}.get(self.over, rows))

    def weight(self, size: Size, total: Size) -> float:
        if self.over == "nothing":
            return size.terms
        return size.terms / total.terms if total.terms else 0.0

    def share_of_count(self, weight: float) -> float:
        """The part of `num_items_in_batch` that a micro-batch of this weight is given."""
        return (weight or 1.0) if self.shares_count else 1.0

    def _column_total(self, inputs: Inputs) -> float:
        entries, factors = inputs[self.column], inputs.get(self.factors)
        terms = (entries if self.ignored is None else entries != self.ignored).double()
        if self.class_weights:
            terms = terms * terms.new_tensor(self.class_weights)[entries.long().clamp(0, len(self.class_weights) - 1)]
        if factors is not None and factors.shape == terms.shape[: factors.ndim]:
            terms = (terms.movedim(0, -1) * factors.movedim(0, -1)).movedim(-1, 0)
        return float((terms[:, slice(*self.positions)] if terms.ndim > 1 else terms).sum())


def known_term(loss: Tensor, size: Size, weight: float) -> Tensor:
    """A micro-batch's term of the global loss, for a loss that either is counted or is a mean of this `weight`."""
    weight = float(size.rows > 0) if isinstance(loss, ItemCount) else weight
    return loss.as_subclass(Tensor) * weight if weight else loss.as_subclass(Tensor).nan_to_num() * 0


def rows_of(inputs: Inputs) -> int:
    named = [inputs.get(name) for name in ("input_ids", "inputs_embeds", "pixel_values", "labels")]
    return next((len(tensor) for tensor in tensors_in([named, dict(inputs)]) if tensor.ndim), 0)


def most_targets(inputs: Inputs) -> int | None:
    """A stock loss may shift or drop labels, but makes up none."""
    given = tensors_in([inputs.get("labels"), inputs.get("shift_labels")])
    return max((int((labels != IGNORED_LABEL).sum()) for labels in given if labels.is_cpu), default=None)


def has_half_an_answer(inputs: Inputs) -> bool:
    """A question-answering loss takes one mean over starts and one over ends. These need equal counts."""
    starts, ends = (_answers_inside(inputs, name) for name in ("start_positions", "end_positions"))
    return starts is not None and ends is not None and len(starts) != len(ends)


def with_one_label(inputs: Inputs) -> dict[str, Any]:
    """For a micro-batch that counts for nothing: a mean over no labels would turn its zero gradient into NaN."""
    patched = dict(inputs)
    for name in ("labels", "shift_labels"):
        if isinstance(labels := inputs.get(name), Tensor) and labels.ndim:
            patched[name] = labels.clone()
            patched[name][..., -1] = 0
    return patched


def _labels_of(inputs: Inputs, shifts_labels: bool) -> Tensor | None:
    """Those that are not ignored, flattened; None if the targets are not classes."""
    labels = inputs.get("labels")
    if isinstance(inputs.get("shift_labels"), Tensor):
        labels = inputs["shift_labels"]
    elif isinstance(labels, Tensor) and shifts_labels:
        labels = labels[..., 1:]
    if isinstance(labels, Tensor) and not labels.is_floating_point():
        return labels[labels != IGNORED_LABEL]
    return _answers_inside(inputs, "start_positions")


def _answers_inside(inputs: Inputs, name: str) -> Tensor | None:
    if inputs.get(name) is None or inputs.get("input_ids") is None:
        return None
    return inputs[name][inputs[name] < inputs["input_ids"].shape[1]]


def watched_count(count: Tensor | int | None, share: float) -> Tensor | None:
    """A micro-batch's `share` of `num_items_in_batch`, as an `ItemCount`."""
    if count is None:
        return None
    # At least 1: a global batch with no label has no loss and no gradient, rather than NaN.
    items = torch.as_tensor(count).clamp(min=1)
    return (items if share == 1 else items * share).as_subclass(ItemCount)
