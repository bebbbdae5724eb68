"""The Trainer's `training_step` and gradient clipping, handed to the `Engine`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn

from hf_parallel.engine.dataloader import marked_like
from hf_parallel.engine.loss_weights import watched_count
from hf_parallel.engine.step import Engine
from hf_parallel.integrations.overrides import Stock, override
from hf_parallel.integrations.trainer.dataloaders import has_custom_loss, has_own_step
from hf_parallel.integrations.trl.trainers import adapter_of
from hf_parallel.utils.bookmark import bookmark
from hf_parallel.utils.patching import temporarily
from hf_parallel.utils.rng import mix


@override
def training_step(trainer: Any, stock: Stock, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
    """Collect the batches of a step, and run them together at the last, so that one schedule covers them all.

    A subclass's own step may count on each batch running when it is given, and then it does.
    """
    args, notes, adapter = trainer.args, trainer._parallel_notes, adapter_of(trainer)
    loaded = notes.loaded[notes.place] if notes.place < len(notes.loaded) else inputs
    model.train()  # TRL's trainers run the model when they prepare a batch.
    notes.collected.append(marked_like(loaded, trainer._prepare_inputs(inputs)))
    if isinstance(loaded, list) and notes.place < len(notes.loaded):  # Those were prompts.
        notes.loaded[notes.place] = notes.collected[-1]
    at_once = has_own_step(trainer)
    if not (at_once or trainer.accelerator.sync_gradients):
        return torch.zeros((), device=args.device)
    if callable(train := getattr(trainer.optimizer, "train", None)):
        train()
    if args.torch_empty_cache_steps and trainer.state.global_step % args.torch_empty_cache_steps == 0:
        clear_device_cache()

    def loss_of(microbatch: dict[str, Any], share: float) -> Tensor:
        with as_in_one_process(trainer, microbatch), trainer.compute_loss_context_manager():
            count = watched_count(num_items_in_batch, share)
            return adapter.term_of_step(trainer.compute_loss(model, microbatch, num_items_in_batch=count))

    batches, notes.collected = notes.collected, []
    seed = mix(args.seed, trainer.state.global_step, *[notes.place] * (at_once and notes.place > 0))
    engine, loss_scale = engine_of(trainer), trainer.accelerator.loss_scale
    with adapter.running_passes():
        if notes.in_turn and notes.place < len(notes.loaded) and not engine.sums_rounds:
            loss = notes.in_turn.train(engine, notes.place, batches[0], loss_of, seed, loss_scale)
        else:
            loss = engine.train(batches, loss_of, seed, loss_scale)
    notes.step_was_run = True
    adapter.share_records()
    return loss


@override
def _clip_grad_norm(trainer: Any, stock: Stock, model: nn.Module) -> Tensor:
    return _clip(trainer, trainer.args.max_grad_norm)


@override
def _get_grad_norm(trainer: Any, stock: Stock, model: nn.Module, grad_norm: Any = None) -> Any:
    return _clip(trainer, float("inf")) if grad_norm is None else stock(model, grad_norm)


def engine_of(trainer: Any) -> Engine:
    notes, custom_loss = trainer._parallel_notes, has_custom_loss(trainer)  # The model may be patched at any time.
    if notes.engine is None or notes.engine.model is not trainer._parallel or notes.engine.custom_loss != custom_loss:
        notes.engine = Engine(
            trainer._parallel,
            custom_loss=custom_loss,
            full_precision=trainer.accelerator.is_full_precision and not trainer.args.tf32,
            known=adapter_of(trainer).known_loss,
            bookmark=partial(bookmark, vars(trainer)),
        )
    return notes.engine


@contextmanager
def as_in_one_process(trainer: Any, microbatch: dict[str, Any]) -> Iterator[None]:
    """A loss may scale itself for ranks and for accumulation. The engine does that, so here it sees neither."""
    engine, steps = engine_of(trainer), vars(trainer).setdefault("current_gradient_accumulation_steps", 1)
    if not engine.sums_rounds:  # A router loss is a term for each micro-batch, and TRL takes their mean.
        steps = engine.rounds if trainer._parallel.has_router_loss else 1
    with (
        temporarily(trainer.args, "average_tokens_across_devices", False),
        temporarily(trainer, "current_gradient_accumulation_steps", steps),
        trainer.accelerator.for_microbatch(microbatch),
        adapter_of(trainer).computing_loss(microbatch, engine.turn),
        ExitStack() as stack,
    ):
        if not engine.knows_loss:
            _show_global_batch(
                trainer, stack, rounds=1 if engine.sums_rounds else trainer.args.gradient_accumulation_steps
            )
        if (view := trainer._parallel.one_process).gathers and view.hides_ranks:
            _show_rank_zero(trainer, stack)
        yield


def _show_global_batch(trainer: Any, stack: ExitStack, rounds: int) -> None:
    """The arguments with which one process would take so many `rounds` of it at once."""
    args, parallel = trainer.args, trainer._parallel
    hidden = parallel.mesh.dp.size // parallel.one_process.data_ranks.size
    shown = {
        "per_device_train_batch_size": args.per_device_train_batch_size * rounds * hidden,
        "per_device_eval_batch_size": args.per_device_eval_batch_size * hidden,
        "gradient_accumulation_steps": args.gradient_accumulation_steps // rounds,
    }
    for name, value in shown.items():
        stack.enter_context(temporarily(args, name, value))


def _show_rank_zero(trainer: Any, stack: ExitStack) -> None:
    """To a loss that finds its rows by its rank. Whether it is the one to log stays as it is."""
    args, is_main = trainer.args, trainer.is_world_process_zero()
    state = SimpleNamespace(**vars(args.distributed_state) | {"process_index": 0})
    stack.enter_context(temporarily(args, "distributed_state", state))
    stack.enter_context(temporarily(args, "local_rank", 0))
    stack.enter_context(mock.patch.object(trainer, "is_world_process_zero", lambda: is_main))


def _clip(trainer: Any, max_norm: float) -> Tensor:
    if not trainer._parallel_notes.step_was_run:
        raise ValueError(
            f"{type(trainer).__name__}.training_step does not call super().training_step, so its gradients are not "
            "weighted or reduced. Call it, or override compute_loss instead."
        )
    if in_turn := trainer._parallel_notes.in_turn:
        in_turn.check_complete()
    return trainer.accelerator.clip_grad_norm_(trainer.model.parameters(), max_norm)
