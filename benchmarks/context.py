"""Context parallelism: a rank's activation memory as sequences grow, and the balance of its work on packed documents.

Usage: context.py [memory] [balance]
"""

import statistics
import sys
import tempfile
import time
from collections import defaultdict
from itertools import product
from typing import Any
from unittest import mock

import torch
from ranks import measure, report, reset_peak, resident_bytes
from transformers import AutoModelForCausalLM, LlamaConfig

from hf_parallel import ParallelPlugin, Trainer, TrainingArguments
from hf_parallel.context_parallel import load_balance

SHAPE = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 4, "num_key_value_heads": 2}
LENGTHS = (2048, 4096, 10240, 20480)
CONFIG = LlamaConfig(**SHAPE, num_hidden_layers=8, vocab_size=1024, max_position_embeddings=max(LENGTHS))
LAYOUTS = {"cp=1": 1, "cp=2": 2, "cp=2,cp_method=ulysses": 2, "cp=4": 4}
PACKINGS = {"one": (8192,), "long first": (5200, 130, 1700, 20, 842, 300), "long last": (300, 842, 20, 1700, 130, 5200)}
balance_by_document = load_balance._balance
SPLITS = {
    "contiguous": lambda edges, degree: torch.arange(edges[-1]).view(degree, -1),
    "zigzag over the row": lambda edges, degree: balance_by_document([0, edges[-1]], degree),
    "by document": balance_by_document,
}


def trainer_for(layout: str, folder: str) -> Any:
    plugin = ParallelPlugin.from_spec(layout)
    args = TrainingArguments(folder, per_device_train_batch_size=1, max_steps=1, optim="sgd", save_strategy="no")
    return Trainer(plugin.from_config(AutoModelForCausalLM, CONFIG), args, parallel_plugin=plugin)


def one_step(trainer: Any, documents: tuple[int, ...]) -> float:
    positions = torch.cat([torch.arange(length) for length in documents])
    tokens = positions % CONFIG.vocab_size
    trainer.train_dataset = [{"input_ids": tokens, "position_ids": positions, "labels": tokens}]
    start = time.perf_counter()
    trainer.train()
    return time.perf_counter() - start


def measure_memory(layout: str, folder: str) -> None:
    trainer, peaks = trainer_for(layout, folder), []
    one_step(trainer, (LENGTHS[0],))  # for what is allocated once
    for length in LENGTHS:
        reset_peak()
        before = resident_bytes()
        one_step(trainer, (length,))
        peaks.append(resident_bytes("VmHWM") - before)
    report(peaks=peaks)
    trainer.end()


def measure_balance(folder: str) -> None:
    trainer = trainer_for("cp=2", folder)
    seconds, pairs = defaultdict(list), {}
    for _, packing, name in product(range(5), PACKINGS, SPLITS):  # in turn, so that drift in speed hits all alike
        positions, key = torch.cat([torch.arange(length) for length in PACKINGS[packing]])[None], f"{packing} | {name}"
        with mock.patch.object(load_balance, "_balance", SPLITS[name]):
            seconds[key].append(one_step(trainer, PACKINGS[packing]))
            shards = load_balance.Split.of(positions.shape[1], 2, positions == 0)
        pairs[key] = [int(shards.take(positions + 1, rank).sum()) / 1e6 for rank in range(2)]
    report(seconds={key: statistics.median(times) for key, times in seconds.items()}, pairs=pairs)
    trainer.end()


def memory(folder: str) -> None:
    print(f"| layout | {' | '.join(f'{length:,} tokens' for length in LENGTHS)} |\n|{' --- |' * (1 + len(LENGTHS))}")
    alone: list[int] = []
    for layout, size in LAYOUTS.items():
        ranks = measure(__file__, size, "memory", layout, folder, exact_memory=True)
        peaks = [max(peaks) for peaks in zip(*(rank["peaks"] for rank in ranks), strict=True)]
        alone = alone or peaks
        cells = [f"{peak / 2**20:.0f} ({peak * size / whole:.2f})" for peak, whole in zip(peaks, alone, strict=True)]
        print(f"| `{layout}` | {' | '.join(cells)} |", flush=True)


def balance(folder: str) -> None:
    print("| documents | split | millions of pairs on each rank | busiest / mean | seconds for a step |")
    print(f"|{' --- |' * 5}")
    result, _ = measure(__file__, 2, "balance", folder)
    for key, pairs in result["pairs"].items():
        listed = ", ".join(f"{count:.2f}" for count in pairs)
        print(f"| {key} | {listed} | {max(pairs) / statistics.mean(pairs):.2f} | {result['seconds'][key]:.2f} |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        (measure_memory if sys.argv[2] == "memory" else measure_balance)(*sys.argv[3:])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            for part in sys.argv[1:] or ("memory", "balance"):
                {"memory": memory, "balance": balance}[part](scratch)
