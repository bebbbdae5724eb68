"""Telling, of any tensor in a script's hands, whether it is a shard and from which parameter it derives."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from hf_parallel.distributed.shard_spec import local
from hf_parallel.utils.pytree import on_meta, tensors_in
from hf_parallel.weights.sharded import ShardedWeights

# Attributes that hold a parameter's name. They last from one callback to the next, and can be pickled.
LIKE = "_hf_parallel_like"  # of a tensor that is sharded like that parameter
FROM = "_hf_parallel_from"  # of any other that was computed from it
OTHER_MODEL = "_hf_parallel_other"  # This one only says that a tensor is the `data` of a parameter which is not ours.


@dataclass(frozen=True)
class Source:
    name: str
    shard: Tensor


# The memory of each all-gathered tensor, for as long as the script has a view of it.
SOURCES: WeakKeyDictionary[torch.UntypedStorage, Source] = WeakKeyDictionary()


class Reduced(Tensor):
    """A number from a DTensor, on which a script that was written for FSDP2 calls `full_tensor`."""

    __torch_function__ = torch.nn.Parameter.__torch_function__

    def full_tensor(self) -> Tensor:
        return self.as_subclass(Tensor)

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.full_tensor().__reduce_ex__(protocol)


@dataclass(frozen=True)
class Marks:
    """Reads them for one model. A mark may be another model's, or have come from a file."""

    weights: ShardedWeights

    def like(self, tensor: Tensor) -> str | None:
        """The parameter like which `tensor` is sharded."""
        name = getattr(tensor, LIKE, "")
        if (spec := self.weights.specs.get(name)) and tensor.shape == spec.shard_shape(**self.weights.mesh.ranks):
            return name
        return None

    def is_shard(self, tensor: Tensor) -> bool:
        name = self.like(tensor)
        return name is not None and (isinstance(tensor, DTensor) or bool(self.weights.specs[name].shards))

    def origin(self, tensor: Tensor) -> str | None:
        name = self.like(tensor) or getattr(source_of(tensor), "name", None) or getattr(tensor, FROM, None)
        return name if name in self.weights.specs else None

    def is_another_models(self, tensor: Tensor) -> bool:
        return (isinstance(tensor, torch.nn.Parameter) or hasattr(tensor, OTHER_MODEL)) and not self.origin(tensor)

    def is_aligned(self, tensor: Tensor, name: str, shard: Tensor) -> bool:
        """One that has no mark may have been made from the shard outside a callback, as an average often is."""
        specs = self.weights.specs
        if other := self.like(tensor):
            is_alike = (specs[other].shape, specs[other].shards) == (specs[name].shape, specs[name].shards)
            return is_alike and self.is_shard(tensor)
        is_plain = not isinstance(tensor, DTensor)
        is_whole = is_plain and (isinstance(shard, DTensor) or fits(tensor, specs[name].shape))
        return tensor.shape == shard.shape and not (is_whole or self.origin(tensor))

    def skeleton(self, tensor: Tensor) -> Tensor:
        """The whole tensor, on the meta device."""
        if (name := self.like(tensor)) is None:
            return on_meta(tensor)
        return torch.empty(self.weights.specs[name].shape, dtype=tensor.dtype, device="meta")


def marked(mark: str, name: str | None, result: Any) -> Any:
    for tensor in tensors_in(result) if name else ():
        setattr(tensor, mark, name)
    return result


def mark_parameters(weights: ShardedWeights) -> None:
    parameters = set(weights.parameter_names)
    for alias, name in weights.names.items():  # Each name of a tied weight has its own placeholder.
        if name in parameters:
            setattr(weights.attribute(alias), LIKE, name)


def is_marked(parameter: Tensor) -> bool:
    return hasattr(parameter, LIKE)


def source_of(tensor: Tensor) -> Source | None:
    is_plain = type(tensor) in (Tensor, Reduced) and tensor.layout == torch.strided
    return SOURCES.get(tensor.untyped_storage()) if SOURCES and is_plain else None


def write_back(weights: ShardedWeights, name: str, shard: Tensor, values: Tensor) -> None:
    """`values` are whole, or a shard that elementwise operations have made."""
    if getattr(values, LIKE, None) and values.shape == shard.shape and type(values) is type(shard):
        local(shard).copy_(local(values))
    else:
        weights.fill(name, shard, values)


def fits(tensor: Tensor, shape: torch.Size) -> bool:
    """Whether it can be broadcast to `shape`."""
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    return tensor.ndim <= len(shape) and all(size in (1, wanted) for size, wanted in pairs)
