"""Counting a sharded model's parameters as one process would. Only `share_what_is_trained` involves other ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from hf_parallel.distributed.shard_spec import local
from hf_parallel.modeling.experts import is_on_interface, takes_every_token
from hf_parallel.modeling.introspection import modules_by_prefix
from hf_parallel.modeling.quantized import is_packed, library_of, stored_bytes
from hf_parallel.weights.sharded import ShardedWeights

# Transformers' and PEFT's methods that add up `named_parameters`, and whether they want bytes and not values.
_COUNTERS = {"num_parameters": False, "get_nb_trainable_parameters": False, "get_memory_footprint": True}


class Totals(NamedTuple):
    """Of the whole model's parameters."""

    every: int
    trained: int
    in_experts: int
    quantized: int


class Held(NamedTuple):
    """By one rank."""

    parameters: int
    nbytes: int


@dataclass(frozen=True)
class _Weight:
    name: str  # within the module that was asked for
    layer: Any
    here: Tensor  # this rank's shard; or a whole one on the meta device, if another stage has it
    shape: torch.Size  # of the whole, as it is stored
    is_held: bool

    @property
    def is_quantized(self) -> bool:
        return self.name.rpartition(".")[2] == "weight" and bool(is_packed(self.layer) or library_of(self.here))

    @property
    def size(self) -> int:
        """A quantized weight counts as the matrix that it stands for."""
        if not (self.is_quantized and isinstance(self.layer, nn.Linear)):
            return self.shape.numel()
        layer: Any = self.layer
        return self.shape[0] * layer.format.width if is_packed(layer) else layer.out_features * layer.in_features

    @property
    def size_here(self) -> int:
        if not self.is_quantized:
            return local(self.here).numel()
        if is_packed(self.layer):
            return local(self.here).numel() * len(self.layer.inputs) // max(self.here.shape[1], 1)
        return self.size

    def on_meta(self, *, as_stored: bool) -> Tensor:
        shape = self.shape if as_stored else (self.size,)
        return torch.empty(shape, dtype=self.here.dtype, device="meta", requires_grad=self.here.requires_grad)


def count_as_whole(weights: ShardedWeights) -> None:
    """Make the counting methods of the model and of its parts answer for all ranks' shards together."""

    def count(part: nn.Module, stock: Callable[..., Any], as_stored: bool, /, *args: Any, **kwargs: Any) -> Any:
        with whole_shapes(weights, part, as_stored=as_stored):
            return stock(*args, **kwargs)

    for part in weights.model.modules():
        for name in (name for name in _COUNTERS if hasattr(type(part), name)):
            stock = getattr(part, name)
            setattr(part, name, update_wrapper(partial(count, part, stock, _COUNTERS[name]), stock))


@contextmanager
def whole_shapes(weights: ShardedWeights, part: nn.Module, *, as_stored: bool = False) -> Iterator[None]:
    """In the body `part` lists the parameters of all stages, on the meta device, each as large as in one process."""
    if not weights.is_spread:
        yield
        return
    with weights.all_modules():
        stand_ins = {each.name: each.on_meta(as_stored=as_stored) for each in _weights_of(weights, part)}
        with mock.patch.object(part, "named_parameters", lambda *_, **__: iter(stand_ins.items())):
            yield


def share_what_is_trained(weights: ShardedWeights) -> None:
    """All ranks call this. A script that freezes a sharded model's parameters reaches only those of its own stage."""
    if weights.mesh.pp.size > 1:
        mine = {name for name, parameter in weights.parameters().items() if parameter.requires_grad}
        trained = set().union(*weights.mesh.pp.all_gather_object(mine))
        with weights.all_modules():
            for name, parameter in weights.model.named_parameters(remove_duplicate=False):
                if not weights.holds(first := weights.names[name]):
                    parameter.requires_grad_(first in trained)


def totals_of(weights: ShardedWeights) -> Totals:
    with weights.all_modules():
        found = _weights_of(weights, weights.model)
    return Totals(
        sum(each.size for each in found),
        sum(each.size for each in found if each.here.requires_grad),
        sum(each.size for each in found if is_on_interface(each.layer) or takes_every_token(each.layer)),
        sum(each.size for each in found if each.is_quantized),
    )


def held_by_this_rank(weights: ShardedWeights) -> Held:
    with weights.all_modules():
        mine = [each for each in _weights_of(weights, weights.model) if each.is_held]
    stored = (stored_bytes(each.layer) if library_of(each.here) else local(each.here).nbytes for each in mine)
    return Held(sum(each.size_here for each in mine), sum(stored))


def _weights_of(weights: ShardedWeights, part: nn.Module) -> list[_Weight]:
    """Inside `all_modules`. A tied weight comes once, and one that was added since the sharding is whole."""
    prefixes = {module: prefix for prefix, module in modules_by_prefix(weights.model).items()}
    found: dict[str | int, _Weight] = {}
    for path, layer in part.named_modules():
        for slot, parameter in ((slot, p) for slot, p in layer._parameters.items() if p is not None):
            first = weights.names.get(prefixes.get(layer, ".") + slot) if weights.is_spread else None
            shape, is_held = (weights.specs[first].shape, weights.holds(first)) if first else (parameter.shape, True)
            weight = _Weight(f"{path}.{slot}".lstrip("."), layer, parameter, shape, is_held)
            found.setdefault(first or id(parameter), weight)
    return list(found.values())
