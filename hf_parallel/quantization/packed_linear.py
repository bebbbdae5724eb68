"""A quantized linear layer whose weight is rows of bytes."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from hf_parallel.distributed.mesh import Axis
from hf_parallel.distributed.shard_spec import Box, index
from hf_parallel.quantization.formats import Format
from hf_parallel.utils.precision import cast
from hf_parallel.weights.lazy_tensor import LazyTensor, read_whole, realise

# A rank reads its shard in several boxes. Only the weight that it is reading is kept whole.
_being_read = WeakIdKeyDictionary()


class PackedLinear(nn.Linear):
    """Mixed into the layer's own class, by which PEFT chooses an adapter."""

    format: Format
    inputs: range  # those of the whole matrix that this rank has
    axis: Axis  # whose ranks have the others
    compute_dtype: torch.dtype | None

    # These of bitsandbytes would look for its tensors.
    to, _save_to_state_dict = nn.Module.to, nn.Module._save_to_state_dict

    def forward(self, input: Tensor) -> Tensor:
        if not input.is_floating_point():
            raise ValueError(
                "The model casts a quantized layer's input to the dtype of its weight, which is bytes once it is "
                "sharded. Leave that layer unquantized."
            )
        hidden = cast(input, self.compute_dtype or input.dtype)
        output = _Product.apply(hidden, realise(self.weight), self)
        return cast(output if self.bias is None else output + cast(self.bias, output.dtype), input.dtype)

    @property
    def W_q(self) -> Tensor:
        """PEFT calls `dequantize` of a layer that has this, where an adapter needs the matrix, as DoRA does."""
        return self.weight

    def dequantize(self) -> Tensor:
        parts = self.format.unpack(read_whole(self.weight), self.inputs)
        return self.format.dequantize(parts, self.inputs, self.format.dtype)

    def extra_repr(self) -> str:
        return f"{nn.Linear.extra_repr(self)}, format={type(self.format).__name__}"


def pack_layer(layer: Any, format: Format, rows: Callable[[], Tensor], **attributes: Any) -> Tensor:
    """Turn `layer` into a `PackedLinear`, and return its weight, which has `attributes`.

    `rows` gives the whole weight. It is called when a rank reads its shard, and never for another stage's layer.
    """

    def read(box: Box) -> Tensor:
        if rows not in _being_read:
            _being_read.clear()
            _being_read[rows] = rows().cpu()
        return _being_read[rows][index(box)]

    weight = LazyTensor.of((layer.out_features, format.row_bytes), torch.uint8, read)
    vars(weight).update(attributes, _is_param=True)  # as `nn.Parameter` would mark it, after reading it
    layer.__class__ = _packed_class(layer.__class__)
    vars(layer).pop("extra_repr", None)  # torchao's describes its own tensor
    vars(layer).update(format=format, inputs=range(format.width), axis=Axis())
    vars(layer).setdefault("compute_dtype", None)
    layer._parameters = layer._parameters | {"weight": weight}
    return weight


@cache
def _packed_class(kind: type) -> type:
    if kind is nn.Linear:
        return PackedLinear
    return type(f"Packed{kind.__name__}", (PackedLinear, kind), {"__module__": __name__})


class _Product(torch.autograd.Function):
    """Keeps only the parameter, which FSDP frees and gathers again. The libraries' own would keep their operands."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, rows: Tensor, layer: PackedLinear) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.format, ctx.inputs = layer.format, layer.inputs
        parts = layer.format.unpack(rows, layer.inputs)
        return layer.format.product(hidden, parts, layer.inputs, layer.axis, training=layer.training)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        parts = ctx.format.unpack(*ctx.saved_tensors, ctx.inputs)
        return gradient @ ctx.format.backward_matrix(parts, ctx.inputs, gradient.dtype), None, None
