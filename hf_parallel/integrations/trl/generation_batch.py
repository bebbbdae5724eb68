"""The batch of completions that GRPO, RLOO and distillation sample at once: its size, and joining the ranks' parts."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hf_parallel.distributed.parallel_dims import ParallelDims
from hf_parallel.engine.loss_weights import Inputs
from hf_parallel.utils.padding import pad
from hf_parallel.utils.patching import temporarily

_SIZES = ("generation_batch_size", "steps_per_generation")
_GIVEN = "_given_generation_sizes"
# What has an entry for each token of the prompt or the completion, and its padding. Masks hide all but the last.
_OF_PROMPT = {"prompt_ids": 0, "prompt_mask": 0}
_OF_COMPLETION = {"completion_ids": 0, "completion_mask": 0, "tool_mask": 1, "sampling_mask": -1}
_OF_COMPLETION |= dict.fromkeys(["old_per_token_logps", "ref_per_token_logps", "sampling_per_token_logps"], 0)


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
    """Of entries that are not known here, such as images, only those with one value for each row can be."""
    known, first = _OF_PROMPT | _OF_COMPLETION, parts[0]
    others = [value for part in parts for name, value in part.items() if name not in known]
    return all(part.keys() == first.keys() for part in parts) and all(getattr(x, "ndim", 0) < 2 for x in others)


def join(parts: Sequence[Inputs]) -> dict[str, Any]:
    def joined(name: str, values: list[Any]) -> Any:
        if isinstance(values[0], list):
            return [entry for value in values for entry in value]
        if not (isinstance(values[0], Tensor) and values[0].ndim):
            return values[0]
        for dim in range(1, values[0].ndim):
            longest, padding = max(value.shape[dim] for value in values), (_OF_PROMPT | _OF_COMPLETION)[name]
            shifts = [(longest - value.shape[dim]) * (name in _OF_PROMPT) for value in values]
            values = [pad(x, dim, longest, padding).roll(shift, dim) for x, shift in zip(values, shifts, strict=True)]
        return torch.cat(values)

    return {name: joined(name, [part[name] for part in parts]) for name in parts[0]}
