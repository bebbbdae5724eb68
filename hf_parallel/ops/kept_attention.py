"""Selective checkpointing: a block that runs again takes the results of attention from its first run.

Attention is the one part of a block whose time grows with the square of the length, and its results are small.
"""

import re
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from hf_parallel.utils.pytree import map_tensors
from hf_parallel.utils.rng import default_generators

T = TypeVar("T")
_SDPA_KERNEL = re.compile(r"_scaled_dot_product_(flash|efficient|cudnn)_attention(_for_cpu)?")
_running: ContextVar["KeepingAttention | None"] = ContextVar("keeping_attention", default=None)


class KeepingAttention:
    """Stands for the `function` of one activation checkpoint, and keeps the results for as long as that lives."""

    def __init__(self, function: Callable[..., Any], *, watches_sdpa: bool) -> None:
        self._function, self._watches_sdpa = function, watches_sdpa
        self._kept: dict[Hashable, tuple[Any, list[Tensor]]] = {}  # results, and the random state after them
        self._calls = Counter[Hashable]()  # of the present run
        self._has_run = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._calls.clear()
        token = _running.set(self)
        try:
            with _SdpaKernels() if self._watches_sdpa else nullcontext():
                return self._function(*args, **kwargs)
        finally:
            self._has_run = True
            _running.reset(token)

    def result(self, kind: Hashable, compute: Callable[[], T], device: torch.device) -> T:
        self._calls[kind] += 1
        key, generators = (kind, self._calls[kind]), default_generators(device)
        if key in self._kept:
            result, states = self._kept[key]
            for generator, state in zip(generators, states, strict=True):  # as attention's dropout had left them
                generator.set_state(state)
            return map_tensors(Tensor.detach, result)
        result = compute()
        if not self._has_run:  # A copy, as a compiled graph writes over what it no longer needs.
            self._kept[key] = map_tensors(Tensor.clone, result), [generator.get_state() for generator in generators]
        return result


def kept_or_computed(kind: Hashable, compute: Callable[[], T], device: torch.device) -> T:
    """Called where autograd does not look. Calls of one `kind` are matched by their order."""
    keeping = _running.get()
    return keeping.result(kind, compute, device) if keeping else compute()


class _SdpaKernels(TorchDispatchMode):
    """It lies below autograd, which therefore saves what it always does."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        compute = partial(func, *args, **kwargs or {})
        if not _is_sdpa_kernel(func):
            return compute()
        # A reentrant checkpoint first runs without gradients, and may then not ask for the log-sum-exp.
        flags = tuple(value for value in args if isinstance(value, bool))
        return kept_or_computed((func, flags), compute, args[0].device)


@cache
def _is_sdpa_kernel(func: Any) -> bool:
    return bool(_SDPA_KERNEL.fullmatch(func.overloadpacket.__name__))
