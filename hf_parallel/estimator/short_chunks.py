"""Quicker dry runs of a hybrid. A scan pads their few tokens to a whole chunk, whose size changes no result."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from hf_parallel.estimator.scan_kernels import CHUNKED
from hf_parallel.modeling.structure import ModelStructure
from hf_parallel.modeling.token_mixers import Scan

_CHUNK = 8  # tokens


@contextmanager
def short_chunks(structure: ModelStructure) -> Iterator[None]:
    kinds = {type(layer): kind for layer, kind in structure.mixers.items()}
    with ExitStack() as stack:
        for call in (call for kind in kinds.values() for call in kind.calls):
            if call.name in CHUNKED and isinstance(call.mixer, Scan):
                stack.callback(call.file.__setitem__, call.name, function := call.file[call.name])
                call.file[call.name] = partial(_in_short_chunks, function, len(call.mixer.arguments))
        yield


def _in_short_chunks(function: Callable[..., Any], known: int, /, *args: Any, **kwargs: Any) -> Any:
    """An argument after the `known` ones may be the size itself."""
    return function(*args, **kwargs | ({"chunk_size": _CHUNK} if len(args) <= known else {}))
