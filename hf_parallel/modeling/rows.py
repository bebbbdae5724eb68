"""Splitting the arguments of a backbone by rows."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import Cache

from hf_parallel.modeling.packing import must_stay_whole
from hf_parallel.utils.pytree import instances_in, map_tensors, tensors_in

_BY_ROW = ("input_ids", "inputs_embeds", "pixel_values", "input_features")


def rows_if_separable(backbone: nn.Module, inputs: dict[str, Any]) -> int:
    """Or else 0."""
    rows = next((len(inputs[name]) for name in _BY_ROW if isinstance(inputs.get(name), Tensor)), 0)
    sizes = {x.shape[_row_dim(name, x)] for name, value in inputs.items() for x in tensors_in(value) if x.ndim}
    has_cache = inputs.get("use_cache") or instances_in(Cache, inputs)
    return rows if sizes <= {1, rows} and not (has_cache or must_stay_whole(backbone, inputs)) else 0


def take_rows(inputs: Mapping[str, Any], rows: int, chosen: Tensor | slice) -> dict[str, Any]:
    return {name: map_tensors(partial(_take, name, rows, chosen), value) for name, value in inputs.items()}


def _take(name: str, rows: int, chosen: Tensor | slice, tensor: Tensor) -> Tensor:
    dim = _row_dim(name, tensor)
    return tensor[*[slice(None)] * dim, chosen] if tensor.ndim and tensor.shape[dim] == rows else tensor


def _row_dim(name: str, tensor: Tensor) -> int:
    """Multimodal positions have their axes first."""
    return int(name == "position_ids" and tensor.ndim == 3)
