"""Running a function of single tokens on tiles of them, so that the activations of only one tile are ever alive."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

_TOKENS = -2


def in_tiles(function: Callable[..., Tensor], inputs: Sequence[Tensor], count: int) -> Tensor:
    """`function(*inputs)`, for tensors as [..., tokens, width]. Each tile is an activation checkpoint."""
    tiles = zip(*(_Tiles.apply(tensor, count) for tensor in inputs), strict=True)
    if not torch.is_grad_enabled():
        return torch.cat([function(*tile) for tile in tiles], _TOKENS)
    with saved_tensors_hooks(_as_reference, _from_reference):
        outputs = [checkpoint(function, *tile, use_reentrant=False) for tile in tiles]
    return torch.cat(outputs, _TOKENS)


class _Tiles(torch.autograd.Function):
    """Saves the whole input before any tile runs, and the tiles' checkpoints only refer to it.

    A checkpoint around the block stops recomputing at the last tensor that was saved. If each tile saved its own
    input, all but the last would run a third time.
    """

    @staticmethod
    def forward(ctx: Any, whole: Tensor, count: int) -> tuple[Tensor, ...]:
        ctx.save_for_backward(whole)
        ctx.count, ctx.tiles = count, None
        return whole.tensor_split(count, _TOKENS)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        ctx.tiles = None
        return torch.cat(gradients, _TOKENS), None


def _as_reference(tile: Tensor) -> Any:
    return (tile.grad_fn, tile.output_nr) if hasattr(tile.grad_fn, "tiles") else tile


def _from_reference(reference: Any) -> Tensor:
    if isinstance(reference, Tensor):
        return reference
    node, number = reference
    if node.tiles is None:  # A checkpoint gives each tensor back only once.
        node.tiles = node.saved_tensors[0].detach().tensor_split(node.count, _TOKENS)
    return node.tiles[number]
