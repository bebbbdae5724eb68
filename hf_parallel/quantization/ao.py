"""The weight-only formats of torchao. Only a model that has one imports this."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torchao.quantization import Float8Tensor, Int8Tensor, IntxUnpackedToInt8Tensor, NF4Tensor, quantize_
from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import SubclassTensorArgs

from hf_parallel.quantization.formats import Field, Format, FourBit, Parts, covering
from hf_parallel.quantization.packed_linear import pack_layer
from hf_parallel.weights.lazy_tensor import read_whole

_FOR_ACTIVATIONS = ("act_quant_kwargs", "act_pre_scale", "activation_quantization")


@dataclass(frozen=True, kw_only=True)
class Affine(Format):
    """One byte for each value. Each run of a row has a scale, and perhaps a zero point."""

    kind: Any  # the library's tensor class
    settings: dict[str, Any]  # and what it is built from besides tensors
    dtypes: dict[str, torch.dtype]  # of those tensors
    run: int

    def fields(self, inputs: range) -> dict[str, Field]:
        held, runs = self._held(inputs), covering(inputs, self.run)
        return {name: Field(dtype, held if name == "qdata" else runs) for name, dtype in self.dtypes.items()}

    def pack_tensor(self, weight: Any) -> Tensor:
        """Rows that shared a scale each get a copy."""
        sharing, parts = weight.block_size[0], {name: read_whole(getattr(weight, name)) for name in self.dtypes}
        for name in parts.keys() - {"qdata"}:
            parts[name] = parts[name].reshape(weight.shape[0] // sharing, -1).repeat_interleave(sharing, 0)
        return self.pack(parts)

    def dequantize(self, parts: Parts, inputs: range, dtype: torch.dtype) -> Tensor:
        held = self._held(inputs)
        settings = self.settings | {"block_size": [1, min(self.run, len(held))]}
        values = self.kind.__tensor_unflatten__(parts, settings, None, None).dequantize()
        return values.narrow(1, inputs.start - held.start, len(inputs)).to(dtype)

    def _held(self, inputs: range) -> range:
        """The library dequantizes runs of equal length."""
        runs = covering(inputs, self.run)
        return inputs if len(runs) == 1 else range(runs.start * self.run, runs.stop * self.run)


@dataclass(frozen=True, kw_only=True)
class Nf4(FourBit):
    def pack_tensor(self, weight: Any) -> Tensor:
        flat = {"codes": weight.quantized_data, "scales": weight.quantized_scalers}
        flat |= {"factors": weight.quantization_factor, "offset": weight.scaler_mean}
        return self.pack_flat(weight.shape[0], flat)

    def dequantize_runs(self, parts: Parts, factors: Tensor | None, dtype: torch.dtype) -> Tensor:
        assert factors is not None
        codes, scales = parts["codes"], parts["scales"].flatten()
        shape = torch.Size((len(codes), 2 * codes.shape[1]))
        layout = SubclassTensorArgs(shape, (shape[1], 1), 0, self.dtype, codes.device, False)
        tensors = scales, factors.flatten(), parts["offset"][0], codes.flatten(), _nf4_values(self.dtype, codes.device)
        return NF4Tensor(layout, self.run, len(scales), 1, *tensors).get_original_weight().to(dtype)


def obstacle(layer: Any, weight: Any) -> str | None:
    """Why a layer with this weight cannot be packed, if it cannot."""
    if type(layer) is not nn.Linear:
        return f"{type(layer).__name__} is not a plain linear layer"
    if type(weight) not in (Int8Tensor, Float8Tensor, IntxUnpackedToInt8Tensor, NF4Tensor):
        return f"the layout of a {type(weight).__name__} is not known"
    is_weight_only = all(getattr(weight, name, None) is None for name in _FOR_ACTIVATIONS)
    return None if is_weight_only else "it quantizes its inputs too"


def pack_loaded(layer: Any, weight: Any) -> Tensor:
    """The tensors inside `weight` may be lazy."""
    return _pack(layer, weight, lambda: weight)


def pack_plain(layer: Any, config: Any, device: torch.device) -> Tensor | None:
    """A layer with a lazy weight, which will be quantized on `device`. None if `config` makes what cannot be packed."""
    values = layer.weight
    try:
        sketch = _quantized(torch.empty(values.shape, dtype=values.dtype, device="meta"), config)
    except (RuntimeError, NotImplementedError, ImportError):  # It needs values, or a kernel.
        return None
    if obstacle(layer, sketch):
        return None
    return _pack(layer, sketch, lambda: _quantized(read_whole(values).to(device), config))


def _quantized(values: Tensor, config: Any) -> Tensor:
    layer = nn.Linear(values.shape[1], values.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(values, requires_grad=False)
    quantize_(layer, config)
    return layer.weight


def _pack(layer: Any, sketch: Any, weight: Callable[[], Tensor]) -> Tensor:
    format = _format_of(sketch)
    layer.compute_dtype = format.dtype  # PEFT makes adapters in it.
    return pack_layer(layer, format, lambda: format.pack_tensor(weight()))


def _format_of(weight: Any) -> Affine | Nf4:
    common: dict[str, Any] = {"width": weight.shape[1], "dtype": weight.dtype}
    if isinstance(weight, NF4Tensor):
        dtypes = {"scale_dtype": weight.quantized_scalers.dtype, "factor_dtype": weight.quantization_factor.dtype}
        return Nf4(**common, **dtypes, run=weight.block_size, group=weight.scaler_block_size)
    names, settings = weight.__tensor_flatten__()
    dtypes = {name: getattr(weight, name).dtype for name in names}
    return Affine(**common, kind=type(weight), settings=settings, dtypes=dtypes, run=weight.block_size[1])


@cache
def _nf4_values(dtype: torch.dtype, device: torch.device) -> Tensor:
    """The library keeps its table only in the tensors that it makes."""
    return NF4Tensor.from_tensor(torch.ones(2, dtype=dtype), 2, 1).nf4.to(device)
