"""The batch of completions that GRPO, RLOO and distillation sample at once: its size, and joining the ranks' parts."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hf_parallel.distributed.parallel_dims import ParallelDims
from hf_parallel.engine.loss_weights import Inputs
from hf_parallel.pipeline_parallel.microbatch import is_media
from hf_parallel.utils.padding import pad
from hf_parallel.utils.patching import temporarily

_SIZES = ("generation_batch_size", "steps_per_generation")
_GIVEN = "_given_generation_sizes"
_CANDIDATES = "sampling_mask"  # vLLM's, for each token. Ranks may have different numbers of them.


def derive_sizes(config: Any, stock: Callable[[Any], None], data_ranks: int | None) -> None:
    """For a config's `__post_init__`, which derives one size from the other as if each rank read its own batch."""
    setattr(config, _GIVEN, [getattr(config, name) for name in _SIZES])
    with temporarily(type(config), "world_size", data_ranks or type(config).world_size):
        stock(config)


def settle_sizes(args: Any, dims: ParallelDims) -> None:
    """For the layout, which may have been given after the config was made."""
    rows, given = args.per_device_train_batch_size * dims.size("dp"), getattr(args, _GIVEN, None)
    if given is None and dims.size("model_parallel") == 1:
        return
    if given is None:
        raise ValueError(
            f"{type(args).__name__} has derived generation_batch_size as if no ranks shared a batch. Call "
            "hf_parallel.install() before it is made."
        )
    size = given[0] or rows * (given[1] or args.gradient_accumulation_steps)
    if size % rows or size % args.num_generations:
        raise ValueError(
            f"Under {dims} a generation batch has {size} completions, which must be a multiple of num_generations "
            f"({args.num_generations}), and of the batch of all {dims.size('dp')} data-parallel ranks ({rows})."
        )
    args.generation_batch_size, args.steps_per_generation = size, size // rows


def can_join(parts: Sequence[Inputs]) -> bool:
    """Images are not listed by row."""
    shapes = [
        {name: getattr(value, "shape", ())[1 : 3 - (name == _CANDIDATES)] for name, value in part.items()}
        for part in parts
    ]
    return all(each == shapes[0] for each in shapes) and not any(map(is_media, shapes[0]))


def join(parts: Sequence[Inputs]) -> dict[str, Any]:
    def joined(name: str, values: list[Any]) -> Any:
        if name == _CANDIDATES:
            values = [pad(value, 2, max(each.shape[2] for each in values), -1) for value in values]
        if isinstance(values[0], list):
            return [entry for value in values for entry in value]
        return torch.cat(values) if isinstance(values[0], Tensor) and values[0].ndim else values[0]

    return {name: joined(name, [part[name] for part in parts]) for name in parts[0]}
