"""The `Accelerator` of a hand-written loop: its loaders, schedulers, `save_state` and `load_state`."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import MethodType
from typing import Any

from torch import Tensor
from torch.amp.grad_scaler import OptState

from hf_parallel.checkpoint import atomic, hf_import, manifest, sharded_state
from hf_parallel.checkpoint.rng_state import RANDOM_STATE_NAME, load_random_state, random_state
from hf_parallel.engine.dataloader import samples_if_short
from hf_parallel.integrations.accelerate.accelerator import DataParallelAccelerator

_OBJECTS_NAME = "loop_state.pt"


class LoopAccelerator(DataParallelAccelerator):
    def prepare_data_loader(self, *args: Any, **kwargs: Any) -> Any:
        return _WatchedLoader(super().prepare_data_loader(*args, **kwargs), self)

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        return _WatchedLoader(super().skip_first_batches(getattr(dataloader, "loader", dataloader), num_batches), self)

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        prepared = super().prepare_optimizer(optimizer, device_placement)
        if self.scaler is not None and prepared is not optimizer:
            prepared.step = MethodType(partial(self._step_together, type(prepared).step), prepared)
        return prepared

    def _step_together(self, step: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        """If the loop has not clipped, each rank's scaler would decide on its own whether to skip the step."""
        if self.scaler._per_optimizer_states[id(optimizer.optimizer)]["stage"] is OptState.READY:
            self.unscale_gradients(optimizer)
        step(optimizer, *args, **kwargs)

    def prepare_scheduler(self, scheduler: Any) -> Any:
        """One step for each of the optimizer's, as in one process. Accelerate would take one for each rank."""
        prepared = super().prepare_scheduler(scheduler)
        prepared.split_batches = True
        return prepared

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        raise ValueError("Under a parallel plugin, `loop.backward(batches)` runs the forward and backward passes.")

    def accumulate(self, *models: Any) -> Any:
        raise ValueError(
            "Under a parallel plugin, give the batches of all accumulation steps to `loop.backward` at once."
        )

    def save_model(self, model: Any, save_directory: str | Path, **options: Any) -> None:
        """Like `save_pretrained`, which every rank would run on its own where weights are whole."""
        if self.weights.is_spread:
            return model.save_pretrained(save_directory, **options)
        with self.weights.mesh.world.following_the_first(f"saved {save_directory}"):
            if self.is_main_process:
                model.save_pretrained(save_directory, **options)

    def save_state(self, output_dir: str | Path) -> Path:
        """In the Trainer's checkpoint format. The folder appears whole or not at all."""
        folder, optimizers, mesh = Path(output_dir), self._bare_optimizers(), self.weights.mesh
        mesh.check_all_call("save_state")
        self.saver.wait()
        mesh.world.on_first_rank(_check_replaceable, folder)
        states = {
            RANDOM_STATE_NAME: mesh.dp.all_gather_object(random_state(self.device)),
            _OBJECTS_NAME: [each.state_dict() for each in self._stateful_objects()],
        }
        timeout = self.parallel.timeout if self.parallel.config.async_save else None
        with self.saver.saving(
            folder, mesh, sharded_state.facts_of(self.weights), background_timeout=timeout
        ) as staged:
            assert self.saver.writes is not None
            sharded_state.save_state(self.weights, optimizers, staged, self.saver.writes)
            for name, state in states.items():
                mesh.world.on_first_rank(sharded_state.write_plain, state, staged / name)
        return folder

    def load_state(self, input_dir: str | Path) -> None:
        folder, optimizers, mesh = Path(input_dir), self._bare_optimizers(), self.weights.mesh
        mesh.check_all_call("load_state")
        self.saver.wait()
        mesh.world.on_first_rank(atomic.recover, folder.parent)
        manifest.verify(folder, mesh.world)
        with mesh.world.failing_together():
            saved = sharded_state.Checkpoint(folder, self.weights)
            if len(states := sharded_state.read_plain(folder / _OBJECTS_NAME)) != len(self._stateful_objects()):
                raise ValueError(f"{folder} was saved with other schedulers, scalers or registered objects than these.")
        with mesh.world.failing_together():
            saved.load_optimizers(optimizers)
            saved.load_weights()
            hf_import.load_frozen_weights(self.weights, folder)
        for each, state in zip(self._stateful_objects(), states, strict=True):
            each.load_state_dict(state)
        load_random_state(folder, self.process_index, self.device)

    def wait_for_everyone(self) -> None:
        """And for a state that is being written, which a script may go on to look at."""
        self.saver.wait()
        super().wait_for_everyone()

    def end_training(self) -> None:
        self.saver.close()
        super().end_training()

    def _bare_optimizers(self) -> list[Any]:
        if not self._optimizers:
            raise ValueError("A state needs an optimizer, and this loop has none. Give it to accelerator.prepare.")
        return [each.optimizer for each in self._optimizers]

    def _stateful_objects(self) -> list[Any]:
        return [*self._schedulers, *filter(None, [self.scaler]), *self._custom_objects]


def _check_replaceable(folder: Path) -> None:
    if folder.exists() and not manifest.is_checkpoint(folder) and any(folder.iterdir()):
        raise ValueError(f"{folder} holds other files, which saving would remove. Give a folder of its own.")


class _WatchedLoader:
    """Tells `gather_for_metrics` how many samples the last batch had."""

    def __init__(self, loader: Any, accelerator: LoopAccelerator) -> None:
        self.loader, self._accelerator = loader, accelerator

    def __iter__(self) -> Iterator[Any]:
        try:
            for batch in self.loader:
                self._accelerator.real_rows = samples_if_short(batch, self.loader)
                yield batch
        finally:
            self._accelerator.real_rows = None

    def __len__(self) -> int:
        return len(self.loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("loader"), name)
