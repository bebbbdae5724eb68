"""How long a save holds training up, plain and in the background, and how its time grows with the model's depth."""

import argparse
import statistics
import sys
import tempfile
import time
from typing import Any

import torch
import torch.distributed as dist
import transformers
from entrants import arguments
from ranks import on_ranks
from results import table

import hf_parallel

LAYOUTS = ["dp_shard=2", "tp=2", "pp=2"]
# The shape of SmolLM2-135M.
SMOL = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
SMOL |= {"num_hidden_layers": 30, "vocab_size": 49152, "tie_word_embeddings": True}
NARROW = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
NARROW |= {"vocab_size": 128}
SAVES, ROUNDS, MOST_OF_PLAIN, MOST_GROWTH = 5, 2, 0.25, 12


def seconds_of_saves(layout: str, family: str, shape: dict[str, Any], folder: str) -> dict[str, list[float]]:
    """That training stands still for each checkpoint, and that each `save_model` takes."""
    plugin, seconds = hf_parallel.ParallelPlugin.from_spec(f"{layout},verify=false"), dict[str, list[float]]()
    model = plugin.from_config(transformers.AutoModelForCausalLM, transformers.AutoConfig.for_model(family, **shape))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(100, (64, 16), generator=torch.manual_seed(0))]
    args = arguments(folder, per_device_train_batch_size=2, max_steps=10**4, save_total_limit=1)
    args.save_strategy, args.save_steps = "steps", 10**4  # The clock decides.
    trainer = hf_parallel.Trainer(model, args, train_dataset=data, parallel_plugin=plugin)

    class Clock(transformers.TrainerCallback):
        """The next save is due when the last is on the disk, as it would be in a run that saves now and then."""

        def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            self.began = time.perf_counter()

        def on_save(self, *args: Any, **kwargs: Any) -> None:
            seconds["checkpoint"] = [*seconds.get("checkpoint", []), time.perf_counter() - self.began]

        def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            is_idle = state.global_step > 0 and not trainer.accelerator.saver.is_writing
            control.should_training_stop = is_idle and len(seconds.get("checkpoint", ())) == SAVES
            control.should_save = is_idle and not control.should_training_stop
            dist.barrier()

    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(Clock())
    trainer.train()
    for _ in range(SAVES):
        began = time.perf_counter()
        trainer.save_model()
        seconds.setdefault("save_model", []).append(time.perf_counter() - began)
    return seconds


def measure(layout: str, family: str, shape: dict[str, Any], parent: str | None) -> dict[str, list[float]]:
    """Of the slower rank."""
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        ranks = on_ranks(2, "saving.seconds_of_saves", layout, family, shape, folder)
    return {what: [*map(max, *(rank[what] for rank in ranks))] for what in ranks[0]}


def stalls(layouts: list[str], parent: str | None) -> bool:
    print(table(["layout", "plain save, s", "background save, s", "share", "first background save, s", "share"], []))
    shares = []
    for layout in layouts:
        plain = statistics.median(measure(layout, "llama", SMOL, parent)["checkpoint"])
        first, *later = measure(f"{layout},async_save=true", "llama", SMOL, parent)["checkpoint"]
        shares += [first / plain, (usual := statistics.median(later)) / plain]
        print(f"| `{layout}` | {plain:.2f} | {usual:.2f} | {shares[-1]:.0%} | {first:.2f} | {first / plain:.0%} |")
    return max(shares) <= MOST_OF_PLAIN


def growth(parent: str | None) -> bool:
    """The depths take turns and the fastest save counts, as a shared machine's speed drifts."""
    print(table(["model", "what", "8 blocks, s", "80 blocks, s", "ratio"], []))
    ratios = []
    for family in ("llama", "mixtral"):
        runs = [measure("tp=2", family, NARROW | {"num_hidden_layers": blocks}, parent) for blocks in (8, 80) * ROUNDS]
        for what in runs[0]:
            shallow, deep = (min(min(run[what]) for run in runs[first::2]) for first in (0, 1))
            ratios.append(deep / shallow)
            print(f"| {family} | {what} | {shallow:.3f} | {deep:.3f} | {ratios[-1]:.1f} |")
    return max(ratios) <= MOST_GROWTH


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layouts", nargs="*", default=LAYOUTS, help="of two ranks")
    parser.add_argument("--folder", help="on the disk to measure; by default the temporary one")
    options = parser.parse_args()
    if not all([stalls(options.layouts, options.folder), growth(options.folder)]):
        sys.exit(f"A background save took over {MOST_OF_PLAIN:.0%} of a plain one, or time grew over {MOST_GROWTH} x.")


if __name__ == "__main__":
    main()
