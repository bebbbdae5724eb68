"""A quantized matrix as rows of bytes, each of which holds all that is needed to dequantize it.

Libraries keep codes and scales in separate, flat tensors, and share scales between rows. Side by side in one uint8
matrix they are a plain parameter: FSDP shards it, and casts no scale; a column-parallel shard is some of its rows; and
a row-parallel shard is some of its columns. No value is quantized a second time.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hf_parallel.distributed.mesh import Axis

Parts = Mapping[str, Tensor]  # for each field, a matrix with one row for each output


class Field(NamedTuple):
    """A kind of number that each row holds, and which of them some of the inputs need."""

    dtype: torch.dtype
    entries: range


@dataclass(frozen=True, kw_only=True)
class Format:
    """Methods take `inputs`, the range of the matrix's columns that a rank has."""

    width: int  # the number of inputs of the whole matrix
    dtype: torch.dtype  # of the values that were quantized

    def fields(self, inputs: range) -> dict[str, Field]:
        raise NotImplementedError

    def dequantize(self, parts: Parts, inputs: range, dtype: torch.dtype) -> Tensor:
        raise NotImplementedError

    def product(self, hidden: Tensor, parts: Parts, inputs: range, axis: Axis, *, training: bool) -> Tensor:
        """The ranks of `axis` have the other inputs."""
        return functional.linear(hidden, self.dequantize(parts, inputs, hidden.dtype))

    def backward_matrix(self, parts: Parts, inputs: range, dtype: torch.dtype) -> Tensor:
        return self.dequantize(parts, inputs, dtype)

    @property
    def row_bytes(self) -> int:
        return self.byte_spans(range(self.width))[-1].stop

    def byte_spans(self, inputs: range) -> tuple[range, ...]:
        """The bytes of a whole row that `inputs` need. Neighbours both hold a scale that covers inputs of both."""
        return tuple(
            range(start + dtype.itemsize * entries.start, start + dtype.itemsize * entries.stop)
            for (_, _, start), (dtype, entries) in zip(
                self._places(range(self.width)), self.fields(inputs).values(), strict=True
            )
        )

    def pack(self, parts: Parts) -> Tensor:
        names = self.fields(range(self.width))
        return torch.cat([_copied(parts[name]).view(torch.uint8) for name in names], 1)

    def unpack(self, rows: Tensor, inputs: range) -> Parts:
        return {
            name: _copied(rows.narrow(1, start, dtype.itemsize * len(entries))).view(dtype)
            for name, (dtype, entries), start in self._places(inputs)
        }

    def _places(self, inputs: range) -> Iterator[tuple[str, Field, int]]:
        start = 0
        for name, field in self.fields(inputs).items():
            yield name, field, start
            start += field.dtype.itemsize * len(field.entries)


@dataclass(frozen=True, kw_only=True)
class FourBit(Format):
    """Each run of `run` values of the flattened matrix has a scale. A row holds all runs that it touches.

    With double quantization the scales are 8-bit codes themselves. Each `group` of them has a factor, and all have one
    offset. A row's number tells where in a run it starts, and where in a group.
    """

    run: int
    group: int | None
    scale_dtype: torch.dtype
    factor_dtype: torch.dtype

    def fields(self, inputs: range) -> dict[str, Field]:
        runs, pairs = self._runs(inputs), self.run // 2
        fields = {
            "codes": Field(torch.uint8, range(runs.start * pairs, runs.stop * pairs)),
            "scales": Field(self.scale_dtype, runs),
            "number": Field(torch.int32, range(1)),
        }
        if self.group:
            fields["factors"] = Field(self.factor_dtype, range(self._most_groups(self.group)))
            fields["offset"] = Field(self.factor_dtype, range(1))
        return fields

    def pack_flat(self, outputs: int, flat: Parts) -> Tensor:
        """From the library's tensors: `codes` and `scales`, and with double quantization `factors` and `offset`."""
        device, scales = flat["codes"].device, flat["scales"].flatten()
        codes, number = flat["codes"].flatten().view(torch.uint8), torch.arange(outputs, device=device)[:, None]
        if missing := len(scales) * self.run // 2 - len(codes):
            codes = functional.pad(codes, (0, missing))
        first, count = number * self.width // self.run, len(self._runs(range(self.width)))
        parts = {
            "codes": _windows(codes.view(len(scales), -1), first, count).flatten(1),
            "scales": _windows(scales, first, count),
            "number": number.int(),
        }
        if self.group:
            parts["factors"] = _windows(flat["factors"].flatten(), first // self.group, self._most_groups(self.group))
            parts["offset"] = flat["offset"].expand(outputs, 1)
        return self.pack(parts)

    def dequantize(self, parts: Parts, inputs: range, dtype: torch.dtype) -> Tensor:
        runs, start, factors = self._runs(inputs), parts["number"].long() * self.width, None
        if self.group:
            places = start // self.run % self.group + torch.arange(runs.start, runs.stop, device=start.device)
            factors = parts["factors"].gather(1, places // self.group)
        values, skipped = self.dequantize_runs(parts, factors, dtype), inputs.start - runs.start * self.run
        if self.width % self.run == 0:
            return values.narrow(1, skipped, len(inputs))
        return values.gather(1, start % self.run + torch.arange(skipped, skipped + len(inputs), device=start.device))

    def dequantize_runs(self, parts: Parts, factors: Tensor | None, dtype: torch.dtype) -> Tensor:
        """All values in each row's runs. `factors` has one for each scale."""
        raise NotImplementedError

    def _runs(self, inputs: range) -> range:
        latest_start = self.run - math.gcd(self.width, self.run)
        return covering(range(inputs.start, inputs.stop + latest_start), self.run)

    def _most_groups(self, group: int) -> int:
        return len(covering(range(len(self._runs(range(self.width))) + group - 1), group))


def covering(span: range, size: int) -> range:
    """The numbers of the runs of `size` values that `span` touches."""
    return range(span.start // size, -(-span.stop // size))


def _windows(values: Tensor, first: Tensor, count: int) -> Tensor:
    """`count` values from each place in `first`. Those past the end are never used."""
    return values[(first + torch.arange(count, device=first.device)).clamp_(max=len(values) - 1)]


def _copied(values: Tensor) -> Tensor:
    """`contiguous` would leave a single row or column as it lies, and then it cannot be viewed as another dtype."""
    return values.clone(memory_format=torch.contiguous_format)
