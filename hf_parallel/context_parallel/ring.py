"""Ring attention: queries stay, while keys and values travel from rank to rank."""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hf_parallel.context_parallel.block_sparse import BlockSparseMask
from hf_parallel.context_parallel.kernels import CudaVarlen, Kernel, Unfused, fused_kernel, has_flash
from hf_parallel.context_parallel.varlen import VarlenBatch, varlen_batches_of
from hf_parallel.distributed.collectives import Handle, refuse_second_order, start_passing_on
from hf_parallel.distributed.mesh import Axis
from hf_parallel.ops.kept_attention import kept_or_computed
from hf_parallel.utils.precision import autocast_dtype, cast
from hf_parallel.utils.profiling import phase
from hf_parallel.utils.rng import mix

# An index into [rows, heads, tokens]. With tensors in it, what it selects is a copy, as [tokens, heads].
Place = tuple[slice | Tensor, slice, slice | Tensor]


@dataclass(frozen=True)
class Ring:
    axis: Axis
    block_masks: Sequence[BlockSparseMask]  # between this rank's queries and the keys of each rank
    _varlen_batches: dict[int, list[VarlenBatch] | None] = field(
        default_factory=dict, init=False
    )  # made once for all layers

    def attend(self, inputs: Sequence[Tensor], options: Kernel, sinks: Tensor | None) -> Tensor:
        """`inputs` are queries, keys and values. `sinks` has a logit for each head, which competes with the keys."""
        with torch.autocast(inputs[0].device.type, enabled=False) if autocast_dtype(inputs[0]) else nullcontext():
            return _RingAttention.apply(*inputs, sinks, self, options)

    def circulate(self, key: Tensor, value: Tensor) -> Iterator[tuple[int, Sequence[Tensor]]]:
        """Yield each rank's keys and values, ours first. The next are on their way while the caller computes."""
        rank, size = self.axis.rank, self.axis.size
        arriving = self.pass_on(torch.stack([key, value])) if size > 1 else None
        with phase("ring_step"):
            yield rank, (key, value)
        for step in range(1, size):
            assert arriving is not None
            pair = arriving()
            arriving = self.pass_on(pair) if step < size - 1 else None
            with phase("ring_step"):
                yield (rank - step) % size, pair.unbind()

    def pass_on(self, tensor: Tensor) -> Handle:
        return partial(_wait_for, start_passing_on(tensor, self.axis))

    def kernels(self, source: int, query: Tensor, options: Kernel) -> Iterator[tuple[Kernel, Place, Place]]:
        """Kernel calls that cover what our queries see of the keys of `source`: varlen ones, or else tiles."""
        block_mask, unfused = self.block_masks[source], bool(options.dropout or options.softcap)
        if has_flash(query) and not unfused:
            if source not in self._varlen_batches:
                self._varlen_batches[source] = varlen_batches_of(block_mask, query.device)
            if (varlen_batches := self._varlen_batches[source]) is not None:
                for varlen in varlen_batches:
                    at_queries, at_keys = ((at[0], slice(None), at[1]) for at in (varlen.queries, varlen.keys))
                    yield CudaVarlen(options.scale, varlen=varlen), at_queries, at_keys
                return
        for tile in block_mask.small_tiles if unfused else block_mask.tiles:
            kind = Unfused if unfused or tile.blind else fused_kernel(query, tile)
            mask, blind = block_mask.masks(tile, query.device) if tile.masked else (None, None)
            seed = mix(options.seed, source, tile) if options.dropout else 0
            kernel = kind(options.scale, tile.causal, mask, options.dropout, options.softcap, seed, blind)
            yield kernel, (tile.rows, slice(None), tile.queries), (tile.rows, slice(None), tile.keys)

    def forward(self, inputs: Sequence[Tensor], sinks: Tensor | None, options: Kernel) -> tuple[Tensor, Tensor]:
        """The output and its log-sum-exp. Under selective checkpointing, a recomputation does not go round again."""
        return kept_or_computed("ring", partial(self._go_round, inputs, sinks, options), inputs[0].device)

    def _go_round(self, inputs: Sequence[Tensor], sinks: Tensor | None, options: Kernel) -> tuple[Tensor, Tensor]:
        """Running sums stay in fp32, so that rounding does not grow with the ring."""
        query, key, value = inputs
        out = lse = None
        for source, (keys, values) in self.circulate(key, value):
            for kernel, at_queries, at_keys in self.kernels(source, query, options):
                tile_out, tile_lse = kernel.forward(*_at(at_queries, query), *_at(at_keys, keys, values))
                if kernel.mask is not None:  # Kernels disagree on what a query that sees nothing gets.
                    sees = kernel.mask.any(-1)
                    tile_out, tile_lse = tile_out.where(sees[..., None], 0), tile_lse.where(sees, -math.inf)
                if out is None and sinks is None and _is_all(at_queries, query):
                    out, lse = tile_out.float(), tile_lse
                    continue
                out, lse = _empty_sums(query, sinks) if out is None or lse is None else (out, lse)
                my_out, my_lse = _at(at_queries, out, lse)
                my_out.lerp_(tile_out.float(), (tile_lse - my_lse).sigmoid_().nan_to_num_().unsqueeze(-1))
                torch.logaddexp(my_lse, tile_lse, out=my_lse)
                if _copies(at_queries):
                    out[at_queries], lse[at_queries] = my_out, my_lse
        out, lse = _empty_sums(query, sinks) if out is None or lse is None else (out, lse)
        return cast(out, query.dtype), lse.nan_to_num(nan=math.nan, neginf=0.0)

    def backward(self, grad: Tensor, saved: Sequence[Tensor], options: Kernel) -> tuple[Tensor, Tensor]:
        """The gradients of the queries, and of keys and values stacked. `saved` are inputs and results of `forward`."""
        query, key, value, out, lse = saved
        grad_query = torch.zeros_like(query, dtype=torch.float32)
        # The gradients of others' keys and values follow them around the ring, one step behind, and so end at home.
        arriving: Handle | None = None
        for source, (keys, values) in self.circulate(key, value):
            grad_pair = key.new_zeros(2, *key.shape, dtype=torch.float32)
            grad_keys, grad_values = grad_pair.unbind()
            for kernel, at_queries, at_keys in self.kernels(source, query, options):
                my_grad, my_query, *results = _at(at_queries, grad, query, out, lse)
                to_query, to_keys, to_values = kernel.backward(my_grad, my_query, *_at(at_keys, keys, values), *results)
                _add_at(at_queries, grad_query, to_query)
                _add_at(at_keys, grad_keys, to_keys)
                _add_at(at_keys, grad_values, to_values)
            if source == self.axis.rank:
                ours = grad_pair
            else:
                arriving = self.pass_on(grad_pair.add_(arriving()) if arriving else grad_pair)
        ours = ours.add_(arriving()) if arriving else ours
        return cast(grad_query, query.dtype), cast(ours, key.dtype)


