"""`accelerator.save_state` and `load_state`, in the Trainer's checkpoint format."""

import shutil
from pathlib import Path
from typing import Any

from hf_parallel.checkpoint import atomic, hf_import, sharded_state
from hf_parallel.checkpoint.rng_state import RANDOM_STATE_NAME, load_random_state, random_state
from hf_parallel.integrations.accelerate.accelerator import DataParallelAccelerator

_OBJECTS_NAME = "loop_state.pt"


def save_state(accelerator: DataParallelAccelerator, folder: Path) -> None:
    """The folder appears whole or not at all."""
    weights, optimizer, staged = accelerator.weights, _optimizer(accelerator), folder.parent / atomic.STAGING
    world = weights.mesh.world
    with weights.mesh.all_ranks_call("save_state"), world.failing_together():
        if world.rank == 0:
            if folder.exists() and not sharded_state.is_checkpoint(folder) and any(folder.iterdir()):
                raise ValueError(f"{folder} holds other files, which saving would remove. Give a folder of its own.")
            shutil.rmtree(staged, ignore_errors=True)
            staged.mkdir(parents=True)
    sharded_state.save_state(weights, optimizer, staged)
    random_states = weights.mesh.dp.all_gather_object(random_state())
    with world.failing_together():
        if world.rank == 0:
            sharded_state.write_plain(random_states, staged / RANDOM_STATE_NAME)
            sharded_state.write_plain([each.state_dict() for each in _objects(accelerator)], staged / _OBJECTS_NAME)
            sharded_state.write_manifest(weights, staged)
            atomic.move_folder(staged, folder)


def load_state(accelerator: DataParallelAccelerator, folder: Path) -> None:
    weights, optimizer, objects = accelerator.weights, _optimizer(accelerator), _objects(accelerator)
    world = weights.mesh.world
    with weights.mesh.all_ranks_call("load_state"), world.failing_together():
        if world.rank == 0:
            atomic.recover(folder.parent)
    with world.failing_together():
        saved, states = sharded_state.Checkpoint(folder, weights), sharded_state.read_plain(folder / _OBJECTS_NAME)
        if len(states) != len(objects):
            raise ValueError(f"{folder} was saved with other schedulers, scalers or registered objects than these.")
    with world.failing_together():
        saved.load_optimizer(optimizer)
        saved.load_weights()
        hf_import.load_frozen_weights(weights, folder)
    for each, state in zip(objects, states, strict=True):
        each.load_state_dict(state)
    load_random_state(folder, accelerator.process_index)


def _optimizer(accelerator: DataParallelAccelerator) -> Any:
    if len(accelerator._optimizers) != 1:
        raise ValueError(f"A state has one prepared optimizer, and this loop has {len(accelerator._optimizers)}.")
    return accelerator._optimizers[0].optimizer


def _objects(accelerator: DataParallelAccelerator) -> list[Any]:
    return [*accelerator._schedulers, *filter(None, [accelerator.scaler]), *accelerator._custom_objects]
