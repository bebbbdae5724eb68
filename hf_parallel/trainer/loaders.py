"""The Trainer's data: loaders for a data-parallel rank, and counts that take a shared batch once."""

from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.utils.data import DataLoader
from transformers.trainer_pt_utils import LengthGroupedSampler

from hf_parallel.context.collator import SequenceCollator
from hf_parallel.modules import temporarily, without_adapters
from hf_parallel.trainer.base import ParallelBase
from hf_parallel.training.data import agree_on_batches, counted, is_dealt_out


class Loaders(ParallelBase):
    def _get_dataloader(
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Any = None,
        is_training: bool = False,
        **kwargs: Any,
    ) -> DataLoader[Any]:
        arguments = dataset, description, batch_size, sampler_fn, is_training
        if self._parallel is None or not is_training:
            return super()._get_dataloader(*arguments, **kwargs)
        collator, cp = self.data_collator, self._parallel.mesh.cp
        if cp.size > 1 and self._parallel.cuts_in_collator and self._loss_takes_shift_labels():
            collator = SequenceCollator(collator, cp.rank, cp.size)
        with (
            temporarily(self, "data_collator", collator),
            temporarily(self.accelerator, "batches_per_step", self.args.gradient_accumulation_steps),
        ):
            return super()._get_dataloader(*arguments, **kwargs)

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        return self._for_global_batch(super()._get_train_sampler(*args, **kwargs))

    def _get_eval_sampler(self, *args: Any, **kwargs: Any) -> Any:
        return self._for_global_batch(super()._get_eval_sampler(*args, **kwargs))

    def get_total_train_batch_size(self, args: transformers.TrainingArguments) -> int:
        if self._parallel is None:
            return super().get_total_train_batch_size(args)
        return self._train_batch_size * args.gradient_accumulation_steps * self._parallel.mesh.data.size

    def set_initial_training_values(self, args: transformers.TrainingArguments, dataloader: DataLoader[Any]) -> Any:
        self._check_loader(dataloader)
        return super().set_initial_training_values(args, dataloader)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        if self._parallel is not None:
            batches = [batch for _, batch in zip(range(num_batches), epoch_iterator, strict=False)]
            epoch_iterator = iter(agree_on_batches(batches, self._parallel.mesh))
        return super().get_batch_samples(epoch_iterator, num_batches, device)

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Tensor | int | None:
        if self._parallel is None:
            return super()._get_num_items_in_batch(batch_samples, device)
        with temporarily(self.args, "average_tokens_across_devices", True):
            return super()._get_num_items_in_batch([counted(batch) for batch in batch_samples], device)

    def _track_num_input_tokens(self, inputs: Any) -> None:
        super()._track_num_input_tokens(inputs if self._parallel is None else counted(inputs))

    def floating_point_ops(self, inputs: Any) -> Any:
        if self._parallel is None:
            return super().floating_point_ops(inputs)
        tokens = counted(inputs).get(getattr(self.model, "main_input_name", "input_ids"))
        # The Trainer adds this up over all ranks.
        return (
            0
            if tokens is None
            else 6 * tokens.numel() * self._parallel.matrix_parameters / self._parallel.mesh.replica.size
        )

    def _has_custom_loss(self) -> bool:
        model = without_adapters(self.model)
        return (
            getattr(self.compute_loss, "__func__", None) is not transformers.Trainer.compute_loss
            or self.compute_loss_func is not None
            or not type(model).__module__.startswith("transformers.models.")
            or "_loss_function" in vars(model)
            or (self._parallel is not None and self._parallel.forward_was_replaced)
        )

    def _loss_takes_shift_labels(self) -> bool:
        """Whether the loss is known to be right on a cut sequence. Any other gets whole sequences."""
        is_causal_lm = self._loss_shifts_labels and self.model_accepts_loss_kwargs
        own_step = type(self).training_step.__module__.startswith("hf_parallel.")
        return is_causal_lm and own_step and self.label_smoother is None and not self._has_custom_loss()

    def _for_global_batch(self, sampler: Any) -> Any:
        if self._parallel is not None and isinstance(sampler, LengthGroupedSampler):
            sampler.batch_size *= self._parallel.mesh.data.size
        return sampler

    def _check_loader(self, loader: object) -> None:
        if self._parallel is not None and self._parallel.mesh.world.size > 1 and not is_dealt_out(loader):
            raise ValueError(
                "This DataLoader does not know which ranks share a batch. Return self.accelerator.prepare(loader)."
            )
