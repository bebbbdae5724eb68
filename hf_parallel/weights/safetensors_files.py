"""Safetensors files, read by boxes."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.modeling_utils import str_to_torch_dtype

from hf_parallel.distributed.shard_spec import Box, index
from hf_parallel.weights.lazy_tensor import LazyTensor

DTYPES = str_to_torch_dtype | {"C64": torch.complex64}


class SafetensorsFile(AbstractContextManager["SafetensorsFile"]):
    """Stands in for `safetensors.safe_open`, and gives lazy tensors."""

    def __init__(self, path: str | Path, *args: object, **kwargs: object) -> None:
        self._path = Path(path).absolute()
        with self._opened() as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 - not a dict
            self._tensors = {name: (part.get_shape(), DTYPES[part.get_dtype()]) for name, part in slices.items()}
            self.metadata: Callable[[], dict[str, str]] = partial(dict, file.metadata() or {})
        self._version = self._current_version()

    def keys(self) -> list[str]:
        return list(self._tensors)

    def get_slice(self, name: str) -> Tensor:
        return LazyTensor.of(*self._tensors[name], partial(self._read, name))

    get_tensor = get_slice

    def __exit__(self, *error: object) -> None:
        pass

    def _read(self, name: str, box: Box) -> Tensor:
        if self._current_version() != self._version:
            raise ValueError(f"{self._path} has changed since the model was loaded from it. Load the model again.")
        # Mapped anew for each read, so that the pages it touched do not stay with the process.
        with self._opened() as file:
            return file.get_tensor(name)[index(box)].clone(memory_format=torch.contiguous_format)

    def _opened(self) -> Any:
        try:
            return safe_open(self._path, "pt")
        except (SafetensorError, FileNotFoundError) as error:
            raise ValueError(f"Cannot read {self._path}: it is missing, cut short or damaged ({error}).") from None

    def _current_version(self) -> tuple[int, int] | None:
        return (self._path.stat().st_size, self._path.stat().st_mtime_ns) if self._path.exists() else None
