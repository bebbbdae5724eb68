"""Named ranges in torch's profiler."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch.autograd import profiler

_NOTHING = nullcontext()


def phase(name: str) -> AbstractContextManager[object]:
    """A range named `hf_parallel::name` while a profiler runs, and else nothing.

    A compiled graph has none. That is asked first, or Dynamo would compile again when a profiler starts.
    """
    if torch.compiler.is_compiling() or not profiler._is_profiler_enabled:
        return _NOTHING
    return profiler.record_function(f"hf_parallel::{name}")
