"""Making a model's quantized and FP8 layers ready for a layout."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from hf_parallel.modeling.introspection import parameter_slots, without_adapters
from hf_parallel.modeling.quantized import LIBRARIES, check_has_adapters, is_float8, library_of
from hf_parallel.weights.lazy_tensor import LazyTensor, read_whole
from hf_parallel.weights.materialize import checksum

_MODULES = {"bitsandbytes": "hf_parallel.quantization.bnb", "torchao": "hf_parallel.quantization.ao"}
_INSTEAD = "Use a weight-only format of bitsandbytes or torchao, or only dp_replicate_size and cp_size."


@contextmanager
def quantized_layers_ready(model: nn.Module, optimizer: Optimizer | None, *, shards_weights: bool) -> Iterator[None]:
    """Around the transformation of `model`. Where a rank keeps all weights, they stay the library's."""
    keep_from_repacking(model)
    _pad_float8_products(model)
    packed = _pack_layers(model, optimizer) if shards_weights else []
    try:
        yield
    except ValueError:  # A refusal leaves the model as it was.
        for layer in packed:
            if isinstance(weight := layer._parameters.get("weight"), LazyTensor):
                layer.__class__, layer.__dict__ = vars(weight)["unpacked"]
                _replace(optimizer, weight, layer.weight)
        raise


def keep_from_repacking(model: nn.Module) -> None:
    """In an evaluation on some CPUs, bitsandbytes would round its scales for a kernel that has no backward pass."""
    for layer in model.modules():
        if "support_avx512bf16_for_cpu" in vars(layer):
            vars(layer)["support_avx512bf16_for_cpu"] = False


def _pad_float8_products(model: nn.Module) -> None:
    """An FP8 product sums a multiple of 16 terms, and a micro-batch has any number of tokens. Zeros add nothing."""
    layer: Any
    for layer in filter(is_float8, model.modules()):
        products = layer.linear_mm_config
        layer.linear_mm_config = type(products)(*(each._replace(pad_inner_dim=True) for each in products))


def _pack_layers(model: nn.Module, optimizer: Optimizer | None) -> list[Any]:
    """Packs those that are not packed yet, and returns them."""
    names = {layer: name for layer, _, weight in parameter_slots(model) if (name := library_of(weight))}
    libraries: dict[Any, ModuleType] = {layer: import_module(_MODULES[name]) for layer, name in names.items()}
    _check(model, libraries)
    for layer, library in libraries.items():
        before, original = (type(layer), dict(vars(layer))), layer.weight
        weight = library.pack_loaded(layer, original)
        weight.unpacked = before  # Here it is freed when a shard takes the weight's place.
        weight.seed = checksum(read_whole(weight))  # by which ranks notice that they have different values
        _replace(optimizer, original, weight)
    return list(libraries)


def _replace(optimizer: Optimizer | None, old: Tensor, new: Tensor) -> None:
    for group in optimizer.param_groups if optimizer else ():
        group["params"] = [new if parameter is old else parameter for parameter in group["params"]]


def _check(model: Any, libraries: dict[Any, ModuleType]) -> None:
    quantizer = getattr(without_adapters(model), "hf_quantizer", None)
    if quantizer is not None and (method := quantizer.quantization_config.quant_method) not in LIBRARIES:
        raise ValueError(f"Weights quantized with {getattr(method, 'value', method)} cannot be sharded. {_INSTEAD}")
    for name, layer in model.named_modules():
        if layer in libraries and is_float8(layer):
            raise ValueError(
                f"{name} is set to be all-gathered in FP8, and shards are plain tensors here. "
                "Set enable_fsdp_float8_all_gather=False; its products stay in FP8."
            )
        if layer in libraries and (reason := libraries[layer].obstacle(layer, getattr(layer, "weight", None))):
            raise ValueError(f"The quantized layer {name} cannot be sharded: {reason}. {_INSTEAD}")
    # What Transformers has quantized may be a reference model. To train it, the stock Trainer wants adapters.
    if libraries and quantizer is None and any(parameter.requires_grad for parameter in model.parameters()):
        check_has_adapters(model)
