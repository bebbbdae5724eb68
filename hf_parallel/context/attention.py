"""Context parallelism for a Transformers model, through `AttentionInterface` and `AttentionMaskInterface`."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from hf_parallel.collectives import join_and_share
from hf_parallel.context.collator import cut_batch, tokens_of
from hf_parallel.context.ring import Ring
from hf_parallel.context.visibility import Visibility
from hf_parallel.context.zigzag import merge_sequence
from hf_parallel.mesh import Axis
from hf_parallel.modules import around_forward

IMPLEMENTATION = "hf_parallel_ring"
# Transformers hands a mask function no module, so the running forward pass leaves its sequences here.
_running: ContextVar[tuple[Axis, Mapping[str, Any]] | None] = ContextVar("running", default=None)


class ContextParallel:
    """Makes the body of a model, all but its head, work on a shard of the sequence.

    A batch that the collator cut stays cut, through to the loss. A whole batch is cut where it enters the body and
    joined where it leaves, so that any head and any loss see whole sequences. Outside a step nothing is cut.
    """

    def __init__(self, model: Any, axis: Axis) -> None:
        self._axis = axis
        self._in_step = False
        self._whole: Mapping[str, Any] | None = None
        self._signature = inspect.signature(model.base_model.forward)
        AttentionInterface.register(IMPLEMENTATION, _attention)
        AttentionMaskInterface.register(IMPLEMENTATION, _mask)
        model.config._attn_implementation = IMPLEMENTATION
        around_forward(model.base_model, self._run_body)

    @contextmanager
    def active(self, whole: Mapping[str, Any] | None) -> Iterator[None]:
        """`whole` is the batch before the collator cut it, or None if it did not."""
        self._in_step, self._whole = True, whole
        try:
            yield
        finally:
            self._in_step, self._whole = False, None

    def _run_body(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._in_step:
            return forward(*args, **kwargs)
        inputs = dict(zip(self._signature.parameters, args, strict=False), **kwargs)
        token = _running.set((self._axis, self._whole or inputs))
        try:
            if self._whole:
                return forward(**inputs)
            output = forward(**{**cut_batch(inputs, self._axis.rank, self._axis.size), "return_dict": True})
        finally:
            _running.reset(token)
        shards = join_and_share(output.last_hidden_state, self._axis, 1).chunk(self._axis.size, 1)
        output["last_hidden_state"] = merge_sequence(shards, 1)[:, : tokens_of(inputs).shape[1]].contiguous()
        return output


def _mask(local_size: int | None = None, **kwargs: Any) -> Ring | Tensor | None:
    running = _running.get()
    if running is None:
        return AttentionMaskInterface()["sdpa"](local_size=local_size, **kwargs)
    axis, whole = running
    rows = torch.arange(len(tokens_of(whole)), device=tokens_of(whole).device)
    return Ring(axis, Visibility(whole, axis.size, window=local_size), rows.view(-1, 1, 1, 1))


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Ring | Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, Ring):
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **kwargs)
    if torch.is_autocast_enabled(query.device.type):
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    output = attention_mask.attend(query, key, value, scale, kwargs.get("dropout", 0.0), kwargs.get("softcap"))
    return output.transpose(1, 2).contiguous(), None
