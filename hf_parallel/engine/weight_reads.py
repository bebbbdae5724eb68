"""Noticing a user's loss that reads a weight itself, where a rank has only a shard of it or only some of its kind."""

import inspect
from collections.abc import Callable
from functools import cached_property
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode

from hf_parallel.parallelize.model import ParallelModel
from hf_parallel.utils.patching import temporarily
from hf_parallel.utils.pytree import tensors_in
from hf_parallel.utils.torch_function import function_name
from hf_parallel.weights import operations

_LIBRARIES = ("torch.", "transformers.", "peft.", "trl.", "hf_parallel.")
# These only pass a call on.
_BETWEEN = (
    "torch._",
    "torch.functional",
    "torch.nn.functional",
    "torch.overrides",
    __name__,
    f"{__package__}.loss_trace",
)


class WeightWatcher(TorchFunctionMode):
    """Sees what a loss does outside the model's parts. Shards have much the same norm, so its value would not tell."""

    def __init__(self, model: ParallelModel) -> None:
        super().__init__()
        self._model, self._is_paused = model, False

    def passing_over(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Around a part of the model, which runs at full speed."""
        if is_on_top := _get_current_function_mode() is self:
            self.__exit__(None, None, None)
        try:
            with temporarily(self, "_is_paused", True):
                return forward(*args, **kwargs)
        finally:
            if is_on_top:
                self.__enter__()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._is_paused and self._model.config.shards_weights:
            self._check(func, tensors_in((args, kwargs)))
        return func(*args, **kwargs or {})

    def _check(self, func: Any, given: list[Tensor]) -> None:
        name = function_name(func)
        read = given[:1] if name in operations.CONVERSIONS else given
        if not (weights := [tensor for tensor in read if isinstance(tensor, nn.Parameter)]):
            return
        if name in operations.SIZES or operations.reads_no_values(name, is_property=func.__name__ != name):
            return
        partial = next((self._names[id(weight)] for weight in weights if self._is_partial(weight)), None)
        if partial and _is_the_scripts_call():
            # Another stage reads a placeholder here, and goes on.
            (self._model.defer if self._model.stages else self._model.refuse)(
                ValueError(
                    f"The loss reads {partial.replace('.block.', '.')}, and under {self._model.mesh.dims} a rank has "
                    "only a part of the weights. Use weight_decay, a callback, or dp_replicate_size."
                )
            )

    @cached_property
    def _names(self) -> dict[int, str]:
        """Of the parameters as they are in this pass: FSDP and pipelines swap them."""
        return {id(parameter): name for name, parameter in nn.Module.named_parameters(self._model.module)}

    def _is_partial(self, weight: Tensor) -> bool:
        if (name := self._names.get(id(weight))) is None:
            return False
        weights = self._model.weights
        # A running pipeline has its blocks under other names. A loop over them would miss those of other stages.
        return (
            name not in weights.names or isinstance(weight, DTensor) or bool(weights.specs[weights.names[name]].shards)
        )


def _is_the_scripts_call() -> bool:
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith(_BETWEEN):
        frame = frame.f_back
    return frame is not None and not frame.f_globals.get("__name__", "").startswith(_LIBRARIES)
