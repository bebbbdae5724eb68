"""One forward pass from the column-parallel layers of a module to its row-parallel one: Megatron's f and g."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hf_parallel.distributed.collectives import all_gather_scatter_grad, all_reduce, all_reduce_grad, reduce_scatter
from hf_parallel.tensor_parallel.column_linear import column_linears
from hf_parallel.tensor_parallel.sequence import SequenceParallel
from hf_parallel.tensor_parallel.style import Sharding
from hf_parallel.utils.precision import autocast_dtype, narrowed
from hf_parallel.utils.pytree import map_input
from hf_parallel.utils.rng import draw, mix, seeded


class Region:
    """In between, each rank has its own random stream, for every kind of dropout.

    Columns that are plain linear layers are all computed when the first is called. Others each run their own `forward`.
    """

    def __init__(
        self,
        owner: nn.Module,
        columns: Sequence[Any],
        sharding: Sharding,
        sequence: SequenceParallel | None,
        mixes_tokens: bool,
    ) -> None:
        self.owner, self.columns, self._axis, self._accumulator = owner, columns, sharding.axis, sharding.accumulator
        self.splits_tokens = sequence is not None
        # Attention reads the length of its input, so it gets all tokens, without padding, before the columns do.
        self._sequence = sequence if mixes_tokens else None
        self._is_fused = self._accumulator is not None and self._accumulator.layers.issuperset(columns)
        self._has_second_input = False
        self._stream: Any = None
        self._input: Tensor | None = None  # of the last column
        self._source: Tensor | None = None  # that input before any collective
        self._whole: Tensor | None = None  # and after it
        self._outputs: dict[int, Tensor] = {}

    def run_owner(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and x.ndim == 3]
        self._has_second_input = len(given) > 1  # as in cross-attention, whose queries have an input of their own
        try:
            if self._sequence is not None:
                args, kwargs = map_input(self._gather, args, kwargs)
            return forward(*args, **kwargs)
        finally:
            self._clear()
            self._has_second_input = False

    def run_column(
        self, number: int, forward: Callable[..., Tensor], hidden: Tensor, /, *args: Any, **kwargs: Any
    ) -> Tensor:
        if hidden is not self._input:  # Columns with one input share one collective.
            self._enter(number, hidden)
        output = self._outputs.pop(number, None)
        if output is None:
            self._close_stream()  # An adapter's dropout sees an input that all ranks share.
            if self._whole is None:
                self._whole = self._shared(narrowed(hidden))
            output = forward(self._whole, *args, **kwargs)
        # Under sequence parallelism the whole block has this rank's stream. A compiled region has no dropout.
        if self._stream is None and self.owner.training and not (self.splits_tokens or torch.compiler.is_compiling()):
            self._stream = seeded(mix(draw(), self._axis.rank), hidden.device)
            self._stream.__enter__()
        return output

    def run_row(self, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        try:
            return forward(*args, **kwargs)
        finally:  # An exception is also how activation checkpointing ends a recomputation early.
            self._clear()

    def source_of(self, inputs: Tensor) -> Tensor:
        """What a column's `inputs` were before any collective. That is what the columns keep."""
        return self._source if inputs is self._whole and self._source is not None else inputs

    def leave(self, output: Tensor) -> Tensor:
        """Reduce the ranks' outputs of the row-parallel layer."""
        if self._sequence is not None:
            return self._sequence.reduce_scatter(output)
        return reduce_scatter(output, self._axis, -2) if self.splits_tokens else all_reduce(output, self._axis)

    def _gather(self, hidden: Tensor) -> Tensor:
        assert self._sequence is not None
        self._source, self._whole = hidden, self._sequence.all_gather_scatter_grad(narrowed(hidden))
        return self._whole

    def _shared(self, hidden: Tensor) -> Tensor:
        axis = self._axis
        return all_gather_scatter_grad(hidden, axis, -2) if self.splits_tokens else all_reduce_grad(hidden, axis)

    def _enter(self, number: int, hidden: Tensor) -> None:
        self._input, self._outputs = hidden, {}
        if self._sequence is None:
            self._source, self._whole = hidden, None
        elif hidden is not self._whole:  # The module has computed something from all tokens.
            self._source, self._whole = None, hidden
        if self._is_fused and self._source is not None and self._accumulator is not None and type(hidden) is Tensor:
            layers = self.columns[number : number + 1 if self._has_second_input and number == 0 else None]
            if _all_take(layers, hidden):
                outputs = column_linears(
                    layers, self._source, self._whole, self._axis, self._accumulator, splits_tokens=self.splits_tokens
                )
                self._outputs = dict(enumerate(outputs, number))

    def _clear(self) -> None:
        self._input, self._source, self._whole, self._outputs = None, None, None, {}
        self._close_stream()

    def _close_stream(self) -> None:
        if self._stream is not None:
            stream, self._stream = self._stream, None
            stream.__exit__(None, None, None)


def _all_take(layers: Sequence[Any], hidden: Tensor) -> bool:
    """If not, each layer's own `forward` knows what to do, or what to raise."""
    features, dtype, mixed = hidden.shape[-1], hidden.dtype, autocast_dtype(hidden)
    return hidden.numel() > 0 and all(
        features == (layer.in_features if isinstance(layer, nn.Linear) else layer.nx)
        and dtype in ((torch.float32, mixed) if mixed else (layer.weight.dtype,))
        for layer in layers
    )
