"""Running a pipelined model on all its ranks in lockstep, as `generate` needs.

Each block is computed by the rank that holds it, which gives the result to the others. So all that lies between the
blocks, and any loop around the model, sees on every rank what it would see in one process.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import Cache, EncoderDecoderCache

from hf_parallel.distributed.mesh import Axis
from hf_parallel.modeling.router_logits import recorded_router_logits
from hf_parallel.utils.pytree import instances_in, map_instances, map_tensors, tensors_in

_Outline = tuple[type, dict[str, Any]]  # of one layer of a cache: all but the values


@dataclass(frozen=True)
class _Empty:
    shape: tuple[int, ...]
    dtype: torch.dtype
    values: Any = None  # only those of counters


@dataclass(frozen=True)
class _GivenCache:
    number: int


class Lockstep:
    def __init__(self, axis: Axis, device: torch.device) -> None:
        self._axis, self._device = axis, device
        self._before: list[list[_Outline]] = []

    def broadcast(self, tree: Any, source: int) -> Any:
        """The source's tensors, in whatever holds them."""
        is_mine = source == self._axis.rank
        outline = self._axis.broadcast_object(map_tensors(lambda t: _Empty(tuple(t.shape), t.dtype), tree), source)
        if not is_mine:
            tree = map_instances(_Empty, lambda e: torch.empty(e.shape, dtype=e.dtype, device=self._device), outline)
        for tensor in tensors_in(tree):
            dist.broadcast(tensor.detach().contiguous(), group=self._axis.group, group_src=source)
        return tree

    def run_block(self, holder: int, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        caches, recorded, message = instances_in(Cache, (args, kwargs)), recorded_router_logits(), None
        known = len(recorded)
        if holder == self._axis.rank:
            try:
                output = forward(*args, **kwargs)
            except Exception as error:  # The others would wait for ever.
                self.broadcast(ValueError(f"Pipeline rank {holder} failed: {error!r}"), holder)
                raise
            message = map_instances(Cache, lambda cache: _GivenCache(caches.index(cache)), output), recorded[known:]
        if isinstance(message := self.broadcast(message, holder), ValueError):
            raise message
        output, recorded[known:] = message
        return map_instances(_GivenCache, lambda given: caches[given.number], output)

    def note_caches(self, arguments: Any) -> None:
        """Before the first block of a list."""
        self._before = [list(map(_outline, layers)) for layers in _cache_layers(arguments)]

    def align_caches(self, arguments: Any) -> None:
        """After the last. Masks and positions are read off a cache, so other ranks' layers must seem to grow too."""
        for layers, before in zip(_cache_layers(arguments), self._before, strict=True):
            changed = {n: now for n, now in enumerate(map(_outline, layers)) if [now] != before[n : n + 1]}
            others = {n: now for theirs in self._axis.all_gather_object(changed) for n, now in theirs.items()}
            for number in sorted(others.keys() - changed.keys()):
                layers[number : number + 1] = [self._hollow_layer(others[number])]

    def _hollow_layer(self, outline: _Outline) -> Any:
        def made(empty: _Empty) -> Tensor:
            if empty.values is not None:
                return torch.tensor(empty.values, dtype=empty.dtype, device=self._device)
            return torch.zeros((), dtype=empty.dtype, device=self._device).expand(empty.shape)

        kind, attributes = outline
        layer: Any = object.__new__(kind)
        vars(layer).update(map_instances(torch.device, lambda _: self._device, map_instances(_Empty, made, attributes)))
        return layer


def _cache_layers(arguments: Any) -> list[list[Any]]:
    parts: list[Any] = []
    for cache in instances_in(Cache, arguments):
        is_pair = isinstance(cache, EncoderDecoderCache)
        parts += [cache.self_attention_cache, cache.cross_attention_cache] if is_pair else [cache]
    return [part.layers for part in parts if hasattr(part, "layers")]


def _outline(layer: Any) -> _Outline:
    def emptied(tensor: Tensor) -> _Empty:
        shape = tuple(tensor.shape)
        if not tensor.is_floating_point() and tensor.numel() == 1:
            return _Empty(shape, tensor.dtype, tensor.tolist())
        # Beam search copies every layer, so keys and values keep only their rows and their length.
        return _Empty((shape[0], 1, shape[2], 1) if tensor.ndim == 4 else shape, tensor.dtype)

    return type(layer), map_tensors(emptied, dict(vars(layer)))
