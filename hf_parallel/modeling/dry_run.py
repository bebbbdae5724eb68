"""Running a model on fake inputs and weights, to see what its own `forward` does before any weight is read."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from hf_parallel.modeling.experts import is_on_interface, takes_every_token
from hf_parallel.modeling.extra_columns import needed_columns
from hf_parallel.modeling.introspection import arguments_of
from hf_parallel.modeling.kernels import without_kernels
from hf_parallel.modeling.quantized import is_quantized, matrix_shapes
from hf_parallel.modeling.router_logits import is_recording_hook
from hf_parallel.utils.patching import temporarily
from hf_parallel.utils.pytree import map_tensors
from hf_parallel.utils.rng import mix, seeded
from hf_parallel.utils.torch_function import changes_in_place, function_name

_MAIN_INPUTS = {"input_ids", "pixel_values", "input_features"}
# Called in place of a block's `forward`, with the block, that method, and its arguments.
Watcher = Callable[[nn.Module, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class EndOfDryRun(Exception):
    """For a watcher that has seen enough."""


class FakeWeights(TorchFunctionMode):
    """Swaps each parameter for random fp32 values that take no memory. Products with them have low rank."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
        self._shapes = matrix_shapes(model)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if changes_in_place(func) and args and isinstance(args[0], Tensor) and args[0] in self.names:
            raise ValueError(f"its forward pass changes {self.names[args[0]]}")
        args, kwargs = map_tensors(self.stand_in, (args, kwargs or {}))
        return self.call(func, args, kwargs)

    def stand_in(self, tensor: Tensor) -> Tensor:
        if tensor not in self.names:
            return tensor if tensor.is_cpu and tensor.dtype.itemsize != 2 else _plain(tensor)
        shape = self._shapes.get(tensor, tensor.shape)
        generator = torch.Generator().manual_seed(mix(self.names[tensor]))
        values = torch.randn(sum(shape) + 1, generator=generator)
        values = 1 + values / 4 if len(shape) < 2 else values / math.sqrt(math.prod(shape[1:]))
        return values.as_strided(shape, [1] * len(shape))

    def call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func is functional.embedding:
            return torch.randn(*args[0].shape, args[1].shape[1])
        if func is functional.linear and len(args) > 1:
            return _low_rank_product(args[0], args[1].mT)
        is_product = function_name(func) in ("addmm", "bmm", "mm", "matmul")
        if is_product and args[-1].ndim > 1 and set(args[-1].stride()) == {1}:
            return _low_rank_product(*args[-2:])
        return func(*args, **kwargs)


def dry_run(
    model: nn.Module,
    inputs: Mapping[str, Any],
    weights: FakeWeights,
    blocks: Sequence[nn.Module] = (),
    watcher: Watcher | None = None,
    *,
    training: bool = False,
) -> Any:
    """Call `model` with `watcher` around each of `blocks`. The model, its hooks and the random state notice nothing."""
    with without_kernels(model), ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(_restored(module))
            module.training, module._forward_pre_hooks = training, OrderedDict()
            module._forward_hooks = OrderedDict(e for e in module._forward_hooks.items() if is_recording_hook(e[1]))
            if isinstance(module, PreTrainedModel) and hasattr(module.config, "use_cache"):
                stack.enter_context(temporarily(module.config, "use_cache", False))
            if is_on_interface(module) or takes_every_token(module):  # They treat each token alone, and are large.
                module.forward = lambda hidden, *args, **kwargs: hidden * 0.5
            elif type(module).__name__ == "ParamWrapper":  # PEFT would swap the layer's class, and rewrite its weight.
                module.forward = module.get_submodule("base_layer").__call__
            elif isinstance(module, nn.Linear) and is_quantized(module):  # Fake weights are not in its format.
                vars(module).update(forward=partial(nn.Linear.forward, module), dequantize=partial(_weight_of, module))
        for block in blocks:
            block.forward = partial(_watched, watcher, block, block.forward)
        with suppress(EndOfDryRun), torch.no_grad(), seeded(0, torch.device("cpu")), weights:
            return _entry_of(model)(**inputs)


def _entry_of(model: Any) -> Any:
    """A wrapper that takes its batch in its own way, as a SentenceTransformer does, runs the model inside it."""
    if isinstance(model, PreTrainedModel) or not _MAIN_INPUTS.isdisjoint(arguments_of(model)):
        return model
    return next((part for part in model.modules() if isinstance(part, PreTrainedModel)), model)


def example_inputs(model: Any, rows: int, source: int, target: int) -> dict[str, Any]:
    """A batch for the model's main input, of `source` tokens if that is text, and of `target` for its decoder.

    A user's own model also gets those columns of a real batch that it cannot run without.
    """
    model = _entry_of(model)
    accepted, config = arguments_of(model), getattr(model, "config", None)
    main = "input_ids" if "input_ids" in accepted else getattr(model, "main_input_name", next(iter(accepted)))
    inputs: dict[str, Any]
    if main == "input_ids":
        tokens = torch.zeros(rows, source, dtype=torch.long)
        if isinstance(end := getattr(config, "eos_token_id", None), int):
            tokens[:, -1] = end  # Some heads pool it.
        inputs = {main: tokens, "attention_mask": torch.ones_like(tokens)}
        if "labels" in accepted and accepted["labels"].default is accepted["labels"].empty:
            inputs["labels"] = tokens
    elif main == "pixel_values" and config is not None:
        config = getattr(config, "encoder", config)
        size = config.image_size
        inputs = {main: torch.zeros(rows, config.num_channels, *([size] * 2 if isinstance(size, int) else size))}
    elif main == "input_features" and config is not None:
        inputs = {main: torch.zeros(rows, config.num_mel_bins, 2 * config.max_source_positions)}
    else:
        raise ValueError(f"its input is {main}, and only text, images and spectrograms are known")
    inputs["decoder_input_ids"] = torch.zeros(rows, target, dtype=torch.long)
    needed = needed_columns(model, rows, source, target)
    return {name: value for name, value in inputs.items() if name in accepted} | needed


def _low_rank_product(values: Tensor, matrix: Tensor, rank: int = 16) -> Tensor:
    rank = min(rank, *matrix.shape[-2:])
    return values @ matrix[..., :rank] @ matrix[..., :rank, :] * math.sqrt(matrix.shape[-2] / max(rank, 1))


def _weight_of(layer: Any) -> Tensor:
    return layer.weight.detach()


def _plain(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", torch.float32 if tensor.is_floating_point() else tensor.dtype)


def _watched(watcher: Any, block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return watcher(block, forward, args, kwargs)


@contextmanager
def _restored(module: nn.Module) -> Iterator[None]:
    """Also of whatever its `forward` caches."""
    before = dict(vars(module))
    module._buffers = {name: buffer if buffer is None else buffer.clone() for name, buffer in module._buffers.items()}
    try:
        yield
    finally:
        vars(module).clear()
        vars(module).update(before)
