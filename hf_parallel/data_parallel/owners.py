"""For an optimizer that looks at whole matrices, each has one owner, which gathers it, updates it and scatters it."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from hf_parallel.data_parallel.portions import Portions
from hf_parallel.data_parallel.state_placement import Placement, copy_unless_same
from hf_parallel.distributed import roll_call
from hf_parallel.distributed.mesh import exchange, wait
from hf_parallel.distributed.shard_spec import Block, Box, index, local, whole
from hf_parallel.weights.sharded import ShardedWeights

_MATRICES_PER_OWNER = 2  # in one batch of transfers. Blocks that are not contiguous travel as copies.


@dataclass(frozen=True)
class _Route:
    """Ranks are the world's, and all in the owner's replica."""

    owner: int
    holders: list[tuple[int, Box]]
    sources: list[tuple[int, Box]]  # one of the holders for each box


class Owned(Placement):
    """Owners are dealt out over all ranks of a stage by the `costs` of the parameters, unless there is `one_owner`."""

    def __init__(self, weights: ShardedWeights, costs: Mapping[str, float], *, one_owner: bool) -> None:
        super().__init__(weights)
        mesh, specs, self._routes = weights.mesh, weights.specs, dict[str, _Route]()
        boxes = {name: [block.box for block in weights.blocks(name, p)] for name, p in self.parameters.items()}
        replicas = {group: mesh[group].rank for group in ("replicate", "expert_replicate")}
        everyone = mesh.world.all_gather_object((mesh.pp.rank, replicas, boxes))
        stages, replicas_of, boxes_of = zip(*everyone, strict=True)
        self._ranks = [rank for rank, stage in enumerate(stages) if stage == mesh.pp.rank]
        places = _deal(weights, costs, 1 if one_owner else len(self._ranks))
        for name, parameter in self.parameters.items():
            owner, group = self._ranks[places[name]], specs[name].replicate
            replica = replicas_of[owner][group]
            peers = sorted((rank for rank in self._ranks if replicas_of[rank][group] == replica), key=owner.__eq__)
            holders = [(rank, box) for rank in peers for box in boxes_of[rank][name]]
            sources = {box: (rank, box) for rank, box in holders}  # The owner is last, and so wins.
            self._routes[name] = _Route(owner, holders, list(sources.values()))
            self.portions[name] = Portions.all_for(mesh[group], local(parameter).shape, replica)

    def shape(self, name: str) -> torch.Size | None:
        return self.weights.specs[name].shape if self.holds_whole(name) else None

    def empty(self, name: str, dtype: torch.dtype) -> Tensor:
        return torch.empty(self.weights.specs[name].shape, dtype=dtype, device=self.weights.mesh.device)

    def blocks(self, name: str, state: Tensor) -> list[Block]:
        return [Block(whole(state.shape), state, len(self.weights.specs[name].pp_ranks), self.is_primary(name))]

    def is_primary(self, name: str) -> bool:
        return self.holds_whole(name) and self.weights.mesh.pp.rank == self.weights.specs[name].pp_ranks[0]

    def holds_whole(self, name: str) -> bool:
        return self._routes[name].owner == self.weights.mesh.world.rank

    def collect(self, shards: Mapping[str, Tensor]) -> dict[str, Tensor]:
        wholes = {name: self._room_for(name, shards[name]) for name in shards if self.holds_whole(name)}
        self._move(shards, wholes, to_owners=True)
        return wholes

    def deliver(self, shards: Mapping[str, Tensor], updated: Mapping[str, Tensor]) -> None:
        self._move(shards, updated, to_owners=False)

    def as_stored(self, name: str, state: Tensor) -> Tensor:
        return state

    def _room_for(self, name: str, shard: Tensor) -> Tensor:
        spec, values = self.weights.specs[name], local(shard)
        return values if not spec.shards and values.shape == spec.shape else self.empty(name, values.dtype)

    def _move(self, shards: Mapping[str, Tensor], wholes: Mapping[str, Tensor], *, to_owners: bool) -> None:
        world, names = self.weights.mesh.world, iter(shards)
        roll_call.count(world.group)
        while batch := list(islice(names, _MATRICES_PER_OWNER * len(self._ranks))):
            transfers, arrivals = [], []
            for name in batch:
                route = self._routes[name]
                blocks = {block.box: block.values for block in self.weights.blocks(name, shards[name])}
                for holder, box in route.sources if to_owners else route.holders:
                    ends = [
                        (holder, blocks[box] if holder == world.rank else None),
                        (route.owner, wholes[name][index(box)] if route.owner == world.rank else None),
                    ]
                    (sender, source), (receiver, target) = ends if to_owners else reversed(ends)
                    if source is not None and target is not None:
                        copy_unless_same(target, source)
                    elif source is not None:
                        transfers.append(world.send(source.contiguous(), receiver))
                    elif target is not None:
                        buffer = target if target.is_contiguous() else target.new_empty(target.shape)
                        transfers.append(world.receive(buffer, sender))
                        arrivals.append((target, buffer))
            wait(exchange(transfers))
            for target, buffer in arrivals:
                copy_unless_same(target, buffer)


def _deal(weights: ShardedWeights, costs: Mapping[str, float], ranks: int) -> dict[str, int]:
    """Each parameter's place in its stage: the costliest first, to the rank with least. A tied weight has one place."""
    specs, places = weights.specs, {}
    loads = defaultdict[tuple[bool, int], list[float]](lambda: [0.0] * ranks)
    for name in sorted(weights.parameter_names, key=lambda name: -costs.get(name, specs[name].shape.numel())):
        # Those without a cost are not trained yet, and are dealt out on their own.
        stages = [loads[name in costs, stage] for stage in specs[name].pp_ranks]
        places[name] = min(range(ranks), key=[sum(load) for load in zip(*stages, strict=True)].__getitem__)
        for load in stages:
            load[places[name]] += costs.get(name, specs[name].shape.numel())
    return places
