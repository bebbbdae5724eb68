"""The schedules GPipe, 1F1B, interleaved 1F1B, zero-bubble V and DualPipeV, on `torch.distributed.pipelining`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.distributed.pipelining import schedules

from hf_parallel.distributed.mesh import Axis, exchange, wait
from hf_parallel.ops.linear import GradAccumulator, Work
from hf_parallel.pipeline_parallel.bubble import BubbleMeter
from hf_parallel.utils import torch_compat
from hf_parallel.utils.patching import temporarily
from hf_parallel.utils.profiling import phase

# Given a stage, the number of a micro-batch and what the stage received, returns an activation or the final result.
Forward = Callable[[int, int, Tensor | None], Any]
Sizes = Sequence[Sequence[int]]  # for each micro-batch, the number of values that each stage receives
AroundBackward = Callable[[int], AbstractContextManager[Any]]  # given the stage
Action = tuple[int, str, int]  # a stage; F, B, or I and W for the halves of B; and a micro-batch


@dataclass(frozen=True)
class Schedule:
    """`fallback` places its stages alike, and takes the counts of micro-batches that `preferred` refuses."""

    preferred: type
    fallback: type
    stages_per_rank: int = 1
    v_shaped: bool = False

    def ranks(self, pp_size: int) -> list[int]:
        """The pipeline rank of each stage."""
        down = list(range(pp_size))
        return down + down[::-1] if self.v_shaped else down * self.stages_per_rank

    def build(self, stages: list[Any], count: int) -> Any:
        arguments = (stages if self.stages_per_rank > 1 else stages[0]), count
        options = {"loss_fn": lambda loss, target: loss, "scale_grads": False}
        try:
            return self.preferred(*arguments, **options)
        except ValueError:
            return self.fallback(*arguments, **options)

    def fallback_for(self, pp_size: int, count: int) -> str | None:
        """The name of the schedule that runs so many micro-batches, if this one does not."""
        if self.stages_per_rank == 1:
            falls_back = self.preferred is not self.fallback and count < pp_size
        else:
            falls_back = not isinstance(self._on_paper(pp_size, count), self.preferred)
        return _FALLBACKS[self.fallback] if falls_back else None

    def orders(self, pp_size: int, count: int) -> list[list[Action]]:
        """What each rank computes, in order."""
        if self.stages_per_rank == 1:
            return [self._single_order(rank, pp_size, count) for rank in range(pp_size)]
        return [
            [
                (part.stage_index, part.computation_type.value, part.microbatch_index)
                for action in filter(None, actions)
                for part in action.sub_actions or [action]
            ]
            for actions in self._on_paper(pp_size, count).pipeline_order.values()
        ]

    def _on_paper(self, pp_size: int, count: int) -> Any:
        sizes = {"num_stages": pp_size * self.stages_per_rank, "group_size": pp_size, "group_rank": 0}
        sketches = [SimpleNamespace(**sizes, submod=None) for _ in range(self.stages_per_rank)]
        preferred, fallback = map(_without_transfers, (self.preferred, self.fallback))
        return replace(self, preferred=preferred, fallback=fallback).build(sketches, count)

    def _single_order(self, rank: int, pp_size: int, count: int) -> list[Action]:
        ahead = pp_size - rank if self.preferred is pipelining.Schedule1F1B and count >= pp_size else count
        forwards = [(number, (rank, "F", number)) for number in range(count)]
        backwards = [(number + ahead - 0.5, (rank, "B", number)) for number in range(count)]
        return [action for _, action in sorted([*forwards, *backwards])]


def _without_transfers(kind: type) -> type:
    """Placing sends and receives among the passes is most of the work of building a schedule."""
    return type(kind.__name__, (kind,), {"_prepare_schedule_with_comms": lambda *_: None})


SCHEDULES = {
    "gpipe": Schedule(pipelining.ScheduleGPipe, pipelining.ScheduleGPipe),
    "1f1b": Schedule(pipelining.Schedule1F1B, pipelining.ScheduleGPipe),
    "interleaved": Schedule(pipelining.ScheduleInterleaved1F1B, pipelining.ScheduleLoopedBFS, 2),
    "zbv": Schedule(pipelining.ScheduleZBVZeroBubble, pipelining.ScheduleZBVZeroBubble, 2, v_shaped=True),
    "dualpipev": Schedule(pipelining.ScheduleDualPipeV, pipelining.ScheduleZBVZeroBubble, 2, v_shaped=True),
}
_FALLBACKS: dict[type, str] = {
    pipelining.ScheduleGPipe: "gpipe",
    pipelining.ScheduleLoopedBFS: "breadth-first",
    pipelining.ScheduleZBVZeroBubble: "zbv",
}


class Pipeline:
    """Activations pass between stages as `dtype`."""

    bubble: BubbleMeter | None = None

    def __init__(
        self, schedule: Schedule, axis: Axis, device: torch.device, dtype: torch.dtype, accumulator: GradAccumulator
    ) -> None:
        self.ranks = schedule.ranks(axis.size)
        self.axis, self.device, self.dtype, self.accumulator = axis, device, dtype, accumulator
        self.schedule = schedule
        self._built: dict[tuple[int, bool], tuple[Any, list[_Stage]]] = {}

    def train(
        self, forward: Forward, sizes: Sizes, *, split_backward: bool, around: AroundBackward = nullcontext
    ) -> None:
        """Run every micro-batch forward and backward. On the last stage `forward` returns a loss."""
        key, me = (len(sizes), split_backward), self.axis.rank
        if key not in self._built:
            mine = [_Stage(self, stage, split_backward) for stage, rank in enumerate(self.ranks) if rank == me]
            self._built[key] = self.schedule.build(mine, len(sizes)), mine
        schedule, stages = self._built[key]
        for stage in stages:
            stage.submod.run, stage.sizes, stage.around = forward, sizes, around  # type: ignore[assignment]
        # The schedule splits its arguments evenly, so it is given the numbers of the micro-batches and not their data.
        numbers = torch.arange(len(sizes), device="cpu")
        timed = self.bubble.schedule.running() if self.bubble else nullcontext()
        try:
            with timed, temporarily(schedules, "_wait_batch_p2p", partial(_waiting, schedules._wait_batch_p2p)):
                schedule.step(number=numbers, target=numbers, return_outputs=False)
        except RuntimeError as error:
            if "failed to run forward" in str(error) and error.__cause__:
                raise error.__cause__ from None
            raise

    def infer(self, forward: Forward, sizes: Sizes) -> list[Any]:
        """Run every micro-batch forward. The rank of the last stage gets the results."""
        last, me = len(self.ranks) - 1, self.axis.rank
        inbox: dict[tuple[int, int], Tensor] = {}
        results = []
        for tick in range(len(self.ranks) + len(sizes) - 1):
            transfers = []
            # At each tick, a stage runs the micro-batch that the stage before it has just run.
            for stage in range(max(tick - len(sizes) + 1, 0), min(tick, last) + 1):
                number = tick - stage
                received = inbox.pop((stage, number), None)
                output: Any = forward(stage, number, received) if self.ranks[stage] == me else None
                if stage == last:
                    results.append(output)
                    continue
                sender, receiver = self.ranks[stage : stage + 2]
                if sender == receiver == me:
                    inbox[stage + 1, number] = output
                elif sender == me:
                    transfers.append(self.axis.send(output.to(self.dtype).contiguous(), receiver))
                elif receiver == me:
                    inbox[stage + 1, number] = self.buffer(sizes[number][stage + 1])
                    transfers.append(self.axis.receive(inbox[stage + 1, number], sender))
            _waiting(wait, exchange(transfers))
        return results

    def buffer(self, size: int) -> Tensor:
        return torch.empty(size, dtype=self.dtype, device=self.device)

    def computing(self) -> AbstractContextManager[None]:
        return self.bubble.passes.running() if self.bubble else nullcontext()


def _waiting(wait_for: Callable[[list[dist.Work]], None], transfers: list[dist.Work]) -> None:
    with phase("pipeline_wait"):
        wait_for(transfers)


class _StageModule(nn.Module):
    run: Forward

    def __init__(self, pipeline: Pipeline, stage: int) -> None:
        super().__init__()
        self.pipeline, self.stage = pipeline, stage

    def forward(self, received: Tensor | None = None, *, number: Tensor) -> Tensor:
        with self.pipeline.computing():
            output = self.run(self.stage, int(number), received)
        dtype = output.dtype if self.stage == len(self.pipeline.ranks) - 1 else self.pipeline.dtype
        return output.to(dtype).contiguous()


class _Stage(torch_compat.PipelineStage):
    """Lets each micro-batch have its own size: a buffer is made when it is needed, and let go when it was used.

    Where a schedule splits the backward pass, the first half runs all of it but for the products that give linear
    layers their gradients. Torch's own split would walk the graph, keep all of it, and go over it twice.
    """

    sizes: Sizes
    around: AroundBackward

    def __init__(self, pipeline: Pipeline, stage: int, split_backward: bool) -> None:
        # Declaring an example spares the extra forward pass that torch would run to find shapes.
        examples: dict[str, Any] = dict.fromkeys(["input_args", "output_args"], pipeline.buffer(1).requires_grad_())
        module = _StageModule(pipeline, stage)
        super().__init__(module, stage, len(pipeline.ranks), pipeline.device, group=pipeline.axis.group, **examples)
        self._pipeline, self._split_backward = pipeline, split_backward
        self._postponed: dict[int, list[Work]] = {}

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        if not self.is_first:
            size = self.sizes[fwd_chunk_id][self.stage_index]
            self.expect(self.args_recv_info[fwd_chunk_id][0], size, self._pipeline.dtype)
        return super().get_fwd_recv_ops(fwd_chunk_id)

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        if not self.is_last:
            size = self.sizes[bwd_chunk_id][self.stage_index + 1]
            self.expect(self.grad_recv_info[bwd_chunk_id][0], size, self._pipeline.dtype)
        return super().get_bwd_recv_ops(bwd_chunk_id)

    def backward_one_chunk(
        self, bwd_chunk_id: int, loss: Any = None, full_backward: bool = True, last_backward: bool = False
    ) -> None:
        with phase("backward"), self._pipeline.computing(), ExitStack() as stack:
            stack.enter_context(self.around(self.stage_index))
            postpones = self._split_backward and not full_backward
            work = stack.enter_context(self._pipeline.accumulator.postponing()) if postpones else []
            super().backward_one_chunk(bwd_chunk_id, loss, True, last_backward)
        if not full_backward:
            self._postponed[bwd_chunk_id] = work
        if not self.is_first:
            gradient = self.bwd_cache[bwd_chunk_id][0]
            if gradient is None:
                gradient = self._pipeline.buffer(self.sizes[bwd_chunk_id][self.stage_index]).zero_()
            self.bwd_cache[bwd_chunk_id] = (gradient.contiguous(),)
        for info in (*self.args_recv_info[bwd_chunk_id], *self.grad_recv_info[bwd_chunk_id]):
            self.release(info)

    def backward_weight_one_chunk(self, bwd_chunk_id: int, last_backward: bool = False) -> None:
        work = self._postponed.pop(bwd_chunk_id)
        with phase("backward_weights"), self._pipeline.computing():
            while work:  # Each lets go of its tensors as it is done.
                work.pop()()
