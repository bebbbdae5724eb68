"""Keeping a parameter lazy through `parameter.data = parameter.data.to(dtype)`.

That is how PEFT's `prepare_model_for_kbit_training` widens all that is not quantized, the embedding and head too.
"""

from typing import Any

import torch
from torch import Tensor, nn

from hf_parallel.distributed.shard_spec import index
from hf_parallel.utils.torch_function import function_name
from hf_parallel.weights.lazy_tensor import LazyTensor, realise


def cast_lazily(model: nn.Module) -> None:
    for parameter in model.parameters():
        if type(parameter) is LazyTensor and parameter.is_floating_point():
            parameter.__class__ = _Castable


class _Castable(LazyTensor):
    owner: Tensor | None = None  # the parameter whose `data` it is

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        match function_name(func), args:
            case "data", (_Castable(owner=None) as parameter,):
                return _as_data_of(parameter, _Castable.of(parameter.shape, parameter.dtype, parameter.read))
            case "to", (_Castable(owner=_Castable() as parameter), torch.dtype() as dtype) if not kwargs:
                if dtype != parameter.dtype:
                    read = parameter.read
                    return _Castable.of(parameter.shape, dtype, lambda box: read(box).to(dtype))
            case "data", (_Castable(owner=None) as parameter, _Castable(owner=None) as values):
                if not isinstance(values, nn.Parameter):
                    with torch.DisableTorchFunctionSubclass():
                        parameter.data, parameter.read = values.data, values.read
                    _as_data_of(parameter, values)
                    return None
        return super().__torch_function__(func, types, args, kwargs)


def _as_data_of(parameter: Tensor, lazy: Any) -> Tensor:
    """Any other use reads the parameter, and shares its memory."""
    lazy.owner, lazy.read = parameter, lambda box: realise(parameter).data[index(box)]
    return lazy
