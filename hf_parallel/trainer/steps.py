"""The Trainer's training and evaluation steps, run by a `Stepper`."""

from functools import reduce
from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset
from transformers.trainer_pt_utils import nested_concat
from transformers.trainer_utils import EvalLoopOutput

from hf_parallel import refusals
from hf_parallel.modules import temporarily
from hf_parallel.seeds import mix
from hf_parallel.trainer.loaders import Loaders
from hf_parallel.training.data import agree_on_batches, counted, samples_if_short
from hf_parallel.training.step import Stepper
from hf_parallel.training.weighing import ItemCount, rows_of, shifts_labels


class Steps(Loaders):
    _stepper: Stepper | None = None
    _window: list[Any]  # the batches of the accumulation window so far
    _window_was_run = False
    _predicting: tuple[Tensor | None] | None = None  # while a micro-batch is evaluated, the items of its global batch
    _evaluated_rows = 0

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """Collect the batches of a window, and run them together at the last, so that one schedule covers them all."""
        if self._parallel is None:
            return super().training_step(model, inputs, num_items_in_batch)
        self._window.append(self._prepare_inputs(inputs))
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        model.train()
        if callable(train := getattr(self.optimizer, "train", None)):
            train()
        if self.args.torch_empty_cache_steps and self.state.global_step % self.args.torch_empty_cache_steps == 0:
            clear_device_cache()
        scaler = self.accelerator.scaler

        def loss_of(piece: dict[str, Any], share: float) -> Tensor:
            with self.compute_loss_context_manager():
                return self.compute_loss(model, piece, num_items_in_batch=_watched(num_items_in_batch, share))

        # With this on, compute_loss multiplies by the number of ranks, to undo an average that we do not take.
        with temporarily(self.args, "average_tokens_across_devices", False):
            scale = 1.0 if scaler is None else float(scaler.scale(torch.ones((), device=self.args.device)))
            loss = self._get_stepper().train(self._window, loss_of, mix(self.args.seed, self.state.global_step), scale)
        self._window, self._window_was_run = [], True
        return loss

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None, **kwargs: Any
    ) -> Any:
        stock_step = super().prediction_step
        if self._parallel is None:
            return stock_step(model, inputs, prediction_loss_only, ignore_keys, **kwargs)
        (batch,) = agree_on_batches([self._prepare_inputs(inputs)], self._parallel.mesh)
        count = self._get_num_items_in_batch([batch], self.args.device)

        def predict(piece: dict[str, Any], share: float) -> tuple[Tensor | None, Any]:
            with temporarily(self, "_predicting", (_watched(count, share),)):
                loss, *outputs = stock_step(model, piece, prediction_loss_only, ignore_keys, **kwargs)
            return loss, tuple(outputs)

        self.accelerator.real_rows = None
        with temporarily(self.args, "average_tokens_across_devices", False):
            loss, outputs = self._get_stepper().evaluate(batch, predict)
        self._evaluated_rows += rows_of(counted(batch))
        self.accelerator.real_rows = samples_if_short(batch, self.callback_handler.eval_dataloader)
        logits, labels = (
            None if parts[0] is None else reduce(nested_concat, parts) for parts in zip(*outputs, strict=True)
        )
        return loss, logits, labels

    def evaluation_loop(self, dataloader: DataLoader[Any], *args: Any, **kwargs: Any) -> EvalLoopOutput:
        if self._parallel is None:
            return super().evaluation_loop(dataloader, *args, **kwargs)
        self._check_loader(dataloader)
        self._evaluated_rows = 0
        with temporarily(self.accelerator, "real_rows", None):
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        rows = sum(self._parallel.mesh.data.gather_objects(self._evaluated_rows))
        is_stream = isinstance(dataloader.dataset, IterableDataset)
        return output._replace(num_samples=rows) if rows and is_stream else output

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        self._window, self._window_was_run = [], False
        return super().get_batch_samples(*args, **kwargs)

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Tensor | int | None:
        return self._predicting[0] if self._predicting else super()._get_num_items_in_batch(batch_samples, device)

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        prepared = super()._prepare_for_training(*args, **kwargs)
        if self._parallel is not None:
            optimizer = self.optimizer.optimizer  # inside Accelerate's wrapper
            refusals.check_optimizer(optimizer, self.model.parameters(), self._parallel.config)
        return prepared

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        return super()._clip_grad_norm(model) if self._parallel is None else self._clip(self.args.max_grad_norm)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        if self._parallel is None or grad_norm is not None:
            return super()._get_grad_norm(model, grad_norm)
        return self._clip(float("inf"))

    def _clip(self, max_norm: float) -> Tensor:
        if not self._window_was_run:
            raise ValueError(
                f"{type(self).__name__}.training_step does not call super().training_step, so its gradients are not "
                "weighted or reduced. Call it, or override compute_loss instead."
            )
        return self.accelerator.clip_grad_norm_(self.model.parameters(), max_norm)

    def _get_stepper(self) -> Stepper:
        assert self._parallel is not None
        if self._stepper is None or self._stepper.model is not self._parallel:
            self._stepper = Stepper(
                self._parallel,
                shifts_labels=shifts_labels(self.model),
                custom_loss=self._has_custom_loss(),
                full_precision=not (self.args.bf16 or self.args.fp16 or self.args.tf32)
                and all(layout.dtype.itemsize != 2 for layout in self._parallel.weights.layouts.values()),
            )
        return self._stepper


def _watched(count: Tensor | int | None, share: float) -> Tensor | None:
    if count is None:
        return None
    # At least 1: a global batch with no label has no loss and no gradient, rather than NaN.
    items = torch.as_tensor(count).clamp(min=1)
    return (items if share == 1 else items * share).as_subclass(ItemCount)
