"""What a loss of the user's own costs: on the fast way with its checks, and on the exact way."""

import argparse
import tempfile
import time
from itertools import pairwise
from typing import Any

import torch
import transformers
from entrants import arguments
from ranks import on_ranks, reset_peak, resident_bytes
from results import table

import hf_parallel

LAYOUTS = ["dp_replicate=2", "dp_shard=2", "tp=2", "cp=2", "pp=2"]
ROWS, LENGTH, STEPS = 8, 256, 7
SHAPE = {"hidden_size": 256, "intermediate_size": 704, "num_attention_heads": 4, "num_hidden_layers": 8}
LOSSES: dict[str, Any] = {"stock": None, "fast way": lambda mean: mean, "exact way": torch.sqrt}


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.ends.append(time.perf_counter())


def train(layout: str, name: str, accumulation: int) -> tuple[float, int]:
    """The seconds of the fastest step, which has no trial, and the peak of memory above that of the bare process."""

    def loss(outputs: Any, labels: torch.Tensor, num_items_in_batch: Any) -> torch.Tensor:
        mean = torch.nn.functional.cross_entropy(outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        return LOSSES[name](mean)

    reset_peak()
    bare, plugin, clock = resident_bytes(), hf_parallel.ParallelPlugin.from_spec(layout), Clock()
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=2048, **SHAPE))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(2048, (ROWS * STEPS, LENGTH))]
    rows = ROWS // accumulation // (2 if layout.startswith("dp") else 1)
    with tempfile.TemporaryDirectory() as folder:
        args = arguments(folder, per_device_train_batch_size=rows, gradient_accumulation_steps=accumulation)
        options: Any = {"compute_loss_func": LOSSES[name] and loss, "callbacks": [clock], "parallel_plugin": plugin}
        trainer = hf_parallel.Trainer(model, args, train_dataset=data, **options)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return min(end - start for start, end in pairwise(clock.ends)), resident_bytes("VmHWM") - bare


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layouts", nargs="*", default=LAYOUTS)
    print(table(["layout", "accumulation steps", *(f"{name}: s, MiB" for name in LOSSES)], []))
    for layout in parser.parse_args().layouts:
        for accumulation in (1, 4) if layout == "dp_replicate=2" else (4,):
            runs = [zip(*on_ranks(2, "own_loss.train", layout, name, accumulation), strict=True) for name in LOSSES]
            cells = [f"{max(seconds):.2f}, {max(peaks) / 2**20:.0f}" for seconds, peaks in runs]
            print(f"| `{layout}` | {accumulation} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
