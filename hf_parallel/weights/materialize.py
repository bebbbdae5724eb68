"""Materialising this rank's shards in place of a model's whole parameters, one tensor at a time."""

import zlib
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from hf_parallel.distributed.mesh import Mesh
from hf_parallel.modeling.introspection import parameter_slots
from hf_parallel.modeling.quantized import library_of
from hf_parallel.utils.optimizer_references import optimizers_in, rebind, state_tables
from hf_parallel.weights import init
from hf_parallel.weights.lazy_tensor import LazyTensor, realise
from hf_parallel.weights.sharded import ShardedWeights


def start_from_rank_zero(model: nn.Module, mesh: Mesh) -> None:
    """Give all ranks rank 0's values where they differ, as a new head or adapter does if no seed was set."""
    if mesh.world.size == 1:
        return
    tensors = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    everyone = mesh.world.all_gather_object({name: (tuple(t.shape), checksum(t)) for name, t in tensors.items()})
    shapes = [{(name, shape) for name, (shape, _) in each.items()} for each in everyone]
    if disputed := set.union(*shapes) - set.intersection(*shapes):
        name, _ = min(disputed)
        raise ValueError(f"The ranks built different models: they disagree about {name}. Build the same on each.")
    for name, tensor in tensors.items():
        if any(other[name] != everyone[0][name] for other in everyone):
            values = realise(tensor).detach().to(mesh.device).contiguous()
            dist.broadcast(values, group=mesh.world.group, group_src=0)
            tensor.detach().copy_(values)


def checksum(tensor: Tensor) -> int | None:
    if isinstance(tensor, LazyTensor):
        return tensor.seed
    if library_of(tensor) == "torchao":  # Its values are in the tensors that it wraps.
        inside = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])  # type: ignore[attr-defined]
        return sum(checksum(each.clone(memory_format=torch.contiguous_format)) or 0 for each in inside)
    return zlib.crc32(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)


def to_meta_shards(weights: ShardedWeights, *, everything: bool) -> dict[str, Tensor]:
    """Put a meta parameter of the shard's shape in place of each that will be sharded. Returns the originals."""
    originals: dict[str, Tensor] = {}
    shells = {}
    for name, parameter in weights.parameters().items():
        spec = weights.specs[name]
        if everything or spec.shards or isinstance(parameter, LazyTensor):
            shell = torch.empty(spec.shard_shape(**weights.mesh.ranks), dtype=spec.dtype, device="meta")
            originals[name], shells[parameter] = parameter, nn.Parameter(shell, parameter.requires_grad)
    for owner, slot, parameter in parameter_slots(weights.model):
        setattr(owner, slot, shells.get(parameter, parameter))
    return originals


def fill_shards(weights: ShardedWeights, originals: dict[str, Tensor]) -> None:
    """Give the meta parameters their values. `originals` is emptied on the way, so that each can be freed."""
    device, parameters = weights.mesh.device, weights.parameters()
    if device.type == "meta":  # A layout on paper: the shapes are all that it needs.
        return
    # All memory is reserved first. Between short-lived copies, the shards would keep the allocator from freeing those.
    for shell in (parameters[name] for name in originals):
        torch.utils.swap_tensors(shell, nn.Parameter(torch.empty_like(shell, device=device), shell.requires_grad))
    while originals:
        name, original = originals.popitem()
        weights.fill(name, parameters[name], original)
    for tensor in (*weights.model.parameters(), *weights.model.buffers()):
        if not isinstance(tensor, DTensor):
            tensor.data = tensor.data.to(device)
    for name, parameter in parameters.items():
        if weights.specs[name].shards:
            init.mark_as_shard(parameter, weights.specs[name], weights.mesh)


def repoint(optimizer: torch.optim.Optimizer, names: Mapping[nn.Parameter, str], weights: ShardedWeights) -> None:
    """Make an optimizer that was built on the whole parameters, named by `names`, work on the shards."""
    parameters = weights.parameters()
    for each in optimizers_in(optimizer):
        for group in each.param_groups:
            kept = [place for place, old in enumerate(group["params"]) if names[old] in parameters]
            for key in group.keys() & {"params", "param_names"}:
                group[key] = [group[key][place] for place in kept]
    for table in state_tables(optimizer):
        for old, name in ((old, name) for old, name in names.items() if old in table):
            state = table.pop(old)
            if name in parameters:
                table[old] = shard_state(state, name, parameters[name], weights)
    rebind(optimizer, {old: parameters[name] for old, name in names.items() if name in parameters})


def shard_state(state: Mapping[str, Any], name: str, parameter: Tensor, weights: ShardedWeights) -> dict[str, Any]:
    """The optimizer state of a whole parameter, sharded like the parameter."""
    sharded = dict(state)
    for key, value in state.items():
        if isinstance(value, Tensor) and value.ndim and value.shape == weights.specs[name].shape:
            sharded[key] = shard = torch.empty_like(parameter, dtype=value.dtype, device=weights.mesh.device)
            weights.fill(name, shard, value)
    return sharded
