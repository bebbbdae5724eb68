"""The sequence-balanced split: 2 x degree chunks, of which rank r takes r and 2 x degree - 1 - r."""

from collections import UserDict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from hf_parallel.distributed.shard_spec import balanced
from hf_parallel.utils.pytree import tensors_in


def chunks_of(rank: int, degree: int) -> tuple[int, int]:
    """An early chunk and a late one, so that every rank has the same causal work."""
    return rank, 2 * degree - 1 - rank


def split_sequence(
    inputs: Any, rank: int | DeviceMesh | DTensor | None = None, degree: int | None = None, dim: int = -1
) -> Any:
    """Return `rank`'s shard of a tensor, or of each sequence in a dict, `BatchEncoding`, list or tuple.

    In place of `rank` and `degree`, give a device mesh or a DTensor on it. If `inputs` holds a DTensor, give neither.
    Nothing is padded. If the length does not divide, the first chunks are longer by one.
    """
    if rank is None or isinstance(rank, DeviceMesh | DTensor):
        if degree is not None:
            raise TypeError("Give a rank and a degree, or a mesh alone. With a mesh, give dim by keyword.")
        rank, degree = _place_on_mesh(rank, inputs)
    if degree is None or not 0 <= rank < degree:
        raise ValueError(f"rank must lie in [0, degree), but rank is {rank} and degree is {degree}.")
    if isinstance(inputs, Tensor) and inputs.ndim > 0 and not _has_dim(inputs, dim):
        raise ValueError(f"A tensor of shape {tuple(inputs.shape)} has no dim {dim} to split.")
    if isinstance(inputs, UserDict) and inputs and not tensors_in(dict(inputs)):
        raise ValueError(f"This {type(inputs).__name__} holds no tensor. Make it with return_tensors='pt'.")
    return _split(inputs, rank, degree, dim)


def merge_sequence(shards: Sequence[Any], dim: int = -1) -> Any:
    """Undo `split_sequence`, given the shards of all ranks in order."""
    if len(shards) == 0:
        raise ValueError("merge_sequence needs the shard of every rank, but got none.")
    first, degree = shards[0], len(shards)
    if isinstance(first, Mapping):
        merged = {}
        for name, value in first.items():
            axes = {_sequence_axis(name, shard, dim) for shard in shards}
            is_shared = isinstance(value, Tensor) and all(shard[name] is value for shard in shards[1:])
            axis = None if is_shared or None in axes else axes.pop()
            merged[name] = value if axis is None else merge_sequence([shard[name] for shard in shards], axis)
        return _like(first, merged)
    if isinstance(first, list | tuple):
        return _like(first, [merge_sequence(entries, dim) for entries in zip(*shards, strict=True)])
    if not _has_dim(first, dim):
        return first

    lengths = [shard.shape[dim] for shard in shards]
    spans = balanced(sum(lengths), 2 * degree)
    sizes = [[len(spans[chunk]) for chunk in chunks_of(rank, degree)] for rank in range(degree)]
    if lengths != [sum(pair) for pair in sizes]:
        raise ValueError(f"Shards of lengths {lengths} along dim {dim} are not what split_sequence gives, in order.")
    early, late = zip(*(shard.split(pair, dim) for shard, pair in zip(shards, sizes, strict=True)), strict=True)
    return torch.cat([*early, *reversed(late)], dim)


def _split(inputs: Any, rank: int, degree: int, dim: int) -> Any:
    if isinstance(inputs, Mapping):
        axes = {name: _sequence_axis(name, inputs, dim) for name in inputs}
        return _like(
            inputs, {n: inputs[n] if at is None else _split(inputs[n], rank, degree, at) for n, at in axes.items()}
        )
    if isinstance(inputs, list | tuple):
        return _like(inputs, [_split(value, rank, degree, dim) for value in inputs])
    if not _has_dim(inputs, dim):
        return inputs
    chunks = (inputs.full_tensor() if isinstance(inputs, DTensor) else inputs).tensor_split(2 * degree, dim)
    return torch.cat([chunks[chunk] for chunk in chunks_of(rank, degree)], dim)


def _sequence_axis(name: Any, batch: Mapping[Any, Any], dim: int) -> int | None:
    """Of one entry, or None if it has none. The batch's tokens, if it has them, tell how long the sequence is."""
    value, tokens = batch[name], batch.get("input_ids", batch.get("attention_mask"))
    if tokens is None and isinstance(batch.get("inputs_embeds"), Tensor):
        tokens = batch["inputs_embeds"][..., 0]
    if str(name).startswith(("pixel_", "image_sizes")) or str(name).endswith("grid_thw"):
        return None
    if not isinstance(value, Tensor):
        return dim
    if not _has_dim(tokens, dim):
        is_class = name in ("label", "labels") and value.ndim == 1 and any(t.ndim > 1 for t in tensors_in(dict(batch)))
        return dim if _has_dim(value, dim) and not is_class else None
    axis = dim % tokens.ndim
    if value.ndim < tokens.ndim:  # It has a value for each row, unless it numbers the tokens.
        return 0 if "position" in str(name) and value.shape == tokens.shape[axis:] else None
    if value.shape[: axis + 1] == tokens.shape[: axis + 1]:
        return axis
    return dim if value.shape[dim] == tokens.shape[dim] else None


def _place_on_mesh(given: Any, inputs: Any) -> tuple[int, int]:
    if given is None:
        entries = tensors_in(dict(inputs) if isinstance(inputs, Mapping) else inputs)
        given = next((tensor for tensor in entries if isinstance(tensor, DTensor)), None)
    mesh = given.device_mesh if isinstance(given, DTensor) else given
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"split_sequence needs a rank and a degree, a device mesh or a DTensor, not {given!r}.")
    if mesh.ndim > 1:
        if "cp" not in (mesh.mesh_dim_names or ()):
            raise ValueError(
                f"This mesh has {mesh.ndim} dimensions and none is named 'cp'. Give the one to split over."
            )
        mesh = mesh["cp"]
    return mesh.get_local_rank(), mesh.size()


def _has_dim(value: Any, dim: int) -> bool:
    return isinstance(value, Tensor) and -value.ndim <= dim < value.ndim


def _like(original: Any, entries: Any) -> Any:
    if isinstance(original, UserDict):  # such as a BatchEncoding
        return type(original)(entries)
    return tuple(entries) if isinstance(original, tuple) else entries
