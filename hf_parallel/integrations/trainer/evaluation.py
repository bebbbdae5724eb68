"""Evaluation and prediction: each sample once, in order, and the loss of each global batch."""

import sys
from contextlib import nullcontext
from functools import partial, reduce
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset
from transformers.trainer_pt_utils import nested_concat
from transformers.trainer_utils import EvalLoopOutput

from hf_parallel.engine.dataloader import (
    agree_on_batches,
    counted,
    keeping_samples,
    marked_like,
    samples_if_short,
    with_samples,
)
from hf_parallel.engine.loss_weights import rows_of, watched_count
from hf_parallel.integrations.overrides import Stock, is_overridden, override
from hf_parallel.integrations.trainer.dataloaders import check_loader, has_custom_loss
from hf_parallel.integrations.trainer.records import counting_global_batches
from hf_parallel.integrations.trainer.training_step import as_in_one_process, engine_of
from hf_parallel.integrations.trl.trainers import adapter_of
from hf_parallel.utils.patching import temporarily
from hf_parallel.weights.as_whole import as_shards


@override
def evaluate(trainer: Any, stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """sentence-transformers would give each rank other texts for its evaluator, though ranks share one model."""
    theirs: Any = sys.modules.get("sentence_transformers.base.trainer")
    with counting_global_batches(trainer):
        if not (trainer._parallel.weights.is_spread and hasattr(theirs, "distributed_evaluation")):
            return stock(*args, **kwargs)
        with temporarily(theirs, "distributed_evaluation", lambda *_, **__: nullcontext(True)):
            return stock(*args, **kwargs)


@override
@as_shards()
def evaluation_loop(trainer: Any, stock: Stock, dataloader: DataLoader, *args: Any, **kwargs: Any) -> EvalLoopOutput:
    check_loader(trainer, dataloader)
    trainer._parallel.mesh.check_all_call("evaluate or predict")
    notes, accelerator = trainer._parallel_notes, trainer.accelerator
    notes.evaluated_rows = 0
    # Ours goes around a subclass's step, which may never call the stock one.
    step: Stock = partial(_predict, trainer, trainer.prediction_step, _has_own_step(trainer))
    if trainer.gather_function == accelerator.gather:
        step, trainer.gather_function = partial(_marking_the_loss, step), partial(_gather_as_seq2seq, accelerator)
    with (
        temporarily(accelerator, "real_rows", None),
        temporarily(trainer, "prediction_step", step),
        keeping_samples(dataloader, wanted=has_custom_loss(trainer)),
        adapter_of(trainer).running_passes(),
    ):
        output = stock(dataloader, *args, **kwargs)
    adapter_of(trainer).share_records()
    rows = sum(trainer._parallel.mesh.dp.all_gather_object(notes.evaluated_rows))
    is_stream = isinstance(dataloader.dataset, IterableDataset)
    return output._replace(num_samples=rows) if rows and is_stream else output


@override
def prediction_step(trainer: Any, stock: Stock, *args: Any, **kwargs: Any) -> Any:
    if trainer._parallel_notes.predicting:
        return stock(*args, **kwargs)
    return _predict(trainer, stock, _generates(trainer), *args, **kwargs)


def _predict(
    trainer: Any,
    step: Stock,
    is_own_step: bool,
    model: nn.Module,
    inputs: Any,
    prediction_loss_only: bool,
    ignore_keys: Any = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """`prediction_step`, in micro-batches: the loss, the logits and the labels."""
    notes, device = trainer._parallel_notes, trainer.args.device
    inputs = with_samples(inputs, trainer.callback_handler.eval_dataloader)
    (batch,) = agree_on_batches([marked_like(inputs, trainer._prepare_inputs(inputs))], trainer._parallel.mesh)
    count = trainer._get_num_items_in_batch([batch], device)

    def predict(microbatch: dict[str, Any], share: float) -> tuple[Tensor | None, Any]:
        with temporarily(notes, "predicting", (watched_count(count, share),)), as_in_one_process(trainer, microbatch):
            loss, *outputs = step(model, microbatch, prediction_loss_only, ignore_keys=ignore_keys, **kwargs)
        return loss if loss is None or isinstance(loss, Tensor) else torch.tensor(loss, device=device), tuple(outputs)

    loss, outputs = engine_of(trainer).evaluate(batch, predict, in_lockstep=is_own_step and not prediction_loss_only)
    notes.evaluated_rows += rows_of(counted(batch))
    trainer.accelerator.real_rows = samples_if_short(
        inputs if isinstance(inputs, list) else batch, trainer.callback_handler.eval_dataloader
    )
    return loss, *(None if parts[0] is None else reduce(nested_concat, parts) for parts in zip(*outputs, strict=True))


class _Loss(Tensor):
    """Keeps its type when the Trainer repeats it for each row of a full batch."""


def _marking_the_loss(step: Stock, *args: Any, **kwargs: Any) -> Any:
    loss, *outputs = step(*args, **kwargs)
    return None if loss is None else loss.as_subclass(_Loss), *outputs


def _gather_as_seq2seq(accelerator: Any, values: Any) -> Any:
    """`Seq2SeqTrainer` gives the loss of a short batch the weight of a full one. Dummies must still be left out."""
    if isinstance(values, _Loss):
        return accelerator.gather(values.as_subclass(Tensor))
    return accelerator.gather_for_metrics(values)


def _has_own_step(trainer: Any) -> bool:
    """Such a step may generate, or call the model twice."""
    return _generates(trainer) or is_overridden(trainer, "prediction_step", but_for=(transformers.Seq2SeqTrainer,))


def _generates(trainer: Any) -> bool:
    return getattr(trainer.args, "predict_with_generate", False)
