"""Sequence parallelism: between the split layers of a block, each rank holds a part of the tokens."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from hf_parallel.distributed import collectives
from hf_parallel.distributed.mesh import Axis
from hf_parallel.tensor_parallel.style import Sharding
from hf_parallel.utils.padding import pad
from hf_parallel.utils.patching import around_forward, on_input, on_output, temporarily
from hf_parallel.utils.pytree import Arguments, map_input, map_output, map_tensors, tensors_in
from hf_parallel.utils.rng import draw, mix, seeded


class SequenceParallel:
    """Shards are padded to one length. Layers that mix tokens get the sequence without the padding."""

    def __init__(self, axis: Axis, with_other_inputs: Collection[nn.Module] = ()) -> None:
        self._axis, self._with_other_inputs = axis, with_other_inputs  # blocks whose other inputs are split too
        self.length = 0  # of the running pass's sequences
        self._padding = 0  # Compiled blocks read it, and it takes fewer values than the length.
        self._common_seed = 0
        self._token_wise: list[nn.Module] = []  # whose own parameters get the gradient of this rank's tokens
        self._has_all_tokens = False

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

    @contextmanager
    def with_all_tokens(self) -> Iterator[None]:
        """Around a user's hook that is given all tokens, and may use layers or weights that it has put in a block."""
        shared = {id(weight) for layer in self._token_wise for weight in layer.parameters(recurse=False)}
        with temporarily(self, "_has_all_tokens", True), _SharedGradients(shared, self._axis.size):
            yield

    def attach(self, blocks: nn.ModuleList, handled: Collection[nn.Module], sharding: Sharding) -> None:
        """`handled` holds the layers that take a shard of the tokens already. Call this after all styles."""
        for block in blocks:
            around_forward(block, partial(self._run_block, block))
            sharding.all_reduce_gradients(block.parameters(recurse=False))
            self._token_wise.append(block)
            for name, layer in block.named_children():
                if layer in handled:
                    sharding.parallel_inputs.add(layer)
                elif layer not in sharding.parallel_inputs and treats_tokens_alone(layer):
                    sharding.all_reduce_gradients(layer.parameters())
                    self._token_wise.append(layer)
                    sharding.parallel_inputs.add(layer)
                else:
                    self._give_all_tokens(layer, name)
                    sharding.reseeding.add(layer)
        on_input(blocks[0], self._begin)
        on_output(blocks[-1], self.all_gather)

    def _run_block(self, block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._common_seed = draw() if block.training else 0  # A draw would change what `generate` samples.
        state = self.length, self._padding, self._common_seed
        if block in self._with_other_inputs:
            args, kwargs = split_other_inputs(self.split, self.length, args, kwargs)
        with seeded(mix(self._common_seed, self._axis.rank), _first_tensor(*args, *kwargs.values()).device):
            output = forward(*args, **kwargs)

        def restore(gradient: Tensor) -> None:
            """A checkpointed block is recomputed in the backward pass, perhaps after other batches have run."""
            self.length, self._padding, self._common_seed = state

        hidden = _first_tensor(output)
        if hidden.requires_grad:
            hidden.register_hook(restore)
        return output

    def _give_all_tokens(self, layer: nn.Module, name: str) -> None:
        # A linear layer may be given flattened tokens, and padding cannot disturb it, whatever its adapter.
        is_linear = isinstance(getattr(layer, "base_layer", layer), nn.Linear | Conv1D)

        def on_all_tokens(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if self._has_all_tokens:
                return forward(*args, **kwargs)
            by_rows = is_linear or _first_tensor(*args, *kwargs.values()).ndim == 2
            gather, split = (self._all_gather_rows, self._split_rows) if by_rows else (self.all_gather, self.split)
            args, kwargs = map_input(gather, args, kwargs)
            hidden, is_compiled = _first_tensor(*args, *kwargs.values()), torch.compiler.is_compiling()
            with nullcontext() if is_compiled else seeded(mix(self._common_seed, name), hidden.device):
                output = forward(*args, **kwargs)
            # Llama 4's MoE layer returns its tokens flattened, and its block gives them their shape back.
            return map_output(lambda x: split(x if x.ndim == hidden.ndim else x.unflatten(0, hidden.shape[:2])), output)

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


class _SharedGradients(TorchFunctionMode):
    """Every rank computes the whole gradient of these weights, and they are summed. So each keeps its share."""

    def __init__(self, weights: set[int], ranks: int) -> None:
        super().__init__()
        self._weights, self._ranks = weights, ranks

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_tensors(self._shared, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _shared(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self._weights and tensor.requires_grad and torch.is_grad_enabled():
            tensor = tensor.view_as(tensor)
            tensor.register_hook(lambda gradient: gradient / self._ranks)
        return tensor


def split_other_inputs(split: Callable[[Tensor], Tensor], length: int, args: Any, kwargs: Any) -> Arguments:
    """Those of a block that have features for each token, such as Gemma 4's. Rotary tables come in pairs."""
    hidden = _first_tensor(*args, *kwargs.values())

    def mine(value: Any) -> Any:
        has_tokens = isinstance(value, Tensor) and value.ndim == 3 and value.shape[1] == length
        return split(value) if has_tokens and value.is_floating_point() and value is not hidden else value

    return tuple(map(mine, args)), {name: mine(value) for name, value in kwargs.items()}


def _first_tensor(*values: Any) -> Tensor:
    return values[0] if isinstance(values[0], Tensor) else tensors_in(values)[0]


def treats_tokens_alone(layer: nn.Module) -> bool:
    """Norms, activations and dropout: no layers inside, and no matrix."""
    return next(layer.children(), None) is None and all(parameter.ndim <= 1 for parameter in layer.parameters())
