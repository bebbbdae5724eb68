"""Attention over a split sequence, registered through `AttentionInterface` and `AttentionMaskInterface`."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from hf_parallel.context_parallel import custom_ops, ulysses
from hf_parallel.context_parallel.kernels import Kernel
from hf_parallel.context_parallel.key_ranges import KeyRanges
from hf_parallel.context_parallel.load_balance import Split, shard_length
from hf_parallel.context_parallel.mixers import SparseMask
from hf_parallel.context_parallel.position_scales import rescaled, scales_by_position
from hf_parallel.context_parallel.ring import Ring
from hf_parallel.distributed.mesh import Axis
from hf_parallel.modeling.kernels import has_flash_rules
from hf_parallel.utils.host_copy import to_device
from hf_parallel.utils.padding import pad
from hf_parallel.utils.patching import temporarily
from hf_parallel.utils.precision import autocast_dtype, cast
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
    handle: Tensor = field(init=False)  # for custom operators

    def __post_init__(self) -> None:
        self.handle = custom_ops.handle_of(copy(self))  # The copy has none, so it does not keep itself alive.

    def __getitem__(self, index: Any) -> "SplitMask":
        """Gemma 4 takes the queries whose logits are wanted, which are all."""
        if not (isinstance(index, tuple) and all(part in (slice(None), slice(0, None)) for part in index)):
            raise TypeError("A part of a split attention mask cannot be taken.")
        return self

    def attend(self, inputs: list[Tensor], options: Kernel, sinks: Tensor | None = None) -> Tensor:
        """`inputs` are this rank's queries, keys and values, as [rows, heads, tokens, size]."""
        if self.method == "ulysses":
            return ulysses.attend(self.axis, self._reorder, self._attend_in_ring, inputs, options, sinks)
        return self._attend_in_ring(inputs, options, sinks)

    def my_split(self) -> Split:
        return self.split.of_rows(self.rows.flatten())

    def ring(self) -> Ring:
        """Under Ulysses, a ring of one rank over the whole sequence."""
        if (key := tuple(self.rows.flatten().tolist())) not in self._rings:
            rows, everywhere = self.rows.flatten(), torch.arange(self.split.length, device="cpu")[None, None]
            axis, places = (Axis(), everywhere) if self.method == "ulysses" else (self.axis, self.my_split().places)
            self._rings[key] = Ring(axis, [self.key_ranges.between(rows, places[axis.rank], keys) for keys in places])
        return self._rings[key]

    def _attend_in_ring(self, inputs: Sequence[Tensor], options: Kernel, sinks: Tensor | None) -> Tensor:
        if torch.compiler.is_compiling():
            return custom_ops.attend(self.handle, inputs, options, sinks)
        return self.ring().attend(inputs, options, sinks)

    def _reorder(self, tensor: Tensor, *, in_order: bool) -> Tensor:
        if torch.compiler.is_compiling():
            length = self.split.length if in_order else self.axis.size * shard_length(self.split.length, self.axis.size)
            return custom_ops.reorder(tensor, self.handle, length, in_order)
        return self.my_split().in_order(tensor) if in_order else self.my_split().by_rank(tensor)


# A layer that is data-parallel splits the tensors among its arguments by rows, and so must see `rows`.
register_tensor_holder(SplitMask, "rows")
# Transformers hands a mask function no module, so the running forward pass leaves here how to make its masks.
mask_maker: ContextVar[Callable[..., SplitMask] | None] = ContextVar("mask_maker", default=None)


@cache
def register(stock: str) -> str:
    """The name of our implementation. Where the sequence is not split, it runs the model's own, which is `stock`."""
    name = f"hf_parallel_or_{stock.replace('/', '_')}"  # With a slash it would be taken for a Hub kernel.
    AttentionInterface.register(name, partial(_attention, stock))
    AttentionMaskInterface.register(name, partial(_mask, stock))
    return name


def using(config: Any, implementation: str) -> AbstractContextManager[None]:
    """The public attribute would set it for a tower's config too."""
    return temporarily(config, "_attn_implementation_internal", implementation)


def _mask(stock: str, **kwargs: Any) -> SplitMask | Tensor | None:
    return (mask_maker.get() or AttentionMaskInterface()[stock])(**kwargs)


def _attention(
    stock: str, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    if isinstance(attention_mask, SparseMask):
        with using(module.config, stock):  # The form of a mask goes by that name.
            mask = attention_mask.build()
        key, value = (attention_mask.shard.all_gather(each.transpose(1, 2)).transpose(1, 2) for each in (key, value))
        return _stock_attention(stock, module, query, key, value, mask, **kwargs)
    if not isinstance(attention_mask, SplitMask):
        return _stock_attention(stock, module, query, key, value, attention_mask, **kwargs)
    if scales_by_position(module):
        places = attention_mask.my_split().places[attention_mask.axis.rank]
        query = rescaled(module, query, to_device(places, query.device))
    dtype = autocast_dtype(query) or value.dtype
    # The kernels want one head size, and latent attention has narrower values than keys.
    size, value_size = max(key.shape[3], value.shape[3]), value.shape[3]
    inputs = [pad(cast(tensor, dtype), 3, size) for tensor in (query, key, value)]
    # They also take it for granted that a head's values are adjacent, and a norm over heads may reorder memory.
    inputs = [tensor if tensor.stride(3) == 1 else tensor.contiguous() for tensor in inputs]
    dropout, scale = kwargs.get("dropout", 0.0), kwargs.get("scaling") or query.shape[3] ** -0.5
    seed = draw() if dropout and not torch.compiler.is_compiling() else 0
    options = Kernel(scale, dropout=dropout, softcap=kwargs.get("softcap"), seed=seed)
    output = attention_mask.attend(inputs, options, kwargs.get("s_aux"))
    return (output if value_size == size else output[..., :value_size]).transpose(1, 2).contiguous(), None


def _stock_attention(stock: str, module: Any, *args: Any, **kwargs: Any) -> Any:
    if not has_flash_rules(stock):
        return (_eager_attention_of(module) if stock == "eager" else AttentionInterface()[stock])(
            module, *args, **kwargs
        )
    with using(module.config, stock):  # It finds its kernel by that name.
        return AttentionInterface()[stock](module, *args, **kwargs)


def _eager_attention_of(module: nn.Module) -> Any:
    """Each model file has its own."""
    files = (vars(sys.modules[kind.__module__]) for kind in type(module).__mro__)
    return next(file["eager_attention_forward"] for file in files if "eager_attention_forward" in file)
