"""Sharded data parallelism, on FSDP2."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from hf_parallel.mesh import Mesh
from hf_parallel.modules import around_forward, parameter_slots, without_adapters


class _Root(nn.Module):
    """Owns all that lies outside the blocks. It runs a whole loss function, which may use the model in any way."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


class FullySharded:
    """Gradients are summed, not averaged: the losses are weighted already."""

    def __init__(self, model: nn.Module, mesh: Mesh) -> None:
        assert mesh.shards.group is not None
        ranks = DeviceMesh.from_group(mesh.shards.group, mesh.device.type, mesh_dim_names=("dp_shard",))
        scalars = {parameter for parameter in model.parameters() if parameter.ndim == 0}
        self._device = mesh.device
        self._root: Any = _Root(model)
        self._running = False
        for block in _blocks(model):
            fully_shard(block, mesh=ranks, reshard_after_forward=mesh.pp.size == 1, ignored_params=scalars)
        fully_shard(self._root, mesh=ranks, reshard_after_forward=False, ignored_params=scalars)
        for unit in self._units():
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
        around_forward(without_adapters(model), self._called_directly)

    def run(self, function: Callable[[], Any]) -> Any:
        self._running = True
        try:
            return self._root(function)
        finally:
            self._running = False

    def reshard(self) -> None:
        """After forward passes with no backward pass, which would have done it."""
        for unit in self._units():
            unit.reshard()

    @contextmanager
    def one_reduction(self) -> Iterator[None]:
        """Keep weights gathered and gradients local through the body, where a pipeline interleaves its passes."""
        self._set_reducing(False)
        yield
        self._set_reducing(True)
        # An empty pass: when the root's backward ends, FSDP reduces whatever is outstanding.
        self.run(lambda: torch.zeros((), device=self._device, requires_grad=True).clone()).backward()

    def _set_reducing(self, reducing: bool) -> None:
        self._root.set_requires_gradient_sync(reducing)
        self._root.set_reshard_after_backward(reducing)
        self._root.set_is_last_backward(reducing)

    def _units(self) -> list[FSDPModule]:
        return [module for module in self._root.modules() if isinstance(module, FSDPModule)]

    def _called_directly(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._running:
            return forward(*args, **kwargs)
        try:
            return self.run(lambda: forward(*args, **kwargs))
        finally:
            self.reshard()


def _blocks(model: nn.Module) -> list[nn.Module]:
    """The entries of the outermost module lists, if their parameters are theirs alone."""
    uses = Counter(parameter for _, _, parameter in parameter_slots(model))

    def below(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            own = Counter(parameter for _, _, parameter in parameter_slots(child))
            is_entry = isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList | nn.ModuleDict)
            if is_entry and own and all(uses[parameter] == count for parameter, count in own.items()):
                yield child
            else:
                yield from below(child)

    return list(dict.fromkeys(below(model)))
