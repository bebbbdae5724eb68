"""Peak memory of each of 4 ranks while a 1-billion-parameter Llama is initialised, saved and loaded.

The bound is 1.3 x the rank's share of the weights, plus the model's largest tensor. Usage: memory.py [LAYOUT ...]
"""

import sys
import tempfile

import torch
from ranks import measure, report, reset_peak, resident_bytes
from transformers import AutoModelForCausalLM, LlamaConfig

from hf_parallel import ParallelPlugin, Trainer, TrainingArguments
from hf_parallel.distributed.shard_spec import local

LAYOUTS = ["tp=4", "pp=4", "dp_shard=4", "tp=2,dp_shard=2"]
# The shape of TinyLlama: 1.1 billion parameters.
SHAPE = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "num_key_value_heads": 4}
CONFIG = LlamaConfig(**SHAPE, num_hidden_layers=22, vocab_size=32000)
LARGEST_TENSOR = 4 * CONFIG.vocab_size * CONFIG.hidden_size


def measure_rank(layout: str, folder: str, phase: str) -> None:
    plugin, args = ParallelPlugin.from_spec(layout), TrainingArguments(folder)
    reset_peak()
    bare = resident_bytes()
    if phase == "init":
        model = plugin.from_config(AutoModelForCausalLM, CONFIG)
    else:
        model = plugin.from_pretrained(AutoModelForCausalLM, folder, dtype=torch.float32)
    trainer = Trainer(model, args, parallel_plugin=plugin)
    peaks = {phase: resident_bytes("VmHWM") - bare}
    if phase == "init":
        reset_peak()
        trainer.save_model()
        peaks["save"] = resident_bytes("VmHWM") - bare
    report(share=sum(local(parameter).nbytes for parameter in model.parameters()), peaks=peaks)
    trainer.end()


def main(layouts: list[str]) -> None:
    print("| layout | phase | share, MiB | peak, MiB | bound, MiB |\n| --- | --- | --- | --- | --- |")
    exceeded = False
    for layout in layouts:
        with tempfile.TemporaryDirectory() as folder:
            ranks = [rank for phase in ("init", "load") for rank in measure(__file__, 4, layout, folder, phase)]
        for phase in ("init", "save", "load"):
            rows = [
                (r["share"], r["peaks"][phase], 1.3 * r["share"] + LARGEST_TENSOR) for r in ranks if phase in r["peaks"]
            ]
            share, peak, bound = max(rows, key=lambda row: row[1] / row[2])  # the rank that is nearest to its bound
            exceeded |= peak > bound
            print(
                f"| `{layout}` | {phase} | {share / 2**20:.0f} | {peak / 2**20:.0f} | {bound / 2**20:.0f} |", flush=True
            )
    sys.exit("A rank exceeded its bound." if exceeded else 0)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure_rank(*sys.argv[2:])
    else:
        main(sys.argv[1:] or LAYOUTS)
