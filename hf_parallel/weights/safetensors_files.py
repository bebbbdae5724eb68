"""Safetensors files, read by boxes and written one tensor at a time."""

import json
import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.modeling_utils import str_to_torch_dtype
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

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


def write(folder: Path, skeleton: Mapping[str, Tensor], tensors: Iterator[tuple[str, Tensor]], file_bytes: int) -> None:
    """The library's writer wants a whole file in memory. `skeleton` describes all that `tensors` will yield."""
    groups: list[dict[str, Tensor]] = [{}]
    for name, tensor in skeleton.items():
        if groups[-1] and sum(other.nbytes for other in groups[-1].values()) + tensor.nbytes > file_bytes:
            groups.append({})
        groups[-1][name] = tensor
    several = [f"model-{number + 1:05d}-of-{len(groups):05d}.safetensors" for number in range(len(groups))]
    places: dict[str, tuple[Path, int]] = {}
    for file, group in zip(several if len(groups) > 1 else [SAFE_WEIGHTS_NAME], groups, strict=True):
        places.update(_write_header(folder / file, group))
    if len(groups) > 1:
        size = sum(tensor.nbytes for tensor in skeleton.values())
        contents = {"metadata": {"total_size": size}, "weight_map": {name: at[0].name for name, at in places.items()}}
        (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(contents, indent=2, sort_keys=True) + "\n")

    for name, tensor in tensors:
        path, offset = places.pop(name)
        with path.open("r+b") as stream:
            stream.seek(offset)
            stream.write(tensor.reshape(-1).view(torch.uint8).numpy().data)
        del tensor
    assert not places, f"Never written: {list(places)}"


def _write_header(path: Path, group: Mapping[str, Tensor]) -> dict[str, tuple[Path, int]]:
    codes = {dtype: code for code, dtype in DTYPES.items()}
    entries, starts, end = {}, {}, 0
    # Widest elements first, so that each tensor is aligned.
    for name, tensor in sorted(group.items(), key=lambda entry: -entry[1].element_size()):
        starts[name], end = end, end + tensor.nbytes
        entries[name] = {"dtype": codes[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [starts[name], end]}
    header = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
    header += b" " * (-len(header) % 8)
    path.write_bytes(struct.pack("<Q", len(header)) + header)
    return {name: (path, 8 + len(header) + start) for name, start in starts.items()}
