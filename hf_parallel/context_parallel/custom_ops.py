"""Attention over a split sequence as custom operators, so that `torch.compile` keeps a block in one graph.

An operator takes only tensors and numbers. So it is given a handle, a tensor by which it finds the batch's mask.
"""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hf_parallel.context_parallel.kernels import Kernel
from hf_parallel.context_parallel.ring import sink_gradient
from hf_parallel.utils.rng import draw

_masks: dict[int, Any] = {}
_numbers = itertools.count()


def handle_of(mask: Any) -> Tensor:
    """`mask` is kept while the handle's memory is, as by a graph that waits for its backward pass."""
    number = next(_numbers)
    _masks[number], handle = mask, torch.tensor([number], device="cpu")
    weakref.finalize(handle.untyped_storage(), _masks.pop, number)
    return handle


def attend(handle: Tensor, inputs: Sequence[Tensor], options: Kernel, sinks: Tensor | None) -> Tensor:
    """Like `Ring.attend`. The seed of the dropout is drawn when the graph runs."""
    return _ring(*inputs, sinks, handle, options.scale, options.dropout, options.softcap)[0]


@torch.library.custom_op("hf_parallel::reorder_tokens", mutates_args=())
def reorder(tensor: Tensor, handle: Tensor, length: int, in_order: bool) -> Tensor:
    """`Split.in_order` or `Split.by_rank`, which gives `length` tokens. Each is the other's backward pass."""
    split = _masks[int(handle)].my_split()
    return (split.in_order(tensor) if in_order else split.by_rank(tensor)).contiguous()


@torch.library.custom_op("hf_parallel::ring_attention", mutates_args=())
def _ring(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    handle: Tensor,
    scale: float,
    dropout: float,
    softcap: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    options = Kernel(scale, dropout=dropout, softcap=softcap, seed=draw() if dropout else 0)
    with torch.autocast(query.device.type, enabled=False):
        out, lse = _masks[int(handle)].ring().forward((query, key, value), sinks, options)
    return _tokens_first(out), lse.contiguous(), torch.tensor([options.seed], device="cpu")


@torch.library.custom_op("hf_parallel::ring_attention_backward", mutates_args=())
def _ring_backward(
    grad: Tensor, saved: list[Tensor], handle: Tensor, seed: Tensor, scale: float, dropout: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    options = Kernel(scale, dropout=dropout, softcap=softcap, seed=int(seed))
    with torch.autocast(grad.device.type, enabled=False):
        grad_query, grad_pair = _masks[int(handle)].ring().backward(grad, saved, options)
    return _tokens_first(grad_query), grad_pair


def _tokens_first(tensor: Tensor) -> Tensor:
    """An operator must say its strides. These are the kernels', and those that the next layer wants."""
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


@reorder.register_fake
def _(tensor: Tensor, handle: Tensor, length: int, in_order: bool) -> Tensor:
    return tensor.new_empty(tensor.shape[0], length, *tensor.shape[2:])


@_ring.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, handle: Tensor, *options: Any) -> Any:
    lse = query.new_empty(query.shape[:-1], dtype=torch.float32)
    return _tokens_first(torch.empty_like(query)), lse, torch.empty_like(handle)


@_ring_backward.register_fake
def _(grad: Tensor, saved: list[Tensor], *others: Any) -> tuple[Tensor, Tensor]:
    return _tokens_first(torch.empty_like(saved[0])), saved[1].new_empty(2, *saved[1].shape)


def _keep_for_reorder(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.length, ctx.in_order = inputs[0].shape[1], inputs[3]


def _reorder_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return reorder(grad, *ctx.saved_tensors, ctx.length, not ctx.in_order), None, None, None


def _keep_for_ring(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    query, key, value, sinks, handle, *ctx.options = inputs
    ctx.save_for_backward(sinks, handle, output[2], query, key, value, *output[:2])


def _ring_gradients(ctx: Any, grad: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
    sinks, handle, seed, *saved = ctx.saved_tensors
    grad_query, grad_pair = _ring_backward(grad, saved, handle, seed, *ctx.options)
    return grad_query, *grad_pair.unbind(), sink_gradient(grad, sinks, *saved[-2:]), None, None, None, None


reorder.register_autograd(_reorder_gradient, setup_context=_keep_for_reorder)
_ring.register_autograd(_ring_gradients, setup_context=_keep_for_ring)
