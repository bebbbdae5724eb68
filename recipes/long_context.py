"""Fine-tune on long rows of packed documents, none of which sees another, with each row split over all ranks.

accelerate launch --multi_gpu --num_processes 2 recipes/long_context.py
"""

import os

import torch
from causal_lm import Recipe, main
from torch.nn.utils.rnn import pad_sequence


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


if __name__ == "__main__":
    defaults = {
        "parallel_config": os.environ.get("HF_PARALLEL_CONFIG") or f"cp={os.environ.get('WORLD_SIZE', 1)}",
        "output_dir": "outputs/long_context",
        "block_size": 2048,
        "max_eval_samples": 1,
        "per_device_train_batch_size": 1,
        "per_device_eval_batch_size": 1,
    }
    main(Recipe(pack, collate, defaults, steps=4))
