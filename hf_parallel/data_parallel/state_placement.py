"""Which values of a parameter a rank updates, and so keeps the optimizer state of."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from hf_parallel.data_parallel.portions import Portions
from hf_parallel.distributed.shard_spec import Block, box_shape, index, local
from hf_parallel.utils.pytree import map_tensors, tensors_in
from hf_parallel.weights.sharded import ShardedWeights


class Placement:
    """All that it stores of the weight. In the others, a rank has only a portion of that, or the whole parameter."""

    def __init__(self, weights: ShardedWeights) -> None:
        self.weights, self.parameters = weights, weights.parameters()
        self.portions: dict[str, Portions] = {}

    def shape(self, name: str) -> torch.Size | None:
        """Of a state tensor with an entry for each value, or None if this rank updates none of them."""
        return self.parameters[name].shape

    def empty(self, name: str, dtype: torch.dtype) -> Tensor:
        return torch.empty_like(self.parameters[name], dtype=dtype)

    def blocks(self, name: str, state: Tensor) -> list[Block]:
        return list(self.weights.blocks(name, state))

    def is_primary(self, name: str) -> bool:
        """Whether this rank is the one to save some of the parameter's state."""
        return any(block.primary for block in self.blocks(name, self.parameters[name]))

    def holds_whole(self, name: str) -> bool:
        """Whether its state here is that of the whole parameter, as one process has it."""
        return not (self.weights.specs[name].shards or isinstance(self.parameters[name], DTensor))

    def collect(self, shards: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The values that this rank updates, of weights or of gradients. All ranks call this."""
        return {name: values for name, shard in shards.items() if (values := local(shard)).numel()}

    def deliver(self, shards: Mapping[str, Tensor], updated: Mapping[str, Tensor]) -> None:
        """The way back, within each replica."""
        for name, values in updated.items():
            copy_unless_same(local(shards[name]), values)

    def as_stored(self, name: str, state: Tensor) -> Tensor:
        """Between steps, state that is sharded by FSDP is a DTensor like its weight."""
        weight = self.parameters[name]
        if not (isinstance(weight, DTensor) and state.ndim and state.shape == local(weight).shape):
            return state
        return DTensor.from_local(
            state, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride()
        )

    def share_of(self, name: str, state: Mapping[str, Any]) -> dict[str, Any]:
        """Of the state of a whole parameter. A rank that has none keeps the flags, which a step may read of all."""
        if self.shape(name) is None:
            return {key: value for key, value in state.items() if not any(t.ndim for t in tensors_in(value))}

        def share(tensor: Tensor) -> Tensor:
            if isinstance(tensor, DTensor) or not tensor.ndim or tensor.shape != self.weights.specs[name].shape:
                return tensor
            if self.holds_whole(name):  # It may be quantized, and cannot be copied by blocks then.
                return tensor
            for block in self.blocks(name, mine := self.empty(name, tensor.dtype)):
                block.values.copy_(tensor[index(block.box)])
            return mine

        return map_tensors(share, dict(state))


class Sliced(Placement):
    """ZeRO-1 for an optimizer that updates each value on its own: replicas slice every shard evenly."""

    def __init__(self, weights: ShardedWeights) -> None:
        super().__init__(weights)
        for number, name in enumerate(weights.parameter_names):
            if name in self.parameters:
                spec, shape = weights.specs[name], local(self.parameters[name]).shape
                replicas = weights.mesh[spec.replicate]
                # The ranks that share a key head add up their terms of it, so it must be in one replica on all.
                portions = Portions.even if shape and not any(spec.shared_boxes()) else Portions.all_for
                self.portions[name] = portions(replicas, shape, number % replicas.size)

    def shape(self, name: str) -> torch.Size | None:
        box = self.portions[name].mine
        return box_shape(box) if box is not None and all(box) else None

    def empty(self, name: str, dtype: torch.dtype) -> Tensor:
        return torch.empty(self.shape(name) or (), dtype=dtype, device=self.weights.mesh.device)

    def blocks(self, name: str, state: Tensor) -> list[Block]:
        box = self.portions[name].mine
        assert box is not None
        return list(self.weights.specs[name].blocks(self.parameters[name], self.weights.mesh, (box, state)))

    def is_primary(self, name: str) -> bool:
        blocks = self.blocks(name, self._portion(name, self.parameters[name])) if self.shape(name) is not None else []
        return any(block.primary for block in blocks)

    def holds_whole(self, name: str) -> bool:
        return False

    def collect(self, shards: Mapping[str, Tensor]) -> dict[str, Tensor]:
        held = (name for name in shards if self.shape(name) is not None)
        return {name: self._portion(name, shards[name]).contiguous() for name in held}

    def deliver(self, shards: Mapping[str, Tensor], updated: Mapping[str, Tensor]) -> None:
        for name, values in updated.items():
            copy_unless_same(self._portion(name, shards[name]), values)

    def as_stored(self, name: str, state: Tensor) -> Tensor:
        return state

    def _portion(self, name: str, shard: Tensor) -> Tensor:
        portions = self.portions[name]
        return portions.of(local(shard), portions.replicas.rank)


def copy_unless_same(target: Tensor, source: Tensor) -> None:
    if target.data_ptr() != source.data_ptr():
        target.copy_(source)
