"""Making a model's quantized and FP8 layers ready for a layout."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from hf_parallel.modeling.introspection import parameter_slots, without_adapters
from hf_parallel.modeling.quantized import LIBRARIES, is_float8, is_packed, library_of
from hf_parallel.weights.lazy_tensor import LazyTensor, read_whole
from hf_parallel.weights.materialize import checksum

_MODULES = {"bitsandbytes": "hf_parallel.quantization.bnb", "torchao": "hf_parallel.quantization.ao"}
_INSTEAD = "Use a weight-only format of bitsandbytes or torchao, or only dp_replicate_size and cp_size."


@contextmanager
def quantized_layers_ready(model: nn.Module, optimizer: Optimizer | None, *, shards_weights: bool) -> Iterator[None]:
    """Around the transformation of `model`. Where a rank keeps all weights, they stay the library's."""
    for layer in model.modules():
        _keep_trainable(layer)
    packed = _pack_layers(model, optimizer) if shards_weights else []
    try:
        yield
    except ValueError:  # A refusal leaves the model as it was.
        for layer in packed:
            if isinstance(weight := layer._parameters.get("weight"), LazyTensor):
                layer.__class__, layer.__dict__ = vars(weight)["unpacked"]
                _replace(optimizer, weight, layer.weight)
        raise


def _keep_trainable(layer: Any) -> None:
    if hasattr(layer, "support_avx512bf16_for_cpu"):
        # An evaluation would repack the weight for a kernel that has no backward pass, and round its scales.
        layer.support_avx512bf16_for_cpu = False
    if is_float8(layer):
        # An FP8 product sums a multiple of 16 terms, and a micro-batch may have any number of tokens. Zeros add nothing.
        products = layer.linear_mm_config
        layer.linear_mm_config = type(products)(*(each._replace(pad_inner_dim=True) for each in products))


def _pack_layers(model: nn.Module, optimizer: Optimizer | None) -> list[Any]:
    """Packs those that are not packed yet, and returns them."""
    libraries: dict[Any, str] = {layer: name for layer, _, weight in parameter_slots(model) if (name := library_of(weight))}
    _check(model, libraries)
    for layer, library in libraries.items():
        before, original = (type(layer), dict(vars(layer))), layer.weight
        weight = import_module(_MODULES[library]).pack_loaded(layer, original)
        weight.unpacked = before  # Here it is freed when a shard takes the weight's place.
        weight.seed = checksum(read_whole(weight))  # by which ranks notice that they have different values
        _replace(optimizer, original, weight)
    return list(libraries)


def _replace(optimizer: Optimizer | None, old: Tensor, new: Tensor) -> None:
    for group in optimizer.param_groups if optimizer else ():
        group["params"] = [new if parameter is old else parameter for parameter in group["params"]]


def _check(model: Any, libraries: dict[nn.Module, str]) -> None:
    quantizer = getattr(without_adapters(model), "hf_quantizer", None)
    if quantizer is not None and (method := quantizer.quantization_config.quant_method) not in LIBRARIES:
        raise ValueError(f"Weights quantized with {getattr(method, 'value', method)} cannot be sharded. {_INSTEAD}")
    for name, layer in model.named_modules():
        if layer in libraries and is_float8(layer):
            raise ValueError(
                f"{name} is set to be all-gathered in FP8, and shards are plain tensors here. "
                "Set enable_fsdp_float8_all_gather=False; its products stay in FP8."
            )
        if layer in libraries:
            if reason := import_module(_MODULES[libraries[layer]]).obstacle(layer, getattr(layer, "weight", None)):
                raise ValueError(f"The quantized layer {name} cannot be sharded: {reason}. {_INSTEAD}")
    if (libraries or any(map(is_packed, model.modules()))) and not getattr(model, "peft_config", None):
        raise ValueError("A sharded, quantized model is saved as its adapters, and this one has none. Add LoRA.")
