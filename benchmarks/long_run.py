"""A rank's part in steady.py: many steps on batches of changing shape, with time and memory noted after each."""

import ctypes
import gc
import tempfile
import time
from typing import Any

import torch
import transformers
from entrants import arguments, collate
from ranks import resident_bytes
from transformers import AutoConfig, AutoModelForCausalLM

import hf_parallel

ROWS, LENGTHS = 4, (24, 64)


class Recorder(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.figures: dict[str, list[float]] = {"seconds": [], "bytes": [], "reserved": [], "objects": []}
        self._start = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if on_gpu := args.device.type == "cuda":
            torch.cuda.synchronize()
        self.figures["seconds"].append(time.perf_counter() - self._start)
        self.figures["bytes"].append(torch.cuda.memory_allocated() if on_gpu else _allocated_bytes())
        self.figures["reserved"].append(torch.cuda.memory_reserved() if on_gpu else resident_bytes())
        # Objects show a leak too small to weigh. Listing them takes memory, so the first time is before that counts.
        if state.global_step in (
            state.max_steps // 4,
            state.max_steps // 2,
            state.max_steps - 3,
        ):  # The loader is still open.
            gc.collect()
            self.figures["objects"].append(len(gc.get_objects()))
        self._start = time.perf_counter()


def train(layout: str, config_name: str, steps: int) -> dict[str, list[float]]:
    plugin, config = hf_parallel.ParallelPlugin.from_spec(layout), AutoConfig.from_pretrained(config_name)
    data_ranks = torch.distributed.get_world_size() // (plugin.tp_size * plugin.cp_size * plugin.pp_size)
    torch.manual_seed(0)
    lengths = torch.randint(*LENGTHS, (ROWS * data_ranks * steps,)).tolist()
    rows = [torch.randint(config.vocab_size, (length,)) for length in lengths]
    data = [{"input_ids": row, "attention_mask": torch.ones_like(row), "labels": row} for row in rows]
    with tempfile.TemporaryDirectory() as folder:
        args, recorder = arguments(folder, per_device_train_batch_size=ROWS), Recorder()
        model = plugin.from_config(AutoModelForCausalLM, config)
        trainer = hf_parallel.Trainer(model, args, collate, data, callbacks=[recorder], parallel_plugin=plugin)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return recorder.figures


class _MallocInfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def _allocated_bytes() -> int:
    """What glibc has handed out and not got back: in its heaps, and mapped on its own."""
    info = ctypes.CDLL(None).mallinfo2
    info.restype = _MallocInfo
    counts = info().counts
    return counts[7] + counts[4]
