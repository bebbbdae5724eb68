"""Refusing torch's own gradient clipping where it would clip each rank by the norm of its share."""

from collections.abc import Sequence
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor
from torch.nn.utils import clip_grad

from hf_parallel.weights.sharded import ShardedWeights

_GUARDED: WeakValueDictionary[int, ShardedWeights] = WeakValueDictionary()


def refuse_clipping_by_shares(weights: ShardedWeights) -> None:
    """FSDP's shards need no guard, since torch knows them."""
    if weights.mesh.tp.size * weights.mesh.pp.size > 1:
        _GUARDED[id(weights)] = weights
        _watch_torch()


@cache
def _watch_torch() -> None:
    """Scripts may have imported `clip_grad_norm_` already, so this wraps the function that it calls."""
    stock = clip_grad._clip_grads_with_norm_

    def clip(parameters: Sequence[Tensor], *args: Any, **kwargs: Any) -> None:
        if any(_is_a_share(set(parameters), weights) for weights in _GUARDED.values()):
            raise ValueError(
                "torch.nn.utils.clip_grad_norm_ would take the norm of one rank's share of the model. "
                "Use accelerator.clip_grad_norm_, or the Trainer's max_grad_norm."
            )
        stock(parameters, *args, **kwargs)

    clip_grad._clip_grads_with_norm_ = clip  # type: ignore[assignment]


def _is_a_share(given: set[Tensor], weights: ShardedWeights) -> bool:
    """A layer that this rank holds whole may be clipped on its own."""
    trained = {parameter: name for name, parameter in weights.parameters().items() if parameter.requires_grad}
    has_a_shard = any(weights.layouts[name].cut for parameter, name in trained.items() if parameter in given)
    return has_a_shard or (weights.mesh.pp.size > 1 and len(trained) > 1 and trained.keys() <= given)
