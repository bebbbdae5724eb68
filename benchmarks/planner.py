"""The planner's peak memory and step time against the measured ones, for a Llama of 34 million parameters.

It fails if a peak is off by over 15%, or if the layout predicted to be fastest is over 10% slower than the fastest.
Usage: planner.py [--memory-only] [RANKS:LAYOUT[:OPTION] ...], where an option is checkpointing, lora, bf16 or at-once.
A layout with ep trains a Mixtral of 62 million instead.
Only the Llama's layouts with no option, and with a core for each rank, are timed.
"""

import gc
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import Any

import peft
import torch
import torch.distributed as dist
import transformers
from ranks import measure, report, reset_peak, resident_bytes

from hf_parallel import ParallelPlugin, Trainer, TrainingArguments
from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.estimator.empty_model import empty_model
from hf_parallel.estimator.hardware import KINDS, Cluster
from hf_parallel.estimator.job import Job
from hf_parallel.estimator.planner import Estimate, Planner
from hf_parallel.estimator.setting import Batching

SHAPE = {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 8, "num_key_value_heads": 4}
SHAPE |= {"num_hidden_layers": 8, "vocab_size": 8192}
EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 512}
TINY = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 4, "vocab_size": 64}
ROWS, LENGTH, LORA_RANK = 4, 384, 16
LAYOUTS = [
    *("2:dp_replicate=2", "2:dp_shard=2", "2:tp=2", "2:tp=2,sequence_parallel=true", "2:cp=2"),
    *("2:cp=2,cp_method=ulysses", "2:pp=2,pp_schedule=1f1b", "2:pp=2,pp_schedule=interleaved"),
    *("2:pp=2,pp_schedule=zbv", "4:tp=2,pp=2,pp_schedule=1f1b", "4:pp=2,dp_shard=2,pp_schedule=1f1b"),
    *("4:cp=2,dp_shard=2", "2:dp_replicate=2:at-once", "2:pp=2,pp_schedule=zbv:checkpointing", "2:tp=2:lora"),
    *("2:ep=2", "2:dp_shard=2,ep=2", "2:ep=2:at-once", "4:dp_shard=4,ep=2"),
]
MEMORY_ERROR, TIME_ERROR = 0.15, 0.10


def has_experts(case: str) -> bool:
    return ParallelConfig.from_spec(case.partition(":")[0]).ep_size > 1


def config_of(case: str, **changes: int) -> Any:
    if has_experts(case):
        return transformers.MixtralConfig(**SHAPE | EXPERTS | changes)
    return transformers.LlamaConfig(**SHAPE | changes)


def batching_of(config: ParallelConfig, ranks: int, option: str) -> Batching:
    """The same global batch in every layout, by default one row at a time."""
    rows = ROWS * config.tp_size * config.cp_size * config.pp_size // ranks
    return Batching(rows, 1) if option == "at-once" else Batching(1, rows)


def predict(case: str, cluster: Cluster) -> Estimate:
    layout, _, option = case.partition(":")
    model = empty_model(config_of(case), torch.float32, lora_rank=LORA_RANK if option == "lora" else None)
    job = Job(LENGTH, torch.bfloat16 if option == "bf16" else None, recomputes=option == "checkpointing")
    config = ParallelConfig.from_spec(layout)
    return Planner(model, cluster, job).estimate(config, batching_of(config, cluster.size, option))


