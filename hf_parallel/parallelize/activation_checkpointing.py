"""What a layout adds to Transformers' activation checkpointing, which a script may turn on at any time."""

from collections.abc import Callable, Iterable
from functools import partial, update_wrapper
from typing import Any

from torch import nn

from hf_parallel.ops.kept_attention import KeepingAttention
from hf_parallel.pipeline_parallel.stage import Stages
from hf_parallel.utils.patching import around_forward, temporarily


def keep_attention(blocks: Iterable[nn.Module], *, is_in_ring: bool) -> None:
    """Ring attention keeps its own results, and is spared the mode that finds the kernels of sdpa."""
    for block in blocks:
        around_forward(block, partial(_run_block, block, not is_in_ring))


def count_blocks_of_all_stages(model: Any, stages: Stages) -> None:
    """`every_n_layers` counts the blocks that it finds, and so would start again on each pipeline rank."""
    if enable := getattr(model, "activation_checkpointing_enable", None):
        model.activation_checkpointing_enable = update_wrapper(partial(_with_all_blocks, stages, enable), enable)


def _run_block(block: Any, watches_sdpa: bool, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not getattr(block, "gradient_checkpointing", False):
        return forward(*args, **kwargs)
    checkpoint = block._gradient_checkpointing_func

    def selective(function: Callable[..., Any], *inputs: Any) -> Any:
        return checkpoint(KeepingAttention(function, watches_sdpa=watches_sdpa), *inputs)

    with temporarily(block, "_gradient_checkpointing_func", selective):
        return forward(*args, **kwargs)


def _with_all_blocks(stages: Stages, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with stages.all_modules():
        return method(*args, **kwargs)
