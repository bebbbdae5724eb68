"""The weights that go to a vLLM server: whole, merged with their adapters, and one at a time."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from hf_parallel.modeling.introspection import parameter_slots, without_adapters
from hf_parallel.parallelize.model import ParallelModel
from hf_parallel.quantization.formats import Format
from hf_parallel.quantization.packed_linear import PackedLinear

_WRAPPERS = (".base_layer", ".modules_to_save.default")


def attach(generation: Any, model: ParallelModel) -> None:
    """`generation` is TRL's `VLLMGeneration`. It goes through the weights on all ranks, and sends them from one."""
    names, merge = _ordinary_names(model), sys.modules[type(generation).__module__]._merge_lora
    generation._iter_named_params = partial(_whole_weights, model, names, merge)
    # TRL would gather all of them once more for this.
    generation._weight_metadata = [(ordinary, *_dtype_and_shape(model, name)) for name, ordinary in names.items()]


def _dtype_and_shape(model: ParallelModel, name: str) -> tuple[str, list[int]]:
    spec, format = model.weights.specs[name], _format_of(model, name)
    shape = [spec.shape[0], format.width] if format else list(spec.shape)
    return str((format or spec).dtype).removeprefix("torch."), shape


def _format_of(model: ParallelModel, name: str) -> Format | None:
    layer = model.weights.attribute(name.removesuffix(".weight")) if name.endswith(".weight") else None
    return layer.format if isinstance(layer, PackedLinear) else None


def _ordinary_names(model: ParallelModel) -> dict[str, str]:
    """Of the parameters that the model has without its adapters."""
    if without_adapters(model.module) is model.module:
        return {name: name for name in model.weights.parameter_names}
    names = {}
    for name in model.weights.parameter_names:
        ordinary = name.removeprefix("base_model.model.")
        for wrapper in _WRAPPERS:
            ordinary = ordinary.replace(wrapper, "")
        if not any(part in ordinary for part in (model.module.prefix, ".original_module", ".modules_to_save")):
            names[name] = ordinary
    return names


@torch.no_grad()
def _whole_weights(model: ParallelModel, names: dict[str, str], merge: Any) -> Iterator[tuple[str, Tensor]]:
    weights = model.weights
    with weights.all_modules():
        paths = {module: path for path, module in model.module.named_modules()}
        layers = [module for module in paths if hasattr(module, "lora_variant")]
        slots = {layer: [(owner, slot) for owner, slot, _ in parameter_slots(layer)] for layer in layers}
    adapted: dict[str, list[Any]] = {}
    for layer in layers:  # Those on the stacks of experts lie inside each other.
        base = f"{paths[layer.get_base_layer()]}.{getattr(layer, 'parameter_name', 'weight')}"
        adapted.setdefault(weights.names[base], []).append(layer)

    for name, ordinary in names.items():
        weight = weights.whole(name)
        if format := _format_of(model, name):
            weight = format.dequantize(format.unpack(weight, inputs := range(format.width)), inputs, format.dtype)
        for layer in adapted.get(name, ()):
            with ExitStack() as stack:
                for owner, slot in slots[layer]:
                    if (part := weights.names[f"{paths[owner]}.{slot}"]) == name or part not in names:
                        whole = weight if part == name else weights.whole(part)
                        stack.enter_context(_in_place_of(owner, slot, nn.Parameter(whole, requires_grad=False)))
                weight = merge(layer, weight)
        yield ordinary, weight


def _in_place_of(owner: nn.Module, slot: str, value: nn.Parameter) -> Any:
    """A pipeline's placeholder is no parameter, but an attribute."""
    return mock.patch.dict(vars(owner) if slot in vars(owner) else owner._parameters, {slot: value})
