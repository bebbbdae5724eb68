"""The gradient of a loss in a trial, without a backward pass through the model.

Equal values prove little: at the start of DPO, every pair has a loss of log 2, however the rows are paired.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from hf_parallel.utils.pytree import map_tensors, tensors_in

_MOST_WEIGHTS, _MOST_VALUES = 4, 256


class GradientProbe:
    """Multiplies a backbone's outputs by ones, whose gradient depends on no padding and on no order of rows."""

    def __init__(self, head: nn.Module | None) -> None:
        self._head = head
        self._ones: dict[tuple[nn.Module, int], Tensor] = {}

    def around(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if module is self._head or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        with torch.no_grad():
            output = forward(*args, **kwargs)

        def probed(tensor: Tensor) -> Tensor:
            if not (tensor.is_floating_point() and tensor.ndim > 1):
                return tensor
            if (key := (module, tensor.shape[-1])) not in self._ones:
                self._ones[key] = torch.ones(tensor.shape[-1], device=tensor.device, requires_grad=True)
            return tensor * self._ones[key].to(tensor.dtype)

        return map_tensors(probed, output)

    def gradient(self, loss: Tensor, weights: Iterable[Tensor]) -> Tensor | None:
        """Also of the last of the `weights`, as a head that starts from zero passes nothing back."""
        if not (leaves := [*self._ones.values(), *list(weights)[-_MOST_WEIGHTS:]]) or not loss.requires_grad:
            return None
        found = tensors_in(torch.autograd.grad(loss.sum(), leaves, materialize_grads=True))
        return torch.cat([each.flatten()[:: max(each.numel() // _MOST_VALUES, 1)].float() for each in found]).cpu()
