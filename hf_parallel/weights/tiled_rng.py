"""Random initialisation that depends on a seed and a position, and not on how a tensor is sharded."""

import math
from collections.abc import Callable, Sequence
from itertools import product

import torch
from torch import Tensor

from hf_parallel.distributed.shard_spec import Box, box_shape, index, overlap
from hf_parallel.utils.rng import mix

Sampler = Callable[[Tensor, torch.Generator], object]  # fills a tensor in place
_TILE_ELEMENTS, _TILE_SIDE = 2**16, 2**8


def fill_box(values: Tensor, box: Box, shape: Sequence[int], seed: int, sample: Sampler) -> None:
    """Fill `values` with the part `box` of a random tensor of `shape`.

    That tensor is made of fixed tiles, each drawn on the CPU from its own seed. A box costs the tiles that it touches.
    """
    sides, generator = _tile_shape(shape), torch.Generator()
    dtype = torch.promote_types(values.dtype, torch.float32)
    starts = [range(span.start - span.start % side, span.stop, side) for span, side in zip(box, sides, strict=True)]
    for corner in product(*starts) if all(box) else ():
        tile = tuple(range(at, min(at + side, size)) for at, side, size in zip(corner, sides, shape, strict=True))
        drawn = torch.empty(box_shape(tile), dtype=dtype, device="cpu")
        sample(drawn, generator.manual_seed(mix(seed, corner)))
        common = overlap(tile, box)
        values[index(common, box)] = drawn[index(common, tile)]


def _tile_shape(shape: Sequence[int]) -> list[int]:
    sides: list[int] = []
    for dim in reversed(range(len(shape))):
        room = _TILE_ELEMENTS // math.prod(sides)
        sides.insert(0, max(1, min(shape[dim], room, _TILE_SIDE if dim else room)))
    return sides
