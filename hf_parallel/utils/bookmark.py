"""Taking back what a loss has recorded, such as metrics, when it was called for a trial or must be called again."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

_MOST_ENTRIES = 1000  # A larger dict is data, and would be copied in each step.
# Notes the present state, and returns a function that goes back there.
Bookmark = Callable[[], Callable[[], None]]


def bookmark(records: Any, depth: int = 4) -> Callable[[], None]:
    """Of nested dicts, of lists that only grow, and of running sums in tensors. Other objects are not looked into."""
    if isinstance(records, list):
        length = len(records)
        return lambda: records.__delitem__(slice(length, None))
    if type(records) is Tensor and records.numel() == 1 and not records.requires_grad:
        value = records.clone()
        return lambda: records.data.__setitem__(..., value)
    if not (isinstance(records, dict) and depth and len(records) < _MOST_ENTRIES):
        return lambda: None
    entries = dict(records)
    rewinds = [bookmark(entry, depth - 1) for entry in entries.values() if isinstance(entry, dict | list | Tensor)]

    def rewind() -> None:
        for key in records.keys() - entries.keys():
            del records[key]
        for key, entry in entries.items():
            records[key] = entry
        for each in rewinds:
            each()

    return rewind
