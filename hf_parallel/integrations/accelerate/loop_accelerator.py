"""The `Accelerator` of a hand-written loop, whose other calls the Trainer never makes."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from hf_parallel.engine.dataloader import samples_if_short
from hf_parallel.integrations.accelerate import save_state
from hf_parallel.integrations.accelerate.accelerator import DataParallelAccelerator


class LoopAccelerator(DataParallelAccelerator):
    def prepare_data_loader(self, *args: Any, **kwargs: Any) -> Any:
        return _WatchedLoader(super().prepare_data_loader(*args, **kwargs), self)

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        return _WatchedLoader(super().skip_first_batches(getattr(dataloader, "loader", dataloader), num_batches), self)

    def prepare_scheduler(self, scheduler: Any) -> Any:
        """One step for each of the optimizer's, as in one process. Accelerate would take one for each rank."""
        prepared = super().prepare_scheduler(scheduler)
        prepared.split_batches = True
        return prepared

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        raise ValueError("Under a parallel plugin, `loop.backward(batches)` runs the forward and backward passes.")

    def accumulate(self, *models: Any) -> Any:
        raise ValueError("Under a parallel plugin, give all batches of a window to `loop.backward` at once.")

    def save_model(self, model: Any, save_directory: str | Path, **options: Any) -> None:
        """Like `save_pretrained`, which every rank would run on its own where weights are whole."""
        if self.weights.is_spread:
            return model.save_pretrained(save_directory, **options)
        with self.weights.mesh.world.following_the_first(f"saved {save_directory}"):
            if self.is_main_process:
                model.save_pretrained(save_directory, **options)

    def save_state(self, output_dir: str | Path) -> Path:
        save_state.save_state(self, Path(output_dir))
        return Path(output_dir)

    def load_state(self, input_dir: str | Path) -> None:
        save_state.load_state(self, Path(input_dir))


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
