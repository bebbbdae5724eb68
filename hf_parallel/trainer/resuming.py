"""Resuming from our checkpoints, on any layout or none, and from the stock Trainer's."""

import json
import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME

from hf_parallel.mesh import Mesh
from hf_parallel.trainer.saving import RANDOM_STATE_NAME, Saving
from hf_parallel.weights import folders, stock_checkpoint
from hf_parallel.weights.checkpoint import MANIFEST, Checkpoint, is_checkpoint, read_plain
from hf_parallel.weights.sharded import ShardedWeights


class Resuming(Saving):
    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if self._parallel is not None and resume_from_checkpoint:
            with self._parallel.mesh.world.failing_together():
                if self._parallel.mesh.world.rank == 0:
                    folders.recover(Path(self.args.output_dir))
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        folder = Path(resume_from_checkpoint)
        if self._is_stock(folder):
            return super()._load_from_checkpoint(resume_from_checkpoint, model)
        if is_checkpoint(folder) and not self.args.ignore_data_skip:
            saved = Checkpoint(folder, self._weights()).facts["global_batch_size"]
            if saved != (batch := self.get_total_train_batch_size(self.args)):
                raise ValueError(
                    f"{folder / MANIFEST} was saved with a global batch of {saved}, and this run has {batch}, so it "
                    "would repeat or skip data. Make the batch size or accumulation match, or set ignore_data_skip."
                )
        self._load_weights(folder)

    def _load_best_model(self) -> None:
        if self._is_stock(folder := Path(self.state.best_model_checkpoint)):
            return super()._load_best_model()
        self._load_weights(folder)
        # The Trainer may go on to delete checkpoints, which the other ranks must have read.
        self.accelerator.wait_for_everyone()

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or self._is_stock(folder := Path(checkpoint)):
            return super()._load_optimizer_and_scheduler(checkpoint)
        weights, optimizer = self._weights(), self.optimizer.optimizer
        if not any((folder / name).exists() for name in (OPTIMIZER_NAME, SCHEDULER_NAME)):
            return  # It was saved with `save_only_model`. Like the stock Trainer, start these afresh.
        with weights.mesh.world.failing_together():
            if is_checkpoint(folder):
                Checkpoint(folder, weights).load_optimizer(optimizer)
            else:
                stock_checkpoint.load_optimizer(weights, optimizer, folder / OPTIMIZER_NAME)
            self.lr_scheduler.load_state_dict(read_plain(folder / SCHEDULER_NAME))

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if checkpoint is None or not Path(checkpoint, RANDOM_STATE_NAME).exists():
            return super()._load_rng_state(checkpoint)
        states = read_plain(Path(checkpoint, RANDOM_STATE_NAME))
        state = states[self.accelerator.process_index % len(states)]
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])

    def _load_weights(self, folder: Path) -> None:
        weights = self._weights()
        with weights.mesh.world.failing_together():
            if not folder.is_dir():
                raise ValueError(f"There is no checkpoint at {folder}.")
            if (state := folder / TRAINER_STATE_NAME).exists():
                try:
                    json.loads(state.read_bytes())
                except ValueError as error:
                    raise ValueError(f"{state} is cut short or damaged: {error}") from None
            ours = Checkpoint(folder, weights) if is_checkpoint(folder) else None
        with weights.mesh.world.failing_together():
            if ours and ours.has_state:
                ours.load_weights()
                stock_checkpoint.load_frozen_weights(weights, folder)
            else:
                stock_checkpoint.load_weights(weights, folder)

    def _is_stock(self, folder: Path) -> bool:
        return self._parallel is None and not is_checkpoint(folder)

    def _weights(self) -> ShardedWeights:
        if self._parallel is not None:
            return self._parallel.weights
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:
            raise ValueError("A checkpoint of hf_parallel cannot resume under fsdp or deepspeed. Use dp_shard_size.")
        return ShardedWeights.of(self.model, Mesh.alone(self.args.device))
