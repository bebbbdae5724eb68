"""Dealing out the experts of each MoE layer, with their adapters, and putting the dispatch around them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hf_parallel.distributed.mesh import Axis
from hf_parallel.distributed.shard_spec import Shards, ShardSpec, balanced
from hf_parallel.expert_parallel.dispatch import dispatch
from hf_parallel.expert_parallel.local_experts import run_local
from hf_parallel.expert_parallel.shared_experts import SharedExperts
from hf_parallel.modeling.experts import MoeLayer, takes_every_token
from hf_parallel.modeling.structure import ModelStructure
from hf_parallel.utils.patching import around_forward, around_own_forward
from hf_parallel.utils.precision import cast, narrowed


class ExpertParallel:
    """Comes after tensor parallelism, and goes inside what that has attached: its all-reduce is of combined tokens."""

    def __init__(self, structure: ModelStructure, layers: Sequence[MoeLayer], axis: Axis, *, overlaps: bool) -> None:
        """If it `overlaps`, shared experts run while the tokens travel. They cannot, inside one of `mlp_tiles`."""
        # They wait for the host, which a graph cannot.
        self.uncompiled = {layer.outermost if layer.owner in structure.blocks else layer.owner for layer in layers}
        self._shards: dict[Tensor, Shards] = {}
        for layer in layers:
            shares = balanced(layer.count, axis.size)
            self._shards.update(_shards_of(layer, shares))
            for part in (layer.experts, *layer.adapters):
                part.num_experts = len(shares[axis.rank])
            for adapter in layer.adapters:  # PEFT takes one expert for a linear layer, and must be told how it lies.
                adapter.fan_in_fan_out = not adapter._did_swap_in_out_features
            _Routed(layer, axis, shares, overlaps=overlaps and layer.owner not in structure.blocks)

    def spec_of(self, tensor: Tensor, spec: ShardSpec) -> ShardSpec:
        """`spec` is what the tensor would have without this axis."""
        if tensor not in self._shards:
            return spec
        return replace(spec, shards={"ep": self._shards[tensor], **spec.shards})

    def forget_parameters(self) -> None:
        self._shards.clear()


def _shards_of(layer: MoeLayer, shares: Sequence[range]) -> Iterator[tuple[Tensor, Shards]]:
    for stack in layer.experts.parameters(recurse=False):
        yield stack, Shards(0, tuple((share,) for share in shares))
    for adapter in layer.adapters:
        for name, rank in adapter.r.items():
            # The rows of A go by expert and then by LoRA's rank, and the columns of B the other way round.
            rows = ((range(share.start * rank, share.stop * rank),) for share in shares)
            starts = range(0, rank * layer.count, layer.count)
            columns = (tuple(range(at + share.start, at + share.stop) for at in starts) for share in shares)
            yield adapter.lora_A[name].weight, Shards(0, tuple(rows))
            yield adapter.lora_B[name].weight, Shards(1, tuple(columns))


class _Routed:
    """The experts of one layer, as their owner sees them: all there."""

    def __init__(self, layer: MoeLayer, axis: Axis, shares: Sequence[range], *, overlaps: bool) -> None:
        self._experts, self._axis, self._shares = layer.experts, axis, shares
        shared = layer.shared_experts if overlaps else None
        self._meanwhile = SharedExperts(layer.owner, shared).run if shared else lambda: None
        self._choices: Tensor | None = None
        run: Callable[..., Tensor] = self._with_choices
        if takes_every_token(layer.experts):
            around_forward(layer.owner.router, partial(self._note_choices, layer.owner.top_k))
            run = self._with_every_token
        around_own_forward(layer.experts, run)

    def _with_choices(self, forward: Callable[..., Tensor], /, *args: Tensor, **kwargs: Tensor) -> Tensor:
        hidden, *routing = *args, *kwargs.values()
        choices, weights = sorted(routing, key=Tensor.is_floating_point)  # Their names differ between families.
        outputs = self._dispatch(forward, hidden, choices.long())
        return cast(torch.bmm(cast(weights, outputs.dtype)[:, None], outputs)[:, 0], hidden.dtype)

    def _note_choices(self, top_k: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        scores, *_ = output = forward(*args, **kwargs)
        self._choices = scores.topk(top_k).indices
        return output

    def _with_every_token(self, forward: Callable[..., Tensor], hidden: Tensor) -> Tensor:
        """`hidden` has a row for each expert and token. Those that were not chosen are zero, and give zero."""
        assert self._choices is not None
        places = self._choices * len(self._choices) + torch.arange(len(self._choices), device=hidden.device)[:, None]
        places = places.flatten()
        outputs = self._dispatch(forward, hidden.index_select(0, places), self._choices.reshape(-1, 1))
        return torch.zeros_like(hidden).index_copy_(0, places, cast(outputs[:, 0], hidden.dtype))

    def _dispatch(self, forward: Callable[..., Tensor], tokens: Tensor, choices: Tensor) -> Tensor:
        compute = partial(run_local, self._experts, forward, self._shares[self._axis.rank].start)
        return dispatch(self._axis, self._shares, narrowed(tokens), choices, compute, self._meanwhile)
