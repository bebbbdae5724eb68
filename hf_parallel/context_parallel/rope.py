"""Rotary embeddings whose frequencies depend on the largest position in the batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hf_parallel.utils.patching import around_forward


class RopeReach:
    """Shows dynamic RoPE and LongRoPE the last position of the global batch, which a rank may not hold."""

    def __init__(self, model: nn.Module) -> None:
        self.last_position = 0
        self.in_step = False
        adaptive = [module for module in model.modules() if _adapts_to_length(module)]
        self.needed = bool(adaptive)
        for module in adaptive:
            around_forward(module, self._with_last_position)

    def _with_last_position(
        self, forward: Callable[..., Any], x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if not self.in_step:
            return forward(x, position_ids, *args, **kwargs)
        extended = torch.cat([position_ids, torch.full_like(position_ids[..., :1], self.last_position)], dim=-1)
        tables = forward(x, extended, *args, **kwargs)
        return tables[..., :-1, :] if isinstance(tables, Tensor) else tuple(table[..., :-1, :] for table in tables)


def _adapts_to_length(module: nn.Module) -> bool:
    kinds = str(getattr(module, "rope_type", ""))  # one name, or one for each type of layer
    return next(module.children(), None) is None and ("dynamic" in kinds or "longrope" in kinds)
