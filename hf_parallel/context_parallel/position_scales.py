"""Llama 4 scales each query by its position, which it counts itself, and so from zero on every shard."""

from typing import Any

import torch
from torch import Tensor


def scales_by_position(attention: Any) -> bool:
    return getattr(attention, "attn_temperature_tuning", False) and not attention.use_rope


def rescaled(attention: Any, query: Tensor, places: Tensor) -> Tensor:
    """`query` is [rows, heads, tokens, size], and `places` are its tokens' true ones, as [rows or 1, tokens]."""

    def scale(positions: Tensor) -> Tensor:
        return ((positions + 1) // attention.floor_scale).float().log1p() * attention.attn_scale + 1

    factors = scale(places) / scale(torch.arange(query.shape[2], device=places.device))
    return (query * factors[:, None, :, None]).to(query.dtype)
