"""A step whose batches a subclass's `training_step` passes on one at a time: perhaps changed, and perhaps twice.

Each call must leave its gradients when it returns. On the exact way, the loss needs all batches at once. So a call with
the first batch, if that is unchanged, runs the whole step ahead, and those with the others have nothing left to do.
If it is changed, the call with the last batch runs them all again.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from hf_parallel.engine.dataloader import marked_like
from hf_parallel.engine.global_batch import is_same
from hf_parallel.engine.loss_weights import Inputs
from hf_parallel.engine.microbatches import PartOfStep
from hf_parallel.engine.step import Engine, LossFunction
from hf_parallel.utils.pytree import map_tensors

_REMEDY = "Treat all batches alike, or set gradient_accumulation_steps=1 and split the batch with num_microbatches."
_RAN_AHEAD = (
    "The loss needs the whole global batch, so all of it ran with the first batch. But training_step then {}. "
    + _REMEDY
)


@dataclass
class _RunAhead:
    batches: list[Inputs]
    loss: Tensor


class BatchesInTurn:
    """Of one optimizer step. A batch's place is its index among the `loaded`."""

    def __init__(self, loaded: Sequence[Inputs]) -> None:
        # Copies, as a subclass may change a batch in place.
        self._loaded = [_copy(batch) for batch in loaded]
        self._calls = Counter[int]()  # at each place
        # Both by the number of a call among those at its place.
        self._ran_ahead: dict[int, _RunAhead] = {}
        self._surveyed: set[int] = set()
        self._apart: list[tuple[Inputs, Tensor]] = []  # each batch that ran on its own, with its loss
        self._lacks_global_batch = self._edits_gradients = False
        self._gradients: list[tuple[int, int]] | None = None  # as the last call left them

    def train(
        self, engine: Engine, place: int, batch: Inputs, loss_of: LossFunction, seed: int, loss_scale: float
    ) -> Tensor:
        """Like `Engine.train`. The losses that it returns add up to that of the step."""
        self._edits_gradients |= self._gradients not in (None, _marks_of_gradients(engine))
        train = partial(engine.train, loss_of=loss_of, seed=seed, loss_scale=loss_scale)
        loss = self._train(engine, place, batch, train)
        self._gradients = _marks_of_gradients(engine)
        return loss

    def _train(self, engine: Engine, place: int, batch: Inputs, train: Callable[..., Tensor]) -> Tensor:
        call, world = self._calls[place], engine.model.mesh.world
        self._calls[place] += 1
        # Only a loss that is checked asks, as the host must wait for the answer.
        is_as_loaded = cache(lambda: all(world.all_gather_object(is_same(batch, self._loaded[place]))))

        if ahead := self._ran_ahead.get(call):
            if is_as_loaded():
                return torch.zeros_like(ahead.loss)
            if len(self._ran_ahead) > 1 or max(self._calls.values()) > 1:  # We cannot repeat what it did in between.
                raise ValueError(_RAN_AHEAD.format("ran a batch several times, and changed a later one"))
            self._start_again(engine)
            ahead.batches[place], reported = batch, ahead.loss
            ahead.loss = train(ahead.batches)
            return ahead.loss - reported

        def is_surveyed() -> bool:
            if place == 0 and is_as_loaded():
                self._surveyed.add(call)
            return call in self._surveyed and is_as_loaded()

        given, loss = _copy(batch), train([batch], part=PartOfStep(self._loaded, place, is_surveyed))
        if place == 0 and call in self._surveyed and engine.is_exact:
            self._ran_ahead[call] = _RunAhead(list(self._loaded), loss)
            return loss

        self._apart.append((given, loss))
        self._lacks_global_batch |= engine.is_exact
        each_ran_once = all(self._calls[each] == 1 for each in range(len(self._loaded)))
        if not (engine.is_exact and each_ran_once):
            return loss
        batches, losses = zip(*self._apart, strict=True)
        self._lacks_global_batch = False
        self._start_again(engine)
        return train(batches) - sum(losses[:-1])

    def _start_again(self, engine: Engine) -> None:
        if any(engine.model.mesh.world.all_gather_object(self._edits_gradients)):
            raise ValueError(
                "The loss needs the whole global batch, and training_step changes a batch, so all must run again. But "
                f"it has also changed gradients, and that would be lost. {_REMEDY}"
            )
        engine.model.module.zero_grad()

    def check_complete(self) -> None:
        if any(self._calls[place] <= call for call in self._ran_ahead for place in range(len(self._loaded))):
            raise ValueError(_RAN_AHEAD.format("left out a later batch"))
        if self._lacks_global_batch:
            raise ValueError(
                "The loss needs the whole global batch, but training_step changed a batch, and also left one out or "
                f"ran one several times. {_REMEDY}"
            )


def _marks_of_gradients(engine: Engine) -> list[tuple[int, int]]:
    gradients = (weight.grad for weight in engine.model.weights.parameters().values())
    return [(id(gradient), gradient._version) for gradient in gradients if gradient is not None]


def _copy(batch: Inputs) -> Inputs:
    return marked_like(batch, map_tensors(Tensor.clone, dict(batch)))
