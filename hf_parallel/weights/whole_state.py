"""Letting `load_state_dict` take a whole model's state dict, as scripts do that resume in their own way."""

from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from hf_parallel.weights.sharded import ShardedWeights


def accept_whole_state_dicts(weights: ShardedWeights) -> None:
    def take_shards(_: nn.Module, state: dict[str, Any], prefix: str, *__: object) -> None:
        for alias, name in weights.names.items():
            if (key := prefix + alias) not in state:
                continue
            if not weights.holds(name):
                del state[key]
            elif state[key].shape == weights.specs[name].shape and not isinstance(state[key], DTensor):
                mine = weights.attribute(alias)
                if isinstance(mine, DTensor) or weights.specs[name].shards:
                    weights.fill(name, shard := torch.empty_like(mine), state[key])
                    state[key] = shard

    weights.model.register_load_state_dict_pre_hook(take_shards)
