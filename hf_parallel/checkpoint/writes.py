"""When a checkpoint's large files are written: at once, or later, from a copy."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from hf_parallel.checkpoint.host_buffers import HostBuffers
from hf_parallel.distributed.mesh import Axis
from hf_parallel.utils.pytree import map_tensors

# All ranks run a step, and meet over the axis that it is given. It must not look at the model or the optimizer.
Step = Callable[[Axis], object]


class Writes:
    """At once, and from the tensors themselves."""

    def __init__(self, world: Axis) -> None:
        self._world = world

    def keep(self, tensor: Tensor) -> Tensor:
        """What a step may write in place of `tensor`."""
        return tensor

    def run(self, step: Step) -> None:
        step(self._world)

    def commit(self, step: Step) -> None:
        self.run(step)


class LaterWrites(Writes):
    """From copies in host memory, by a thread."""

    def __init__(self, buffers: HostBuffers) -> None:
        self._buffers = buffers
        self._steps: list[Step] = []
        self.from_state: list[Step] = []  # These read the sharded state from the disk.
        self._commit: list[Step] = []

    def keep(self, tensor: Tensor) -> Tensor:
        return self._buffers.copy(tensor) if type(tensor) is Tensor else _copy_on_host(tensor)

    def run(self, step: Step) -> None:
        self._steps.append(step)

    def commit(self, step: Step) -> None:
        self._commit.append(step)

    def ready_steps(self) -> list[Step]:
        self._buffers.synchronize()
        return [*self._steps, *self.from_state, *self._commit]


def _copy_on_host(tensor: Any) -> Tensor:
    """A wrapper, such as torchao's 8-bit state, may share what it wraps with a copy of itself."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return tensor.detach().to("cpu", copy=True)
    names, attributes = tensor.__tensor_flatten__()
    parts = {name: getattr(tensor, name) for name in names}
    return type(tensor).__tensor_unflatten__(
        map_tensors(_copy_on_host, parts), attributes, tensor.shape, tensor.stride()
    )
