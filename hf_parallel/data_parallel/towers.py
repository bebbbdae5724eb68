"""Letting FSDP shard a vision or audio tower block by block, though only some ranks may have images.

Every rank must call each block equally often. So ranks meet before each call of a tower, and before the text model. One
that has no such call to make runs the tower on zeros, in the shapes of the smallest input that another has.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_parallel.distributed.mesh import Axis
from hf_parallel.utils.patching import around_forward, temporarily
from hf_parallel.utils.pytree import Arguments, map_instances, map_tensors, tensors_in
from hf_parallel.utils.rng import seeded


@dataclass(frozen=True)
class _Zeros:
    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool


class TowersTogether:
    def __init__(
        self, towers: Sequence[nn.Module], text_model: nn.Module, optional: Iterable[nn.Module], axis: Axis, device: Any
    ) -> None:
        self._towers, self._optional, self._axis, self._device = towers, list(optional), axis, device
        self._is_running = self._any_ran = False
        self.any_stood_in = False  # whether a rank has run on zeros in this pass
        for number, tower in enumerate(towers):
            around_forward(tower, partial(self._run_tower, number))
        around_forward(text_model, self._run_text_model)

    def run(self, function: Callable[[], Any], *, stock_loss: bool) -> Any:
        """All ranks call this."""
        self._any_ran = self.any_stood_in = False
        with temporarily(self, "_is_running", True):
            result = function()
            if not stock_loss:  # It may call a tower at any time.
                self._meet(None, ((), {}))
        return result

    def _run_tower(self, number: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_running:
            self._meet((number, torch.is_grad_enabled()), (args, kwargs))
        with temporarily(self, "_is_running", False):
            return forward(*args, **kwargs)

    def _run_text_model(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_running:
            self._meet(None, ((), {}))
            embedded = kwargs.get("inputs_embeds")
            if self._any_ran and embedded is not None and not embedded.requires_grad and self._features_are_trained():
                # FSDP reduces a block when its input has a gradient, and else last of all. Ranks must agree in that.
                kwargs["inputs_embeds"] = embedded + embedded.new_zeros((), requires_grad=True)
        return forward(*args, **kwargs)

    def _features_are_trained(self) -> bool:
        return any(weight.requires_grad for module in self._optional for weight in module.parameters(recurse=False))

    def _meet(self, call: tuple[int, bool] | None, arguments: Arguments) -> None:
        """Returns when it is the turn of this rank's `call`; or if it has none, when no rank has one left."""
        axis, size = self._axis, sum(tensor.numel() for tensor in tensors_in(arguments))
        while offers := [(*o, rank) for rank, o in enumerate(axis.all_gather_object((call, size))) if o[0] is not None]:
            (next_call, _, smallest), self._any_ran = min(offers), True
            if sum(offer[0] == next_call for offer in offers) == axis.size:
                return
            self.any_stood_in = True
            outline = axis.broadcast_object(
                map_tensors(_outline, arguments) if axis.rank == smallest else None, smallest
            )
            if call == next_call:
                return
            self._stand_in(next_call, outline)

    def _stand_in(self, call: Any, outline: Any) -> None:
        number, with_gradient = call

        def zeros(each: _Zeros) -> Tensor:
            return torch.zeros(each.shape, dtype=each.dtype, device=self._device, requires_grad=each.requires_grad)

        args, kwargs = map_instances(_Zeros, zeros, map_tensors(lambda tensor: tensor.to(self._device), outline))
        with temporarily(self, "_is_running", False), torch.set_grad_enabled(with_gradient), seeded(0, self._device):
            self._towers[number](*args, **kwargs)


def _outline(tensor: Tensor) -> Tensor | _Zeros:
    """Grids, positions and masks of integers keep their values."""
    if tensor.is_floating_point():
        return _Zeros(tuple(tensor.shape), tensor.dtype, tensor.requires_grad)
    return tensor.as_subclass(Tensor).detach().cpu()
