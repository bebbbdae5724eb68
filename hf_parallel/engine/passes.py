"""Running a function that calls the model on micro-batches, and hearing of the faults that any rank has met."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hf_parallel.engine.loss_checks import check_inner_backward, disagreement, sealing_parameters
from hf_parallel.engine.loss_weights import most_targets
from hf_parallel.engine.microbatches import MicroBatch
from hf_parallel.parallelize import running
from hf_parallel.parallelize.hooks import HookChangesTensors
from hf_parallel.parallelize.model import ParallelModel
from hf_parallel.utils.patching import temporarily
from hf_parallel.utils.profiling import phase
from hf_parallel.utils.pytree import map_tensors

Pass = Callable[[MicroBatch], Any]


@dataclass(frozen=True)
class Passes:
    model: ParallelModel
    custom_loss: bool
    is_foreign: bool  # Nothing is known of what the loss does.
    tolerance: float

    def run(self, function: Pass, microbatch: MicroBatch, stage: int, received: Tensor | None, seed: int) -> Any:
        def whole_model() -> Any:
            with self.guarding():
                return function(microbatch)

        if microbatch.last_position is not None:
            self.model.rope.last_position = microbatch.last_position
        with phase("forward"):
            return running.run(
                self.model,
                whole_model,
                microbatch.whole,
                is_split=microbatch.is_split,
                most_targets=None if self.custom_loss else most_targets(microbatch.on_host),
                seed=seed,
                custom_loss=self.custom_loss,
                stage=stage,
                received=received,
            )

    @contextmanager
    def guarding(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.is_foreign:
                stack.enter_context(sealing_parameters(self.model))
                check = partial(check_inner_backward, self.model)
                stack.enter_context(temporarily(self.model.backbones, "on_backward", check))
            yield

    def infer(
        self, microbatches: list[MicroBatch], function: Pass, *, in_lockstep: bool, with_graph: bool = False
    ) -> list[Any]:
        """Forward passes alone. One that met a fault gives a placeholder, and `all_reduce_loss` then raises."""
        model = self.model

        def forward(stage: int, number: int, received: Tensor | None) -> Any:
            return self.run(function, microbatches[number], stage, received, seed=number)

        with torch.set_grad_enabled(with_graph):
            if in_lockstep:
                return running.run_in_lockstep(model, lambda: list(map(function, microbatches)))
            if model.pipeline is None:
                results = [forward(0, number, None) for number in range(len(microbatches))]
            else:
                results = model.pipeline.infer(forward, self.boundaries(microbatches))
                results = map_tensors(lambda tensor: tensor.detach().cpu(), results)
                results = model.mesh.pp.broadcast_object(results, source=model.pipeline.ranks[-1])
        if model.fsdp:
            model.fsdp.reshard()
        return map_tensors(lambda tensor: tensor.to(model.mesh.device), results)

    def boundaries(self, microbatches: list[MicroBatch]) -> list[list[int]]:
        """For each micro-batch, the number of values that each stage receives."""
        assert self.model.stages is not None
        shapes = [running.shapes_of(self.model, each.whole, is_split=each.is_split) for each in microbatches]
        return [[each.packed_size(places.start) for places in self.model.stages.assignment.stages] for each in shapes]

    def all_reduce_loss(self, losses: Sequence[Tensor], fault: ValueError | None = None) -> Tensor:
        """The global loss. On the way, ranks learn of each other's faults, and all raise the same."""
        mesh, fault = self.model.mesh, self.model.take_fault() or fault
        mine = torch.stack([*losses]).sum() if losses else torch.zeros((), device=mesh.device)
        if self.custom_loss:
            fault = disagreement(mine, (mesh.tp, mesh.cp), self.tolerance) or fault
        report = torch.tensor([0, fault is not None], dtype=torch.float32, device=mesh.device)
        if mesh.tp.rank == 0:
            report[0] = mine
        with phase("loss_all_reduce"):
            any_fault = mesh.world.all_reduce_(report).tolist()[1]
        if any_fault:
            raise min(filter(None, mesh.world.all_gather_object(fault)), key=_precedence)
        return report[0].clone()


def _precedence(fault: ValueError) -> int:
    """A hook that saw shards may have caused any other. A refusal comes before what another way would cure."""
    return 0 if isinstance(fault, HookChangesTensors) else 1 if type(fault) is ValueError else 2
