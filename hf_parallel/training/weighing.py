"""How the losses of micro-batches add up to the loss of the global batch.

A loss that was divided by the global `num_items_in_batch` simply adds up. Any other is weighted by its share of the
batch. Whether a model uses that number cannot be read from its signature, so we watch what happens to it.
"""

import enum
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hf_parallel.context.collator import IGNORED_LABEL
from hf_parallel.modules import tensors_in
from hf_parallel.pipeline.microbatch import scatter_inputs

logger = logging.getLogger("hf_parallel")
Inputs = Mapping[str, Any]


class ItemCount(Tensor):
    """`num_items_in_batch`. Torch gives all that is computed from it this type too, a loss included."""


class Reduction(enum.Enum):
    """What a loss that ignores `num_items_in_batch` does with its terms."""

    MEAN_OF_LABELS = enum.auto()
    MEAN_OF_ROWS = enum.auto()
    SUM = enum.auto()


@dataclass(frozen=True)
class Size:
    rows: int = 0
    labels: int = 0

    def __add__(self, other: "Size") -> "Size":
        return Size(self.rows + other.rows, self.labels + other.labels)

    def weight(self, total: "Size", reduction: Reduction) -> float:
        if reduction is Reduction.SUM:
            return float(self.labels > 0)
        if reduction is Reduction.MEAN_OF_ROWS:
            return self.rows / total.rows
        return self.labels / max(total.labels, 1)


def rows_of(inputs: Inputs) -> int:
    named = [inputs.get(name) for name in ("input_ids", "inputs_embeds", "pixel_values", "labels")]
    return next((len(tensor) for tensor in tensors_in([named, dict(inputs)]) if tensor.ndim), 0)


def size_of(inputs: Inputs, *, shifts_labels: bool) -> Size:
    rows, labels = rows_of(inputs), inputs.get("labels")
    if isinstance(inputs.get("shift_labels"), Tensor):
        labels = inputs["shift_labels"]
    elif isinstance(labels, Tensor) and shifts_labels:
        labels = labels[..., 1:]
    if isinstance(labels, Tensor) and not labels.is_floating_point():
        return Size(rows, int((labels != IGNORED_LABEL).sum()))
    if "start_positions" in inputs and "input_ids" in inputs:  # Answers beyond the end are ignored.
        starts, ends = (
            int((inputs[name] < inputs["input_ids"].shape[1]).sum()) for name in ("start_positions", "end_positions")
        )
        if starts != ends:
            raise ValueError(
                "An answer starts inside its input and ends beyond it, so the two halves of the loss cannot be "
                "weighted together. Put both positions inside or both outside, or use tp_size alone."
            )
        return Size(rows, starts)
    return Size(rows, rows)


def with_one_label(inputs: Inputs) -> dict[str, Any]:
    """For a micro-batch that counts for nothing: a mean over no labels would turn its zero gradient into NaN."""
    patched = dict(inputs)
    for name in ("labels", "shift_labels"):
        if isinstance(labels := inputs.get(name), Tensor) and labels.ndim:
            patched[name] = labels.clone()
            patched[name][..., -1] = 0
    return patched


def find_reduction(inputs: Inputs, loss_of: Callable[[Inputs], float], *, shifts_labels: bool) -> Reduction:
    """Try a user's loss on a few rows, on the same rows with fewer labels, and on both together."""
    rows = rows_of(inputs)
    first = scatter_inputs(inputs, rows, -(-rows // 2))[0]
    second = {
        name: _with_fewer(value) if name in ("labels", "shift_labels") else value for name, value in first.items()
    }
    both = {name: _stacked(first[name], second[name], rows_of(first)) for name in first}
    *apart, together = (loss_of(batch) for batch in (first, second, both))
    sizes = [size_of(batch, shifts_labels=shifts_labels) for batch in (first, second)]

    def error(reduction: Reduction) -> float:
        expected = sum(
            loss * size.weight(sizes[0] + sizes[1], reduction) for loss, size in zip(apart, sizes, strict=True)
        )
        return abs(expected - together) / max(abs(together), 1e-12)

    usual, best = Reduction.MEAN_OF_LABELS, min(Reduction, key=error)
    chosen = best if error(usual) > 1e-5 and error(best) < error(usual) / 10 else usual
    if error(chosen) > 1e-3:
        logger.warning(
            "The loss is neither a sum nor a mean over labels or rows, so it depends on how the batch is cut. "
            "Each micro-batch is weighted by its labels."
        )
    return chosen


def _with_fewer(labels: Any) -> Any:
    if not isinstance(labels, Tensor) or labels.ndim != 2 or labels.is_floating_point():
        return labels
    labelled = labels != IGNORED_LABEL
    return labels.masked_fill(labelled.cumsum(1) <= 2 * labelled.sum(1, keepdim=True) // 3, IGNORED_LABEL)


def _stacked(first: Any, second: Any, rows: int) -> Any:
    if isinstance(first, Tensor) and first.ndim and len(first) == rows:
        return torch.cat([first, second])
    return first + second if isinstance(first, list) and len(first) == rows else first