class Watch(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.times.append(time.perf_counter())


def train(case: str, config: Any, steps: int, length: int = LENGTH) -> list[float]:
    """Returns the seconds of each step but the first."""
    layout, _, option = case.partition(":")
    plugin, watch = ParallelPlugin.from_spec(layout), Watch()
    batching = batching_of(plugin, dist.get_world_size(), option)
    tokens = torch.randint(config.vocab_size, (ROWS * steps, length), generator=torch.Generator().manual_seed(0))
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(
            folder,
            per_device_train_batch_size=batching.per_device,
            gradient_accumulation_steps=batching.accumulation,
            activation_checkpointing=option == "checkpointing",
            bf16=option == "bf16",
            max_steps=steps,
            save_strategy="no",
            disable_tqdm=True,
        )
        model = plugin.from_config(transformers.AutoModelForCausalLM, type(config).from_dict(config.to_dict()))
        if option == "lora":
            model = peft.get_peft_model(model, peft.LoraConfig(r=LORA_RANK, target_modules="all-linear"))
        data = [{"input_ids": row, "labels": row} for row in tokens]
        Trainer(model, args, train_dataset=data, callbacks=[watch], parallel_plugin=plugin).train()
    return [after - before for before, after in pairwise(watch.times)]


def measure_memory(layouts: list[str]) -> None:
    """Above the process as it is once a tiny model has loaded all the code. The second step has AdamW's state."""
    for layout in layouts:
        train(layout, config_of(layout, **TINY), steps=1, length=16)
        gc.collect()
        reset_peak()
        bare = resident_bytes()
        train(layout, config_of(layout), steps=2)
        report(layout=layout, value=resident_bytes("VmHWM") - bare)


def measure_time(layouts: list[str]) -> None:
    """First the rates that the planner needs, with all ranks at work as they are in training."""
    ranks, inputs, weight = dist.get_world_size(), torch.randn(LENGTH, 512), torch.randn(1536, 512)
    large, small = torch.zeros(2**22), torch.zeros(1)
    rates = {
        "flops": 2 * inputs.numel() * len(weight) / seconds_of(lambda: inputs @ weight.T),
        "memory_rate": 2 * large.nbytes / seconds_of(lambda: large.mul_(2)),
        "link_rate": 2 * large.nbytes * (ranks - 1) / ranks / seconds_of(lambda: dist.all_reduce(large)),
        "latency": seconds_of(lambda: dist.all_reduce(small)) / (2 * (ranks - 1)),
    }
    report(rates=rates)
    for layout in layouts:
        report(layout=layout, value=statistics.median(train(layout, config_of(layout), steps=4)))
        gc.collect()


def seconds_of(function: Callable[[], object]) -> float:
    dist.barrier()
    times = []
    for _ in range(40):
        times.append(time.perf_counter())
        function()
    return statistics.median(after - before for before, after in pairwise(times))


def worst(reports: list[dict[str, Any]], layout: str) -> float | None:
    return max((each["value"] for each in reports if each.get("layout") == layout), default=None)


def main(arguments: list[str]) -> None:
    by_ranks = defaultdict(list)
    for entry in [word for word in arguments if word != "--memory-only"] or LAYOUTS:
        count, _, layout = entry.partition(":")
        by_ranks[int(count)].append(layout)
    print("| ranks | layout | predicted peak, MiB | measured | error | predicted step, s | measured |")
    print("| --- " * 7 + "|")
    failures, notes = [], []
    for ranks, layouts in by_ranks.items():
        peaks = measure(__file__, ranks, "memory", *layouts, exact_memory=True)
        is_timed = "--memory-only" not in arguments and ranks <= len(os.sched_getaffinity(0))
        timed = [each for each in layouts if ":" not in each and not has_experts(each)]
        times = measure(__file__, ranks, "time", *timed) if is_timed else []
        rates: dict[str, Any] = next((each["rates"] for each in times if "rates" in each), {})
        cluster = Cluster(replace(KINDS["cpu"], **rates), ranks, ranks)
        steps = []
        for layout in layouts:
            estimate = predict(layout, cluster)
            predicted, peak, seconds = estimate.fullest.peak, worst(peaks, layout), worst(times, layout)
            assert peak is not None
            failures += [f"The peak of {layout} is off."] * (abs(predicted / peak - 1) > MEMORY_ERROR)
            steps += [(estimate.speed.seconds, seconds, layout)] if seconds else []
            memory = f"{predicted / 2**20:.0f} | {peak / 2**20:.0f} | {predicted / peak - 1:+.0%}"
            speed = f"{estimate.speed.seconds:.2f} | {seconds:.2f}" if seconds else "|"
            print(f"| {ranks} | `{layout}` | {memory} | {speed} |", flush=True)
        if steps:
            _, seconds, layout = min(steps)
            behind = seconds / min(measured for _, measured, _ in steps) - 1
            failures += [f"{layout} is not among the fastest."] * (behind > TIME_ERROR)
            notes.append(f"On {ranks} ranks the predicted fastest, `{layout}`, is {behind:.0%} behind the fastest.")
            notes.append("Rates: " + ", ".join(f"{name} {rate:.2g}" for name, rate in rates.items()))
    print("", *notes, sep="\n")
    sys.exit(" ".join(failures) or 0)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        ParallelPlugin()  # starts the process group
        {"memory": measure_memory, "time": measure_time}[sys.argv[2]](sys.argv[3:])
        dist.destroy_process_group()
    else:
        main(sys.argv[1:])
