"""A block profile, added up by pipeline stage, and the bytes of weights that each rank holds."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import nn

from hf_parallel.data_parallel.fsdp import untied_ends
from hf_parallel.estimator.block_profile import AFTER, BEFORE, BlockProfile, Part, total
from hf_parallel.estimator.job import Job
from hf_parallel.estimator.mixers import Mixing
from hf_parallel.estimator.optimizers import OPTIMIZERS, Trained
from hf_parallel.modeling.structure import ModelStructure
from hf_parallel.ops.linear import is_product
from hf_parallel.pipeline_parallel.assignment import StageAssignment


@dataclass(frozen=True)
class Stage:
    rank: int
    blocks: Part
    places: Sequence[int]  # of its blocks among all
    largest: Part  # for each count, the most that one block has
    ends: Part  # what lies before the first block or after the last
    boundary: float  # bytes of a row between two blocks
    mixings: Counter[Mixing]  # how often its blocks call each token mixer
    mlps: Part  # the part of `blocks` that `mlp_tiles` would recompute
    largest_mlp: Part

    @property
    def count(self) -> int:
        return len(self.places)


def stages_of(profile: BlockProfile, assignment: StageAssignment | None) -> list[Stage]:
    parts = profile.parts
    if assignment:
        names = [[assignment.flow.blocks[place].name for place in places] for places in assignment.stages]
    else:
        names = [[name for name in parts if name not in (BEFORE, AFTER)]]
    stages: list[Stage] = []
    for number, members in enumerate(names):
        blocks = [parts.get(name, Part()) for name in members] or [Part()]
        ends = total([Part(), *[parts[BEFORE]] * (number == 0), *[parts[AFTER]] * (number == len(names) - 1)])
        mlps = [profile.mlps.get(name, Part()) for name in members] or [Part()]
        rank, first = assignment.ranks[number] if assignment else 0, sum(stage.count for stage in stages)
        mixings = Counter(mixing for name in members for mixing in profile.mixings.get(name, ()))
        held = total(blocks), range(first, first + len(members)), _largest(blocks)
        stages.append(Stage(rank, *held, ends, blocks[-1].output, mixings, total(mlps), _largest(mlps)))
    return stages


def _largest(parts: Sequence[Part]) -> Part:
    return Part(*map(max, zip(*parts, strict=True)))


class Bytes(NamedTuple):
    all: int = 0
    trained: int = 0


@dataclass(frozen=True)
class Share:
    """Parameters of a pipeline rank, as tensor and expert parallelism leave them."""

    shapes: dict[str, torch.Size]
    whole: Bytes
    ends: Bytes  # outside the blocks
    idle_end: int  # bytes of the smaller of the embedding and the head, if FSDP gathers them at different times
    block: Bytes  # of the largest block
    largest: int  # bytes of the largest trained parameter
    optimizer: int  # bytes of its state, before FSDP or `shard_optimizer`
    largest_whole: int  # bytes of the largest trained parameter before any axis has sharded it
    quantized: int  # values
    largest_quantized: int  # values of the largest such matrix
    tied: int  # trained bytes that another pipeline rank holds too
    by_sides: dict[tuple[int, ...], Bytes]  # by the lengths of the dimensions along which FSDP may shard

    def sharded(self, shards: int) -> Bytes:
        parts = [(_padded_part(sides, shards), held) for sides, held in self.by_sides.items()]
        return Bytes(*(round(sum(part * held[column] for part, held in parts)) for column in range(2)))


@cache
def _padded_part(sides: tuple[int, ...], shards: int) -> float:
    """FSDP shards along a side that its ranks divide. Failing that, it pads every shard to the first one's size."""
    rows = next((side for side in sides if side % shards == 0), sides[0])
    return -(-rows // shards) / rows


class Owners:
    """Which block each parameter lies in, and whether it is trained or quantized."""

    def __init__(self, structure: ModelStructure, job: Job, *, is_plain_decoder: bool) -> None:
        model, blocks = structure.model, {p: block for block in structure.blocks for p in block.parameters()}
        self.blocks = {name: blocks.get(parameter) for name, parameter in model.named_parameters()}
        self._in_towers = {block for stack in structure.towers for block in stack}
        self.trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
        self._job, layers = job, {f"{name}.weight": layer for layer, name in structure.names.items()}
        self._embeddings = {name for name, layer in layers.items() if isinstance(layer, nn.Embedding)}
        linears = {name for name, layer in layers.items() if is_product(layer) and self.blocks.get(name) is not None}
        self._quantized = linears - self.trained if job.quantized_bits else set()
        names = {parameter: name for name, parameter in model.named_parameters()}
        self._ends = [[names[p] for p in end.parameters()] for end in untied_ends(structure) if is_plain_decoder]

    def shares(
        self, profile: BlockProfile, tp_rank: int, pp_size: int, holders: Mapping[str, tuple[int, ...]]
    ) -> list[Share]:
        """Of the parameters in `holders`, which gives the pipeline ranks of each."""
        shapes: list[dict[str, torch.Size]] = [{} for _ in range(pp_size)]
        for name, ranks in holders.items():
            for rank in ranks:
                shapes[rank][name] = profile.specs[name].shard_shape(tp=tp_rank, ep=0)
        return [self._share(profile, mine, holders, pp_size) for mine in shapes]

    def _share(
        self, profile: BlockProfile, shapes: dict[str, torch.Size], holders: Mapping[str, Sized], pp_size: int
    ) -> Share:
        specs, values = profile.specs, {name: math.prod(shape) for name, shape in shapes.items()}
        quantized = {name: values[name] for name in self._quantized & values.keys()}
        sizes = {name: count * specs[name].dtype.itemsize for name, count in values.items()}
        sizes |= {name: math.ceil(count * (self._job.quantized_bits or 0) / 8) for name, count in quantized.items()}
        trained = {name: size for name, size in sizes.items() if name in self.trained}
        by_block: dict[nn.Module | None, Bytes] = {}
        by_sides: dict[tuple[int, ...], Bytes] = {}
        for name, size in sizes.items():
            # In a pipeline, FSDP takes a tower with the ends.
            block = None if pp_size > 1 and self.blocks[name] in self._in_towers else self.blocks[name]
            _add(by_block, block, size, trained.get(name, 0))
            sides = shapes[name] if name in profile.experts else shapes[name][:1]
            _add(by_sides, tuple(side or 1 for side in sides) or (1,), size, trained.get(name, 0))
        return Share(
            shapes,
            whole=Bytes(sum(sizes.values()), sum(trained.values())),
            ends=by_block.pop(None, Bytes()),
            idle_end=min((sum(sizes.get(name, 0) for name in end) for end in self._ends if pp_size == 1), default=0),
            block=max(by_block.values(), default=Bytes()),
            largest=max(trained.values(), default=0),
            optimizer=sum(self._state_of(name, shapes[name], specs[name].dtype.itemsize) for name in trained),
            largest_whole=max((specs[name].shape.numel() * specs[name].dtype.itemsize for name in trained), default=0),
            quantized=sum(quantized.values()),
            largest_quantized=max(quantized.values(), default=0),
            tied=sum(size for name, size in trained.items() if len(holders[name]) > 1),
            by_sides=by_sides,
        )

    def _state_of(self, name: str, shape: torch.Size, itemsize: int) -> int:
        weight = Trained(shape, itemsize, self.blocks[name] is not None, name in self._embeddings)
        return OPTIMIZERS[self._job.optimizer].state(weight)


def _add(sums: dict, key: object, size: int, trained: int) -> None:
    before = sums.get(key, Bytes())
    sums[key] = Bytes(before.all + size, before.trained + trained)
