"""Letting TRL log the metrics of one process's batch, though ranks and micro-batches each have a part of it.

TRL gathers what it logs from all ranks. In the last micro-batch of a round, such a gather also gives what the earlier
ones passed at the same place in the code. What those have logged is thrown away.
"""

import inspect
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from accelerate.utils import recursively_apply
from torch import Tensor

from hf_parallel.engine.rounds import Turn
from hf_parallel.integrations.accelerate.accelerator import all_gather_rows
from hf_parallel.integrations.trl.view import AcceleratorView
from hf_parallel.utils.patching import temporarily


class RoundMetrics:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        # By round, then by the place of a gather, then by micro-batch.
        self._parts: defaultdict[int, defaultdict[object, dict[int, Tensor]]] = defaultdict(lambda: defaultdict(dict))

    @contextmanager
    def of(self, turn: Turn, *, is_real: bool) -> Iterator[None]:
        """Around the loss of a micro-batch."""
        trainer, accelerator, calls = self._trainer, self._trainer.accelerator, Counter[object]()
        ranks = trainer._parallel.one_process.data_ranks

        def of_round(tensor: Tensor) -> Tensor:
            calls[place := _place_of_caller()] += 1
            rows, parts = torch.atleast_1d(tensor.detach()), self._parts[turn.round][place, calls[place]]
            parts[turn.number] = rows if is_real else rows[:0]
            return all_gather_rows(ranks, torch.cat(list(parts.values()))) if turn.closes_round else rows

        def gather(tensors: Any, use_gather_object: bool = False) -> Any:
            return recursively_apply(of_round, tensors, error_on_other_type=True)

        def reduce(tensors: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
            function: Any = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}[reduction]
            return recursively_apply(lambda each: function(of_round(each[None]), 0) * scale, tensors)

        changes: dict[str, Any] = {"sync_gradients": accelerator.sync_gradients and turn.closes_step}
        if not trainer._parallel.one_process.hides_ranks:
            changes |= {"gather": gather, "gather_for_metrics": gather, "reduce": reduce}
        if trainer._parallel_notes.engine.sums_rounds:  # A loss for DDP counts on a mean over this many parts.
            changes["num_processes"] = 1 / (turn.weight or 1)
        with ExitStack() as stack:
            stack.enter_context(temporarily(trainer, "accelerator", AcceleratorView(accelerator, **changes)))
            if not turn.closes_round:
                stack.enter_context(temporarily(trainer, "_metrics", defaultdict(lambda: defaultdict(list))))
                stack.enter_context(temporarily(trainer, "_total_train_tokens", 0))
            yield
        if turn.closes_round:
            self._parts.pop(turn.round, None)


def _place_of_caller() -> object:
    frame = inspect.currentframe()
    while frame and frame.f_globals["__name__"].startswith(("hf_parallel.", "accelerate.")):
        frame = frame.f_back
    return frame and (frame.f_code, frame.f_lasti)
