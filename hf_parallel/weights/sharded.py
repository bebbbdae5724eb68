"""A model's weights as they lie on the mesh."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from hf_parallel.layout import Block, Layout, index, slabs
from hf_parallel.mesh import Mesh
from hf_parallel.weights.pending import read


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and persistent buffers under each of their names."""
    return {name: value for name, value in model.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}


def first_names(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """For each name, the first name of the same tensor: tied weights go by that one."""
    first: dict[int, str] = {}
    return {name: first.setdefault(id(tensor), name) for name, tensor in tensors.items()}


@dataclass(frozen=True)
class ShardedWeights:
    model: nn.Module
    mesh: Mesh
    layouts: dict[str, Layout]  # of the whole model, by first name
    names: dict[str, str]  # from every name to the first
    parameter_names: tuple[str, ...]  # the first names that are not buffers

    @classmethod
    def unsharded(cls, model: nn.Module, device: torch.device) -> Self:
        tensors = stored_tensors(model)
        names = first_names(tensors)
        layouts = {name: Layout(tensors[name].shape, tensors[name].dtype) for name in names.values()}
        parameters = tuple(name for name in layouts if isinstance(tensors[name], nn.Parameter))
        return cls(model, Mesh.alone(device), layouts, names, parameters)

    def parameters(self) -> dict[str, nn.Parameter]:
        """Those that this rank holds, by first name, in the same order on all ranks."""
        held = {self.names[name]: value for name, value in self.model.named_parameters(remove_duplicate=False)}
        return {name: held[name] for name in self.parameter_names if name in held}

    def tensors(self) -> dict[str, Tensor]:
        """The parameters and persistent buffers that this rank holds, by first name."""
        buffers = self.model.named_buffers(remove_duplicate=False)
        return {**{self.names[name]: value for name, value in buffers if name in self.names}, **self.parameters()}

    def blocks(self, name: str, tensor: Tensor) -> Iterator[Block]:
        return self.layouts[name].blocks(tensor, self.mesh)

    def fill(self, name: str, tensor: Tensor, source: Tensor) -> None:
        """Copy this rank's blocks of the whole `source` into `tensor`, which is sharded like the parameter `name`."""
        for block in self.blocks(name, tensor):
            for box in slabs(block.box):
                block.values[index(box, block.box)] = read(source, box)

    def skeleton(self) -> dict[str, Tensor]:
        """The whole model's state dict on the meta device, ties kept."""
        whole = {name: torch.empty(at.shape, dtype=at.dtype, device="meta") for name, at in self.layouts.items()}
        return {name: whole[first] for name, first in self.names.items()}
