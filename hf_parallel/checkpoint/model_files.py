"""A model's safetensors files, which ranks write side by side.

The files are those that one process would write. Each is written from one host, as a network file system may lose a
write beside another host's. The ranks of that host take a share of its tensors each.
"""

import json
import struct
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from functools import cache
from pathlib import Path

import torch
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from hf_parallel.checkpoint.atomic import flush
from hf_parallel.checkpoint.original_format import OriginalFormat, StateDict
from hf_parallel.weights.safetensors_files import DTYPES

FILE_BYTES = 50 * 10**9  # as in Transformers


class ModelFiles:
    """One copy of them, and which of the ranks in `hosts` writes what. All ranks make the same plan."""

    def __init__(self, tensors: OriginalFormat, hosts: Mapping[int, Hashable], file_bytes: int = FILE_BYTES) -> None:
        self._format, self._first_rank = tensors, min(hosts)
        self._files = _grouped({name: t for each in tensors.stored.values() for name, t in each.items()}, file_bytes)
        self._owners: dict[str, int] = {}  # of each file's header
        self._shares: dict[int, dict[str, list[str]]] = defaultdict(dict)  # by rank and tensor, the names to write
        self._share_out(hosts)

    def wanted_by(self, rank: int) -> list[str]:
        """The largest first, so that the ranks write tensors of like size at the same time."""
        return [*self._shares[rank]]

    def write(self, folder: Path, rank: int, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """`tensors` are those that this rank wants. The library's writer would want a whole file in memory."""
        file_of = {name: file for file, group in self._files.items() for name in group}
        header_of, written = cache(lambda file: _header(self._files[file])), set()

        def put(file: str, offset: int, data: bytes | memoryview) -> None:
            if (path := folder / file) not in written:
                path.touch()
                written.add(path)
            with path.open("r+b") as stream:
                stream.seek(offset)
                stream.write(data)

        for file in (file for file, owner in self._owners.items() if owner == rank):
            put(file, 0, header_of(file)[0])
        if rank == self._first_rank and len(self._files) > 1:
            size = _bytes(tensor for group in self._files.values() for tensor in group.values())
            totals = {"total_parameters": self._format.parameter_count, "total_size": size}
            contents = json.dumps({"metadata": totals, "weight_map": file_of}, indent=2, sort_keys=True)
            put(SAFE_WEIGHTS_INDEX_NAME, 0, f"{contents}\n".encode())
        due = dict(self._shares[rank])
        for first, whole in tensors:
            converted = self._format.convert(first, whole)
            for name in due.pop(first):
                put(file_of[name], header_of(file_of[name])[1][name], _raw(converted.pop(name)))
            del whole, converted
        assert not due, f"Never written: {list(due)}"
        flush(*written)

    def _share_out(self, hosts: Mapping[int, Hashable]) -> None:
        """Each file, and then each tensor from the largest down, goes to whoever has the least so far."""
        teams = [[rank for rank in hosts if hosts[rank] == host] for host in dict.fromkeys(hosts.values())]
        parts: list[dict[str, StateDict]] = [defaultdict(dict) for _ in teams]  # by the model's tensor
        first_of = {name: first for first, stored in self._format.stored.items() for name in stored}
        shares = [0.0] * len(teams)
        for file, group in self._files.items():
            team = shares.index(min(shares))
            self._owners[file] = teams[team][len(self._owners) % len(teams[team])]
            shares[team] += _bytes(group.values()) / len(teams[team])
            for name, tensor in group.items():
                parts[team][first_of[name]][name] = tensor
        for ranks, of_team in zip(teams, parts, strict=True):
            loads = dict.fromkeys(ranks, 0)
            for first, stored in sorted(of_team.items(), key=lambda part: -_bytes(part[1].values())):
                rank = min(ranks, key=loads.__getitem__)
                self._shares[rank][first] = [*stored]
                loads[rank] += _bytes(stored.values())


def _grouped(skeleton: StateDict, file_bytes: int) -> dict[str, StateDict]:
    groups: list[StateDict] = [{}]
    size = 0
    for name, tensor in skeleton.items():
        if groups[-1] and size + tensor.nbytes > file_bytes:
            groups.append({})
            size = 0
        groups[-1][name] = tensor
        size += tensor.nbytes
    if len(groups) == 1:
        return {SAFE_WEIGHTS_NAME: groups[0]}
    return {f"model-{number:05d}-of-{len(groups):05d}.safetensors": group for number, group in enumerate(groups, 1)}


def _header(group: StateDict) -> tuple[bytes, dict[str, int]]:
    """And where in the file each tensor starts."""
    codes = {dtype: code for code, dtype in DTYPES.items()}
    entries, starts, end = {}, {}, 0
    # Widest elements first, so that each tensor is aligned.
    for name, tensor in sorted(group.items(), key=lambda entry: -entry[1].element_size()):
        starts[name], end = end, end + tensor.nbytes
        entries[name] = {"dtype": codes[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [starts[name], end]}
    header = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
    header += b" " * (-len(header) % 8)
    return struct.pack("<Q", len(header)) + header, {name: 8 + len(header) + start for name, start in starts.items()}


def _raw(tensor: Tensor) -> memoryview:
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().data


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
