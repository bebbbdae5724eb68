"""The sequence-balanced split: 2 x degree chunks, of which rank r takes r and 2 x degree - 1 - r."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hf_parallel.layout import balanced


def chunks_of(rank: int, degree: int) -> tuple[int, int]:
    """An early chunk and a late one, so that every rank has the same causal work."""
    return rank, 2 * degree - 1 - rank


def split_sequence(inputs: Any, rank: int, degree: int, dim: int = -1) -> Any:
    """The shard of `rank`: of a tensor, or of each tensor in a dict, list or tuple. Other entries are kept as they are.

    Nothing is padded. If the length does not divide, the first chunks are longer by one.
    """
    if degree < 1 or not 0 <= rank < degree:
        raise ValueError(f"rank must lie in [0, degree), but rank is {rank} and degree is {degree}.")
    if isinstance(inputs, Mapping):
        return {key: split_sequence(value, rank, degree, dim) for key, value in inputs.items()}
    if isinstance(inputs, list | tuple):
        return _like(inputs, [split_sequence(value, rank, degree, dim) for value in inputs])
    if not _has_sequence(inputs):
        return inputs
    chunks = inputs.tensor_split(2 * degree, dim)
    return torch.cat([chunks[chunk] for chunk in chunks_of(rank, degree)], dim)


def merge_sequence(shards: Sequence[Any], dim: int = -1) -> Any:
    """Undo `split_sequence`, given the shards of all ranks in order."""
    if len(shards) == 0:
        raise ValueError("merge_sequence needs the shard of every rank, but got none.")
    first, degree = shards[0], len(shards)
    if isinstance(first, Mapping):
        return {key: merge_sequence([shard[key] for shard in shards], dim) for key in first}
    if isinstance(first, list | tuple):
        return _like(first, [merge_sequence(entries, dim) for entries in zip(*shards, strict=True)])
    if not _has_sequence(first):
        return first

    lengths = [shard.shape[dim] for shard in shards]
    spans = balanced(sum(lengths), 2 * degree)
    sizes = [[len(spans[chunk]) for chunk in chunks_of(rank, degree)] for rank in range(degree)]
    if lengths != [sum(pair) for pair in sizes]:
        raise ValueError(f"Shards of lengths {lengths} along dim {dim} are not what split_sequence gives, in order.")
    early, late = zip(*(shard.split(pair, dim) for shard, pair in zip(shards, sizes, strict=True)), strict=True)
    return torch.cat([*early, *reversed(late)], dim)


def _has_sequence(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def _like(original: list[Any] | tuple[Any, ...], entries: list[Any]) -> Any:
    return entries if isinstance(original, list) else tuple(entries)
