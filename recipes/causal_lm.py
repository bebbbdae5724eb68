"""What the recipes that train a causal language model on plain text share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import common
import datasets
import torch
from common import TrainingArguments, layout, load_model, load_tokenizer
from data_sources import hold_out
from text_data import DataArguments, load_texts
from transformers import AutoConfig, AutoModelForCausalLM

import hf_parallel


@dataclass
class ModelArguments(common.ModelArguments):
    config_name: str | None = field(
        default=None, metadata={"help": "Pretrain from this config, a Hub name, folder or JSON file, with new weights."}
    )


@dataclass(frozen=True)
class Recipe:
    """`blocks` makes samples of a given length from the tokens of several texts."""

    blocks: Callable[[list[list[int]], int], dict[str, list[list[int]]]]
    collate: Callable[[list[dict[str, list[int]]]], dict[str, torch.Tensor]]
    defaults: dict[str, Any] = field(default_factory=dict)  # of flags
    steps: int = 10  # if neither steps nor epochs are given

    def for_model(self, model: Any, device: torch.device) -> "Recipe":
        return self


def in_blocks(texts: datasets.Dataset, tokenizer: Any, length: int, recipe: Recipe) -> datasets.Dataset:
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def blocks(rows: dict[str, list[str]]) -> dict[str, list[list[int]]]:
        return recipe.blocks([ids + end for ids in tokenizer(rows["text"], verbose=False)["input_ids"]], length)

    return texts.map(blocks, batched=True, remove_columns=texts.column_names)


def load_data(
    data: DataArguments, tokenizer: Any, seed: int, recipe: Recipe
) -> tuple[datasets.Dataset, datasets.Dataset]:
    training, held_out = (
        None if t is None else in_blocks(t, tokenizer, data.block_size, recipe) for t in load_texts(data)
    )
    if training is None or len(training) < (2 if held_out is None else 1):
        raise ValueError(f"The text is too short for blocks of {data.block_size} tokens. Lower --block_size.")
    return hold_out(training, held_out, data, seed)


def build_trainer(
    source: ModelArguments, data: DataArguments, args: TrainingArguments, recipe: Recipe, **settings: Any
) -> hf_parallel.Trainer:
    """`settings` change the model's config."""
    if source.config_name:
        config = AutoConfig.from_pretrained(source.config_name, **settings)
        plugin = layout(args) or hf_parallel.ParallelPlugin()
        model = plugin.from_config(AutoModelForCausalLM, config, seed=args.seed, dtype=torch.float32)
    else:
        model = load_model(AutoModelForCausalLM, source, args, **settings)
    tokenizer, recipe = load_tokenizer(source, model), recipe.for_model(model, args.device)
    training, held_out = load_data(data, tokenizer, args.seed, recipe)
    return hf_parallel.Trainer(
        model=model,
        args=args,
        train_dataset=training,
        eval_dataset=held_out,
        data_collator=recipe.collate,
        processing_class=tokenizer,
        parallel_plugin=layout(args),
    )


def main(recipe: Recipe) -> None:
    flags = ModelArguments, DataArguments, TrainingArguments
    common.main(partial(build_trainer, recipe=recipe), flags, recipe.defaults, recipe.steps)
