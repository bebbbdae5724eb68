"""What differs between the releases of torch that are supported."""

import inspect
from dataclasses import replace
from datetime import timedelta
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d, pipelining

# The names of a process group's methods.
ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL = (
    name if hasattr(dist.ProcessGroup, name) else earlier
    for name, earlier in [
        ("all_gather_single", "_allgather_base"),
        ("reduce_scatter_single", "_reduce_scatter_base"),
        ("all_to_all_single", "alltoall_base"),
    ]
)


def new_group(ranks: list[int], timeout: timedelta) -> Any:
    """A process group whose members are numbered in the order of `ranks`."""
    if "sort_ranks" in inspect.signature(distributed_c10d.new_group).parameters:
        return dist.new_group(ranks, timeout=timeout, sort_ranks=False)
    with mock.patch.object(distributed_c10d, "sorted", list, create=True):  # That option does no more than this.
        return dist.new_group(ranks, timeout=timeout)


def all_gather_single(whole: Tensor, part: Tensor, group: Any) -> None:
    getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(whole, part, group=group)


def reduce_scatter_single(part: Tensor, whole: Tensor, group: Any) -> None:
    getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)(part, whole, group=group)


class PipelineStage(pipelining.PipelineStage):
    """A stage with one input and one output, whose sizes may change."""

    def expect(self, slot: Any, size: int, dtype: torch.dtype) -> None:
        """Make ready to receive a flat tensor into an entry of `args_recv_info` or `grad_recv_info`."""
        if hasattr(slot, "allocate_buffer"):
            slot.tensor_meta = replace(slot.tensor_meta, shape=torch.Size([size]))
        else:
            slot.buffer = torch.empty(size, dtype=dtype, device=self.device)

    def release(self, slot: Any) -> None:
        slot.buffer = None if hasattr(slot, "allocate_buffer") else torch.empty(0, device=self.device)

    # torch 2.11 holds each tensor to the size of the declared example, marks only its own buffers for gradients,
    # and greets a neighbouring stage even on its own rank, which gloo cannot send to.

    def _validate_fwd_input(self, *_: Any) -> None:
        pass

    def _validate_fwd_outputs(self, *_: Any) -> None:
        pass

    def _retrieve_recv_activations(self, fwd_chunk_id: int) -> Any:
        return tuple(tensor.requires_grad_() for tensor in super()._retrieve_recv_activations(fwd_chunk_id))

    def _get_init_p2p_neighbors_ops(self) -> list[dist.P2POp]:
        return [op for op in super()._get_init_p2p_neighbors_ops() if op.group_peer != self.group_rank]
