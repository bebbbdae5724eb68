"""The Trainer's data: loaders for a data-parallel rank, and counts that take a shared batch once."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from itertools import islice
from typing import Any

import torch
import transformers
from torch.utils.data import DataLoader
from transformers.trainer_pt_utils import BatchRebalanceSampler, LengthGroupedSampler

from hf_parallel.engine.dataloader import agree_on_batches, counted, is_sharded_loader, keeping_samples, with_samples
from hf_parallel.engine.in_turn import BatchesInTurn
from hf_parallel.integrations.overrides import Stock, is_overridden, override
from hf_parallel.integrations.trl.trainers import adapter_of
from hf_parallel.utils.patching import temporarily
from hf_parallel.utils.profiling import phase


@override
def _get_dataloader(trainer: Any, stock: Stock, *args: Any, **kwargs: Any) -> DataLoader[Any]:
    given = inspect.signature(transformers.Trainer._get_dataloader).bind(trainer, *args, **kwargs).arguments
    if not given.get("is_training"):
        return stock(*args, **kwargs)
    is_altered = is_overridden(trainer, "training_step") or trainer.label_smoother or has_custom_loss(trainer)
    stock_loss = trainer.model_accepts_loss_kwargs and not is_altered
    collator = trainer._parallel.splitting_collator(trainer.data_collator, stock_loss=stock_loss)
    with (
        temporarily(trainer, "data_collator", collator),
        temporarily(trainer.accelerator, "batches_per_step", trainer.args.gradient_accumulation_steps),
    ):
        return stock(*args, **kwargs)


@override
def _get_train_sampler(trainer: Any, stock: Stock, *args: Any, **kwargs: Any) -> Any:
    return _for_global_batch(trainer, stock(*args, **kwargs))


@override
def _get_eval_sampler(trainer: Any, stock: Stock, *args: Any, **kwargs: Any) -> Any:
    return _for_global_batch(trainer, stock(*args, **kwargs))


@override
def get_total_train_batch_size(trainer: Any, stock: Stock, args: Any) -> int:
    return args.train_batch_size * args.gradient_accumulation_steps * trainer._parallel.mesh.dp.size


@override
def set_initial_training_values(trainer: Any, stock: Stock, args: Any, dataloader: DataLoader[Any]) -> Any:
    check_loader(trainer, dataloader)
    return stock(args, dataloader)


@override
def get_batch_samples(trainer: Any, stock: Stock, epoch_iterator: Any, num_batches: int, device: torch.device) -> Any:
    loader, meters = trainer.callback_handler.train_dataloader, trainer._parallel.meters
    timed = meters.own_work.on_host() if meters else nullcontext()
    with phase("load_batches"), keeping_samples(loader, wanted=has_custom_loss(trainer)), timed:
        batches = [with_samples(batch, loader) for batch in islice(epoch_iterator, num_batches)]
    notes, batches = trainer._parallel_notes, agree_on_batches(batches, trainer._parallel.mesh)
    notes.loaded, notes.place, notes.collected, notes.step_was_run = batches, 0, [], False
    in_turn = len(batches) > 1 and has_own_step(trainer) and isinstance(batches[0], Mapping)
    notes.in_turn = BatchesInTurn(batches) if in_turn else None
    return stock(iter(batches), num_batches, device)


@override
def _get_num_items_in_batch(trainer: Any, stock: Stock, batch_samples: list[Any], device: torch.device) -> Any:
    if predicting := trainer._parallel_notes.predicting:
        return predicting[0]
    with temporarily(trainer.args, "average_tokens_across_devices", True):
        return stock([counted(batch) for batch in batch_samples], device)


@override
def _track_num_input_tokens(trainer: Any, stock: Stock, inputs: Any) -> None:
    """The Trainer calls this once after each batch."""
    stock(counted(inputs))
    trainer._parallel_notes.place += 1


@override
def floating_point_ops(trainer: Any, stock: Stock, inputs: Any) -> float:
    """This rank's share: the Trainer adds it up over all ranks."""
    tokens, model = counted(inputs).get(getattr(trainer.model, "main_input_name", "input_ids")), trainer._parallel
    return 0 if tokens is None else 6 * tokens.numel() * model.matrix_parameters / model.mesh.model_parallel.size


def has_custom_loss(trainer: Any) -> bool:
    has_function = is_overridden(trainer, "compute_loss") or trainer.compute_loss_func is not None
    return has_function or trainer._parallel.has_own_loss


def has_own_step(trainer: Any) -> bool:
    return is_overridden(trainer, "training_step", but_for=adapter_of(trainer).classes)


def check_loader(trainer: Any, loader: object) -> None:
    if trainer._parallel.mesh.world.size > 1 and not is_sharded_loader(loader):
        raise ValueError(
            "This DataLoader does not know which ranks share a batch. Return self.accelerator.prepare(loader)."
        )


def _for_global_batch(trainer: Any, sampler: Any) -> Any:
    """Every rank lists all batches, and its loader then takes its own."""
    args, ranks = trainer.args, trainer._parallel.mesh.dp.size
    if isinstance(sampler, LengthGroupedSampler):
        sampler.batch_size *= ranks
    elif type(sampler) is BatchRebalanceSampler:
        groups = args.gradient_accumulation_steps * ranks
        rows = args.train_batch_size * groups
        return _Rebalanced(sampler.lengths, rows, 1, groups, sampler.shuffle, sampler.seed, 0, sampler.drop_last)
    return sampler


class _Rebalanced(BatchRebalanceSampler):
    """Where the last step has fewer samples than groups, the stock sampler fills them by repeating some."""

    def __iter__(self) -> Iterator[list[int]]:
        seen: set[int] = set()
        for batch in super().__iter__():
            if seen.isdisjoint(batch):
                seen.update(batch)
                yield batch

    def __len__(self) -> int:
        return super().__len__() - (max(self.grad_accum - self.remainder, 0) if self.has_tail else 0)
