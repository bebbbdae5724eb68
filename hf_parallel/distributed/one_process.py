"""Showing a user's loss a world of one rank, so that code which was written for DDP computes what one process does."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any, NoReturn

import torch.distributed as dist
from accelerate import PartialState
from accelerate.state import AcceleratorState
from torch.distributed.nn import functional as differentiable

from hf_parallel.distributed.mesh import Axis, Mesh
from hf_parallel.utils.patching import temporarily

_GATHERS = ("all_gather", "all_gather_object", "all_gather_into_tensor", "all_gather_single")


class FirstGather(ValueError):
    """The loss may have read its rank already, so the step must start again."""


class OneProcess:
    """The default process group holds this rank alone, and so every collective on it gives back its input.

    A rank keeps its number, as `if rank == 0` guards logging. Only a loss that gathers uses it to find its own rows,
    and for such a loss it is 0.
    """

    def __init__(self, mesh: Mesh, refuse: Callable[[ValueError], NoReturn]) -> None:
        self._mesh, self._refuse = mesh, refuse
        self.gathers = self._is_shown = False
        self.hides_ranks = False  # from `torch.distributed` and the training arguments
        self.data_ranks = self.metric_ranks = mesh.dp  # that the Accelerator shows, and that it gathers metrics from

    @contextmanager
    def shown(self, *, hides_data_ranks: bool = True, gathers_metrics: bool = False) -> Iterator[None]:
        """All ranks enter this. Data-parallel ranks alone look as they do under DDP, unless they are hidden."""
        hides_ranks = self._mesh.world.size > 1 and (hides_data_ranks or self._mesh.model_parallel.size > 1)
        changes: list[tuple[Any, str, Any]] = [(self, "hides_ranks", hides_ranks)]
        changes += [(self, "_is_shown", True), (self, "data_ranks", Axis() if hides_data_ranks else self._mesh.dp)]
        changes += [(self, "metric_ranks", self._mesh.dp if gathers_metrics else Axis())]
        changes += [(dist, name, partial(self._gather, getattr(dist, name))) for name in _GATHERS if name in vars(dist)]
        if hides_ranks:
            world, states = dist.group.WORLD, (PartialState, AcceleratorState)
            changes += [(dist.group, "WORLD", self._group), (dist, "get_rank", partial(self._rank, world))]
            changes += [(state(), "num_processes", 1) for state in states if state._shared_state]
            for function in vars(differentiable).values():  # These took their default group when they were imported.
                if (defaults := getattr(function, "__defaults__", None)) and defaults[-1] is world:
                    changes += [(function, "__defaults__", (*defaults[:-1], None))]
        with ExitStack() as stack:
            for owner, name, value in changes:
                stack.enter_context(temporarily(owner, name, value))
            if hides_ranks and "WORLD_SIZE" in os.environ:
                stack.callback(os.environ.update, WORLD_SIZE=os.environ["WORLD_SIZE"])
                os.environ["WORLD_SIZE"] = "1"
            yield

    def note_gather(self) -> None:
        if self.hides_ranks and not self.gathers:
            self._refuse(FirstGather())
        self.gathers |= self._is_shown

    @cached_property
    def _group(self) -> Any:
        return dist.new_subgroups(1)[0]

    def _rank(self, world: Any, group: Any = None) -> int:
        if group not in (None, world, self._group):
            return group.rank()
        return 0 if self.gathers else world.rank()

    def _gather(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("group", args[2] if len(args) > 2 else None) in (None, dist.group.WORLD):
            self.note_gather()
        return stock(*args, **kwargs)
