"""Letting ranks use different parameters of an FSDP unit.

FSDP reduce-scatters the gradients that a rank has, side by side in one buffer. If ranks have different ones, they add
up those of different parameters, or wait for each other. So a rank first makes zeros for those that it lacks.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState


class UnusedParameters:
    """It acts just before each reduction, and so does not depend on how often, or where, the model was called.

    FSDP's own option for this mixes dtypes in a pipeline, and does not tell its zeros from gradients.
    """

    def __init__(self, units: Iterable[FSDPModule]) -> None:
        # FSDP's own records of parameters, each of which has a sharded and a gathered tensor.
        self._records: list[Any] = []
        self._trained: set[Any] = set()
        self._used: set[Any] = set()
        states: list[FSDPState] = [unit._get_fsdp_state() for unit in units]
        groups: list[Any] = [state._fsdp_param_group for state in states]
        for group in filter(None, groups):
            self._records += group.fsdp_params
            group.post_backward = partial(self._before_reduction, group, group.post_backward)

    def note_trained(self, *, earlier_too: bool) -> None:
        """Before a pass. A loss that switches adapters freezes different ones on each rank, so there all stay."""
        trained = {record for record in self._records if record.sharded_param.requires_grad}
        self._trained = trained | self._trained if earlier_too else trained

    def take(self) -> set[Tensor]:
        """The parameters that this rank did not use since the last call."""
        unused, self._used = self._trained - self._used, set()
        return {record.sharded_param for record in unused}

    def _before_reduction(self, group: Any, post_backward: Callable[..., None], *args: Any) -> None:
        gathered = [record for record in group.fsdp_params if group.reduce_grads and hasattr(record, "unsharded_param")]
        is_widened = any(record.unsharded_accumulated_grad is not None for record in gathered)
        for record in gathered:
            if record.unsharded_param.grad is not None or record.unsharded_accumulated_grad is not None:
                self._used.add(record)
            elif record in self._trained:
                record.unsharded_param.grad = torch.zeros_like(record.unsharded_param)
            if is_widened:  # A pipeline's earlier passes have left fp32 sums. Zeros and deferred gradients must match.
                record.accumulate_unsharded_grad_if_needed()
                record.to_accumulated_grad_if_needed()
        post_backward(*args)
