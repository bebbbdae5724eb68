"""`save_model`, and checkpoints that appear whole or not at all."""

import random
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers.trainer import OPTIMIZER_NAME, SCALER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, sort_checkpoints

from hf_parallel.modules import temporarily
from hf_parallel.trainer.steps import Steps
from hf_parallel.weights import checkpoint, folders
from hf_parallel.weights.export import export
from hf_parallel.weights.sharded import ShardedWeights

RANDOM_STATE_NAME = "random_state.pt"
# Without this file the stock Trainer would resume with a fresh optimizer, and say nothing. With it, it stops.
_NOT_FOR_THE_STOCK_TRAINER = {"state": {}, "param_groups": [], "note": "Resume with hf_parallel.Trainer."}


class Saving(Steps):
    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        stock_save = super()._save
        if self._parallel is None:
            return stock_save(output_dir, state_dict)
        weights = self._parallel.weights
        if not weights.is_spread:  # Then the model may have been changed freely, as by merging its adapters.
            weights = ShardedWeights.of(self.model, weights.mesh)
        elif self.model is not weights.model:
            raise ValueError("trainer.model was replaced after it was sharded. Save first, and change the saved model.")
        export(
            weights,
            Path(output_dir or self.args.output_dir),
            lambda folder, tensors: stock_save(str(folder), tensors),
            writes=self.args.should_save,
        )

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        """The stock method writes into a staging folder, which then gets its name in one step."""
        if self._parallel is None:
            return super()._save_checkpoint(model, trial)
        world, run = self._parallel.mesh.world, Path(self._get_output_dir(trial))
        name, staging = f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}", run / folders.STAGING
        best = self.state.best_model_checkpoint
        with world.failing_together():
            if world.rank == 0:
                shutil.rmtree(staging, ignore_errors=True)
        try:
            with (
                temporarily(self, "_get_output_dir", lambda trial: str(staging)),
                temporarily(self.args, "push_to_hub", False),
            ):
                super()._save_checkpoint(model, trial)
            self.state.best_model_checkpoint = (
                str(run / name) if self.state.best_global_step == self.state.global_step else best
            )
            with world.failing_together():
                if world.rank == 0:
                    self.state.save_to_json(str(staging / name / TRAINER_STATE_NAME))
                    batch = self.get_total_train_batch_size(self.args)
                    checkpoint.write_manifest(self._parallel.weights, staging / name, global_batch_size=batch)
                    folders.move_folder(staging / name, run / name)
                    self._remove_old_checkpoints(run, run / name)
        finally:
            if world.rank == 0:
                shutil.rmtree(staging, ignore_errors=True)
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(run / name))

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self._parallel is None:
            return super()._save_optimizer_and_scheduler(output_dir)
        checkpoint.save_state(self._parallel.weights, self.optimizer.optimizer, Path(output_dir))
        self._write(output_dir, SCHEDULER_NAME, self.lr_scheduler.state_dict())
        self._write(output_dir, OPTIMIZER_NAME, _NOT_FOR_THE_STOCK_TRAINER)

    def _save_scaler(self, output_dir: str) -> None:
        if self._parallel is None:
            return super()._save_scaler(output_dir)
        if self.accelerator.scaler is not None:
            self._write(output_dir, SCALER_NAME, self.accelerator.scaler.state_dict())

    def _save_rng_state(self, output_dir: str) -> None:
        """One state for each data rank. Only data loading needs it: dropout is seeded by the step."""
        if self._parallel is None:
            return super()._save_rng_state(output_dir)
        kind, keys, *rest = np.random.get_state()
        state = {
            "python": random.getstate(),
            "numpy": (kind, np.asarray(keys).tolist(), *rest),
            "torch": torch.get_rng_state(),
        }
        self._write(output_dir, RANDOM_STATE_NAME, self._parallel.mesh.data.gather_objects(state))

    def _write(self, folder: str, name: str, value: object) -> None:
        assert self._parallel is not None
        with self._parallel.mesh.world.failing_together():
            if self._parallel.mesh.world.rank == 0:
                checkpoint.write_plain(value, Path(folder, name))

    def _remove_old_checkpoints(self, run: Path, newest: Path) -> None:
        kept = {newest, Path(self.state.best_model_checkpoint or newest)}
        others = [Path(folder) for folder in sort_checkpoints(str(run), use_mtime=True) if Path(folder) not in kept]
        if (self.args.save_total_limit or 0) > 0:
            for folder in others[: max(len(others) + len(kept) - self.args.save_total_limit, 0)]:
                folders.remove_folder(folder)
