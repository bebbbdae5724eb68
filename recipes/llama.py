"""Fine-tune or pretrain a causal language model, in any layout.

accelerate launch recipes/llama.py
accelerate launch --multi_gpu --num_processes 2 recipes/llama.py --parallel_config pp=2
"""

from itertools import chain

from causal_lm import Recipe, main
from common import pad_after


def blocks(texts: list[list[int]], length: int) -> dict[str, list[list[int]]]:
    tokens = list(chain.from_iterable(texts))
    return {"input_ids": [tokens[start : start + length] for start in range(0, len(tokens) - 1, length)]}


if __name__ == "__main__":
    main(Recipe(blocks, pad_after))
