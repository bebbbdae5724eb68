"""The collectives of a layout, added to a stock model with nothing else, to show what gloo alone costs the host."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from hf_parallel.utils.torch_compat import ALL_GATHER, ALL_TO_ALL, REDUCE_SCATTER

Calls = dict[str, tuple[Sequence[str], Sequence[str]]]  # for a layer of a block, those of each pass
_ALL_REDUCE = "allreduce"
TENSOR: Calls = dict.fromkeys(["self_attn", "mlp"], ([_ALL_REDUCE], [_ALL_REDUCE]))
SEQUENCE: Calls = dict.fromkeys(TENSOR, ([ALL_GATHER, REDUCE_SCATTER], [ALL_GATHER, ALL_GATHER, REDUCE_SCATTER]))
RING_OF_TWO: Calls = {"self_attn": ([ALL_TO_ALL], [ALL_TO_ALL, ALL_TO_ALL])}


def add_bare_calls(blocks: torch.nn.ModuleList, calls: Calls, values: int) -> None:
    """They go straight to the process group, on buffers that exist already, and the model ignores their results."""
    whole, part = torch.zeros(values), torch.zeros(values // dist.get_world_size())
    arguments: dict[str, tuple[Any, ...]] = {
        _ALL_REDUCE: ([whole],),
        ALL_GATHER: (whole, part),
        REDUCE_SCATTER: (part, whole),
        ALL_TO_ALL: (whole.clone(), whole, [], []),
    }

    def call(names: Sequence[str], *_: Any) -> None:
        for name in names:
            getattr(dist.group.WORLD, name)(*arguments[name]).wait()

    def after(forward: Sequence[str], backward: Sequence[str], layer: Any, inputs: Any, output: Any) -> None:
        call(forward)
        (output[0] if isinstance(output, tuple) else output).register_hook(partial(call, backward))

    for block in blocks:
        for name, passes in calls.items():
            block.get_submodule(name).register_forward_hook(partial(after, *passes))
