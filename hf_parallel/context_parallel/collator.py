"""Splitting a collated batch for one context-parallel rank."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hf_parallel.context_parallel.load_balance import Split
from hf_parallel.utils.padding import pad

IGNORED_LABEL = -100
# A split batch keeps the unsplit one under this key: masks and label counts are properties of whole sequences.
WHOLE = "whole_sequences"
READY_MADE_MASK = (
    "its attention_mask has 4 dimensions, or is a dict of such; give a 2-D mask, or position_ids for packed documents"
)
_PER_TOKEN = {
    "input_ids": 0,
    "inputs_embeds": 0,
    "token_type_ids": 0,
    "position_ids": 0,
    "attention_mask": 0,
    "labels": IGNORED_LABEL,
    "shift_labels": IGNORED_LABEL,
}


@dataclass(frozen=True)
class SequenceCollator:
    """Wraps any collator, and returns the shard of `rank`."""

    collator: Callable[[Any], Any]
    rank: int
    degree: int

    def __call__(self, samples: Any) -> Any:
        batch = self.collator(samples)
        if not isinstance(batch, Mapping) or not _is_usual(batch):
            return batch  # It is split at the first block instead, or refused on all ranks at once.
        return {**split_batch(batch, self.rank, self.degree), WHOLE: dict(batch)}


def tokens_of(batch: Mapping[str, Any]) -> Any:
    return batch.get("input_ids") if batch.get("input_ids") is not None else batch.get("inputs_embeds")


def obstacle(batch: Mapping[str, Any]) -> str | None:
    """Why this batch cannot be split, if it cannot."""
    mask = batch.get("attention_mask")
    if mask is not None and getattr(mask, "ndim", 4) > 3:
        return READY_MADE_MASK
    return None


def _is_usual(batch: Mapping[str, Any]) -> bool:
    selects_logits = not (isinstance(kept := batch.get("logits_to_keep", 0), int) and kept == 0)
    is_odd = selects_logits or "is_causal" in batch or obstacle(batch)
    return isinstance(tokens_of(batch), Tensor) and not is_odd


def split_batch(batch: Mapping[str, Any], rank: int, degree: int) -> dict[str, Any]:
    """Shift labels and number positions while the sequence is whole, then pad it to equal chunks and split."""
    batch, tokens = dict(batch), tokens_of(batch)
    rows, length = tokens.shape[:2]
    split = Split.of_batch(batch, rows, length, degree)
    if batch.get("position_ids") is None:
        batch["position_ids"] = torch.arange(length, device=tokens.device).expand(rows, -1)
    if batch.get("labels") is not None and batch.get("shift_labels") is None:
        batch["shift_labels"] = pad(batch["labels"][:, 1:], 1, length, IGNORED_LABEL)
    for name, padding_value in _PER_TOKEN.items():
        if batch.get(name) is not None:
            batch[name] = split.take(batch[name], rank, padding_value)
    return batch
