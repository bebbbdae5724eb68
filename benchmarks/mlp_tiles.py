"""What `mlp_tiles` adds to activation checkpointing on 2 ranks: a longer sequence in the same memory.

With tiles, 1.5 x the length must need no more memory, and take at most 20% longer for each token.
"""

import argparse
import os
import sys
import tempfile
import time
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import transformers
from entrants import arguments
from ranks import on_ranks, reset_peak, resident_bytes
from results import table

import hf_parallel
from hf_parallel.utils.cpu_malloc import keep_freed_memory

# The proportions of Llama 3 8B, at a sixteenth of its width.
SHAPE = {"hidden_size": 256, "intermediate_size": 896, "num_attention_heads": 4, "num_key_value_heads": 1}
BLOCKS, VOCABULARY, ROWS = 4, 256, 16
WEIGHED_STEPS, TIMED_STEPS = 2, 3  # The first makes the optimizer's state.
EXACT_MEMORY = "MALLOC_MMAP_THRESHOLD_"
LONGER, MOST_SLOWDOWN = 1.5, 1.2


class Run(NamedTuple):
    peak: int  # bytes above the bare process's, with weights, gradients and optimizer state
    seconds: float  # for a token, in the fastest step
    cpu_seconds: float


class Meter(transformers.TrainerCallback):
    """It weighs steps in which glibc gives each freed tensor back. That is slow, so it times later ones."""

    def __init__(self) -> None:
        reset_peak()
        self.bare, self.peak = resident_bytes(), 0
        self.ends: list[tuple[float, float]] = []

    def on_step_end(self, args: Any, state: Any, *others: Any, **kwargs: Any) -> None:
        if state.global_step == WEIGHED_STEPS:
            on_gpu = torch.cuda.is_available()
            self.peak = torch.cuda.max_memory_allocated() if on_gpu else resident_bytes("VmHWM") - self.bare
            del os.environ[EXACT_MEMORY]
            keep_freed_memory.cache_clear()
            keep_freed_memory()
        if state.global_step >= WEIGHED_STEPS:
            self.ends.append((time.perf_counter(), time.process_time()))


def train(layout: str, length: int) -> Run:
    plugin, meter = hf_parallel.ParallelPlugin.from_spec(layout), Meter()
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=BLOCKS, **SHAPE)
    tokens = torch.randint(VOCABULARY, (ROWS * (WEIGHED_STEPS + TIMED_STEPS), length))
    data = [{"input_ids": row, "labels": row} for row in tokens]
    rows = ROWS // (2 if layout.startswith("dp") else 1)
    with tempfile.TemporaryDirectory() as folder:
        args = arguments(folder, per_device_train_batch_size=rows, activation_checkpointing=True)
        model = plugin.from_config(transformers.AutoModelForCausalLM, config)
        trainer = hf_parallel.Trainer(model, args, train_dataset=data, callbacks=[meter], parallel_plugin=plugin)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    times = (min(end - start for start, end in pairwise(ends)) for ends in zip(*meter.ends, strict=True))
    return Run(meter.peak, *(seconds / (ROWS * length) for seconds in times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layout", nargs="?", default="dp_shard=2")
    parser.add_argument("--length", type=int, default=512, help="without tiles")
    parser.add_argument("--tiles", type=int, default=8)
    given = parser.parse_args()
    os.environ[EXACT_MEMORY] = str(2**14)
    print(table(["layout", "tokens in a row", "peak, MiB", "µs for a token", "µs of CPU time"], []))
    runs = []
    for layout, length in (
        (given.layout, given.length),
        (f"{given.layout},mlp_tiles={given.tiles}", int(LONGER * given.length)),
    ):
        ranks = on_ranks(2, "mlp_tiles.train", layout, length)
        runs.append(run := Run(*map(max, zip(*ranks, strict=True))))
        cells = f"{run.peak / 2**20:.0f} | {run.seconds * 1e6:.0f} | {run.cpu_seconds * 1e6:.0f}"
        print(f"| `{layout}` | {length:,} | {cells} |", flush=True)
    memory, seconds, cpu_seconds = (tiled / plain for plain, tiled in zip(*runs, strict=True))
    print(f"\nWith tiles: {memory:.2f} x the memory, {seconds:.2f} x the time and {cpu_seconds:.2f} x the CPU time.")
    sys.exit("Tiles missed their bound." if memory > 1 or seconds > MOST_SLOWDOWN else 0)


if __name__ == "__main__":
    main()
