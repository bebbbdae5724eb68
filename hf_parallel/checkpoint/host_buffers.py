"""Host memory for a copy of the state, which is written while training changes the original."""

import torch
from torch import Tensor

_BYTES = 2**28  # a power of two, to which pinned memory is rounded up
_ALIGNMENT = 64


class HostBuffers:
    """Each save uses the memory of the one before, since pinning pages, or first touching them, is the slow part."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers: list[Tensor] = []
        self._used: list[int] = []

    def reserve(self, size: int) -> None:
        for start in range(0, size, _BYTES):
            self._take(min(size - start, _BYTES)).zero_()

    def copy(self, tensor: Tensor) -> Tensor:
        """It holds the values after `synchronize`, and until `reuse`."""
        place = self._take(tensor.nbytes).view(tensor.dtype).view(tensor.shape)
        return place.copy_(tensor, non_blocking=True)

    def synchronize(self) -> None:
        if self._device.type != "cpu":
            torch.get_device_module(self._device).synchronize(self._device)

    def reuse(self) -> None:
        self._used = [0] * len(self._buffers)

    def _take(self, size: int) -> Tensor:
        free = (number for number, used in enumerate(self._used) if used + size <= len(self._buffers[number]))
        if (number := next(free, len(self._buffers))) == len(self._buffers):
            options = {"dtype": torch.uint8, "device": "cpu", "pin_memory": self._device.type == "cuda"}
            self._buffers.append(torch.empty(max(size, _BYTES), **options))  # type: ignore[call-overload]
            self._used.append(0)
        start = self._used[number]
        self._used[number] += size + -size % _ALIGNMENT
        return self._buffers[number][start : start + size]
