"""The functions of `torch.nn.init`, with their signatures, for sharded tensors.

Each rank fills only its shard, and fans come from the global shape. With the same seed on all ranks, the full tensor
is the same bit for bit however it is sharded, or if it is not. It is not the one that `torch.nn.init` would draw.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from hf_parallel.distributed.mesh import Mesh
from hf_parallel.distributed.shard_spec import Box, ShardSpec, box_shape, local, whole
from hf_parallel.weights.lazy_tensor import LazyTensor
from hf_parallel.weights.tiled_rng import Sampler, fill_box

__all__ = ["constant_", "normal_", "ones_", "trunc_normal_", "uniform_", "zeros_"]
__all__ += ["kaiming_normal_", "kaiming_uniform_", "xavier_normal_", "xavier_uniform_"]
__all__ += ["empty_like", "full_like", "ones_like", "rand_like", "randn_like", "zeros_like"]

Generator = torch.Generator | None
_SHARD_OF = "_hf_parallel_shard_of"
_trunc_normal_ = nn.init.trunc_normal_  # Transformers swaps the one in `torch.nn.init` while it initialises.


def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Generator = None) -> Tensor:
    return _random_(tensor, lambda tile, stream: tile.uniform_(a, b, generator=stream), generator)


def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Generator = None) -> Tensor:
    return _random_(tensor, lambda tile, stream: tile.normal_(mean, std, generator=stream), generator)


def trunc_normal_(
    tensor: Tensor, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0, generator: Generator = None
) -> Tensor:
    return _random_(tensor, lambda tile, stream: _trunc_normal_(tile, mean, std, a, b, stream), generator)


def kaiming_uniform_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: Any = "leaky_relu", generator: Generator = None
) -> Tensor:
    bound = math.sqrt(3) * _kaiming_std(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound, generator)


def kaiming_normal_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: Any = "leaky_relu", generator: Generator = None
) -> Tensor:
    return normal_(tensor, 0.0, _kaiming_std(tensor, a, mode, nonlinearity), generator)


def xavier_uniform_(tensor: Tensor, gain: float = 1.0, generator: Generator = None) -> Tensor:
    bound = gain * math.sqrt(6 / sum(_fans(tensor).values()))
    return uniform_(tensor, -bound, bound, generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Generator = None) -> Tensor:
    return normal_(tensor, 0.0, gain * math.sqrt(2 / sum(_fans(tensor).values())), generator)


def constant_(tensor: Tensor, val: float) -> Tensor:
    if isinstance(tensor, LazyTensor):
        dtype = tensor.dtype
        tensor.read = lambda box: torch.full(box_shape(box), val, dtype=dtype, device="cpu")
    else:
        _stored_box(tensor)
        local(tensor).fill_(val)
    return tensor


def zeros_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 1)


def empty_like(input: Tensor, **options: Any) -> Tensor:
    """A new tensor that is sharded like `input`. The `*_like` functions take the options of `torch.empty_like`."""
    like = torch.empty_like(input, **options)
    if hasattr(input, _SHARD_OF):
        mark_as_shard(like, *getattr(input, _SHARD_OF))
    return like


def zeros_like(input: Tensor, **options: Any) -> Tensor:
    return zeros_(empty_like(input, **options))


def ones_like(input: Tensor, **options: Any) -> Tensor:
    return ones_(empty_like(input, **options))


def full_like(input: Tensor, fill_value: float, **options: Any) -> Tensor:
    return constant_(empty_like(input, **options), fill_value)


def rand_like(input: Tensor, *, generator: Generator = None, **options: Any) -> Tensor:
    return uniform_(empty_like(input, **options), generator=generator)


def randn_like(input: Tensor, *, generator: Generator = None, **options: Any) -> Tensor:
    return normal_(empty_like(input, **options), generator=generator)


def mark_as_shard(tensor: Tensor, spec: ShardSpec, mesh: Mesh) -> None:
    """A tensor-parallel shard is a plain tensor, which would otherwise be taken for a whole one."""
    setattr(tensor, _SHARD_OF, (spec, mesh))


def _random_(tensor: Tensor, sample: Sampler, generator: Generator) -> Tensor:
    if not tensor.is_floating_point():
        raise TypeError(f"Random values need a floating-point tensor, not {tensor.dtype}.")
    sample(torch.empty(1, device="cpu"), torch.Generator())  # Bad arguments fail now, also on a rank with no rows.
    seed = int(torch.randint(2**56, (), generator=generator, device="cpu" if generator is None else generator.device))
    if isinstance(tensor, LazyTensor):
        tensor.read = partial(_random_box, shape=tensor.shape, dtype=tensor.dtype, seed=seed, sample=sample)
        tensor.seed = seed
    elif not tensor.is_meta:
        for box, values in _stored_blocks(tensor):
            fill_box(values, box, _global_shape(tensor), seed, sample)
    return tensor


def _random_box(box: Box, shape: torch.Size, dtype: torch.dtype, seed: int, sample: Sampler) -> Tensor:
    values = torch.empty(box_shape(box), dtype=dtype, device="cpu")
    fill_box(values, box, shape, seed, sample)
    return values


def _global_shape(tensor: Tensor) -> torch.Size:
    return getattr(tensor, _SHARD_OF)[0].shape if hasattr(tensor, _SHARD_OF) else tensor.shape


def _stored_blocks(tensor: Tensor) -> list[tuple[Box, Tensor]]:
    if not hasattr(tensor, _SHARD_OF):
        return [(_stored_box(tensor), local(tensor))]
    spec, mesh = getattr(tensor, _SHARD_OF)
    return [(block.box, block.values) for block in spec.blocks(tensor, mesh)]


def _stored_box(tensor: Tensor) -> Box:
    box = list(whole(tensor.shape))
    if not isinstance(tensor, DTensor):
        return tuple(box)
    for axis, placement in enumerate(tensor.placements):
        if type(placement) is Shard:
            span = box[placement.dim]
            size, rank = -(-len(span) // tensor.device_mesh.size(axis)), tensor.device_mesh.get_local_rank(axis)
            box[placement.dim] = span[size * rank : size * (rank + 1)]
        elif not isinstance(placement, Replicate):
            raise ValueError(f"A tensor placed as {placement!r} cannot be filled. Use Shard or Replicate.")
    return tuple(box)


def _fans(tensor: Tensor) -> dict[str, int]:
    if tensor.ndim < 2:
        raise ValueError(f"Fans need a tensor of at least 2 dimensions, but its shape is {tuple(tensor.shape)}.")
    outputs, inputs, *field = _global_shape(tensor)
    return {"fan_in": max(inputs * math.prod(field), 1), "fan_out": max(outputs * math.prod(field), 1)}


def _kaiming_std(tensor: Tensor, a: float, mode: str, nonlinearity: Any) -> float:
    fans = _fans(tensor)
    if mode.lower() not in fans:
        raise ValueError(f"mode must be 'fan_in' or 'fan_out', not {mode!r}.")
    return nn.init.calculate_gain(nonlinearity, a) / math.sqrt(fans[mode.lower()])
