"""Around the Trainer's `train`: which checkpoint it starts from, and that the last one is whole when it ends."""

import logging
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_utils import SaveStrategy

from hf_parallel.checkpoint import atomic, manifest, newest
from hf_parallel.checkpoint.saver import Saver
from hf_parallel.checkpoint.shared_disk import check_shared
from hf_parallel.distributed.mesh import Axis
from hf_parallel.integrations.overrides import Stock, always_override, override
from hf_parallel.integrations.trainer import out_of_memory, records
from hf_parallel.integrations.trainer.restarts import names_of_this_run
from hf_parallel.utils.patching import temporarily

logger = logging.getLogger("hf_parallel")


@always_override
def train(trainer: Any, stock: Stock, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
    run = Path(trainer.args.output_dir)
    if getattr(trainer, "_parallel", None) is None:
        checkpoints = newest.checkpoints_in(run) if resume_from_checkpoint is True else []
        if any(map(manifest.is_checkpoint, checkpoints)):
            resume_from_checkpoint = str(newest.whole_checkpoint(checkpoints, Axis()))
        return stock(resume_from_checkpoint, *args, **kwargs)

    world, saver, notes = trainer._parallel.mesh.world, trainer.accelerator.saver, trainer._parallel_notes
    if world.size > 1 and _all_ranks_use_checkpoints(trainer):
        check_shared(run, world)
    notes.run_names = names_of_this_run(world)
    found = _checkpoint_to_resume(run, resume_from_checkpoint, notes.run_names, world)
    polling = [_Polling(saver)] if trainer._parallel.config.async_save else []
    trainer.callback_handler.callbacks += polling
    try:
        with temporarily(notes, "verified", found):
            output = stock(str(found) if found else resume_from_checkpoint, *args, **kwargs)
        saver.close()  # A subclass's own loop may not have.
        return output
    finally:
        saver.abandon()
        for callback in polling:
            trainer.remove_callback(callback)


@override
def _inner_training_loop(trainer: Any, stock: Stock, *args: Any, **kwargs: Any) -> Any:
    with out_of_memory.advising(trainer, trainer._parallel.module), records.announcing(trainer):
        return stock(*args, **kwargs)


@override
def _finalize_training(trainer: Any, stock: Stock, *args: Any, **kwargs: Any) -> Any:
    trainer.accelerator.saver.close()
    return stock(*args, **kwargs)


class _Polling(TrainerCallback):
    def __init__(self, saver: Saver) -> None:
        self._saver = saver

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self._saver.poll()


def _all_ranks_use_checkpoints(trainer: Any) -> bool:
    args = trainer.args
    first_may_write_alone = args.save_only_model and not (
        args.load_best_model_at_end or trainer._parallel.config.async_save
    )
    return (args.save_strategy != SaveStrategy.NO or args.enable_jit_checkpoint) and not first_may_write_alone


def _checkpoint_to_resume(run: Path, asked_for: Any, run_names: list[str], world: Axis) -> Path | None:
    """Or None, to leave it to the stock Trainer."""
    if not (asked_for or run_names):
        return None
    world.on_first_rank(atomic.recover, run)
    checkpoints = world.broadcast_object(world.on_first_rank(newest.checkpoints_in, run))
    if asked_for is True:
        if not checkpoints:
            raise ValueError(f"No valid checkpoint found in output directory ({run}). Train without resuming.")
        return newest.whole_checkpoint(checkpoints, world)
    own = world.broadcast_object(world.on_first_rank(newest.written_by, run_names, checkpoints))
    found = newest.whole_checkpoint(own, world) if own else None
    if found and world.rank == 0:
        logger.warning("The launcher has restarted this run, which goes on from %s.", found)
    return found
