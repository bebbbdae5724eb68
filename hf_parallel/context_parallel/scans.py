"""Scans over a split sequence. As in Ulysses, an all-to-all gives each rank all tokens of some heads.

A state could travel from rank to rank instead, but ranks would then wait for each other, and each kernel would need a
backward pass through that state.
"""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from hf_parallel.context_parallel.load_balance import Split
from hf_parallel.distributed.collectives import all_to_all
from hf_parallel.distributed.head_sharding import Heads, Share
from hf_parallel.distributed.mesh import Axis
from hf_parallel.modeling.token_mixers import Scan
from hf_parallel.utils.pytree import map_output


def run_by_heads(axis: Axis, split: Split, scan: Scan, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    given, dims, sizes = scan.bind(args, kwargs)
    shares = Heads(sizes["h"], sizes.get("g", sizes["h"]), 1).shares(axis.size)
    # With more ranks than heads some have none. They repeat the first, so that all ranks have the same graph.
    computed = [share if share.queries else Share(range(1), range(1), 1) for share in shares]

    mine = {name: _heads_of(given[name], letters, computed[axis.rank]) for name, letters in dims.items()}
    with_tokens = sorted((name for name in dims if "t" in dims[name]), key=lambda name: str(given[name].dtype))
    for _, group in groupby(with_tokens, lambda name: given[name].dtype):
        names = list(group)
        parcels = [[_heads_of(given[name], dims[name], share) for name in names] for share in computed]
        arrived = _exchanged(axis, parcels, [[mine[name].shape for name in names]] * axis.size)
        for name, shards in zip(names, zip(*arrived, strict=True), strict=True):
            tokens = dims[name].index("t")
            mine[name] = split.in_order(torch.cat(shards, tokens).movedim(tokens, 1)).movedim(1, tokens)

    def back_by_tokens(output: Tensor) -> Tensor:
        tokens, heads = scan.output.index("t"), scan.output.index("h")
        output = split.by_rank(output.narrow(heads, 0, len(shares[axis.rank].queries)).movedim(tokens, 1))
        shards = output.movedim(1, tokens).chunk(axis.size, tokens)
        shapes = [[_resized(shards[0].shape, heads, len(share.queries))] for share in shares]
        return torch.cat([shard for (shard,) in _exchanged(axis, [[shard] for shard in shards], shapes)], heads)

    args = [mine.get(name, value) for name, value in zip(scan.arguments, args, strict=False)] + [
        *args[len(scan.arguments) :]
    ]
    return map_output(
        back_by_tokens, function(*args, **{name: mine.get(name, value) for name, value in kwargs.items()})
    )


def _heads_of(tensor: Tensor, letters: str, share: Share) -> Tensor:
    for letter, span in (("h", share.queries), ("g", share.keys)):
        if letter in letters:
            return tensor.narrow(letters.index(letter), span.start, len(span))
    return tensor


def _resized(shape: torch.Size, dim: int, size: int) -> torch.Size:
    return torch.Size([*shape[:dim], size, *shape[dim + 1 :]])


def _exchanged(
    axis: Axis, parcels: Sequence[Sequence[Tensor]], shapes: Sequence[Sequence[torch.Size]]
) -> list[list[Tensor]]:
    """Send each rank its tensors, in one all-to-all. Those that arrive from each have `shapes`."""
    sent = [sum(tensor.numel() for tensor in parcel) for parcel in parcels]
    received = [sum(shape.numel() for shape in each) for each in shapes]
    flat = all_to_all(torch.cat([tensor.flatten() for parcel in parcels for tensor in parcel]), axis, sent, received)
    values = iter(flat.split([shape.numel() for each in shapes for shape in each]))
    return [[next(values).view(shape) for shape in each] for each in shapes]
