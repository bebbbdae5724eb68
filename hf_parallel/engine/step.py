"""One global batch, from the loader to gradients that are ready for the optimizer. Start at `Engine.train`."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hf_parallel.distributed.one_process import FirstGather
from hf_parallel.engine.checked_loss import CheckedLoss, Predictor
from hf_parallel.engine.dataloader import counted
from hf_parallel.engine.exact import exact_loss
from hf_parallel.engine.grad_norm import refuse_torch_clipping
from hf_parallel.engine.grad_sync import GradSync
from hf_parallel.engine.loss_checks import FirstInnerBackward
from hf_parallel.engine.loss_records import with_models_records
from hf_parallel.engine.loss_weights import Inputs, ItemCount, Reduction, Size, known_term, rows_of, with_one_label
from hf_parallel.engine.microbatches import MicroBatch, PartOfStep, make_microbatches
from hf_parallel.engine.passes import Passes
from hf_parallel.engine.rebalance import rebalance
from hf_parallel.engine.rounds import RoundLoss, Turn
from hf_parallel.expert_parallel.router_loss import UnknownRouterLoss
from hf_parallel.parallelize import running
from hf_parallel.parallelize.hooks import HookChangesTensors
from hf_parallel.parallelize.model import ParallelModel
from hf_parallel.pipeline_parallel.lockstep import NeedsLockstep
from hf_parallel.utils.bookmark import Bookmark
from hf_parallel.utils.cpu_malloc import keep_freed_memory
from hf_parallel.utils.patching import temporarily
from hf_parallel.utils.profiling import phase
from hf_parallel.utils.pytree import instances_in, map_tensors, tensors_in
from hf_parallel.utils.rng import mix

logger = logging.getLogger("hf_parallel")
_EXACT_WAY = (
    "So hf_parallel takes a slower, exact way: every rank computes the loss of the whole global batch, and holds the "
    "model's outputs for it."
)
# Takes a micro-batch, which is a `DummyBatch` if it holds no sample, and its share of `num_items_in_batch`.
LossFunction = Callable[[dict[str, Any], float], Tensor]


class Engine:
    """`custom_loss` says that the loss is the user's own, and may reduce its terms in any way, or as `known` says."""

    def __init__(
        self,
        model: ParallelModel,
        *,
        custom_loss: bool,
        full_precision: bool,
        known: Reduction | RoundLoss | None = None,
        bookmark: Bookmark = lambda: lambda: None,
        is_silent: bool = False,
    ) -> None:
        self.model, self._mesh, self.custom_loss = model, model.mesh, custom_loss
        self._bookmark = with_models_records(model, bookmark)
        self._microbatches = 0  # of the running step, over all data ranks
        self.rounds = 0  # the micro-batches that one process would take for it, if it joined those of all data ranks
        self.turn: Turn | None = None  # of the micro-batch whose loss is running, unless its weight is on trial
        self.round_loss = known if isinstance(known, RoundLoss) else None
        self._reduction = known if isinstance(known, Reduction) else Reduction()
        is_foreign = custom_loss and not (self.round_loss.is_known if self.round_loss else known)
        self._passes = Passes(model, custom_loss, is_foreign, 1e-4 if full_precision else 1e-2)
        self._in_training, self._in_evaluation = (
            CheckedLoss(self._passes, self._bookmark, is_training=mode) for mode in (True, False)
        )
        self._grad_sync, self._announces = GradSync(model), model.mesh.world.rank == 0 and not is_silent

    @property
    def knows_loss(self) -> bool:
        """Whether it is a stock one, or one of TRL's."""
        return not self._passes.is_foreign

    @property
    def sums_rounds(self) -> bool:
        return self.round_loss is not None and not self.round_loss.spans_step

    @property
    def is_exact(self) -> bool:
        """Whether training has turned to the exact way."""
        return self._in_training.finder.is_exact

    def train(
        self,
        batches: Sequence[Inputs],
        loss_of: LossFunction,
        seed: int,
        loss_scale: float = 1.0,
        part: PartOfStep | None = None,
    ) -> Tensor:
        """Add the gradient of the global batch, times `loss_scale`, to the parameters'. Returns its loss.

        If `batches` are only a `part` of it, both are their share of the whole.
        """
        model, passes, whole_step = self.model, self._passes, part.whole_step if part else ()
        if self._mesh.device.type == "cpu":
            keep_freed_memory()
        self._in_evaluation.finder.forget_trials()  # They compare only values, which may have been equal by chance.

        def predict(inputs: dict[str, Any], share: float) -> tuple[Tensor, None]:
            return loss_of(inputs, share), None

        def attempt(checked: CheckedLoss | None) -> Tensor | None:
            is_surveyed = bool(checked and part and part.is_surveyed())
            leads = is_surveyed and part is not None and part.place == 0
            if checked and checked.finder.is_exact:  # A loss that no weights can split gets the whole global batch.
                given, share = (whole_step, 1) if leads else (batches, len(batches) / len(whole_step or batches))
                loss = self._train_exactly(given, predict, seed=seed, loss_scale=loss_scale, share_of_step=share)
                with self._grad_sync.overlapping(parameters, 1):  # No pass is left to run beside the all-reduce.
                    return loss
            if checked and leads and not self._survey(checked, whole_step, predict):
                return None

            # 1. Trim padding and even out the data ranks' work. Split into micro-batches, each with its loss weight.
            is_stock = model.shifts_labels and not (self.custom_loss or checked)
            with phase("rebalance"):
                rebalanced, losses = rebalance(model, batches) if is_stock else None, list[Tensor]()
            given = rebalanced or self._scored(batches)
            microbatches, _ = self._split(given, checked, part, keep_whole=rebalanced is not None)
            is_split = self._microbatches > 1 or part is not None

            # 2. Each runs the model's own forward, and its loss is scaled. From here on, everything is a plain sum.
            def objective(microbatch: MicroBatch) -> Tensor:
                with running.measuring(model, microbatch.whole, counts=microbatch.size.rows > 0):
                    term, value, _ = self._term(microbatch, predict, checked, is_training=True)
                losses.append(value)
                return term * loss_scale

            def forward(stage: int, number: int, received: Tensor | None) -> Tensor:
                return passes.run(objective, microbatches[number], stage, received, mix(seed, number))

            # 3. Run forward and backward passes. FSDP reduce-scatters in them, and replicas all-reduce in the last.
            overlapping = self._grad_sync.overlapping(parameters, len(microbatches))
            with model.accumulator.training(), running.attending(model), overlapping, _step_of(checked, is_split):
                if model.pipeline:
                    running.train_pipeline(model, forward, passes.boundaries(microbatches))
                else:
                    for number in range(len(microbatches)):
                        _backward(forward(0, number, None))

            # 4. All-reduce the loss. If it is not a stock one, see whether the weights were right.
            loss = passes.all_reduce_loss(losses)
            is_due = checked and is_split and not is_surveyed
            return None if checked and is_due and not checked.is_confirmed(microbatches, predict) else loss

        with self._grad_sync.earlier_gradients_set_aside() as parameters:
            loss = self._until_confirmed(attempt, self._in_training, undo=model.module.zero_grad)
            # 5. All-reduce the remaining gradients, which are then ready for clipping and the optimizer.
            with phase("grad_all_reduce"):
                self._grad_sync.finish(parameters)
        refuse_torch_clipping(model.weights)
        return loss

    def evaluate(
        self, batch: Inputs, predict: Predictor, *, in_lockstep: bool = False
    ) -> tuple[Tensor | None, list[Any]]:
        """The loss of the global batch, and what `predict` gave for each micro-batch of this replica.

        `in_lockstep` gives the whole batch to `predict` on every rank, so it may generate, or call the model twice.
        """
        passes = self._passes

        def attempt(in_lockstep: bool, checked: CheckedLoss | None) -> tuple[Tensor | None, list[Any]] | None:
            is_exact = checked and checked.finder.is_exact
            given = [batch] if is_exact else self._scored([batch])
            microbatches, total = self._split(given, checked, is_training=False, keep_whole=in_lockstep)
            if is_exact:
                return self._evaluate_exactly(batch, predict, len(microbatches))
            term = partial(self._term, predict=predict, checked=checked, is_training=False)
            with _step_of(checked, is_split := self._microbatches > 1):
                results = passes.infer(microbatches, lambda each: term(each)[1:], in_lockstep=in_lockstep)
            losses, outputs = zip(*(each if isinstance(each, tuple) else (None, None) for each in results), strict=True)
            has_loss = all(loss is not None for loss in losses)
            loss = passes.all_reduce_loss(losses if has_loss and self._mesh.pp.rank == 0 else [])  # All stages have it.
            if checked and is_split and not checked.is_confirmed(microbatches, predict, in_lockstep=in_lockstep):
                return None
            real = [output for microbatch, output in zip(microbatches, outputs, strict=True) if microbatch.size.rows]
            # A dummy batch still has to show the shapes.
            return (loss if total.labels or loss else loss * math.nan) if has_loss else None, real or [outputs[0]]

        try:
            return self._until_confirmed(partial(attempt, in_lockstep), self._in_evaluation)
        except NeedsLockstep:  # A stock model was asked for all its hidden states.
            return self._until_confirmed(partial(attempt, True), self._in_evaluation)

    def _until_confirmed(
        self,
        attempt: Callable[[CheckedLoss | None], Any],
        if_unknown: CheckedLoss,
        undo: Callable[[], None] = lambda: None,
    ) -> Any:
        """An attempt gives None if it has learned something about the loss, and must be thrown away."""
        hooks, meters = self.model.hooks, self.model.meters
        uncount = meters.bookmark() if meters else lambda: None
        while True:
            hooks.refresh(loss_may_use_them=self._passes.is_foreign or self.model.router_loss.is_unknown)
            checked = if_unknown if hooks.see_whole else None  # A hook may compare rows, as a loss may.
            rewind = self._bookmark() if checked or hooks.are_here else lambda: None
            if self.round_loss and checked:
                checked = self._exact_unless_whole(checked)
            try:
                if (result := attempt(checked)) is not None:
                    return result
            except ValueError as fault:
                if not self._learns_from(fault, if_unknown if hooks.see_whole else None):
                    undo()
                    raise
                if self.model.fsdp:
                    self.model.fsdp.reshard()
            undo()
            uncount()
            rewind()
            self._announce(if_unknown)

    def _announce(self, checked: CheckedLoss) -> None:
        if checked.finder.is_exact and self._announces:
            logger.warning("%s %s", checked.finder.exact_because, _EXACT_WAY)
            self._announces = False

    def _exact_unless_whole(self, checked: CheckedLoss) -> CheckedLoss | None:
        """A round that is one micro-batch is what one process has, whatever the loss and the hooks do with it."""
        if not checked.finder.is_exact and self._mesh.dp.size * (self.model.config.num_microbatches or 1) > 1:
            checked.finder.exact_because = "The loss, or a hook, is not known to treat each row alone."
            self._announce(checked)
        return checked if checked.finder.is_exact else None

    def _scored(self, batches: Sequence[Inputs]) -> Sequence[Inputs]:
        return self.round_loss.scored(batches) if self.round_loss else batches

    def _learns_from(self, fault: ValueError, checked: CheckedLoss | None) -> bool:
        """Whether another attempt can do better."""
        match fault:
            case FirstGather():
                self.model.one_process.gathers = True
            case FirstInnerBackward():
                self.model.backbones.are_differentiated = True
            case HookChangesTensors():
                self.model.hooks.change_tensors = True
            case UnknownRouterLoss():
                self.model.router_loss.is_unknown = True
            case NeedsLockstep() if checked and not checked.finder.is_exact:
                checked.finder.exact_because = fault.cause
            case _:
                return False
        return True

    def _survey(self, checked: CheckedLoss, whole_step: Sequence[Inputs], predict: Predictor) -> bool:
        """Batches that come one at a time cannot be taken back. So at the first, all confirm the weights."""
        rewind, term = self._bookmark(), partial(self._term, predict=predict, checked=checked, is_training=True)
        microbatches, _ = self._split(whole_step, checked, keep_whole=False)
        with checked.step(is_split=True):
            self._passes.infer(microbatches, lambda each: term(each)[0], in_lockstep=False)
        rewind()
        self._passes.all_reduce_loss([])
        return checked.is_confirmed(microbatches, predict)

    def _train_exactly(self, batches: Sequence[Inputs], predict: Predictor, seed: int, **options: Any) -> Tensor:
        microbatches, _ = self._split(batches, self._in_training, keep_whole=False)
        self.rounds = 1
        rounds, losses = [[batch] for batch in batches] if self.sums_rounds else [batches], []
        for number, each in enumerate(rounds):
            turn = Turn(number, closes_step=number == len(rounds) - 1) if self.round_loss else None
            options |= {"seed": mix(seed, number) if number else seed, "join": self.round_loss and self.round_loss.join}
            with self.model.accumulator.training(), temporarily(self, "turn", turn):
                loss, _ = exact_loss(self._passes, each, predict, len(microbatches) // len(rounds), **options)
            assert loss is not None
            losses.append(loss)
        return torch.stack(losses).sum()

    def _evaluate_exactly(self, batch: Inputs, predict: Predictor, microbatches: int) -> tuple[Any, list[Any]]:
        self.rounds, model = 1, self.model
        join = self.round_loss.join if self.round_loss else None
        loss, output = exact_loss(self._passes, [batch], predict, microbatches, join=join)
        if tensors_in(output) and self._mesh.dp.size > 1:  # Each data rank owes the predictions for its own rows.
            rows, rank = self._mesh.dp.all_gather_object(rows_of(counted(batch))), self._mesh.dp.rank
            if all(tensor.shape[:1] == (sum(rows),) for tensor in tensors_in(output)):
                return loss, [map_tensors(lambda x: x.split(rows)[rank] if rows[rank] else x[:1], output)]
            rewind, mine = self._bookmark(), MicroBatch(dict(batch), {}, Size(1))
            with model.one_process.shown():
                (output,) = self._passes.infer([mine], lambda each: predict(each.inputs, 1.0)[1], in_lockstep=True)
            rewind()
        return loss, [output]

    def _split(
        self,
        batches: Sequence[Inputs],
        checked: CheckedLoss | None,
        part: PartOfStep | None = None,
        *,
        keep_whole: bool,
        is_training: bool = True,
    ) -> tuple[list[MicroBatch], Size]:
        reduction = checked.finder.reduction if checked else self._reduction
        if known := self.round_loss:
            reduction = known.reduction if is_training else known.in_evaluation or known.reduction
        ranks_meet = self.model.data_ranks_meet or (self.model.router_loss.ranks_meet and not keep_whole)
        with phase("make_microbatches"):
            microbatches, total, self._microbatches, rounds = make_microbatches(
                self.model,
                batches,
                part,
                reduction,
                as_many_on_all=bool(ranks_meet or self.custom_loss or checked),
                keep_whole=keep_whole,
                by_round=self.sums_rounds,
            )
        self.rounds = rounds * (len(part.whole_step) if part else 1)
        if checked and self._microbatches == 1 and part is None:
            microbatches = [replace(each, weight=float(each.size.rows > 0)) for each in microbatches]
        return microbatches, total

    def _term(
        self, microbatch: MicroBatch, predict: Predictor, checked: CheckedLoss | None, *, is_training: bool
    ) -> tuple[Any, Any, Any]:
        """A micro-batch's term of the global loss, to differentiate and to report, and what else `predict` gave."""
        is_void = is_training and self.custom_loss and not (checked or microbatch.size.labels)

        def is_summed(terms: Sequence[Tensor]) -> bool:
            return checked.finder.reduction.over == "nothing" if checked else bool(instances_in(ItemCount, terms))

        has_tokens = microbatch.size.rows > 0
        with self.model.router_loss.across_ranks(has_tokens, has_tokens and not is_void, is_summed) as tied:
            if checked:
                term, output = checked.term(microbatch, predict)
            else:
                inputs = microbatch.for_the_loss(with_one_label(microbatch.inputs) if is_void else None)
                with temporarily(self, "turn", microbatch.turn):
                    term, output = predict(inputs, 1)
                if term is not None:
                    term = known_term(term, *(Size(), 0) if is_void else (microbatch.size, microbatch.weight))
        if term is None:
            return None, None, output
        term = tied(term)
        term = term if microbatch.is_split else term / self._mesh.cp.size  # Each context rank has computed all of it.
        return term, term.detach().float().reshape(()), output


def _backward(term: Tensor) -> None:
    with phase("backward"):
        term.backward()


def _step_of(checked: CheckedLoss | None, is_split: bool) -> AbstractContextManager[None]:
    return checked.step(is_split=is_split) if checked else nullcontext()
