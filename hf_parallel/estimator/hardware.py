"""The devices that a layout is planned for, and the links between them."""

import math
from dataclasses import dataclass, replace

GIB = 2**30
USABLE = 0.9  # of a device's memory; the rest is for fragmentation, workspaces and the buffers of collectives
_GPU_EFFICIENCY = 0.7  # of a data sheet's peak rates, in large kernels and transfers
HOST_RATE = _GPU_EFFICIENCY * 32e9  # between a GPU and pinned memory, over PCIe 4


@dataclass(frozen=True)
class Device:
    """Rates are sustained ones, for each second. Those of links are for one device in one direction."""

    name: str
    memory: float
    flops: float  # of matrix products in fp32
    half_flops: float  # and in 16 bits
    memory_rate: float
    link_rate: float  # within a node
    network_rate: float  # between nodes
    latency: float  # seconds for one hop of a collective
    launch: float = 1e-5  # seconds for Python to start an operation
    peaks: tuple[float, float] | None = None  # the data sheet's rates in fp32 and in 16 bits, which MFU divides by
    measured: tuple[str, ...] = ()  # those of these fields that `hf-parallel check` gave

    @property
    def is_cpu(self) -> bool:
        """Then the core that computes also starts operations and moves bytes, so nothing overlaps."""
        return self.name == "cpu"

    def peak(self, *, is_half: bool) -> float | None:
        return self.peaks[is_half] if self.peaks else None


def _gpu(name: str, gib: int, tflops: float, half_tflops: float, memory: int, link: int, network: int) -> Device:
    """From peak figures: dense TFLOPS, and GB/s."""
    rates = (tflops * 1e12, half_tflops * 1e12, memory * 1e9, link * 1e9, network * 1e9)
    flops, half_flops, memory_rate, link_rate, network_rate = (_GPU_EFFICIENCY * rate for rate in rates)
    return Device(name, gib * GIB, flops, half_flops, memory_rate, link_rate, network_rate, 5e-6, peaks=rates[:2])


_A100 = _gpu("a100", 80, 19.5, 312, 2039, 300, 25)
UNKNOWN = replace(_A100, name="unknown", peaks=None)
# The SXM cards have NVLink and a network adapter each; the others share PCIe and a slower network.
KINDS = {
    device.name: device
    for device in (
        _A100,
        _gpu("a100-pcie", 80, 19.5, 312, 1935, 32, 6),
        _gpu("h100", 80, 67, 989, 3350, 450, 50),
        _gpu("h100-pcie", 80, 51, 756, 2000, 64, 6),
        _gpu("h100-nvl", 93, 60, 835, 3900, 64, 6),  # NVLink joins only pairs of them.
        _gpu("h200", 140, 67, 989, 4800, 450, 50),
        _gpu("b200", 179, 75, 2250, 7700, 900, 50),
        _gpu("a10g", 22, 35, 70, 600, 32, 3),
        _gpu("rtx-4090", 24, 82.6, 165, 1008, 32, 1),
        _gpu("l40", 45, 90.5, 181, 864, 32, 6),
        _gpu("l40s", 45, 91.6, 362, 864, 32, 6),
        _gpu("l4", 22, 30.3, 121, 300, 32, 3),
        _gpu("mi300x", 192, 163.4, 1307, 5300, 448, 50),
        UNKNOWN,
        # One core of a server, over gloo.
        Device("cpu", 8 * GIB, 8e10, 2e10, 1e10, 1e9, 1e8, latency=2e-4),
    )
}


_FORMS = {"pcie", "nvl", "mig", "laptop"}  # words that make another card of one with the same number


def kind_named(product: str) -> Device:
    """The GPU whose name a product's name has, in the same form."""
    words = set(product.lower().replace("-", " ").split())
    parts = {device: set(name.split("-")) for name, device in KINDS.items() if not device.is_cpu}
    return next((device for device in parts if words & _FORMS <= parts[device] <= words), UNKNOWN)


def peak_flops(product: str, *, is_half: bool) -> float | None:
    """The data sheet's dense rate for a product's name, if it is known."""
    return kind_named(product).peak(is_half=is_half)


@dataclass(frozen=True)
class Cluster:
    device: Device
    size: int
    per_node: int

    @property
    def usable(self) -> float:
        return USABLE * self.device.memory

    def within_node(self, ranks: int) -> bool:
        """Whether no run of so many consecutive ranks, counted from the first, leaves its node."""
        return self.size <= self.per_node or self.per_node % ranks == 0

    def neighbours(self, stride: int, size: int) -> int:
        """Of `size` ranks that lie `stride` apart, how many are sure to share a node."""
        if self.within_node(stride * size):
            return size
        return 1 if self.per_node % stride else math.gcd(size, self.per_node // stride)

    def rate(self, stride: int, size: int, *, collective: bool = True) -> float:
        """In groups of `size` ranks that lie `stride` apart. A collective pools the adapters of a node's members."""
        if self.within_node(stride * size):
            return self.device.link_rate
        adapters = max(1, min(size, self.per_node // stride)) if collective else 1
        return min(self.device.link_rate, adapters * self.device.network_rate)
