"""What the contests need to know first: the hardware, its matmul limit, and the model's sizes."""

import platform
import time
from collections.abc import Callable
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from contests import Work
from ranks import cores
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from hf_parallel.modeling.flops import ModelFlops
from hf_parallel.modeling.structure import ModelStructure
from hf_parallel.utils.cpu_malloc import keep_freed_memory

_ROUNDS, _PRODUCTS = 6, 4


def describe() -> dict[str, Any]:
    gpus = torch.cuda.device_count()
    names = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    processor = names[0].partition(":")[2].strip() if names else platform.machine()
    return {
        "gpus": gpus,
        "hardware": f"{gpus} x {torch.cuda.get_device_name()}" if gpus else f"{cores()} cores of {processor}",
        "versions": {name: version(name) for name in ("torch", "transformers", "accelerate")},
    }


@torch.no_grad()
def matmul_limit() -> float:
    """FLOP/s of all ranks on large square matrices, on a CPU by the faster of torch's two libraries."""
    has_onednn = not torch.cuda.is_available() and torch.backends.mkldnn.is_available()
    return max(_best_rate(torch.mm), _best_rate(_by_onednn) if has_onednn else 0)


def _by_onednn(left: Tensor, right: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")


def _best_rate(multiply: Callable[[Tensor, Tensor], Tensor]) -> float:
    """A round ends when the last rank is done."""
    device, dtype, side = ("cuda", torch.bfloat16, 8192) if torch.cuda.is_available() else ("cpu", torch.float32, 1536)
    left, right = torch.randn(2, side, side, device=device, dtype=dtype)
    keep_freed_memory()
    ends = []
    for _ in range(_ROUNDS + 1):
        for _ in range(_PRODUCTS):
            product = multiply(left, right)
        float(product[0, 0])  # Reading a value waits for a GPU.
        if dist.is_initialized():
            dist.barrier()
        ends.append(time.perf_counter())
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    return ranks * _PRODUCTS * 2 * side**3 / min(after - before for before, after in pairwise(ends))


def prepare_model(work: Work, ranks: int, folder: str) -> dict[str, Any]:
    """Where to load the work's model, and its FLOPs for a token, a label and a pair of tokens.

    If heads must be added, or there is only a config file, the model gets random weights and is saved to `folder`.
    On one GPU each entrant draws them itself.
    """
    name, divisor = work.model, ranks if work.even_heads else 1
    config = AutoConfig.from_pretrained(name)
    heads = config.num_attention_heads
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    if missing := -key_heads % divisor:
        heads = heads // key_heads * (key_heads + missing)
        config.update({"num_attention_heads": heads, "num_key_value_heads": key_heads + missing, "head_dim": size})
    is_new = not work.one_gpu and (missing > 0 or Path(name).is_file())
    torch.manual_seed(0)
    with torch.device("cpu" if is_new else "meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    if is_new:
        model.save_pretrained(folder)
    for_a_weight = 4 if work.lora else 6  # A frozen weight needs no gradient.
    active = ModelFlops.of(ModelStructure(model)) if work.has_experts else None
    return {
        "path": folder if is_new else name,
        "token": active.of_blocks
        if active
        else for_a_weight * model.base_model.num_parameters(exclude_embeddings=True),
        "label": for_a_weight * model.get_output_embeddings().weight.numel(),
        "pair": 12 * config.num_hidden_layers * heads * size,
    }
