"""`log_throughput`: speed, memory and balance since the last log, in the Trainer's training logs."""

import resource
import sys
import time
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback

from hf_parallel.engine.dataloader import counted
from hf_parallel.estimator.hardware import GIB, peak_flops
from hf_parallel.integrations.overrides import Stock, override
from hf_parallel.parallelize.meters import Meters
from hf_parallel.pipeline_parallel.bubble import bubble_of
from hf_parallel.utils.patching import temporarily


@override
def _maybe_log_save_evaluate(trainer: Any, stock: Stock, *args: Any, **kwargs: Any) -> None:
    """All ranks come here together, which is not so of `log`. Evaluating and saving are left out of the time."""
    throughput = next((each for each in trainer.callback_handler.callbacks if isinstance(each, Throughput)), None)
    if throughput is None:
        return stock(*args, **kwargs)
    figures = throughput.take_figures() if trainer.control.should_log else {}
    paused = time.perf_counter()
    with temporarily(trainer._parallel_notes, "throughput", figures):
        stock(*args, **kwargs)
    throughput.started += time.perf_counter() - paused


@override
def log(trainer: Any, stock: Stock, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
    if "loss" in logs:
        logs.update(trainer._parallel_notes.throughput)
    stock(logs, *args, **kwargs)


class Throughput(TrainerCallback):
    """Its totals stay on the device until a log is due."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    @property
    def _meters(self) -> Meters:
        return self._trainer._parallel.meters

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._start_again()
        self._take_figures()  # An earlier run may have ended between two logs.

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._has_steps = True
        self._meters.catch_up()

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        is_causal = self._trainer._parallel.shifts_labels
        for batch in map(counted, self._trainer._parallel_notes.loaded):
            if (is_real := self._meters.real_tokens(batch)) is not None:
                self._tokens += is_real.sum()
                if flops := self._meters.flops:
                    self._flops += flops.of_tokens(_keys_seen(batch, is_real, is_causal=is_causal))
        self._meters.own_work.start()

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self._meters.own_work.stop()

    def take_figures(self) -> dict[str, float]:
        """Since the last call, and the same on all ranks."""
        return self._take_figures() if self._has_steps else {}

    def _take_figures(self) -> dict[str, float]:
        mesh, load = self._trainer._parallel.mesh, self._meters.expert_load
        totals = torch.stack([self._tokens, self._flops]).tolist()  # Now the device has caught up with the clock.
        seconds, own_seconds = time.perf_counter() - self.started, self._meters.own_work.take_seconds()
        mine = [*totals, seconds, own_seconds, _peak_bytes(mesh.device), _peak_flops(self._trainer, mesh.device)]
        mine += self._meters.bubble.take_seconds() if self._meters.bubble else (0, 0)
        ranks = mesh.world.all_gather(torch.tensor(mine, dtype=torch.float64, device=mesh.device))
        tokens, flops, times, own_times, memory, peaks, schedules, passes = ranks.T.tolist()
        shared_seconds = mesh.model_parallel.size * max(times)  # So many ranks have counted each batch.
        figures = {
            "tokens_per_second": sum(tokens) / shared_seconds if any(tokens) else None,
            "mfu": sum(flops) / shared_seconds / sum(peaks) if any(flops) and all(peaks) else None,
            "peak_memory_gib": max(memory) / GIB,
            "slowest_rank": own_times.index(max(own_times)),
            "pipeline_bubble": bubble_of(schedules, passes, mesh.pp.size),
            "expert_imbalance": load.take_imbalance() if load else None,
        }
        self._start_again()
        return {name: value for name, value in figures.items() if value is not None}

    def _start_again(self) -> None:
        self._tokens, self._flops = torch.zeros(2, dtype=torch.float64, device=self._trainer._parallel.mesh.device)
        self.started, self._has_steps = time.perf_counter(), False


def _keys_seen(batch: Mapping[str, Any], is_real: Tensor, *, is_causal: bool) -> Tensor:
    if not is_causal:
        return is_real * is_real.sum(1, keepdim=True)
    keys, positions = is_real.cumsum(1), batch.get("position_ids")
    if isinstance(positions, Tensor) and positions.shape == keys.shape:  # Packed documents start again.
        keys = keys.minimum(positions + 1)
    return is_real * keys


def _peak_bytes(device: torch.device) -> int:
    if device.type != "cpu":
        return torch.get_device_module(device).max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _peak_flops(trainer: Any, device: torch.device) -> float:
    """Or 0 if it is not known, as for a CPU and for TF32."""
    if device.type == "cpu":
        return 0
    is_half = not trainer.accelerator.is_full_precision
    if not is_half and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return 0
    return peak_flops(torch.get_device_module(device).get_device_name(device), is_half=is_half) or 0
