"""Fine-tune on long rows of packed documents, none of which sees another, with each row split over all ranks.

accelerate launch --multi_gpu --num_processes 2 recipes/long_context.py
"""

import os
from importlib import import_module
from itertools import pairwise
from typing import Any

import torch
from causal_lm import Recipe, main
from common import log, pad_after
from torch.nn.utils.rnn import pad_sequence
from transformers import DataCollatorWithFlattening

_RECURRENT_LAYERS = {"linear_attention", "conv", "hybrid", "hybrid_sliding"}
# The hybrids that pass boundaries to every scan and convolution, and the packages whose kernels read them.
# Others may take boundaries and still let a state through, as Jamba's scan does.
KERNELS = {
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"), ("causal_conv1d", "fla")),
    **dict.fromkeys(("nemotron_h", "granitemoehybrid", "falcon_h1", "bamba"), ("causal_conv1d", "mamba_ssm")),
    **dict.fromkeys(("lfm2", "lfm2_moe"), ("causal_conv1d",)),
}


def pack(texts: list[list[int]], length: int) -> dict[str, list[list[int]]]:
    """Positions start again with each document, and with each row. That is how the model tells documents apart."""
    rows: list[list[int]] = [[]]
    positions: list[list[int]] = [[]]
    for text in texts:
        while text:
            if len(rows[-1]) == length:
                rows.append([])
                positions.append([])
            room = length - len(rows[-1])
            part, text = text[:room], text[room:]
            rows[-1] += part
            positions[-1] += range(len(part))
    kept = [number for number, row in enumerate(positions) if any(row)]  # Only a second token can be predicted.
    return {"input_ids": [rows[number] for number in kept], "position_ids": [positions[number] for number in kept]}


def collate(rows: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
    """There is no attention mask, as that would hide the documents. Padding is one more, without labels."""
    length = max(len(row["input_ids"]) for row in rows)
    tokens = pad_sequence([torch.tensor(row["input_ids"]) for row in rows], True, -100)
    positions = torch.tensor([[*row["position_ids"], *range(length - len(row["input_ids"]))] for row in rows])
    labels = tokens.masked_fill(positions == 0, -100)
    return {"input_ids": tokens.clamp(min=0), "position_ids": positions, "labels": labels}


def collate_with_boundaries(rows: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
    """Kernels read `seq_idx` and `cu_seq_lens_*`, not positions. Flash Linear Attention takes only one row."""
    documents = []
    for row in rows:
        starts = [place for place, position in enumerate(row["position_ids"]) if position == 0]
        documents += [{"input_ids": row["input_ids"][start:stop]} for start, stop in pairwise([*starts, None])]
    return DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)(documents)


def one_in_each_row(texts: list[list[int]], length: int) -> dict[str, list[list[int]]]:
    return {"input_ids": [row for text in texts for row in pack([text], length)["input_ids"]]}


def is_hybrid(model: Any) -> bool:
    """Whether tokens meet in scans or convolutions. A tower's do not count."""
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or ()
    blocks = getattr(decoder := model.get_decoder(), "layers", decoder)
    has_convolutions = any(isinstance(module, torch.nn.Conv1d) for module in blocks.modules())
    return has_convolutions or not _RECURRENT_LAYERS.isdisjoint(kinds)


def obstacle_to_packing(family: str, device: torch.device) -> str | None:
    if family not in KERNELS:
        return "are not known to keep packed documents apart"
    needs = f"keep packed documents apart only on a CUDA GPU, with {' and '.join(KERNELS[family])}"
    if device.type != "cuda":
        return needs
    for package in KERNELS[family]:
        try:
            import_module(package)
        except Exception as error:  # A build for another PyTorch may raise anything. Transformers then does without.
            return f"{needs} ({error})"
    return None


class LongContext(Recipe):
    def for_model(self, model: Any, device: torch.device) -> Recipe:
        if not is_hybrid(model):
            return self
        family = model.config.get_text_config().model_type
        if obstacle := obstacle_to_packing(family, device):
            log.warning("Each row holds one document, as the scans or convolutions of %s %s.", family, obstacle)
            return Recipe(one_in_each_row, pad_after)
        log.info("Documents are packed, and the kernels of %s are given their boundaries.", family)
        return Recipe(pack, collate_with_boundaries)


if __name__ == "__main__":
    defaults = {
        "parallel_config": os.environ.get("HF_PARALLEL_CONFIG") or f"cp={os.environ.get('WORLD_SIZE', 1)}",
        "output_dir": "outputs/long_context",
        "block_size": 2048,
        "max_eval_samples": 1,
        "per_device_train_batch_size": 1,
        "per_device_eval_batch_size": 1,
    }
    main(LongContext(pack, collate, defaults, steps=4))
