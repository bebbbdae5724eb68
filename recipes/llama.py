"""Fine-tune or pretrain a causal language model, in any layout.

accelerate launch recipes/llama.py
accelerate launch --multi_gpu --num_processes 2 recipes/llama.py --parallel_config pp=2
"""

from itertools import chain

import torch
from causal_lm import Recipe, main


def blocks(texts: list[list[int]], length: int) -> dict[str, list[list[int]]]:
    tokens = list(chain.from_iterable(texts))
    return {"input_ids": [tokens[start : start + length] for start in range(0, len(tokens) - 1, length)]}


def collate(rows: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
    """Padding comes last and has no label, so causal attention needs no mask to ignore it."""
    labels = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], True, -100)
    return {"input_ids": labels.clamp(min=0), "labels": labels}


if __name__ == "__main__":
    main(Recipe(blocks, collate))
