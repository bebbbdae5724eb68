"""The profile of the context rank that has the most heads of each scan, and what it exchanges for each token mixer."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from hf_parallel.distributed.head_sharding import Heads
from hf_parallel.estimator.block_profile import BlockProfile, Part
from hf_parallel.estimator.mixers import Attending, Mixing, Scanning

_RUNS = 2  # of consecutive tokens that a rank has of a row; with two ranks, only one is followed by the other's


class Exchange(NamedTuple):
    """What a rank sends for one mixer in a forward pass. The backward pass sends as much."""

    sent: float  # bytes for a row
    hops: int


def on_context_rank(profile: BlockProfile, cp_size: int, seq_len: int) -> BlockProfile:
    """Its counts are still for a whole row: a rank has its shard's part of them."""
    parts = {name: _split(profile.parts[name], mixings, cp_size, seq_len) for name, mixings in profile.mixings.items()}
    return replace(profile, parts=profile.parts | parts)


def exchange_for(mixing: Mixing, cp_size: int, tokens: float, itemsize: int) -> Exchange:
    """For attention, that of Ulysses. A rank has so many `tokens` of the row."""
    if isinstance(mixing, Attending):
        parcel = 2 * sum(_most(mixing.heads, cp_size)) * mixing.heads.size * itemsize
    elif isinstance(mixing, Scanning):
        heads, groups = _most(mixing.heads, cp_size)
        parcel = heads * mixing.of_head + groups * mixing.of_group + mixing.of_all
    else:
        return Exchange((cp_size - 1) * min(_RUNS, cp_size - 1) * mixing.halo, 1)
    return Exchange((cp_size - 1) * tokens * parcel, 2)


@cache
def _split(part: Part, mixings: Sequence[Mixing], cp_size: int, seq_len: int) -> Part:
    attentions = [mixing for mixing in mixings if isinstance(mixing, Attending)]
    if cp_size > 1 and attentions:  # Its attention keeps no scores, and needs no mask.
        part = part._replace(kept=part.kept - part.scores, scores=0)
    if part.attention and attentions and all(each.window for each in attentions):
        part = _in_windows(part, attentions, seq_len)
    for scan in (mixing for mixing in mixings if isinstance(mixing, Scanning)):
        # A rank runs all tokens of whole heads, and several ranks may each need the inputs of one group.
        heads, groups = _most(scan.heads, cp_size)
        more = heads * cp_size / scan.heads.queries - 1
        repeated = groups * cp_size - (1 + more) * scan.heads.keys
        kept = more * scan.kept + repeated * scan.of_group + (cp_size - 1 - more) * scan.of_all
        part = part._replace(
            forward=part.forward + seq_len * more * scan.forward,
            to_inputs=part.to_inputs + seq_len * more * scan.to_inputs,
            kept=part.kept + seq_len * kept,
        )
    return part


def _in_windows(part: Part, attentions: Sequence[Attending], seq_len: int) -> Part:
    """Under a mask, sdpa computes all pairs. Ring, Ulysses and flash attention skip those outside the window."""
    windows = [min(each.window or seq_len, seq_len) for each in attentions]
    flops = sum(
        4 * each.heads.queries * each.heads.size * window * (seq_len - window / 2)
        for each, window in zip(attentions, windows, strict=True)
    )
    left = min(flops / part.attention, 1)
    return part._replace(
        forward=part.forward - (1 - left) * part.attention,
        to_inputs=part.to_inputs - (1 - left) * part.attention_back,
        attention=left * part.attention,
        attention_back=left * part.attention_back,
    )


@cache
def _most(heads: Heads, ranks: int) -> tuple[int, int]:
    """The heads and the groups of the rank that has most."""
    return max((len(share.queries), len(share.keys)) for share in heads.shares(ranks))
