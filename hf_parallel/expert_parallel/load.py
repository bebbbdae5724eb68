"""Counting the tokens that each expert gets, with or without ep_size. The host waits only to read the counts."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hf_parallel.distributed.mesh import Mesh
from hf_parallel.modeling.experts import MoeLayer, takes_every_token
from hf_parallel.modeling.structure import ModelStructure
from hf_parallel.utils.patching import around_forward, temporarily


class ExpertLoad:
    """A layer only leaves its choices behind, and they are counted after the last block.

    So a compiled block has the same graph whether it counts or not, and one that is recomputed does not count again.
    """

    def __init__(self, structure: ModelStructure, layers: Sequence[MoeLayer], mesh: Mesh) -> None:
        self._world, self._experts = mesh.world, [layer.count for layer in layers]
        self._routers = list(map(_Router, layers))
        # [layers, experts], with a last column for choices of none
        self.counts = torch.zeros(len(layers), max(self._experts) + 1, dtype=torch.long, device=mesh.device)
        self._is_counting = False
        self._is_real: Tensor | None = None
        for body in dict.fromkeys(structure.body(stack) or structure.model for stack in structure.stacks):
            around_forward(body, self._run_body)

    @contextmanager
    def counting(self, is_real: Tensor | None) -> Iterator[None]:
        """Around a forward pass. `is_real` is false for those of this rank's tokens that are to be left out."""
        for router in self._routers:
            router.choices = None
        with temporarily(self, "_is_counting", True), temporarily(self, "_is_real", is_real):
            yield

    def take_imbalance(self) -> float | None:
        """The busiest expert's tokens over the mean, in the worst layer, since the last call. All ranks call this."""
        # Tensor-parallel ranks count the same tokens, which leaves a ratio as it is.
        counts, self.counts = self._world.all_reduce_(self.counts).tolist(), torch.zeros_like(self.counts)
        layers = (row[:experts] for row, experts in zip(counts, self._experts, strict=True))
        return max((max(tokens) * len(tokens) / sum(tokens) for tokens in layers if any(tokens)), default=None)

    def _run_body(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return forward(*args, **kwargs)
        finally:  # A pipeline stage ends in an exception.
            if self._is_counting:
                with torch._C.DisableTorchFunction():  # A tracer of the loss is to see none of this.
                    self._count(self._is_real, kwargs.get("attention_mask"))

    def _count(self, *masks: Any) -> None:
        """A loss may give the model other tokens than the batch's, so the first mask that fits them is taken."""
        for counts, router in zip(self.counts, self._routers, strict=True):
            if router.choices is not None:
                choices, router.choices = router.choices.flatten(0, -2), None
                fitting = (mask for mask in masks if isinstance(mask, Tensor) and mask.numel() == len(choices))
                is_real = next((mask.reshape(-1, 1).bool() for mask in fitting), None)
                weights = counts.new_ones(()) if is_real is None else is_real.long()
                experts = choices.flatten().long().clamp(max=len(counts) - 1)
                counts.scatter_add_(0, experts, weights.expand_as(choices).flatten())


class _Router:
    """Keeps a layer's last choices, as [tokens, k]."""

    def __init__(self, layer: MoeLayer) -> None:
        self.choices: Tensor | None = None
        if takes_every_token(layer.experts):
            around_forward(layer.owner.router, partial(self._from_scores, layer.owner.top_k))
        else:  # A hook lies outside all wrappers, and so sees all of `mlp_tiles` at once.
            layer.outermost.register_forward_pre_hook(self._from_arguments, with_kwargs=True)

    def _from_arguments(self, _: object, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        self.choices = next(given for given in (*args, *kwargs.values()) if not given.is_floating_point())

    def _from_scores(self, top_k: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        _, logits = output = forward(*args, **kwargs)
        self.choices = logits.detach().topk(top_k).indices
        return output
