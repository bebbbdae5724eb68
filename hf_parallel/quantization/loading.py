"""Loading a quantized model without reading its weights.

Transformers quantizes each weight as it loads it, or puts it together from the file's tensors. Here those steps give a
lazy, packed weight. A rank later makes it whole, one at a time, and keeps only its shard.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partialmethod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import modeling_utils
from transformers.quantizers.quantizers_utils import get_module_from_name

from hf_parallel.modeling.quantized import is_packed
from hf_parallel.quantization.apply import keep_from_repacking
from hf_parallel.utils.patching import temporarily
from hf_parallel.weights.from_pretrained import from_pretrained
from hf_parallel.weights.lazy_cast import cast_lazily
from hf_parallel.weights.lazy_tensor import realise

Convert = Callable[..., dict[str, Any]]


def from_pretrained_quantized(auto_class: Any, name: str | Path, options: dict[str, Any], *, packs: bool) -> Any:
    """For any model, as only its config tells whether it is quantized. Unless it `packs`, layers are the library's."""
    with _with_our_steps(packs):
        loaded = from_pretrained(auto_class, name, **options)
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    keep_from_repacking(model)
    if any(map(is_packed, model.modules())):
        cast_lazily(model)
    return loaded


@contextmanager
def _with_our_steps(packs: bool) -> Iterator[None]:
    stock = modeling_utils.get_hf_quantizer

    def get_hf_quantizer(*args: Any, **kwargs: Any) -> Any:
        quantizer, config, device_map = stock(*args, **kwargs)
        settings = getattr(quantizer, "quantization_config", None)
        steps = _steps(getattr(settings, "quant_method", None))
        is_packing = packs and steps and not getattr(settings, "llm_int8_has_fp16_weight", False)
        for owner, name, step in steps:
            method = partialmethod(step if is_packing else _on_values, getattr(owner, name))
            patches.enter_context(temporarily(owner, name, method))
        if is_packing:
            quantizer.is_serializable = _never  # No library could read packed rows.
        return quantizer, config, None if is_packing else device_map  # That would put all weights on the device.

    with ExitStack() as patches, temporarily(modeling_utils, "get_hf_quantizer", get_hf_quantizer):
        yield


def _steps(method: str | None) -> list[tuple[type, str, Callable[..., Any]]]:
    if method == "bitsandbytes":
        from transformers.integrations import bitsandbytes

        return [
            (bitsandbytes.Bnb4bitQuantize, "convert", _quantize_bnb),
            (bitsandbytes.Bnb8bitQuantize, "convert", _quantize_bnb),
            (bitsandbytes.Bnb4bitDeserialize, "convert", _deserialize_bnb),
            (bitsandbytes.Bnb8bitDeserialize, "convert", _deserialize_bnb),
        ]
    if method == "torchao":
        from transformers.integrations import torchao

        return [
            (torchao.TorchAoQuantize, "_quantize", _quantize_torchao),
            (torchao.TorchAoDeserialize, "convert", _deserialize_torchao),
        ]
    return []


def _on_values(step: Any, stock: Convert, given: dict[str, Any] | nn.Module, *args: Any, **kwargs: Any) -> Any:
    """The libraries wrap a tensor's memory, and a lazy one has none."""
    for tensor in given.parameters() if isinstance(given, nn.Module) else _single(given).values():
        realise(tensor)
    return stock(step, given, *args, **kwargs)


def _quantize_bnb(step: Any, stock: Convert, given: dict[str, Any], *, model: nn.Module, **_: Any) -> dict[str, Tensor]:
    from hf_parallel.quantization import bnb

    return {
        name: bnb.pack_plain(_loaded_layer(model, name), values, _device()) for name, values in _single(given).items()
    }


def _deserialize_bnb(
    step: Any, stock: Convert, given: dict[str, Any], *, model: nn.Module, full_layer_name: str, **_: Any
) -> dict[str, Any]:
    from hf_parallel.quantization import bnb

    if len(given) == 1:  # a weight that is not quantized
        return given
    return {"weight": bnb.pack_stored(_loaded_layer(model, full_layer_name), _single(given))}


def _quantize_torchao(step: Any, stock: Convert, layer: nn.Module, config: Any, *args: Any, **kwargs: Any) -> None:
    from hf_parallel.quantization import ao

    if not isinstance(layer, nn.Linear) or ao.pack_plain(layer, config, _device()) is None:
        _on_values(step, stock, layer, config, *args, **kwargs)


def _deserialize_torchao(
    step: Any, stock: Convert, given: dict[str, Any], *, model: nn.Module, full_layer_name: str, **options: Any
) -> dict[str, Any]:
    from hf_parallel.quantization import ao

    converted = stock(step, given, model=model, full_layer_name=full_layer_name, **options)
    layer, weight = get_module_from_name(model, full_layer_name)[0], converted[full_layer_name]
    if ao.obstacle(layer, weight):
        return _on_values(step, stock, given, model=model, full_layer_name=full_layer_name, **options)
    return {full_layer_name: ao.pack_loaded(layer, weight)}


def _single(given: dict[str, Any]) -> dict[str, Tensor]:
    return {name: value[0] if isinstance(value, list) else value for name, value in given.items()}


def _loaded_layer(model: nn.Module, weight_name: str) -> nn.Module:
    layer = get_module_from_name(model, weight_name)[0]
    layer._is_hf_initialized = True
    return layer


def _device() -> torch.device:
    """Where one process would quantize. It has no index, and so is the rank's own by the time a weight is read."""
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def _never() -> bool:
    return False
