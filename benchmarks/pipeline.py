"""Pipelines on two ranks: the idle share of each schedule, and memory under 1F1B as the window grows.

Usage: pipeline.py [idle] [memory]
"""

import statistics
import sys
import tempfile
import time
from collections import defaultdict
from typing import Any

import torch
from ranks import measure, report, reset_peak, resident_bytes
from transformers import AutoModelForCausalLM, LlamaConfig

from hf_parallel import ParallelPlugin, Trainer, TrainingArguments
from hf_parallel.pipeline_parallel import schedules
from hf_parallel.pipeline_parallel.simulator import step_time

SHAPE = {"hidden_size": 512, "intermediate_size": 1408, "num_attention_heads": 8, "num_key_value_heads": 4}
CONFIG = LlamaConfig(**SHAPE, num_hidden_layers=8, vocab_size=256)
LENGTH, MICROBATCHES, STEPS = 256, 8, 6


def trainer_for(schedule: str, microbatches: int, steps: int, folder: str) -> Any:
    plugin = ParallelPlugin(pp_size=2, pp_schedule=schedule)
    args = TrainingArguments(
        folder,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=microbatches,
        max_steps=steps,
        save_strategy="no",
    )
    tokens = torch.randint(
        CONFIG.vocab_size, (microbatches * steps, LENGTH), generator=torch.Generator().manual_seed(0)
    )
    data = [{"input_ids": row, "labels": row} for row in tokens]
    return Trainer(plugin.from_config(AutoModelForCausalLM, CONFIG), args, train_dataset=data, parallel_plugin=plugin)


def measure_idle(schedule: str, folder: str) -> None:
    trainer = trainer_for(schedule, MICROBATCHES, STEPS, folder)
    seconds: dict[str, dict[int, float]] = {"busy": defaultdict(float), "all": defaultdict(float)}

    def time_calls(owner: type, name: str, kind: str) -> None:
        method = getattr(owner, name)

        def timed(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = method(*args, **kwargs)
            seconds[kind][trainer.state.global_step] += time.perf_counter() - start
            return result

        setattr(owner, name, timed)

    time_calls(schedules.Pipeline, "train", "all")
    for name in ("forward_one_chunk", "backward_one_chunk", "backward_weight_one_chunk"):
        time_calls(schedules._Stage, name, "busy")
    trainer.train()
    costs = trainer._parallel.stages.assignment.costs
    work = MICROBATCHES * sum(cost.work for cost in costs) / 2
    on_paper = 1 - work / step_time(schedules.SCHEDULES[schedule], costs, MICROBATCHES)
    report(on_paper=on_paper, **{kind: list(by_step.values())[1:] for kind, by_step in seconds.items()})
    trainer.end()


def measure_memory(microbatches: str, folder: str) -> None:
    reset_peak()
    bare, trainer = resident_bytes(), trainer_for("1f1b", int(microbatches), 2, folder)
    trainer.train()
    report(rank=trainer.args.process_index, peak=resident_bytes("VmHWM") - bare)
    trainer.end()


def idle(folder: str) -> None:
    print("| schedule | idle on paper | idle, measured |\n| --- | --- | --- |")
    for schedule in schedules.SCHEDULES:
        first, second = measure(__file__, 2, "idle", schedule, folder)
        windows = list(map(max, first["all"], second["all"]))
        shares = [1 - (a + b) / 2 / window for a, b, window in zip(first["busy"], second["busy"], windows, strict=True)]
        print(f"| `{schedule}` | {first['on_paper']:.1%} | {statistics.median(shares):.1%} |", flush=True)


def memory(folder: str) -> None:
    print("| micro-batches | first stage, MiB | last stage, MiB |\n| --- | --- | --- |")
    for count in (8, 80):
        ranks = measure(__file__, 2, "memory", str(count), folder, exact_memory=True)
        peaks = [f"{rank['peak'] / 2**20:.0f}" for rank in sorted(ranks, key=lambda rank: -rank["rank"])]
        print(f"| {count} | {' | '.join(peaks)} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        {"idle": measure_idle, "memory": measure_memory}[sys.argv[2]](*sys.argv[3:])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            for part in sys.argv[1:] or ("idle", "memory"):
                {"idle": idle, "memory": memory}[part](scratch)