def sink_gradient(grad: Tensor, sinks: Tensor | None, out: Tensor, lse: Tensor) -> Tensor | None:
    if sinks is None:
        return None
    return -((sinks[:, None] - lse).exp() * (grad.float() * out).sum(-1)).sum((0, 2)).to(sinks.dtype)


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, ring: Ring, options: Kernel
    ) -> Tensor:
        out, lse = ring.forward((query, key, value), sinks, options)
        ctx.save_for_backward(sinks, query, key, value, out, lse)
        ctx.ring, ctx.options = ring, options
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        sinks, *saved = ctx.saved_tensors
        grad_query, grad_pair = ctx.ring.backward(grad, saved, ctx.options)
        return grad_query, *grad_pair.unbind(), sink_gradient(grad, sinks, *saved[-2:]), None, None


def _wait_for(arriving: Handle) -> Tensor:
    with phase("ring_wait"):
        return arriving()


def _empty_sums(query: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    out = torch.zeros_like(query, dtype=torch.float32)
    lse = out.new_full(query.shape[:-1], -math.inf)
    return out, lse if sinks is None else lse.copy_(sinks[:, None])


def _copies(place: Place) -> bool:
    return not isinstance(place[0], slice)


def _is_all(place: Place, tensor: Tensor) -> bool:
    (rows, _, tokens), shape = place, tensor.shape
    return not _copies(place) and rows == slice(0, shape[0]) and tokens == slice(0, shape[2])


def _at(place: Place, *tensors: Tensor) -> Sequence[Tensor]:
    return tensors if _is_all(place, tensors[0]) else [tensor[place] for tensor in tensors]


def _add_at(place: Place, total: Tensor, term: Tensor) -> None:
    if _copies(place):
        total[place] += term
    else:
        _at(place, total)[0].add_(term)
