"""Taking back what a loss has recorded, such as metrics, when it was called for a trial or must be called again."""

from collections.abc import Callable
from numbers import Number
from typing import Any

from numpy import ndarray
from torch import Tensor
from torch.nn import Parameter

_MOST_ENTRIES = 1000  # A larger dict is data, and would be copied in each step.
# Notes the present state, and returns a function that goes back there.
Bookmark = Callable[[], Callable[[], None]]


def bookmark(records: Any, depth: int = 4) -> Callable[[], None]:
    """Of nested dicts, of lists that only grow, and of running sums in tensors.

    Only figures are taken back. A flag or an object may stand for something that a loss sets up once, such as a hook.
    """
    if type(records) is Tensor and records.numel() == 1 and not records.requires_grad:
        value = records.clone()
        return lambda: records.data.__setitem__(..., value)
    if isinstance(records, list):
        length = len(records)
        return lambda: records.__setitem__(slice(length, None), [x for x in records[length:] if not _is_figures(x)])
    if not (isinstance(records, dict) and depth and len(records) < _MOST_ENTRIES):
        return lambda: None
    entries = dict(records)
    rewinds = [bookmark(entry, depth - 1) for entry in entries.values() if isinstance(entry, dict | list | Tensor)]

    def rewind() -> None:
        for key, entry in list(records.items()):
            if key not in entries and _is_figures(entry):
                del records[key]
            elif key in entries and entry is not entries[key] and _is_figures(entry):
                records[key] = entries[key]
        records.update({key: entry for key, entry in entries.items() if key not in records})
        for each in rewinds:
            each()

    return rewind


def _is_figures(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_figures, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Number | Tensor | ndarray) and not isinstance(value, bool | Parameter)
