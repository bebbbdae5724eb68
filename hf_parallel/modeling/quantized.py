"""Telling quantized and FP8 linear layers from others, without importing their libraries."""

from typing import Any

import torch
from torch import Tensor, nn

LIBRARIES = ("bitsandbytes", "torchao")


def library_of(weight: object) -> str | None:
    """The library whose tensor it is."""
    package = type(weight).__module__.partition(".")[0]
    return package if package in LIBRARIES else None


def is_packed(layer: nn.Module) -> bool:
    """Whether its weight is rows of bytes, as `quantization/` makes them."""
    return type(layer).__module__.startswith("hf_parallel.quantization.")


def is_float8(layer: nn.Module) -> bool:
    """torchao's layer for training, whose weight is a plain one."""
    return f"{type(layer).__module__}.{type(layer).__name__}" == "torchao.float8.float8_linear.Float8Linear"


def is_quantized(layer: Any) -> bool:
    """Whether it is a linear layer that rounds its weight or its inputs."""
    return isinstance(layer, nn.Linear) and bool(is_packed(layer) or is_float8(layer) or library_of(layer.weight))


def check_has_adapters(model: nn.Module) -> None:
    if not getattr(model, "peft_config", None):
        raise ValueError("A sharded, quantized model is saved as its adapters, and this one has none. Add LoRA.")


def matrix_shapes(model: nn.Module) -> dict[Tensor, torch.Size]:
    """For the weight of each such layer, the shape of the matrix that it stands for."""
    layers: list[Any] = [layer for layer in model.modules() if is_quantized(layer)]
    return {layer.weight: torch.Size((layer.out_features, layer.in_features)) for layer in layers}


def stored_bytes(layer: Any) -> int:
    """Of a weight that is still its library's: the codes, and the scales that are kept beside them."""
    weight = layer.weight
    if library_of(weight) == "torchao":
        return sum(getattr(weight, name).nbytes for name in weight.__tensor_flatten__()[0])
    first = getattr(weight, "quant_state", None)
    scales = [getattr(state, "absmax", None) for state in (first, getattr(first, "state2", None))]
    # In its first forward pass, an 8-bit layer takes them over from the weight.
    scales += [getattr(owner, "SCB", None) for owner in (weight, getattr(layer, "state", None))]
    return weight.nbytes + sum(each.nbytes for each in set(scales) if each is not None)


def matrix_parameters(model: Any) -> int:
    """As the Trainer counts them for `total_flos`. Transformers would count a packed weight's bytes."""
    if not hasattr(model, "num_parameters"):
        return 0
    packed: list[Any] = [layer for layer in model.modules() if is_packed(layer)]
    uncounted = sum(layer.out_features * layer.in_features - layer.weight.numel() for layer in packed)
    return model.num_parameters(exclude_embeddings=True) + uncounted
