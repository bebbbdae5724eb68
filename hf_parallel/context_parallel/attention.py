"""Attention over a split sequence, registered through `AttentionInterface` and `AttentionMaskInterface`."""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from hf_parallel.context_parallel import ulysses
from hf_parallel.context_parallel.kernels import Kernel
from hf_parallel.context_parallel.key_ranges import KeyRanges
from hf_parallel.context_parallel.load_balance import Split
from hf_parallel.context_parallel.ring import Ring
from hf_parallel.distributed.mesh import Axis
from hf_parallel.utils.padding import pad
from hf_parallel.utils.pytree import register_tensor_holder
from hf_parallel.utils.rng import draw


@dataclass
class SplitMask:
    """Models pass this to their attention layers where a mask would go."""

    axis: Axis
    method: str
    split: Split
    key_ranges: KeyRanges
    rows: Tensor  # those of the batch that the layer is given, as [rows, 1, 1, 1] on the CPU
    _rings: dict[tuple[int, ...], Ring] = field(default_factory=dict)

    def attend(self, inputs: list[Tensor], options: Kernel, sinks: Tensor | None = None) -> Tensor:
        """`inputs` are this rank's queries, keys and values, as [rows, heads, tokens, size]."""
        rows = self.rows.flatten()
        split, key = self.split.of_rows(rows), tuple(rows.tolist())
        if key not in self._rings:
            by_heads = self.method == "ulysses"
            everywhere = torch.arange(split.length, device="cpu")[None, None]
            axis, places = (Axis(), everywhere) if by_heads else (self.axis, split.places)
            self._rings[key] = Ring(axis, [self.key_ranges.between(rows, places[axis.rank], keys) for keys in places])
        if self.method == "ulysses":
            return ulysses.attend(self.axis, split, self._rings[key], inputs, options, sinks)
        return self._rings[key].attend(inputs, options, sinks)


# A layer that is data-parallel splits the tensors among its arguments by rows, and so must see `rows`.
register_tensor_holder(SplitMask, "rows")
# Transformers hands a mask function no module, so the running forward pass leaves here how to make its masks.
mask_maker: ContextVar[Callable[..., SplitMask] | None] = ContextVar("mask_maker", default=None)


def register(stock: str) -> str:
    """The name of our implementation. Where the sequence is not split, it runs `stock`: "eager" or "sdpa"."""
    name = f"hf_parallel_or_{stock}"
    AttentionInterface.register(name, partial(_attention, stock))
    AttentionMaskInterface.register(name, partial(_mask, stock))
    return name


def _mask(stock: str, **kwargs: Any) -> SplitMask | Tensor | None:
    return (mask_maker.get() or AttentionMaskInterface()[stock])(**kwargs)


def _attention(
    stock: str, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    if not isinstance(attention_mask, SplitMask):
        whole = _eager_attention_of(module) if stock == "eager" else AttentionInterface()[stock]
        return whole(module, query, key, value, attention_mask, **kwargs)
    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    # The kernels want one head size, and latent attention has narrower values than keys.
    inputs = [pad(tensor.to(dtype), 3, max(key.shape[3], value.shape[3])) for tensor in (query, key, value)]
    dropout, scale = kwargs.get("dropout", 0.0), kwargs.get("scaling") or query.shape[3] ** -0.5
    options = Kernel(scale, dropout=dropout, softcap=kwargs.get("softcap"), seed=draw() if dropout else 0)
    output = attention_mask.attend(inputs, options, kwargs.get("s_aux"))
    return output[..., : value.shape[3]].transpose(1, 2).contiguous(), None


def _eager_attention_of(module: nn.Module) -> Any:
    """Each model file has its own."""
    files = (vars(sys.modules[kind.__module__]) for kind in type(module).__mro__)
    return next(file["eager_attention_forward"] for file in files if "eager_attention_forward" in file)
