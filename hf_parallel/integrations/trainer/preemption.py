"""`enable_jit_checkpoint`: saving and stopping when the job is told to end."""

from typing import Any

from transformers import TrainerCallback
from transformers.trainer_jit_checkpoint import JITCheckpointCallback


def checkpoint_together(trainer: Any) -> None:
    """The stock callback saves on each rank when that rank's signal comes, and our checkpoints take all at once."""
    callbacks = trainer.callback_handler.callbacks
    for place, callback in enumerate(callbacks):
        if isinstance(callback, JITCheckpointCallback):
            callbacks[place] = _AfterTheStep(callback)


class _AfterTheStep(TrainerCallback):
    def __init__(self, stock: JITCheckpointCallback) -> None:
        self._stock = stock

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        manager, world = self._stock.jit_manager, self._stock.trainer._parallel.mesh.world
        if any(world.all_gather_object(manager.is_checkpoint_requested)):
            manager.is_checkpoint_requested, control.should_save, control.should_training_stop = False, True, True
            self._stock.trainer._parallel_notes.run.is_preempted = True

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._stock.on_train_end(*args, **kwargs)
