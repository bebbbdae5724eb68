"""Reduce-scattering a pipeline stage's gradients in every backward pass, so that few blocks have whole ones at once."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule

from hf_parallel.utils.patching import temporarily


class StageReduction:
    """For the inside of `FullySharded.one_reduction`, which keeps the weights gathered and reduces what is left.

    All ranks reduce a stage's units in one order, last to first, also a rank whose pass was cut short by a refusal.
    """

    def __init__(self, blocks_of_stages: Sequence[Sequence[nn.Module]]) -> None:
        self._stages = [_groups_in(blocks) for blocks in blocks_of_stages]
        self._post_backward = {group: group.post_backward for groups in self._stages for group in groups}
        self._waiting: deque[Any] = deque()
        for group, post_backward in self._post_backward.items():
            group.post_backward = partial(self._after_backward, group, post_backward)

    @contextmanager
    def backward_of(self, stage: int) -> Iterator[None]:
        with temporarily(self, "_waiting", deque(self._stages[stage])):
            yield
            while self._waiting:
                self._reduce_next()

    def _after_backward(self, group: Any, post_backward: Callable[..., None], *args: Any) -> None:
        while group in self._waiting:
            self._reduce_next()
        post_backward(*args)

    def _reduce_next(self) -> None:
        group = self._waiting.popleft()
        with temporarily(group, "reduce_grads", True), temporarily(group, "_training_state", group._training_state):
            self._post_backward[group]()


def _groups_in(blocks: Sequence[nn.Module]) -> list[Any]:
    """FSDP's own records of the units, in the order in which their backward passes end."""
    units = [unit for block in blocks for unit in block.modules() if isinstance(unit, FSDPModule)]
    return list(dict.fromkeys(filter(None, (unit._get_fsdp_state()._fsdp_param_group for unit in reversed(units)))))
