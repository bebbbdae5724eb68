"""Linear layers shard by their outputs (column-parallel) or by their inputs (row-parallel)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hf_parallel.distributed.collectives import all_gather, all_reduce, all_reduce_grad, take_shard
from hf_parallel.distributed.shard_spec import Shards, Spans, balanced
from hf_parallel.tensor_parallel.matrices import Matrix, matrix_of
from hf_parallel.tensor_parallel.style import Sharding, Style
from hf_parallel.utils.patching import around_forward, on_input, on_output
from hf_parallel.utils.precision import narrowed
from hf_parallel.utils.rng import own_stream

_LORA = {f"peft.tuners.lora.{name}" for name in ("layer.Linear", "bnb.Linear4bit", "bnb.Linear8bitLt")}
_LORA |= {"peft.tuners.lora.torchao.TorchaoLoraLinear"}


def linear_obstacle(layer: Any) -> str | None:
    """Why `layer` is not a matrix product that we know how to shard, if it is not."""
    base = getattr(layer, "base_layer", layer)
    own = {name for name, _ in base.named_parameters()}
    if not isinstance(base, nn.Linear | Conv1D) or not {"weight"} <= own <= {"weight", "bias"}:
        return f"{type(base).__name__} is not a linear layer"
    if matrix_of(base) is None:
        return f"{type(base).__name__} has its own forward"
    if base is not layer and (f"{type(layer).__module__}.{type(layer).__name__}" not in _LORA or layer.lora_variant):
        return "its adapter is not plain LoRA"
    return None


class Linear:
    """A view of a linear layer: its matrix in whatever form, its bias, and the LoRA adapters around them."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer
        self._base = getattr(layer, "base_layer", layer)
        self._matrix = matrix_of(self._base) or Matrix(self._base)
        self.outputs, self.inputs = self._matrix.shape
        self._down, self._up = (list(getattr(layer, name, {}).values()) for name in ("lora_A", "lora_B"))

    def shard_outputs(self, spans: Spans, sharding: Sharding) -> None:
        """The layer then gives this rank's `spans` of its output. Its input must come through `all_reduce_grad`."""
        sharding.shard(self._base.weight, self._matrix.shard_outputs(spans, sharding.axis))
        for parameter in (self._base.bias, *(parameter for up in self._up for parameter in up.parameters())):
            sharding.shard(parameter, Shards(0, spans))
        sharding.all_reduce_gradients(down.weight for down in self._down)

    def shard_inputs(
        self, spans: Spans, sharding: Sharding, reduce: Callable[[Tensor], Tensor], *, splits_tokens: bool = False
    ) -> None:
        """The layer then takes this rank's `spans` of its input, and `reduce` sums the ranks' products."""
        sharding.shard(self._base.weight, self._matrix.shard_inputs(spans, sharding.axis))
        for down in self._down:
            sharding.shard(down.weight, Shards(1, spans))
        sharding.all_reduce_gradients(up.weight for up in self._up)
        sharding.parallel_inputs.add(self.layer)
        if splits_tokens and self._base.bias is not None:
            sharding.all_reduce_gradients([self._base.bias])
        around_forward(self.layer, lambda forward, *args, **kwargs: self._bias_last(reduce, forward, *args, **kwargs))

    def _bias_last(
        self, reduce: Callable[[Tensor], Tensor], forward: Callable[..., Tensor], *args: Any, **kwargs: Any
    ) -> Tensor:
        """Add the bias once, after the sum. Until then an attribute of the same name hides the parameter."""
        bias = self._base.bias
        if bias is None:
            return reduce(forward(*args, **kwargs))
        vars(self._base)["bias"] = torch.zeros_like(bias)
        try:
            output = reduce(forward(*args, **kwargs))
        finally:
            del vars(self._base)["bias"]
        return output + bias.to(output.dtype)


def row_obstacle(layer: Any) -> str | None:
    has_bias = any(up.bias is not None for up in getattr(layer, "lora_B", {}).values())
    return linear_obstacle(layer) or ("its adapter has a bias" if has_bias else None)


def even_spans(features: int, tp_size: int) -> Spans:
    return tuple((span,) for span in balanced(features, tp_size))


def too_few(count: int, what: str, tp_size: int) -> str | None:
    return f"it has fewer {what} ({count}) than there are tensor-parallel ranks" if count < tp_size else None


class Colwise(Style):
    """Shard by outputs, which are gathered. It needs nothing of its neighbours, so it is right anywhere."""

    label = "colwise, gathered"

    def obstacle(self, module: nn.Module, tp_size: int) -> str | None:
        return linear_obstacle(module) or too_few(Linear(module).outputs, "outputs", tp_size)

    def shard(self, module: nn.Module, sharding: Sharding) -> None:
        linear, axis = Linear(module), sharding.axis
        spans = even_spans(linear.outputs, axis.size)
        linear.shard_outputs(spans, sharding)
        on_input(module, lambda hidden: all_reduce_grad(narrowed(hidden), axis))
        sizes = [len(span) for (span,) in spans]
        on_output(module, lambda output: all_gather(output, axis, -1, sizes))


class Rowwise(Style):
    """Shard by inputs, of which each rank takes its part. It too is right anywhere."""

    label = "rowwise, on a whole input"

    def obstacle(self, module: nn.Module, tp_size: int) -> str | None:
        return row_obstacle(module) or too_few(Linear(module).inputs, "inputs", tp_size)

    def shard(self, module: nn.Module, sharding: Sharding) -> None:
        linear, axis = Linear(module), sharding.axis
        spans = even_spans(linear.inputs, axis.size)
        linear.shard_inputs(spans, sharding, lambda output: all_reduce(output, axis))
        sharding.reseeding.add(module)
        sizes = [len(span) for (span,) in spans]

        def on_my_part(forward: Callable[..., Tensor], hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            with own_stream(hidden.device, axis.rank, advances=module.training):  # for LoRA's dropout
                return forward(take_shard(narrowed(hidden), axis, -1, sizes), *args, **kwargs)

        around_forward(module, on_my_part)
