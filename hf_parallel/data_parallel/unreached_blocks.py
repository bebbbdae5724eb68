"""Letting a rank's loss ignore blocks that another rank's needs, as an early exit does, or a constant for no labels.

FSDP and experts communicate in a block's backward pass, so all ranks must run it. Those that do not need it send zeros.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from hf_parallel.distributed.mesh import Axis
from hf_parallel.utils.autograd_graph import nodes_behind
from hf_parallel.utils.patching import around_forward, temporarily
from hf_parallel.utils.pytree import tensors_in


class UnreachedBlocks:
    """A block that no rank needs still gets no backward pass, and so no gradient."""

    def __init__(self, blocks: Iterable[nn.Module], axis: Axis, device: torch.device) -> None:
        self._axis, self._device = axis, device
        # For each call of a block: the node of its output, and a zero that derives from it but does not keep it.
        self._calls: list[tuple[Any, Tensor | None]] | None = None
        for block in blocks:
            around_forward(block, self._run_block)

    def run(self, function: Callable[[], Any], only_if: Callable[[], bool] = lambda: True) -> Any:
        """All ranks call this. If `function` returns a loss, it then derives from the same blocks on each."""
        calls: list[tuple[Any, Tensor | None]] = []
        with temporarily(self, "_calls", calls):
            loss = function()
        if not (calls and isinstance(loss, Tensor) and only_if()):
            return loss
        reached = nodes_behind(loss)
        mine = [node in reached for node, _ in calls]
        users = self._axis.all_reduce_(torch.tensor(mine, dtype=torch.int32, device=self._device)).tolist()
        for (node, zero), count in zip(calls, users, strict=True):
            if count and zero is not None and node not in reached:
                loss = loss + zero
        return loss

    def _run_block(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        if self._calls is not None and torch.is_grad_enabled():
            hidden = next((tensor for tensor in tensors_in(output) if tensor.grad_fn and tensor.ndim), None)
            self._calls.append((None, None) if hidden is None else (hidden.grad_fn, hidden[:0].sum()))
        return output
