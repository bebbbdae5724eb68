"""Sequence parallelism: between the split layers of a block, each rank holds a part of the tokens."""

from collections.abc import Callable, Collection
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hf_parallel.distributed import collectives
from hf_parallel.distributed.mesh import Axis
from hf_parallel.tensor_parallel.style import Sharding
from hf_parallel.utils.padding import pad
from hf_parallel.utils.patching import around_forward, on_input, on_output
from hf_parallel.utils.pytree import map_input, map_output, tensors_in
from hf_parallel.utils.rng import draw, mix, seeded


class SequenceParallel:
    """Shards are padded to one length. Layers that mix tokens get the sequence without the padding."""

    def __init__(self, axis: Axis) -> None:
        self._axis = axis
        self.length = 0  # of the running pass's sequences
        self._padding = 0  # Compiled blocks read it, and it takes fewer values than the length.
        self._common_seed = 0

    def shard_length(self, length: int) -> int:
        return -(-length // self._axis.size)

    def expect(self, length: int) -> None:
        """For a pipeline stage that does not run the first block."""
        self.length, self._padding = length, -length % self._axis.size

    def _begin(self, hidden: Tensor) -> Tensor:
        """This rank's part of the input of the first block."""
        self.expect(hidden.shape[1])
        return self.split(hidden)

    def all_gather_scatter_grad(self, hidden: Tensor) -> Tensor:
        return self._unpadded(collectives.all_gather_scatter_grad(hidden, self._axis, 1))

    def reduce_scatter(self, hidden: Tensor) -> Tensor:
        return collectives.reduce_scatter(self._padded(hidden), self._axis, 1)

    def attach(self, blocks: nn.ModuleList, handled: Collection[nn.Module], sharding: Sharding) -> None:
        """`handled` holds the layers that take a shard of the tokens already. Call this after all styles."""
        for block in blocks:
            around_forward(block, partial(self._run_block, block))
            sharding.all_reduce_gradients(block.parameters(recurse=False))
            for name, layer in block.named_children():
                if layer in handled:
                    sharding.parallel_inputs.add(layer)
                elif layer not in sharding.parallel_inputs and _treats_tokens_alone(layer):
                    sharding.all_reduce_gradients(layer.parameters())
                    sharding.parallel_inputs.add(layer)
                else:
                    self._give_all_tokens(layer, name)
                    sharding.reseeding.add(layer)
        on_input(blocks[0], self._begin)
        on_output(blocks[-1], self.all_gather)

    def _run_block(self, block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._common_seed = draw() if block.training else 0  # A draw would change what `generate` samples.
        state = self.length, self._padding, self._common_seed
        with seeded(mix(self._common_seed, self._axis.rank), tensors_in((args, kwargs))[0].device):
            output = forward(*args, **kwargs)

        def restore(gradient: Tensor) -> None:
            """A checkpointed block is recomputed in the backward pass, perhaps after other batches have run."""
            self.length, self._padding, self._common_seed = state

        hidden = tensors_in(output)[0]
        if hidden.requires_grad:
            hidden.register_hook(restore)
        return output

    def _give_all_tokens(self, layer: nn.Module, name: str) -> None:
        # A linear layer may be given flattened tokens, and padding cannot disturb it, whatever its adapter.
        is_linear = isinstance(getattr(layer, "base_layer", layer), nn.Linear | Conv1D)
        gather, split = (self._all_gather_rows, self._split_rows) if is_linear else (self.all_gather, self.split)

        def on_all_tokens(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            args, kwargs = map_input(gather, args, kwargs)
            device, is_compiled = tensors_in((args, kwargs))[0].device, torch.compiler.is_compiling()
            with nullcontext() if is_compiled else seeded(mix(self._common_seed, name), device):
                return map_output(split, forward(*args, **kwargs))

        around_forward(layer, on_all_tokens)

    def _padded(self, hidden: Tensor) -> Tensor:
        return pad(hidden, 1, hidden.shape[1] + self._padding)

    def _unpadded(self, hidden: Tensor) -> Tensor:
        return hidden[:, : -self._padding].contiguous() if self._padding else hidden

    def all_gather(self, hidden: Tensor) -> Tensor:
        return self._unpadded(self._all_gather_rows(hidden))

    def split(self, hidden: Tensor) -> Tensor:
        return self._split_rows(self._padded(hidden))

    def _all_gather_rows(self, hidden: Tensor) -> Tensor:
        return collectives.all_gather(hidden, self._axis, -2, [hidden.shape[-2]] * self._axis.size)

    def _split_rows(self, hidden: Tensor) -> Tensor:
        return collectives.take_shard(hidden, self._axis, -2, [hidden.shape[-2] // self._axis.size] * self._axis.size)


def _treats_tokens_alone(layer: nn.Module) -> bool:
    """Norms, activations and dropout: no layers inside, and no matrix."""
    return next(layer.children(), None) is None and all(parameter.ndim <= 1 for parameter in layer.parameters())
