"""The profile of the expert-parallel rank that has the most experts, if routers choose all experts equally often."""

from dataclasses import replace

from hf_parallel.distributed.shard_spec import Shards, ShardSpec
from hf_parallel.estimator.block_profile import BlockProfile, Part, total

_OF_ROWS = ("forward", "to_inputs", "to_weights", "touched", "dispatched", "kept", "widest")


def dealt_out(profile: BlockProfile, ep_size: int) -> BlockProfile:
    """`profile` is one that dispatches. Running the model again for each size would make planning slow."""
    specs = {name: _first_share(profile.specs[name], count, ep_size) for name, count in profile.experts.items()}
    held = max(-(-count // ep_size) / count for count in profile.experts.values())
    parts = {name: _joined(profile.parts[name], routed, held, ep_size) for name, routed in profile.routed.items()}
    mlps = {name: _joined(mlp, profile.routed.get(name, Part()), held, ep_size) for name, mlp in profile.mlps.items()}
    return replace(profile, specs=profile.specs | specs, parts=profile.parts | parts, mlps=mlps, routed={})


def _first_share(spec: ShardSpec, count: int, ep_size: int) -> ShardSpec:
    """Right in its shape only: the columns of a LoRA matrix are not consecutive."""
    dim = spec.shards["ep"].dim
    share = range(spec.shape[dim] // count * -(-count // ep_size))
    return replace(spec, shards={**spec.shards, "ep": Shards(dim, ((share,),))})


def _joined(rest: Part, routed: Part, held: float, ep_size: int) -> Part:
    """A rank gets its part of the rows of all ranks. That is more than it sends if it has one expert more."""
    rows = {name: getattr(routed, name) * held * ep_size for name in _OF_ROWS}
    routed = routed._replace(**rows, casts=routed.casts * held)
    return total([rest, routed])._replace(widest=max(rest.widest, routed.widest))
