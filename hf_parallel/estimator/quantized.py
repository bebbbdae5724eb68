"""Planning for a quantized model, whose layers cannot run without their weights: a plain twin, and a width in bits."""

from copy import deepcopy
from typing import Any

import torch

from hf_parallel.estimator.empty_model import empty_model
from hf_parallel.modeling.introspection import without_adapters

_BLOCK, _BLOCK_OF_SCALES = 64, 256  # of bitsandbytes' 4-bit formats


def bits_with_scales(bits: int, *, double_quantization: bool = True) -> float:
    """An 8-bit format has a scale for each row, which is next to nothing."""
    if bits != 4:
        return bits
    return bits + (8 + 32 / _BLOCK_OF_SCALES if double_quantization else 32) / _BLOCK


def as_plain(model: Any) -> tuple[Any, float | None]:
    """The model to plan for, and the bits of its quantized values. One that is not quantized is its own twin."""
    inner = without_adapters(model)
    if (bits := quantized_bits(inner)) is None:
        return model, None
    config = deepcopy(inner.config)
    config.architectures = [type(inner).__name__]
    vars(config).pop("quantization_config", None)
    adapter = deepcopy(getattr(model, "active_peft_config", None))
    with torch.random.fork_rng(devices=[]):
        return empty_model(config, inner.get_input_embeddings().weight.dtype, adapter=adapter), bits


def quantized_bits(model: Any) -> float | None:
    if (settings := getattr(getattr(model, "hf_quantizer", None), "quantization_config", None)) is None:
        return None
    if settings.quant_method == "bitsandbytes":
        is_double = settings.bnb_4bit_use_double_quant
        return bits_with_scales(4 if settings.load_in_4bit else 8, double_quantization=is_double)
    if settings.quant_method == "torchao":
        name = type(settings.quant_type).__name__
        return bits_with_scales(4, double_quantization=False) if "4" in name else 8 if "8" in name else None
    return None
