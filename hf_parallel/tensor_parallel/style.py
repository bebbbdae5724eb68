"""What the styles of a plan have in common, and the record that they keep."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ParallelStyle

from hf_parallel.distributed.mesh import Axis
from hf_parallel.distributed.shard_spec import Shards, ShardSpec
from hf_parallel.ops.linear import GradAccumulator


@dataclass
class Sharding:
    """Styles attach their communication to the model and note here how to shard it. They touch no weights."""

    axis: Axis
    accumulator: GradAccumulator | None = None
    shards: dict[Tensor, Shards] = field(default_factory=dict)
    partial: set[Tensor] = field(default_factory=set)  # whole on each rank, with a part of the gradient
    parallel_inputs: set[nn.Module] = field(default_factory=set)  # modules whose input differs from rank to rank
    heads: dict[int, int] = field(default_factory=dict)  # of a bias that blocks pass on: from all heads to this rank's
    regions: dict[nn.Module, Any] = field(default_factory=dict)  # of each paired layer
    reseeding: set[nn.Module] = field(default_factory=set)  # modules that switch the random stream, unless compiled
    uncompiled: set[nn.Module] = field(default_factory=set)
    unfused: set[nn.Module] = field(default_factory=set)  # token mixers whose fused call is turned off as they run

    def shard(self, parameter: Any, shards: Shards) -> None:
        if parameter is not None:
            self.shards[parameter] = shards

    def all_reduce_gradients(self, parameters: Iterable[nn.Parameter]) -> None:
        self.partial.update(parameters)

    def spec_of(self, tensor: Tensor) -> ShardSpec:
        shards = {"tp": self.shards[tensor]} if tensor in self.shards else {}
        return ShardSpec(tensor.shape, tensor.dtype, shards, is_partial=tensor in self.partial)

    def forget_parameters(self) -> None:
        """So that whole parameters can be freed as they are sharded."""
        self.shards.clear()
        self.partial.clear()


class Style(ParallelStyle):
    """One way to spread a module over the tensor-parallel ranks."""

    label: str

    def obstacle(self, module: nn.Module, tp_size: int) -> str | None:
        """Why the style cannot apply to `module`, if it cannot."""
        return None

    def shard(self, module: nn.Module, sharding: Sharding) -> None:
        raise NotImplementedError

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        raise ValueError(f"{type(self).__name__} works in a plan of hf_parallel, and not with parallelize_module.")
