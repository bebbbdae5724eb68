"""The Trainer's `save_model` and checkpoints, and their rotation."""

from copy import copy
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from transformers.trainer import OPTIMIZER_NAME, SCALER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, sort_checkpoints

from hf_parallel.checkpoint import atomic, sharded_state
from hf_parallel.checkpoint.hf_export import export
from hf_parallel.checkpoint.manifest import STATE
from hf_parallel.checkpoint.rng_state import RANDOM_STATE_NAME, random_state
from hf_parallel.checkpoint.writes import LaterWrites, Writes
from hf_parallel.distributed.mesh import Mesh
from hf_parallel.integrations.overrides import Stock, always_override, is_overridden, override
from hf_parallel.integrations.trainer.arguments import as_stock
from hf_parallel.utils.patching import temporarily
from hf_parallel.weights.sharded import ShardedWeights

# Without this file the stock Trainer would resume with a fresh optimizer, and say nothing. With it, it stops.
_NOT_FOR_THE_STOCK_TRAINER = {"state": {}, "param_groups": [], "note": "Resume with hf_parallel.Trainer."}
_SAVE_ON_ALL = "So must `_save`. `trainer.save_model(folder)` gathers the weights itself, and only one rank writes."


@always_override
def _save(trainer: Any, stock: Stock, output_dir: str | None = None, state_dict: Any = None) -> None:
    def write(folder: str | Path | None, tensors: Any) -> None:
        with temporarily(trainer, "args", as_stock(trainer.args)):
            stock(folder and str(folder), tensors)

    if getattr(trainer, "_parallel", None) is None:
        return write(output_dir, state_dict)
    weights, folder = trainer._parallel.weights, Path(output_dir or trainer.args.output_dir)
    trainer.accelerator.saver.wait_alone()
    # A subclass may save on one rank alone, read the files as soon as this returns, or leave out the state.
    is_stock = not _is_customized(trainer, "save_model", "_save", "_save_optimizer_and_scheduler")
    writes = trainer.accelerator.saver.writes if is_stock else None
    if writes and trainer.model is weights.model:
        later = writes if isinstance(writes, LaterWrites) else None
        export(weights, folder, write, is_writer=trainer.args.should_save, later=later)
    elif not weights.is_spread:
        # Then the model may have been changed freely, as by merging its adapters; and the main process may save alone.
        with weights.mesh.world.following_the_first(f"saved {folder}"):
            if trainer.args.should_save:
                export(ShardedWeights.of(trainer.model, Mesh.alone(weights.mesh.device)), folder, write, is_writer=True)
    elif trainer.model is not weights.model:
        raise ValueError("trainer.model was replaced after it was sharded. Save first, and change the saved model.")
    else:
        weights.mesh.check_all_call("save_model", remedy=_SAVE_ON_ALL)
        export(weights, folder, write, is_writer=trainer.args.should_save)


@override
def _save_checkpoint(trainer: Any, stock: Stock, model: nn.Module, trial: Any) -> None:
    """The stock method writes into a staging folder, which then gets its name in one step."""
    parallel, saver, state = trainer._parallel, trainer.accelerator.saver, trainer.state
    folder = Path(trainer._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")
    best = str(folder) if state.best_global_step == state.global_step else state.best_model_checkpoint
    damaged, limit = trainer._parallel_notes.run.damaged, trainer.args.save_total_limit
    if folder in damaged:
        damaged.remove(folder)
    with (
        saver.saving(
            folder,
            parallel.mesh,
            _facts(trainer),
            background_timeout=parallel.timeout if parallel.config.async_save else None,
            tidy_up=partial(_remove_old_checkpoints, folder, best, [*damaged], limit),
            then=partial(_push, trainer, copy(state), folder),
        ) as staged,
        temporarily(trainer, "_get_output_dir", lambda trial: str(staged.parent)),
        temporarily(trainer.args, "push_to_hub", False),
    ):
        stock(model, trial)
        state.best_model_checkpoint = best
        parallel.mesh.world.on_first_rank(state.save_to_json, str(staged / TRAINER_STATE_NAME))
        if trainer.args.save_only_model and isinstance(later := saver.writes, LaterWrites) and later.from_state:
            sharded_state.save_state(parallel.weights, [], staged, later)
            later.from_state.append(lambda world: world.on_first_rank(atomic.discard, staged / STATE))
    if (
        _is_customized(trainer, "_save_checkpoint") or not trainer.is_in_train
    ):  # The caller may go on to use the folder.
        saver.wait()


@override
def _save_optimizer_and_scheduler(trainer: Any, stock: Stock, output_dir: str) -> None:
    weights, writes = trainer._parallel.weights, trainer.accelerator.saver.writes
    sharded_state.save_state(
        weights, [trainer.optimizer.optimizer], Path(output_dir), writes or Writes(weights.mesh.world)
    )
    _write(trainer, output_dir, SCHEDULER_NAME, trainer.lr_scheduler.state_dict())
    _write(trainer, output_dir, OPTIMIZER_NAME, _NOT_FOR_THE_STOCK_TRAINER)


@override
def _save_scaler(trainer: Any, stock: Stock, output_dir: str) -> None:
    if trainer.accelerator.scaler is not None:
        _write(trainer, output_dir, SCALER_NAME, trainer.accelerator.scaler.state_dict())


@override
def _save_rng_state(trainer: Any, stock: Stock, output_dir: str) -> None:
    mesh = trainer._parallel.mesh
    _write(trainer, output_dir, RANDOM_STATE_NAME, mesh.dp.all_gather_object(random_state(mesh.device)))


def _write(trainer: Any, folder: str, name: str, value: object) -> None:
    trainer._parallel.mesh.world.on_first_rank(sharded_state.write_plain, value, Path(folder, name))


def _facts(trainer: Any) -> dict[str, object]:
    run, facts = trainer._parallel_notes.run, sharded_state.facts_of(trainer._parallel.weights)
    facts["global_batch_size"] = trainer.get_total_train_batch_size(trainer.args)
    is_last = trainer.control.should_training_stop and not run.is_preempted
    return facts | ({"run": run.names, "is_last": is_last} if run.names else {})


def _is_customized(trainer: Any, *methods: str) -> bool:
    """TRL's own `_save_checkpoint` only writes a model card first."""
    of_trl = tuple(kind for kind in type(trainer).__mro__ if kind.__module__.startswith("trl.trainer."))
    return any(is_overridden(trainer, method, but_for=of_trl) for method in methods)


def _push(trainer: Any, state: Any, folder: Path) -> None:
    if trainer.args.push_to_hub:
        with temporarily(trainer, "state", state):  # The commit is named for the step that was saved.
            trainer._push_from_checkpoint(str(folder))


def _remove_old_checkpoints(newest: Path, best: str | None, damaged: list[Path], limit: int | None) -> None:
    kept = {newest, Path(best or newest)}
    others = [Path(each) for each in sort_checkpoints(str(newest.parent), use_mtime=True) if Path(each) not in kept]
    others.sort(key=lambda folder: folder not in damaged)  # Or a damaged one would push out the last that is whole.
    if limit and limit > 0:
        for folder in others[: max(len(others) + len(kept) - limit, 0)]:
            atomic.remove_folder(folder)
