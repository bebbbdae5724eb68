"""Running a layer's shared experts while its tokens travel, whichever of the two the model's `forward` calls first."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_parallel.utils.patching import around_forward, around_own_forward, temporarily
from hf_parallel.utils.pytree import map_instances, tensors_in


class SharedExperts:
    """Called before the routed ones, they are put off. Called after them, they have run on the layer's input."""

    def __init__(self, owner: nn.Module, shared: nn.Module) -> None:
        self._shared, self._runs_ahead = shared, False
        self._input: Tensor | None = None  # of the running layer, until the tokens leave
        self._put_off: Callable[[], Tensor] | None = None
        self._ahead: tuple[Tensor, int, Tensor] | None = None  # an input, its version, and the output
        around_own_forward(owner, self._run_owner)  # where sequence parallelism has gathered its input
        around_forward(shared, self._run_shared)

    def run(self) -> None:
        hidden, self._input = self._input, None
        if self._put_off:
            self._put_off()
        elif hidden is not None:
            with temporarily(self, "_runs_ahead", True):
                self._shared.forward(hidden)  # as it is now, since a script or a kernel may have replaced it

    def _run_owner(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        is_watched = self._shared._forward_pre_hooks or self._shared._forward_hooks or self._shared._backward_hooks
        self._input, self._put_off, self._ahead = None if is_watched else tensors_in((args, kwargs))[0], None, None
        try:
            return forward(*args, **kwargs)
        finally:
            self._input = self._put_off = self._ahead = None

    def _run_shared(self, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        (hidden,), ahead, self._ahead = tensors_in((args, kwargs)), self._ahead, None
        if self._runs_ahead:
            self._ahead = hidden, _version(hidden), forward(hidden)
            return self._ahead[2]
        if ahead and _is_view_of(hidden, ahead[0]) and _version(hidden) == ahead[1]:
            return ahead[2].reshape(*hidden.shape[:-1], ahead[2].shape[-1])
        if self._input is None or self._put_off:
            return forward(hidden)
        output = torch.empty(0).as_subclass(PendingOutput)
        output.value = self._put_off = cache(partial(forward, hidden))
        return output


class PendingOutput(Tensor):
    """Is computed at its first use, if that comes before the all-to-all."""

    value: Callable[[], Tensor]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_instances(cls, lambda pending: pending.value(), (args, kwargs or {}))
        return func(*args, **kwargs)


def _is_view_of(tensor: Tensor, other: Tensor) -> bool:
    """With the same tokens in the same order."""
    is_alike = len({(each.numel(), each.shape[-1], each.dtype, each.requires_grad) for each in (tensor, other)}) == 1
    is_same_memory = tensor.is_contiguous() and other.is_contiguous() and tensor.data_ptr() == other.data_ptr()
    return tensor is other or (is_alike and is_same_memory)


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
