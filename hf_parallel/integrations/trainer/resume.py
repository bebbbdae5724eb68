"""Resuming from our checkpoints, on any layout or none, and from the stock Trainer's."""

from pathlib import Path
from typing import Any

from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from hf_parallel.checkpoint import hf_import, newest
from hf_parallel.checkpoint.manifest import MANIFEST, is_checkpoint
from hf_parallel.checkpoint.rng_state import RANDOM_STATE_NAME, load_random_state
from hf_parallel.checkpoint.sharded_state import Checkpoint, read_plain
from hf_parallel.distributed.mesh import Mesh
from hf_parallel.integrations.overrides import Stock, always_override
from hf_parallel.weights.sharded import ShardedWeights


@always_override
def _load_from_checkpoint(trainer: Any, stock: Stock, resume_from_checkpoint: str, model: Any = None) -> None:
    folder = Path(resume_from_checkpoint)
    if _is_stock(trainer, folder):
        return stock(resume_from_checkpoint, model)
    if getattr(trainer, "_parallel", None) is None or folder != trainer._parallel_notes.run.start:
        newest.verify(folder, _weights(trainer).mesh.world)
    if is_checkpoint(folder) and not trainer.args.ignore_data_skip:
        saved = Checkpoint(folder, _weights(trainer)).facts["global_batch_size"]
        if saved != (batch := trainer.get_total_train_batch_size(trainer.args)):
            raise ValueError(
                f"{folder / MANIFEST} was saved with a global batch of {saved}, and this run has {batch}, so it "
                "would repeat or skip data. Make the batch size or accumulation match, or set ignore_data_skip."
            )
    _load_weights(trainer, folder)


@always_override
def _load_best_model(trainer: Any, stock: Stock) -> None:
    if _is_stock(trainer, folder := Path(trainer.state.best_model_checkpoint)):
        return stock()
    newest.verify(folder, _weights(trainer).mesh.world)
    _load_weights(trainer, folder)
    # The Trainer may go on to delete checkpoints, which the other ranks must have read.
    trainer.accelerator.wait_for_everyone()


@always_override
def _load_optimizer_and_scheduler(trainer: Any, stock: Stock, checkpoint: str | None) -> None:
    if checkpoint is None or _is_stock(trainer, folder := Path(checkpoint)):
        return stock(checkpoint)
    weights, optimizer = _weights(trainer), trainer.optimizer.optimizer
    if not any((folder / name).exists() for name in (OPTIMIZER_NAME, SCHEDULER_NAME)):
        return  # It was saved with `save_only_model`. Like the stock Trainer, start these afresh.
    with weights.mesh.world.failing_together():
        if is_checkpoint(folder):
            Checkpoint(folder, weights).load_optimizers([optimizer])
        else:
            hf_import.load_optimizer(weights, optimizer, folder / OPTIMIZER_NAME)
        trainer.lr_scheduler.load_state_dict(read_plain(folder / SCHEDULER_NAME))


@always_override
def _load_rng_state(trainer: Any, stock: Stock, checkpoint: str | None) -> None:
    if checkpoint is None or not Path(checkpoint, RANDOM_STATE_NAME).exists():
        return stock(checkpoint)
    load_random_state(Path(checkpoint), trainer.accelerator.process_index, trainer.args.device)


def _load_weights(trainer: Any, folder: Path) -> None:
    weights = _weights(trainer)
    with weights.mesh.world.failing_together():
        ours = Checkpoint(folder, weights) if is_checkpoint(folder) else None
    with weights.mesh.world.failing_together():
        if ours and ours.has_state:
            ours.load_weights()
            hf_import.load_frozen_weights(weights, folder)
        else:
            hf_import.load_weights(weights, folder)


def _is_stock(trainer: Any, folder: Path) -> bool:
    return getattr(trainer, "_parallel", None) is None and not is_checkpoint(folder)


def _weights(trainer: Any) -> ShardedWeights:
    if getattr(trainer, "_parallel", None) is not None:
        return trainer._parallel.weights
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        raise ValueError("A checkpoint of hf_parallel cannot resume under fsdp or deepspeed. Use dp_shard_size.")
    return ShardedWeights.of(trainer.model, Mesh.alone(trainer.args.device))
