"""Around the Trainer's `train`: which checkpoint it starts from, and that the last one is whole when it ends."""

import logging
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_utils import SaveStrategy

from hf_parallel.checkpoint import atomic, manifest, newest
from hf_parallel.checkpoint.sharded_state import bytes_to_save
from hf_parallel.checkpoint.shared_disk import why_not_shared
from hf_parallel.distributed.attempts import restart_count
from hf_parallel.distributed.mesh import Axis
from hf_parallel.integrations.overrides import Run, Stock, always_override, override
from hf_parallel.integrations.trainer import out_of_memory, records
from hf_parallel.integrations.trainer.restarts import names_of_this_run
from hf_parallel.utils.patching import temporarily

logger = logging.getLogger("hf_parallel")


@always_override
def train(trainer: Any, stock: Stock, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
    folder = Path(trainer.args.output_dir)
    if getattr(trainer, "_parallel", None) is None:
        checkpoints = newest.checkpoints_in(folder) if resume_from_checkpoint is True else []
        if any(map(manifest.is_checkpoint, checkpoints)):
            resume_from_checkpoint = str(newest.whole_checkpoint(checkpoints, Axis()))
        return stock(resume_from_checkpoint, *args, **kwargs)

    world, saver = trainer._parallel.mesh.world, trainer.accelerator.saver
    can_restart = _check_disk(trainer, folder)
    names = names_of_this_run(trainer, world)
    run = _find_start(folder, resume_from_checkpoint, names if can_restart else [], world)
    own_callbacks = [_BetweenSaves(trainer)] if trainer._parallel.config.async_save else []
    trainer.callback_handler.callbacks += own_callbacks
    try:
        with temporarily(trainer._parallel_notes, "run", run):
            output = stock(str(run.start) if run.start else resume_from_checkpoint, *args, **kwargs)
        saver.close()  # A subclass's own loop may not have.
        return output
    except BaseException as error:
        saver.close_after(error)
        raise
    finally:
        for callback in own_callbacks:
            trainer.remove_callback(callback)


@override
def _init_training_state(
    trainer: Any,
    stock: Stock,
    max_steps: int,
    num_update_steps_per_epoch: int,
    num_train_epochs: int,
    *args: Any,
    **kwargs: Any,
) -> tuple[int, int]:
    """The stock loop looks for the end only after a step, so it would take one more from its last checkpoint."""
    done, run = (
        stock(max_steps, num_update_steps_per_epoch, num_train_epochs, *args, **kwargs),
        trainer._parallel_notes.run,
    )
    if not run.had_ended:
        return done
    trainer._load_rng_state(str(run.start))
    return num_train_epochs, 0


@override
def _inner_training_loop(trainer: Any, stock: Stock, *args: Any, **kwargs: Any) -> Any:
    with out_of_memory.advising(trainer, trainer._parallel.module), records.announcing(trainer):
        return stock(*args, **kwargs)


@override
def _finalize_training(trainer: Any, stock: Stock, *args: Any, **kwargs: Any) -> Any:
    trainer.accelerator.saver.close()
    return stock(*args, **kwargs)


class _BetweenSaves(TrainerCallback):
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._will_reserve = trainer, _saves_checkpoints(trainer.args)

    def on_step_end(self, args: Any, *_: Any, **kwargs: Any) -> None:
        saver, weights = self._trainer.accelerator.saver, self._trainer._parallel.weights
        if self._will_reserve and not saver.is_writing:  # Only now does the optimizer have its state.
            optimizers = [] if args.save_only_model else [self._trainer.optimizer.optimizer]
            saver.reserve(bytes_to_save(weights, optimizers), weights.mesh)
        self._will_reserve = False
        saver.poll()


def _saves_checkpoints(args: Any) -> bool:
    return args.save_strategy != SaveStrategy.NO or args.enable_jit_checkpoint


def _check_disk(trainer: Any, folder: Path) -> bool:
    """Returns whether all ranks could resume from what this run saves."""
    args, parallel, world = trainer.args, trainer._parallel, trainer._parallel.mesh.world
    if world.size == 1 or not (_saves_checkpoints(args) and (reason := why_not_shared(folder, world))):
        return True
    if args.save_only_model:
        is_spread = parallel.config.async_save and parallel.weights.is_spread
    else:
        is_spread = parallel.config.shard_optimizer or parallel.weights.is_spread
    if is_spread or args.load_best_model_at_end:
        raise ValueError(
            f"{reason} All ranks must save to one file system, as each has a part in a checkpoint. Put output_dir on a "
            "shared disk, or save no checkpoints."
        )
    if world.rank == 0:
        logger.warning("%s Checkpoints will be on rank 0's disk alone, and must be copied to resume.", reason)
    return False


def _find_start(folder: Path, asked_for: Any, names: list[str], world: Axis) -> Run:
    """With no start, that is left to the stock Trainer."""
    if not (asked_for or names):
        return Run()
    world.on_first_rank(atomic.recover, folder)
    checkpoints = world.broadcast_object(world.on_first_rank(newest.checkpoints_in, folder))
    if asked_for is not True:
        checkpoints = world.broadcast_object(world.on_first_rank(newest.written_by, names, checkpoints))
    elif not checkpoints:
        raise ValueError(f"No valid checkpoint found in output directory ({folder}). Train without resuming.")
    if not checkpoints:
        if restart_count() and world.rank == 0:
            logger.warning("The launcher has restarted this run, and %s has no checkpoint of it to go on from.", folder)
        return Run(names)
    start = newest.whole_checkpoint(checkpoints, world)
    if asked_for is not True and world.rank == 0:
        logger.warning("The launcher has restarted this run, which goes on from %s.", start)
    had_ended = world.broadcast_object(world.on_first_rank(newest.is_last_of, names, start))
    return Run(names, start, damaged=checkpoints[: checkpoints.index(start)], had_ended=had_ended)
