"""A sharded model's state dict: each tensor's name, its shard spec, and the blocks that this rank holds."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from hf_parallel.distributed.mesh import Mesh
from hf_parallel.distributed.shard_spec import Block, ShardSpec, index, local, slabs
from hf_parallel.modeling.introspection import modules_by_prefix
from hf_parallel.weights.lazy_tensor import read


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and persistent buffers under each of their names."""
    return {name: value for name, value in model.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}


@dataclass
class ShardedWeights:
    model: nn.Module
    mesh: Mesh
    names: dict[str, str]  # from every name of a tensor to its first, by which a tied weight goes
    specs: dict[str, ShardSpec]  # of the whole model, by first name
    parameter_names: tuple[str, ...]  # the first names that are not buffers
    # For code that walks the model, as PEFT's saving does: a context in which no stage is missing.
    all_modules: Callable[[], AbstractContextManager[None]] = nullcontext
    # The names of parameters from before the sharding, of which a script may have kept some.
    replaced: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    _copies: dict[str, int | None] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        model: nn.Module,
        mesh: Mesh,
        spec_of: Callable[[Tensor], ShardSpec] = lambda tensor: ShardSpec(tensor.shape, tensor.dtype),
        pp_ranks: Mapping[Tensor, tuple[int, ...]] | None = None,
    ) -> Self:
        """Describe a model that is still whole."""
        first: dict[Tensor, str] = {}
        names = {name: first.setdefault(tensor, name) for name, tensor in stored_tensors(model).items()}
        everywhere = tuple(range(mesh.pp.size))
        specs = {name: replace(spec_of(t), pp_ranks=(pp_ranks or {}).get(t, everywhere)) for t, name in first.items()}
        return cls(model, mesh, names, specs, tuple(name for t, name in first.items() if isinstance(t, nn.Parameter)))

    @property
    def is_spread(self) -> bool:
        """Whether a rank lacks some of the weights."""
        return self.mesh.dims.size("tp", "ep", "pp", "fsdp") > 1

    def refresh(self) -> None:
        """Follow a change of dtype since the model was sharded, and refuse any other change. All ranks call this."""
        with self.mesh.world.failing_together():
            for name, parameter in self.model.named_parameters(remove_duplicate=False):
                spec = self.specs.get(self.names.get(name, ""))
                if spec is None or parameter.shape != spec.shard_shape(**self.mesh.ranks):
                    raise ValueError(
                        f"{name} was added or resized after a Trainer had prepared the model. Change the model before "
                        "the Trainer is built; after training, save it, load it again, and change that one."
                    )
        for dtypes in self.mesh.pp.all_gather_object({name: tensor.dtype for name, tensor in self.tensors().items()}):
            self.specs.update({name: replace(self.specs[name], dtype=dtype) for name, dtype in dtypes.items()})

    def shard_shapes(self) -> dict[Tensor, torch.Size]:
        """The shape that each parameter has, or will have, under tensor parallelism."""
        return {p: self.specs[name].shard_shape(**self.mesh.ranks) for name, p in self.parameters().items()}

    def parameters(self) -> dict[str, nn.Parameter]:
        """Those that this rank holds, by first name, in the same order on all ranks."""
        held = {
            self.names[prefix + name]: parameter
            for prefix, module in modules_by_prefix(self.model).items()
            for name, parameter in module._parameters.items()
            if parameter is not None
        }
        return {name: held[name] for name in self.parameter_names if name in held}

    def tensors(self) -> dict[str, Tensor]:
        """The parameters and persistent buffers that this rank holds, by first name."""
        buffers = self.model.named_buffers(remove_duplicate=False)
        return {**{self.names[name]: value for name, value in buffers if name in self.names}, **self.parameters()}

    def attribute(self, name: str) -> Any:
        """What a script finds under a name: the tensor, or on another pipeline stage its placeholder."""
        return reduce(getattr, name.split("."), self.model)

    def current(self, tensor: Tensor) -> Tensor:
        return self.attribute(self.replaced[tensor]) if tensor in self.replaced else tensor

    def holds(self, name: str) -> bool:
        return self.mesh.pp.rank in self.specs[name].pp_ranks

    def blocks(self, name: str, tensor: Tensor) -> Iterator[Block]:
        return self.specs[name].blocks(tensor, self.mesh)

    def values_by_copies(self, name: str, tensor: Tensor) -> list[tuple[int, Tensor]]:
        """This rank's values, with the number of ranks that hold them. Most shards are the same in that throughout."""
        if name not in self._copies:
            copies = {block.copies for block in self.blocks(name, tensor)}
            self._copies[name] = copies.pop() if len(copies) == 1 else None
        if everywhere := self._copies[name]:
            return [(everywhere, local(tensor))]
        return [(block.copies, block.values) for block in self.blocks(name, tensor)]

    def fill(self, name: str, tensor: Tensor, source: Tensor) -> None:
        """Copy this rank's blocks of the whole `source` into `tensor`, which is sharded like the parameter `name`."""
        for block in self.blocks(name, tensor):
            for box in slabs(block.box):
                block.values[index(box, block.box)] = read(source, box)

    def all_gather(self, name: str, shard: Tensor | None) -> Any:
        """The whole of a tensor that is sharded like the parameter `name`, on all stages, if its holder has one."""
        spec, mesh = self.specs[name], self.mesh
        holder = spec.pp_ranks[0]
        if (dtype := mesh.pp.broadcast_object(None if shard is None else shard.dtype, holder)) is None:
            return None
        if shard is not None and mesh.pp.rank == holder:
            whole = spec.all_gather(shard, mesh).contiguous()
        else:
            whole = torch.empty(spec.shape, dtype=dtype, device=mesh.device)
        if mesh.pp.size > 1:
            dist.broadcast(whole, group=mesh.pp.group, group_src=holder)
        return whole

    def whole(self, name: str) -> Tensor:
        """A copy of a parameter, on all ranks."""
        return self.all_gather(name, self.attribute(name) if self.holds(name) else None)

    def skeleton(self) -> dict[str, Tensor]:
        """The whole model's state dict on the meta device, ties kept."""
        whole = {name: torch.empty(at.shape, dtype=at.dtype, device="meta") for name, at in self.specs.items()}
        return {name: whole[first] for name, first in self.names.items()}
