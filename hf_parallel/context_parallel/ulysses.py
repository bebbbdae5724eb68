"""Ulysses attention: an all-to-all gives each rank all tokens of some heads, and another undoes it."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hf_parallel.context_parallel.kernels import Kernel
from hf_parallel.distributed.collectives import all_to_all
from hf_parallel.distributed.head_sharding import Heads
from hf_parallel.distributed.mesh import Axis
from hf_parallel.utils.profiling import phase


def attend(
    axis: Axis,
    reorder: Callable[..., Tensor],
    attend_locally: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    options: Kernel,
    sinks: Tensor | None,
) -> Tensor:
    """`inputs` are this rank's queries, keys and values. `reorder` puts tokens in order, or back by rank."""
    query, key, value = (tensor.transpose(1, 2) for tensor in inputs)
    shares = Heads(query.shape[2], key.shape[2], query.shape[3]).shares(axis.size)
    heads = [[slice(span.start, span.stop) for span in (share.queries, share.keys)] for share in shares]
    mine = shares[axis.rank]
    counts = [len(mine.queries), len(mine.keys), len(mine.keys)]

    parcels = [torch.cat([query[:, :, q], key[:, :, k], value[:, :, k]], 2) for q, k in heads]
    whole = reorder(torch.cat(_exchanged(parcels, [sum(counts)] * axis.size, axis), 1), in_order=True)
    out, *keys_and_values = whole.transpose(1, 2).split(counts, 1)
    if mine.queries:  # With more ranks than heads some have none, and only take part in the all-to-alls.
        out = attend_locally([out, *keys_and_values], options, None if sinks is None else sinks[heads[axis.rank][0]])

    parcels = list(reorder(out.transpose(1, 2), in_order=False).chunk(axis.size, 1))
    return torch.cat(_exchanged(parcels, [len(share.queries) for share in shares], axis), 2).transpose(1, 2)


def _exchanged(parcels: list[Tensor], heads: list[int], axis: Axis) -> list[Tensor]:
    """Send each rank its parcel, [rows, tokens, heads, size]. Those that arrive have the given numbers of heads."""
    rows, tokens, _, size = parcels[0].shape
    shapes = [(rows, tokens, count, size) for count in heads]
    sent, received = [parcel.numel() for parcel in parcels], [math.prod(shape) for shape in shapes]
    with phase("ulysses_all_to_all"):
        arrived = all_to_all(torch.cat([parcel.flatten() for parcel in parcels]), axis, sent, received)
    return [values.view(shape) for values, shape in zip(arrived.split(received), shapes, strict=True)]
