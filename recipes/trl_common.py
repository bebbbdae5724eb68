"""What the recipes that use TRL share."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import datasets
import torch
from common import ModelArguments, main
from transformers import AutoTokenizer

import hf_parallel

try:
    import trl as trl
except ModuleNotFoundError:
    sys.exit("error: This recipe needs TRL. Run `pip install trl`.")


def chat_tokenizer(source: ModelArguments) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(source.tokenizer_name or source.model_name_or_path)
    if not tokenizer.chat_template:
        raise ValueError("The tokenizer has no chat template. Choose a chat model, or give its --tokenizer_name.")
    return tokenizer


def as_turns(rows: datasets.Dataset, **roles: str) -> datasets.Dataset:
    """Each column that is named becomes a conversation of one turn."""
    return datasets.Dataset.from_list(
        [row | {column: [{"role": role, "content": row[column]}] for column, role in roles.items()} for row in rows]
    )


def post_train(build: Callable[..., Any], flags: Sequence[type], defaults: Mapping[str, Any], steps: int) -> None:
    """TRL loads the models itself. After `install` each rank reads only its share of them."""
    hf_parallel.install()
    has_bf16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported()
    usual = {"model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct", "num_train_epochs": None, "logging_steps": 1}
    usual |= {"save_strategy": "no", "bf16": has_bf16 and "--fp16" not in sys.argv, "activation_checkpointing": False}
    main(build, flags, usual | dict(defaults), steps)
