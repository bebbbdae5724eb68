"""How each kind of linear layer holds its matrix, and so which part of its weight a rank's features are."""

from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from hf_parallel.distributed.mesh import Axis
from hf_parallel.distributed.shard_spec import Shards, Spans
from hf_parallel.modeling.quantized import is_float8, is_packed


class Matrix:
    """A weight of shape [outputs, inputs]. To shard it, tell the layer its new size, and say who holds what."""

    out_dim = 0
    sizes = "out_features", "in_features"  # the layer's attributes

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of outputs and inputs."""
        return self.layer.weight.shape[self.out_dim], self.layer.weight.shape[1 - self.out_dim]

    def shard_outputs(self, spans: Spans, axis: Axis) -> Shards:
        setattr(self.layer, self.sizes[0], sum(map(len, spans[axis.rank])))
        return Shards(self.out_dim, spans)

    def shard_inputs(self, spans: Spans, axis: Axis) -> Shards:
        setattr(self.layer, self.sizes[1], sum(map(len, spans[axis.rank])))
        return Shards(1 - self.out_dim, spans)


class Transposed(Matrix):
    """GPT-2's `Conv1D`."""

    out_dim = 1
    sizes = "nf", "nx"


class Packed(Matrix):
    """A quantized weight, with a row of bytes for each output. Its format knows which of them an input needs."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.layer.weight.shape[0], self.layer.format.width

    def shard_inputs(self, spans: Spans, axis: Axis) -> Shards:
        super().shard_inputs(spans, axis)
        (self.layer.inputs,), self.layer.axis = spans[axis.rank], axis
        return Shards(1, tuple(self.layer.format.byte_spans(span) for (span,) in spans))


def matrix_of(layer: nn.Module) -> Matrix | None:
    """None if its `forward` is not known to be a product. An FP8 layer rounds a plain weight in each pass."""
    if type(layer) is nn.Linear or type(layer).__name__ == "FalconLinear" or is_float8(layer):
        return Matrix(layer)
    if type(layer) is Conv1D:
        return Transposed(layer)
    return Packed(layer) if is_packed(layer) else None
