"""The grid of ranks, and the groups that run along its axes."""

import logging
import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp

from hf_parallel.distributed import roll_call
from hf_parallel.distributed.parallel_dims import EXPERT_GROUPS, ParallelDims
from hf_parallel.utils import torch_compat

logger = logging.getLogger("hf_parallel")


@dataclass(frozen=True)
class Axis:
    """A group of ranks as one of them sees it. With no group it is this rank alone, and nothing is sent."""

    group: ProcessGroup | None = None
    size: int = field(init=False, default=1)
    rank: int = field(init=False, default=0)

    def __post_init__(self) -> None:
        if self.group is not None:
            vars(self).update(size=self.group.size(), rank=self.group.rank())

    def all_reduce_(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            roll_call.count(self.group)
            terms = self.widened(tensor)
            dist.all_reduce(terms, ReduceOp.SUM, self.group)
            if terms is not tensor:
                tensor.copy_(terms)
        return tensor

    def widened(self, terms: Tensor) -> Tensor:
        """16-bit gradients in fp32, so that their sum is rounded once. That of two is anyway, at half the traffic."""
        return terms.float() if self.size > 2 and terms.dtype in (torch.bfloat16, torch.float16) else terms

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, along a new first dimension."""
        if self.size == 1:
            return tensor[None]
        roll_call.count(self.group)
        stacked = tensor.new_empty(self.size, *tensor.shape)
        torch_compat.all_gather_single(stacked.view(-1), tensor.contiguous().view(-1), self.group)
        return stacked

    def all_gather_object(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            roll_call.count(self.group)
            dist.all_gather_object(values, value, self.group)
        return values

    def broadcast_object(self, value: Any, source: int = 0) -> Any:
        box = [value]
        if self.size > 1:
            roll_call.count(self.group)
            dist.broadcast_object_list(box, group=self.group, group_src=source)
        return box[0]

    def send(self, tensor: Tensor, peer: int) -> dist.P2POp:
        return dist.P2POp(dist.isend, tensor, group=self.group, group_peer=peer)

    def receive(self, tensor: Tensor, peer: int) -> dist.P2POp:
        return dist.P2POp(dist.irecv, tensor, group=self.group, group_peer=peer)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """If the body meets bad input or a file error on any rank, raise it on every rank."""
        failure = None
        try:
            yield
        except (ValueError, OSError) as error:
            failure = error
        failures = self.all_gather_object(failure)
        for first in (failure, *failures):
            if first is not None:
                raise first

    def on_first_rank(self, function: Callable[..., Any], *args: Any) -> Any:
        """Only the first rank calls `function` and gets its result. The others wait, and share its failure."""
        with self.failing_together():
            return function(*args) if self.rank == 0 else None

    @contextmanager
    def following_the_first(self, occasion: str) -> Iterator[None]:
        """The others wait for the first rank's body, and share its file error. It waits for none, so may come alone."""
        if self.group is None:
            yield
            return
        store = self.group.get_group_store()
        key = f"{occasion}/{store.add(f'{occasion}/calls of {self.rank}', 1)}"
        failure = None
        try:
            yield
        except (ValueError, OSError) as error:
            failure = error
        if self.rank == 0:
            store.set(key, pickle.dumps(failure).hex())
        if first := failure or pickle.loads(bytes.fromhex(store.get(key).decode())):
            raise first

    def __deepcopy__(self, memo: object) -> Self:
        return self


def exchange(operations: list[dist.P2POp]) -> list[dist.Work]:
    """Start sends and receives as one batch, so that their order cannot deadlock NCCL."""
    return dist.batch_isend_irecv(operations) if operations else []


def wait(transfers: list[dist.Work]) -> None:
    for transfer in transfers:
        transfer.wait()


class Mesh:
    """The process groups of `dims`, which says what each is for.

    `last_stage_first` numbers the pipeline axis backwards, so that the loss is computed on the rank that logs.
    """

    def __init__(
        self, dims: ParallelDims, device: torch.device, timeout: timedelta, *, last_stage_first: bool = False
    ) -> None:
        self.dims, self._timeout = dims, timeout
        self.device = torch.device("cpu") if device.type == "cpu" else device  # `.to("cpu:0")` would always copy
        self._axes: dict[str, Axis] = {}
        self.world, self.tp, self.fsdp, self.dp, self.model_parallel, self.replicate = (
            self._axis(self._rows(group)) for group in ("world", "tp", "fsdp", "dp", "model_parallel", "replicate")
        )
        # In a shared group, attention's transfers would wait behind those of gradients and weights.
        self.cp = self.apart("cp")
        self._pipelines = self._rows("pp").flip(1) if last_stage_first else self._rows("pp")
        self.pp = self._axis(self._pipelines)
        self.ep, self.expert_fsdp, self.expert_replicate = (
            self.apart(group) if dims.ep > 1 else Axis() for group in EXPERT_GROUPS
        )
        self.ranks = {group: self[group].rank for group in ("tp", "ep", "fsdp", "replicate")}  # for shard specs
        _warn_if_across_nodes(self.tp)

    @classmethod
    def alone(cls, device: torch.device) -> Self:
        """This rank on its own, whatever others there are."""
        return cls(ParallelDims(), device, timedelta())

    def __getitem__(self, group: str) -> Axis:
        return getattr(self, group)

    def apart(self, group: str) -> Axis:
        """A process group that nothing else uses, so that its calls need no fixed order with others. All ranks ask."""
        return self._axis(self._rows(group), purpose=group)

    def among(self, pp_ranks: Sequence[int]) -> Axis:
        """Some ranks of each pipeline. All ranks must ask, in one order; one that is not among them is alone."""
        return self._axis(self._pipelines[:, list(pp_ranks)])

    def check_all_call(self, what: str, groups: Sequence[str] = ("world",), remedy: str = "") -> None:
        """Before the first collective of something that scripts are used to calling on one rank."""
        for group in groups:
            if reason := roll_call.absence(self[group].group, what, self._timeout):
                raise ValueError(
                    f"Under {self.dims}, {what} must be called on every rank, but {reason}. Take it out from under "
                    f"`if is_main_process`, `if should_save` or the like. {remedy}".strip()
                )

    def _rows(self, group: str) -> Tensor:
        sizes = self.dims.grid(group)
        grid = torch.arange(self.dims.size("world"), device="cpu").view(*sizes.values())
        along = [list(sizes).index(axis) for axis in self.dims.axes(group)]
        return grid.movedim(along, list(range(-len(along), 0))).reshape(-1, self.dims.size(group))

    def _axis(self, rows: Tensor, purpose: str = "") -> Axis:
        """One group for each row. Every rank makes every group, in one order, as NCCL requires."""
        if rows.shape[1] == 1:
            return Axis()
        key = f"{purpose}{rows.tolist()}"
        if key not in self._axes:
            self._axes[key] = Axis()
            for ranks in rows.tolist():
                group = torch_compat.new_group(ranks, self._timeout)
                if dist.get_rank() in ranks:
                    self._axes[key] = Axis(group)
            # NCCL wants all members in a group's first call, which a transfer between two would not be.
            self._axes[key].all_reduce_(torch.zeros(1, device=self.device))
        return self._axes[key]


def _warn_if_across_nodes(tp: Axis) -> None:
    """A tensor group is a run of ranks, so its first can tell from its own place whether the last is on its node."""
    nodes, here, place = (
        int(os.environ.get(name, 0)) for name in ("GROUP_WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_RANK")
    )
    if nodes > 1 and tp.rank == 0 and place + tp.size > here:
        logger.warning(
            "A group of tp_size=%d ranks spans several nodes, as this one has %d. The result is the same, but every "
            "block will wait for the network. Choose a tp_size that divides the ranks of a node, and cross nodes with "
            "pp_size or data parallelism.",
            tp.size,
            here,
        )
