"""The 4-bit and 8-bit layers of bitsandbytes. Only a model that has some imports this."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import bitsandbytes as bnb
import torch
from bitsandbytes.functional import QuantState
from torch import Tensor
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from hf_parallel.distributed.mesh import Axis
from hf_parallel.distributed.shard_spec import whole
from hf_parallel.quantization.formats import Field, Format, FourBit, Parts
from hf_parallel.quantization.packed_linear import pack_layer
from hf_parallel.weights.lazy_tensor import read, read_whole

_GROUP = 256  # scales that share a factor under double quantization; the library knows no other number
_SLAB = 2**19  # values that are quantized at once. On a CPU each takes 20 bytes meanwhile.
_INT8_ALIGNMENT = 16


@dataclass(frozen=True, kw_only=True)
class Bnb4Bit(FourBit):
    kind: str  # "nf4" or "fp4"
    scale_values: tuple[float, ...]  # what each 8-bit code of a scale stands for

    def dequantize_runs(self, parts: Parts, factors: Tensor | None, dtype: torch.dtype) -> Tensor:
        codes, scales = parts["codes"], parts["scales"]
        if factors is not None:
            scales = _table(self.scale_values, scales.device)[scales.int()] * factors + parts["offset"]
        shape = torch.Size((len(codes), 2 * codes.shape[1]))
        state = QuantState(scales.flatten(), shape, blocksize=self.run, quant_type=self.kind, dtype=dtype)
        return bnb.functional.dequantize_4bit(codes.view(-1, 1), state)

    def backward_matrix(self, parts: Parts, inputs: range, dtype: torch.dtype) -> Tensor:
        """Here, and not in the forward pass, the library rounds to the dtype that was quantized."""
        return self.dequantize(parts, inputs, self.dtype).to(dtype)


@dataclass(frozen=True, kw_only=True)
class Bnb8Bit(Format):
    """LLM.int8(). Each output has one scale. Each token is quantized too, but for features with an outlier."""

    threshold: float

    def fields(self, inputs: range) -> dict[str, Field]:
        return {"codes": Field(torch.int8, inputs), "scales": Field(torch.float32, range(1))}

    def dequantize(self, parts: Parts, inputs: range, dtype: torch.dtype) -> Tensor:
        return parts["codes"].to(dtype).mul_(parts["scales"] * (1 / 127))

    def product(self, hidden: Tensor, parts: Parts, inputs: range, axis: Axis, *, training: bool) -> Tensor:
        tokens, codes = hidden.reshape(-1, len(inputs)), parts["codes"]
        if axis.size > 1:
            # A token's scale comes from its largest feature on any rank. So that is added as a feature of no weight.
            extra = _INT8_ALIGNMENT - len(inputs) % _INT8_ALIGNMENT
            largest = axis.all_gather(self._largest(tokens)).amax(0)
            tokens, codes = torch.cat([tokens, largest.expand(-1, extra)], 1), functional.pad(codes, (0, extra))
        state = bnb.MatmulLtState(CB=codes, SCB=parts["scales"].flatten())
        state.threshold, state.has_fp16_weights, state.is_training = self.threshold, False, training
        return bnb.matmul(tokens, codes, state=state).view(*hidden.shape[:-1], len(codes))

    def _largest(self, tokens: Tensor) -> Tensor:
        sizes = tokens.abs()
        if self.threshold:
            sizes.masked_fill_(sizes.half() >= self.threshold, 0)
        return sizes.amax(1, keepdim=True)


def obstacle(layer: Any, weight: Any) -> str | None:
    """Why a layer with this weight cannot be packed, if it cannot."""
    if type(layer) is bnb.nn.Linear8bitLt:
        return None if weight.dtype == torch.int8 else "its weight is not in 8 bits"
    if type(layer) not in (bnb.nn.Linear4bit, bnb.nn.LinearNF4, bnb.nn.LinearFP4):
        return f"{type(layer).__name__} is not a plain linear layer"
    if weight.quant_state is None:
        return "its weight is not in 4 bits"
    is_repacked = getattr(weight.quant_state, "packing_format_for_cpu", False)
    return "bitsandbytes rounded its scales when the model ran on this CPU" if is_repacked else None


def pack_loaded(layer: Any, weight: Any) -> Tensor:
    if isinstance(layer, bnb.nn.Linear4bit):
        return _pack_4bit(layer, weight.data, weight.quant_state)
    return _pack_8bit(layer, weight.data, layer.state.SCB if weight.SCB is None else weight.SCB)


def pack_stored(layer: Any, stored: Mapping[str, Tensor]) -> Tensor:
    """From the lazy tensors of a file that is quantized already."""
    if isinstance(layer, bnb.nn.Linear8bitLt):
        return _pack_8bit(layer, stored["weight"], stored["SCB"])
    small = {key: read_whole(value) for key, value in stored.items() if key not in ("weight", "weight.absmax")}
    state = QuantState.from_dict(small | {"absmax": stored["weight.absmax"]}, torch.device("cpu"))
    return _pack_4bit(layer, stored["weight"], state)


def pack_plain(layer: Any, values: Tensor, device: torch.device) -> Tensor:
    """From a lazy weight, which will be quantized on `device`."""
    values = values.transpose(0, 1) if issubclass(layer.source_cls, Conv1D) else values
    if isinstance(layer, bnb.nn.Linear8bitLt):
        int8 = _format_8bit(layer, values.dtype)
        return pack_layer(layer, int8, lambda: _quantize_8bit(int8, values, device))
    empty = layer.weight
    table = bnb.functional.create_dynamic_map() if empty.compress_statistics else None
    format = _format_4bit(layer, empty.quant_type, empty.blocksize, values.dtype, table)
    return pack_layer(layer, format, lambda: _quantize_4bit(format, values, device), **_for_peft(format))


def _pack_4bit(layer: Any, codes: Tensor, state: Any) -> Tensor:
    table, flat = None, {"codes": codes, "scales": state.absmax}
    if state.nested:
        table, flat = state.state2.code, flat | {"factors": state.state2.absmax, "offset": state.offset}
    format, outputs = _format_4bit(layer, state.quant_type, state.blocksize, state.dtype, table), layer.out_features

    def rows() -> Tensor:
        return format.pack_flat(outputs, {name: read_whole(tensor) for name, tensor in flat.items()})

    layer.quant_state = None
    return pack_layer(layer, format, rows, **_for_peft(format))


def _pack_8bit(layer: Any, codes: Tensor, scales: Tensor) -> Tensor:
    format = _format_8bit(layer, torch.float32)
    layer.state = bnb.MatmulLtState()  # without the whole tensors. PEFT reads its settings.
    layer.state.threshold, layer.state.has_fp16_weights = format.threshold, False
    return pack_layer(
        layer, format, lambda: format.pack({"codes": read_whole(codes), "scales": read_whole(scales)[:, None].float()})
    )


def _format_4bit(layer: Any, kind: str, run: int, dtype: torch.dtype, table: Tensor | None) -> Bnb4Bit:
    return Bnb4Bit(
        width=layer.in_features,
        dtype=dtype,
        run=run,
        group=None if table is None else _GROUP,
        scale_dtype=torch.float32 if table is None else torch.uint8,
        factor_dtype=torch.float32,
        kind=kind,
        scale_values=() if table is None else tuple(table.tolist()),
    )


def _format_8bit(layer: Any, dtype: torch.dtype) -> Bnb8Bit:
    return Bnb8Bit(width=layer.in_features, dtype=dtype, threshold=layer.state.threshold)


def _for_peft(format: Bnb4Bit) -> dict[str, Any]:
    return {"quant_type": format.kind, "compress_statistics": format.group is not None}


def _quantize_4bit(format: Bnb4Bit, values: Tensor, device: torch.device) -> Tensor:
    """Runs do not depend on each other. Double quantization does depend on all their scales, so it comes last."""
    slabs = [
        bnb.functional.quantize_4bit(slab, blocksize=format.run, quant_type=format.kind)
        for slab in _slabs(values, format.run, device)
    ]
    flat = {"codes": torch.cat([codes for codes, _ in slabs]), "scales": torch.cat([s.absmax for _, s in slabs])}
    del slabs
    if format.group:
        offset = flat["scales"].mean()
        scales, second = bnb.functional.quantize_blockwise(flat["scales"] - offset, blocksize=format.group)
        flat |= {"scales": scales, "factors": second.absmax, "offset": offset}
    return format.pack_flat(values.shape[0], flat)


def _quantize_8bit(format: Bnb8Bit, values: Tensor, device: torch.device) -> Tensor:
    slabs = (bnb.functional.int8_vectorwise_quant(slab.half()) for slab in _slabs(values, 1, device))
    return torch.cat([format.pack({"codes": codes, "scales": scales[:, None]}) for codes, scales, _ in slabs])


def _slabs(values: Tensor, multiple: int, device: torch.device) -> Iterator[Tensor]:
    """In a multiple of so many rows, so that each starts with a run."""
    rows, columns = whole(values.shape)
    step = multiple * max(1, _SLAB // (multiple * len(columns)))
    for start in rows[::step]:
        yield read(values, (rows[start : start + step], columns)).to(device).contiguous()


@cache
def _table(values: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=device)
