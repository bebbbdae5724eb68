"""Sharded data parallelism, on FSDP2."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from hf_parallel.distributed.mesh import Mesh
from hf_parallel.modeling.introspection import parameter_slots
from hf_parallel.modeling.structure import ModelStructure
from hf_parallel.utils import torch_compat
from hf_parallel.utils.patching import around_forward


class _Root(nn.Module):
    """Owns all that lies outside the blocks. It runs a whole loss function, which may use the model in any way."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


class FullySharded:
    """Gradients are summed, not averaged: the losses are weighted already."""

    def __init__(self, model: nn.Module, structure: ModelStructure, mesh: Mesh) -> None:
        assert mesh.fsdp.group is not None
        kind = "cpu" if mesh.device.type == "meta" else mesh.device.type  # FSDP shards meta weights for a real device.
        ranks = DeviceMesh.from_group(mesh.fsdp.group, kind, mesh_dim_names=("dp_shard",))
        scalars = {parameter for parameter in model.parameters() if parameter.ndim == 0}
        # Weights are gathered as they are stored, and autocast converts them as it would in one process.
        is_narrow = any(parameter.requires_grad and parameter.itemsize == 2 for parameter in model.parameters())
        policy = MixedPrecisionPolicy(reduce_dtype=torch.float32 if is_narrow else None)
        shard = partial(fully_shard, mesh=ranks, mp_policy=policy, ignored_params=scalars)
        self._device = mesh.device
        self._root: Any = _Root(model)
        self._running = False
        # A rank whose batch has no image skips the tower, so a tower cannot be gathered block by block.
        inner, self._may_skip = structure.model, structure.has_tower
        self._watched: set[str] = set()
        self._used: set[str] = set()
        in_decoder = set(inner.get_decoder().modules()) if self._may_skip else None
        for block in (block for block in _blocks(model) if in_decoder is None or block in in_decoder):
            shard(block, reshard_after_forward=mesh.pp.size == 1)
        self._root_names = {name for name, value in self._root.named_parameters() if not isinstance(value, DTensor)}
        shard(self._root, reshard_after_forward=False)
        for unit in self._units():
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
        if self._may_skip:
            torch_compat.reduce_unused_parameters(self._root, self._root_names)
            self._root.register_forward_pre_hook(self._watch_gathered_parameters)
        around_forward(inner, self._called_directly)

    def run(self, function: Callable[[], Any]) -> Any:
        self._running = True
        try:
            return self._root(function)
        finally:
            self._running = False

    def take_unused(self) -> set[Tensor]:
        """The parameters that this rank did not use since the last call. FSDP gave them zeros."""
        unused, self._used = self._watched - self._used, set()
        return set(map(self._root.get_parameter, unused))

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

    def _watch_gathered_parameters(self, root: nn.Module, args: object) -> None:
        for name in self._root_names - self._watched:
            if (parameter := root.get_parameter(name)).requires_grad:
                parameter.register_hook(lambda _, name=name: self._used.add(name))
                self._watched.add(name)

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
