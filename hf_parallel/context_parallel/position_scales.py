"""Llama 4 scales each query by its position, which it counts itself, and so from zero on every shard."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hf_parallel.utils.patching import temporarily


def scales_by_position(attention: Any) -> bool:
    return getattr(attention, "attn_temperature_tuning", False) and not attention.use_rope


@contextmanager
def without_position_scales(model: nn.Module) -> Iterator[None]:
    """For the check that nothing else counts positions."""
    with ExitStack() as stack:
        for attention in filter(scales_by_position, model.modules()):
            stack.enter_context(temporarily(attention, "attn_temperature_tuning", False))
        yield


def rescaled(attention: Any, query: Tensor, places: Tensor) -> Tensor:
    """`query` is [rows, heads, tokens, size], and `places` are its tokens' true ones, as [rows or 1, tokens]."""

    def scale(positions: Tensor) -> Tensor:
        return ((positions + 1) // attention.floor_scale).float().log1p() * attention.attn_scale + 1

    factors = scale(places) / scale(torch.arange(query.shape[2], device=places.device))
    return (query * factors[:, None, :, None]).to(query.dtype)
