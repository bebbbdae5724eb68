"""Running a pipelined model on all its ranks in lockstep, as `generate` needs, and a loss that calls it in any way.

Each block is computed by the rank that holds it, which gives the result to the others. So all that lies between the
blocks, and any loop around the model, sees on every rank what it would see in one process. In a backward pass,
that rank gives the others the gradients of the block's inputs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import Cache, EncoderDecoderCache

from hf_parallel.distributed.mesh import Axis
from hf_parallel.modeling.router_logits import recorded_router_logits
from hf_parallel.utils.autograd_graph import derives_from
from hf_parallel.utils.pytree import instances_in, map_instances, map_tensors, tensors_in

_Outline = tuple[type, dict[str, Any]]  # of one layer of a cache: all but the values


class NeedsLockstep(ValueError):
    """A schedule cannot run this, though all ranks in lockstep could."""

    @property
    def cause(self) -> str:
        return self.args[0]

    def __str__(self) -> str:
        return " ".join(self.args)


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
            values = tensor.detach().clone() if tensor.requires_grad else tensor  # Autograd would see it change.
            dist.broadcast(values.contiguous(), group=self._axis.group, group_src=source)
        return tree

    def run_block(self, holder: int, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        caches, recorded, message = instances_in(Cache, (args, kwargs)), recorded_router_logits(), None
        known, anchor = len(recorded), None
        if torch.is_grad_enabled():
            anchor, args, kwargs = self._sharing_gradients(holder, args, kwargs)
        if holder == self._axis.rank:
            try:
                output = forward(*args, **kwargs)
            except Exception as error:  # The others would wait for ever.
                self.broadcast(ValueError(f"Pipeline rank {holder} failed: {error!r}"), holder)
                raise
            message = map_instances(Cache, lambda cache: _GivenCache(caches.index(cache)), output), recorded[known:]
        if isinstance(message := self.broadcast(message, holder), ValueError):
            raise message
        if anchor is not None:
            tied = iter(_Tied.apply(anchor, *tensors_in(message)))
            message = map_tensors(lambda _: next(tied), message)
        output, recorded[known:] = message
        return map_instances(_GivenCache, lambda given: caches[given.number], output)

    @staticmethod
    def has_read(output: Any, weights: Sequence[Tensor]) -> bool:
        """Whether the block that gave `output` has used one of `weights` without being given it."""
        return any(
            derives_from(each, *weights, but_through=f"{_FromHolder.__name__}Backward") for each in tensors_in(output)
        )

    def note_caches(self, arguments: Any) -> None:
        """Before the first block of a list."""
        self._before = [list(map(_outline, layers)) for layers in _cache_layers(arguments)]

    def align_caches(self, arguments: Any) -> None:
        """After the last. Masks and positions are read off a cache, so other ranks' layers must seem to grow too."""
        if not (caches := _cache_layers(arguments)):
            return
        changed = [
            {number: now for number, now in enumerate(map(_outline, layers)) if [now] != before[number : number + 1]}
            for layers, before in zip(caches, self._before, strict=True)
        ]
        for layers, mine, *everyone in zip(caches, changed, *self._axis.all_gather_object(changed), strict=True):
            others = {number: now for theirs in everyone for number, now in theirs.items()}
            for number in sorted(others.keys() - mine.keys()):
                layers[number : number + 1] = [self._hollow_layer(others[number])]

    def layers_as_noted(self, cache: int, layers: Sequence[Any]) -> list[Any]:
        """Those of a noted cache that have grown since are hollow, with the length that they had."""
        pairs = zip(layers, self._before[cache], strict=True)
        return [layer if _outline(layer) == before else self._hollow_layer(before) for layer, before in pairs]

    def hollow_layers(self, layers: Sequence[Any]) -> list[Any]:
        return [self._hollow_layer(_outline(layer)) for layer in layers]

    def _sharing_gradients(self, holder: int, args: Any, kwargs: Any) -> tuple[Tensor, Any, Any]:
        """A dict is left as it is, since blocks of one rank may keep notes in it."""

        def each(function: Callable[[Tensor], Any], value: Any) -> Any:
            return map_tensors(function, value) if isinstance(value, Tensor | tuple) else value

        def shared(tensor: Tensor) -> Tensor:
            return next(copies) if tensor.requires_grad else tensor

        given = tensors_in([value for value in (*args, *kwargs.values()) if isinstance(value, Tensor | tuple)])
        start = torch.zeros((), device=self._device, requires_grad=True)
        copies = iter(_FromHolder.apply(self._axis, holder, start, *(x for x in given if x.requires_grad)))
        return next(copies), [each(shared, x) for x in args], {name: each(shared, x) for name, x in kwargs.items()}

    def _hollow_layer(self, outline: _Outline) -> Any:
        def made(empty: _Empty) -> Tensor:
            if empty.values is not None:
                return torch.tensor(empty.values, dtype=empty.dtype, device=self._device)
            return torch.zeros((), dtype=empty.dtype, device=self._device).expand(empty.shape)

        kind, attributes = outline
        layer: Any = object.__new__(kind)
        vars(layer).update(map_instances(torch.device, lambda _: self._device, map_instances(_Empty, made, attributes)))
        return layer


class _FromHolder(torch.autograd.Function):
    """A block's inputs, whose gradients only its holder computes. The first is an anchor for `_Tied`."""

    @staticmethod
    def forward(ctx: Any, axis: Axis, holder: int, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.axis, ctx.holder = axis, holder
        return tuple(tensor.clone() for tensor in inputs)

    @staticmethod
    def backward(ctx: Any, _: Tensor, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        gradients = tuple(gradient.clone(memory_format=torch.contiguous_format) for gradient in gradients)
        for gradient in gradients:
            dist.broadcast(gradient, group=ctx.axis.group, group_src=ctx.holder)
        return None, None, None, *gradients


class _Tied(torch.autograd.Function):
    """A block's outputs. Through the anchor, the backward pass reaches `_FromHolder` also where they were received."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *outputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensor.clone() for tensor in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(
            each if wanted else None for each, wanted in zip(gradients, ctx.needs_input_grad[1:], strict=True)
        )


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
