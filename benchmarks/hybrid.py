"""A hybrid under context parallelism: each rank's activations and arithmetic, against one process's.

It fails if a rank keeps over 30% of the activations, or does over 1.15 times its share of the arithmetic.
Usage: hybrid.py [TOKENS]
"""

import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import transformers
from ranks import measure, report
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from hf_parallel import ParallelPlugin, Trainer, TrainingArguments

TEXT: dict[str, Any] = {"hidden_size": 128, "intermediate_size": 384, "vocab_size": 1024, "num_hidden_layers": 4}
TEXT |= {"layer_types": ["linear_attention"] * 3 + ["full_attention"]}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
TEXT |= {"linear_num_key_heads": 4, "linear_num_value_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
TEXT |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [2, 1, 1]}}
TOWER = {"depth": 2, "num_heads": 2, "hidden_size": 32, "intermediate_size": 64, "out_hidden_size": TEXT["hidden_size"]}
MODELS = ("Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration")
LENGTH, RANKS = 16384, 4
LAYOUTS = (f"cp={RANKS}", f"cp={RANKS},cp_method=ulysses")
MOST_KEPT, MOST_WORK = 0.30, 1.15
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"


class Arithmetic(TorchDispatchMode):
    """FLOPs by kind, from the shapes that each kernel is given. Elementwise operations are left out."""

    def __init__(self) -> None:
        super().__init__()
        self.flops: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind not in (Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented  # What a subclass does comes back here.
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__.removesuffix("_")
        given = dict(zip((each.name for each in func._schema.arguments), args, strict=False), **kwargs or {})
        if name in ("mm", "bmm", "addmm", "baddbmm"):
            self.flops["products"] += 2 * args[name.endswith(("addmm", "addbmm"))].numel() * result.shape[-1]
        elif name == "_linear_pointwise":  # oneDNN's
            self.flops["products"] += 2 * args[0].numel() * result.shape[-1]
        elif name == "linalg_solve_triangular":
            self.flops["solves"] += args[0].shape[-1] * result.numel()
        elif name == "convolution":
            self.flops["convolutions"] += 2 * result.numel() * given["weight"][0].numel()
        elif name == "convolution_backward":
            gradients = sum(given["output_mask"][:2])
            self.flops["convolutions"] += 2 * gradients * args[0].numel() * given["weight"][0].numel()
        elif name.startswith(_ATTENTION):
            keys = given["key"].shape[2]
            seen = (keys + 1) / 2 if given.get("is_causal") else keys  # It computes a masked tile whole.
            products = 5 if name.endswith("backward") else 2
            self.flops["attention"] += round(2 * products * given["query"].numel() * seen)
        return result


class Activations(torch.autograd.graph.saved_tensors_hooks):
    """The bytes of the distinct storages that are saved for the backward pass, but for parameters."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__(self._note, lambda tensor: tensor)
        self._weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
        self._saved: dict[int, torch.UntypedStorage] = {}  # held, so that no address is used again

    def _note(self, tensor: Tensor) -> Tensor:
        if (storage := tensor.untyped_storage()).data_ptr() not in self._weights:
            self._saved[storage.data_ptr()] = storage
        return tensor.detach()

    def total(self) -> int:
        return sum(storage.nbytes() for storage in self._saved.values())


def config_of(model: str) -> Any:
    if model == MODELS[0]:
        return transformers.Qwen3_5TextConfig(**TEXT, use_cache=False)
    return transformers.Qwen3_5Config(text_config=TEXT | {"use_cache": False}, vision_config=TOWER)


def count_a_step(model: str, layout: str, length: int, folder: str) -> None:
    plugin = ParallelPlugin.from_spec(layout)
    args = TrainingArguments(folder, per_device_train_batch_size=1, max_steps=1, optim="sgd", save_strategy="no")
    tokens = torch.randint(TEXT["vocab_size"], (length,), generator=torch.Generator().manual_seed(0))
    auto = transformers.AutoModelForCausalLM if model == MODELS[0] else transformers.AutoModelForImageTextToText
    transformers.set_seed(0)
    module, data = plugin.from_config(auto, config_of(model)), [{"input_ids": tokens, "labels": tokens}]
    trainer = Trainer(module, args, train_dataset=data, parallel_plugin=plugin)
    activations, arithmetic = Activations(module), Arithmetic()
    with activations, arithmetic:
        loss = trainer.train().training_loss
    report(model=model, layout=layout, kept=activations.total(), flops=arithmetic.flops, loss=loss)


def main(length: int) -> None:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:  # Nothing is timed.
        alone = pool.submit(measure, __file__, 1, str(length), folder, "cp=1")
        split = measure(__file__, RANKS, str(length), folder, *LAYOUTS)
    kept_title = f"of one process's (at most {MOST_KEPT:.0%})"
    print(f"| model | layout | MiB kept | {kept_title} | GFLOPs | over its share (at most {MOST_WORK}) | loss |")
    print(f"|{' --- |' * 7}")
    failures, notes = [], []
    for one in alone.result():
        model, whole = one["model"], sum(one["flops"].values())
        print(f"| `{model}` | one process | {one['kept'] / 2**20:.0f} | | {whole / 1e9:.1f} | | {one['loss']:.5f} |")
        notes.append(f"{model}: " + ", ".join(f"{kind} {flops / whole:.1%}" for kind, flops in one["flops"].items()))
        for layout in LAYOUTS:
            ranks = [rank for rank in split if (rank["model"], rank["layout"]) == (model, layout)]
            kept, flops = max(rank["kept"] for rank in ranks), max(sum(rank["flops"].values()) for rank in ranks)
            share, work = kept / one["kept"], flops * RANKS / whole
            figures = f"{kept / 2**20:.0f} | {share:.1%} | {flops / 1e9:.1f} | {work:.3f} | {ranks[0]['loss']:.5f}"
            print(f"| | `{layout}` | {figures} |")
            failures += [f"{model} keeps too much under {layout}."] * (share > MOST_KEPT)
            failures += [f"{model} computes too much under {layout}."] * (work > MOST_WORK)
    print("", "One process's arithmetic:", *notes, sep="\n")
    sys.exit(" ".join(failures) or 0)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        for each in MODELS:
            for spec in sys.argv[4:]:
                count_a_step(each, spec, int(sys.argv[2]), sys.argv[3])
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
    else:
        main(int(sys.argv[1]) if sys.argv[1:] else LENGTH)
