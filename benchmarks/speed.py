"""Tokens per second and peak memory of SmolLM2-135M on two ranks, against the stock Trainer.

Every row trains on the same global batch. Usage: speed.py [LAYOUT ...]
"""

import statistics
import sys
import tempfile
import time
from itertools import pairwise
from typing import Any

import torch
import transformers
from ranks import measure, report, resident_bytes

import hf_parallel

MODEL = "HuggingFaceTB/SmolLM2-135M"
ROWS, LENGTH, STEPS = 4, 256, 4
STOCK = "stock"
LAYOUTS = [STOCK, "dp_replicate=2", "dp_shard=2", "tp=2", "cp=2", "pp=2,pp_schedule=1f1b", "pp=2,pp_schedule=zbv"]


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())


def measure_rank(layout: str, folder: str) -> None:
    plugin = None if layout == STOCK else hf_parallel.ParallelPlugin.from_spec(layout)
    data_ranks = 2 if plugin is None else 2 // (plugin.tp_size * plugin.cp_size * plugin.pp_size)
    args = hf_parallel.TrainingArguments(
        folder,
        per_device_train_batch_size=ROWS // data_ranks,
        max_steps=STEPS,
        save_strategy="no",
        logging_steps=1,  # Else the stock Trainer reports the loss of its own rank.
        ddp_find_unused_parameters=False,
    )
    auto_class, clock = transformers.AutoModelForCausalLM, Clock()
    tokens = torch.randint(1000, (ROWS * STEPS, LENGTH), generator=torch.Generator().manual_seed(0))
    options = {
        "args": args,
        "train_dataset": [{"input_ids": row, "labels": row} for row in tokens],
        "callbacks": [clock],
    }
    if plugin is None:
        trainer = transformers.Trainer(auto_class.from_pretrained(MODEL, dtype=torch.float32), **options)
    else:
        model = plugin.from_pretrained(auto_class, MODEL, dtype=torch.float32)
        trainer = hf_parallel.Trainer(model, **options, parallel_plugin=plugin)
    loss = trainer.train().training_loss
    memory = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else resident_bytes("VmHWM")
    report(
        seconds=statistics.median(after - before for before, after in pairwise(clock.times)), memory=memory, loss=loss
    )
    trainer.end()


def main(layouts: list[str]) -> None:
    print("| layout | tokens per second | peak memory of a rank, GiB | mean loss |\n| --- | --- | --- | --- |")
    for layout in layouts:
        with tempfile.TemporaryDirectory() as folder:
            ranks = measure(__file__, 2, layout, folder)
        seconds, memory, loss = (max(rank[name] for rank in ranks) for name in ("seconds", "memory", "loss"))
        name = "stock Trainer, DDP" if layout == STOCK else f"`{layout}`"
        print(f"| {name} | {ROWS * LENGTH / seconds:.0f} | {memory / 2**30:.2f} | {loss:.4f} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure_rank(*sys.argv[2:])
    else:
        main(sys.argv[1:] or LAYOUTS)
