"""What each of 2 ranks holds of a Llama in NF4 with double quantization, and its peak while that is loaded.

A rank may hold 55% of the bytes that bitsandbytes holds for the quantized layers in one process. While it loads, it may
peak at 70% of them plus one block in bf16. Usage: qlora.py [LAYOUT ...]
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
from ranks import measure, report, reset_peak, resident_bytes
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, LlamaConfig

from hf_parallel import ParallelPlugin, Trainer, TrainingArguments
from hf_parallel.distributed.shard_spec import local
from hf_parallel.modeling.quantized import is_quantized

LAYOUTS = ["dp_shard=2", "tp=2", "pp=2"]
# 300 million parameters. The vocabulary is small, so that the blocks are nearly all of them, as in a large model.
SHAPE = {"hidden_size": 1024, "intermediate_size": 3584, "num_attention_heads": 16, "num_key_value_heads": 4}
CONFIG = LlamaConfig(**SHAPE, num_hidden_layers=22, vocab_size=512)
WARM_UP = LlamaConfig(hidden_size=128, intermediate_size=128, num_attention_heads=2, num_hidden_layers=2, vocab_size=64)
FILES = {"bf16": "bf16", "nf4": "NF4"}


def nf4() -> BitsAndBytesConfig:
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)


def write(config: LlamaConfig, folder: Path) -> tuple[int, int]:
    """The model in both forms. Returns the bytes of its quantized layers, and of one block in bf16."""
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder / "bf16")
    block = sum(parameter.nbytes for parameter in model.model.layers[0].parameters())
    model = AutoModelForCausalLM.from_pretrained(folder / "bf16", quantization_config=nf4())
    model.save_pretrained(folder / "nf4")
    weights = [layer.weight for layer in model.modules() if is_quantized(layer)]
    return sum(weight.nbytes + weight.absmax.nbytes + weight.nested_absmax.nbytes for weight in weights), block


def load(plugin: ParallelPlugin, folder: Path) -> Any:
    options = {"quantization_config": nf4()} if folder.name == "bf16" else {}
    model = peft.prepare_model_for_kbit_training(plugin.from_pretrained(AutoModelForCausalLM, folder, **options))
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
    return Trainer(model, TrainingArguments(str(folder.parent / "out")), parallel_plugin=plugin)


def measure_rank(layout: str, folder: str, file: str) -> None:
    plugin = ParallelPlugin.from_spec(layout)
    load(plugin, Path(folder, "warm-up", file))  # The code that this pages in is no part of a model.
    reset_peak()
    bare = resident_bytes()
    trainer = load(plugin, Path(folder, "model", file))
    peak = resident_bytes("VmHWM") - bare
    report(held=sum(local(layer.weight).nbytes for layer in trainer.model.modules() if is_quantized(layer)), peak=peak)
    trainer.end()


def main(layouts: list[str]) -> None:
    exceeded = False
    with tempfile.TemporaryDirectory() as folder:
        write(WARM_UP, Path(folder, "warm-up"))
        packed, block = write(CONFIG, Path(folder, "model"))
        bound = 0.7 * packed + block
        print(f"Packed weights: {packed / 2**20:.0f} MiB. Bound of the peak: {bound / 2**20:.0f} MiB.\n")
        print("| layout | file | held, of the packed weights | peak, MiB |\n| --- | --- | --- | --- |")
        for layout in layouts:
            for file, label in FILES.items():
                ranks = measure(__file__, 2, layout, folder, file, exact_memory=True)
                held, peak = (max(rank[figure] for rank in ranks) for figure in ("held", "peak"))
                exceeded |= held > 0.55 * packed or peak > bound
                print(f"| `{layout}` | {label} | {held / packed:.1%} | {peak / 2**20:.0f} |", flush=True)
    sys.exit("A rank exceeded its bound." if exceeded else 0)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure_rank(*sys.argv[2:])
    else:
        main(sys.argv[1:] or LAYOUTS)
