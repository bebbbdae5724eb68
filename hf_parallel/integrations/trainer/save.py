"""The Trainer's `save_model` and checkpoints, and their rotation."""

from pathlib import Path
from typing import Any

from torch import nn
from transformers.trainer import OPTIMIZER_NAME, SCALER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, sort_checkpoints

from hf_parallel.checkpoint import atomic, sharded_state
from hf_parallel.checkpoint.hf_export import export
from hf_parallel.checkpoint.rng_state import RANDOM_STATE_NAME, random_state
from hf_parallel.distributed.mesh import Mesh
from hf_parallel.integrations.overrides import Stock, always_override, override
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
    if not weights.is_spread:
        # Then the model may have been changed freely, as by merging its adapters; and the main process may save alone.
        with weights.mesh.world.following_the_first(f"saved {folder}"):
            if trainer.args.should_save:
                export(ShardedWeights.of(trainer.model, Mesh.alone(weights.mesh.device)), folder, write, writes=True)
    elif trainer.model is not weights.model:
        raise ValueError("trainer.model was replaced after it was sharded. Save first, and change the saved model.")
    else:
        weights.mesh.check_all_call("save_model", remedy=_SAVE_ON_ALL)
        export(weights, folder, write, writes=trainer.args.should_save)


@override
def _save_checkpoint(trainer: Any, stock: Stock, model: nn.Module, trial: Any) -> None:
    """The stock method writes into a staging folder, which then gets its name in one step."""
    weights, world, state = trainer._parallel.weights, trainer._parallel.mesh.world, trainer.state
    folder = Path(trainer._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")
    best, batch = state.best_model_checkpoint, trainer.get_total_train_batch_size(trainer.args)
    with (
        atomic.saving(folder, world) as staged,
        temporarily(trainer, "_get_output_dir", lambda trial: str(staged.parent)),
        temporarily(trainer.args, "push_to_hub", False),
    ):
        stock(model, trial)
        state.best_model_checkpoint = str(folder) if state.best_global_step == state.global_step else best
        world.on_first_rank(state.save_to_json, str(staged / TRAINER_STATE_NAME))
        world.on_first_rank(lambda: sharded_state.write_manifest(weights, staged, global_batch_size=batch))
    world.on_first_rank(_remove_old_checkpoints, trainer, folder.parent, folder)
    if trainer.args.push_to_hub:
        trainer._push_from_checkpoint(str(folder))


@override
def _save_optimizer_and_scheduler(trainer: Any, stock: Stock, output_dir: str) -> None:
    sharded_state.save_state(trainer._parallel.weights, [trainer.optimizer.optimizer], Path(output_dir))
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


def _remove_old_checkpoints(trainer: Any, run: Path, newest: Path) -> None:
    kept = {newest, Path(trainer.state.best_model_checkpoint or newest)}
    others = [Path(folder) for folder in sort_checkpoints(str(run), use_mtime=True) if Path(folder) not in kept]
    if (trainer.args.save_total_limit or 0) > 0:
        for folder in others[: max(len(others) + len(kept) - trainer.args.save_total_limit, 0)]:
            atomic.remove_folder(folder)
