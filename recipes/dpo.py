"""Teach a chat model to prefer one answer to another, with TRL's DPO, in any layout. Its reference is sharded too.

accelerate launch --multi_gpu --num_processes 2 recipes/dpo.py --parallel_config tp=2 --train_file preferences.jsonl
"""

from dataclasses import dataclass, field
from typing import Any

import datasets
from chat_data import PROMPTS
from common import ModelArguments, layout
from data_sources import SourceArguments, Table, hold_out, load_splits
from examples import preferences
from trl_common import as_turns, chat_tokenizer, post_train, trl

import hf_parallel

_CHOSEN, _REJECTED = ("chosen", "preferred", "accepted"), ("rejected", "dispreferred")


@dataclass
class PreferenceArguments(SourceArguments):
    prompt_column: str | None = field(default=None, metadata={"help": "What the user says."})
    chosen_column: str | None = field(default=None, metadata={"help": "The better answer."})
    rejected_column: str | None = field(default=None, metadata={"help": "The worse answer."})


@dataclass
class Arguments(trl.DPOConfig, hf_parallel.TrainingArguments):
    pass


def select_preferences(table: Table, data: PreferenceArguments) -> datasets.Dataset:
    chosen = table.column("--chosen_column", data.chosen_column, _CHOSEN, table.named(*PROMPTS, *_REJECTED))
    rejected = table.column("--rejected_column", data.rejected_column, _REJECTED, [chosen, *table.named(*PROMPTS)])
    prompt = table.column("--prompt_column", data.prompt_column, PROMPTS, [chosen, rejected])
    return table.texts(prompt=prompt, chosen=chosen, rejected=rejected)


def build_trainer(source: ModelArguments, data: PreferenceArguments, args: Any) -> Any:
    splits = hold_out(*load_splits(data, lambda table: select_preferences(table, data), preferences), data, args.seed)
    training, held_out = (as_turns(rows, prompt="user", chosen="assistant", rejected="assistant") for rows in splits)
    options: dict[str, Any] = {"processing_class": chat_tokenizer(source), "parallel_plugin": layout(args)}
    return trl.DPOTrainer(
        source.model_name_or_path, None, args, train_dataset=training, eval_dataset=held_out, **options
    )


if __name__ == "__main__":
    defaults = {"output_dir": "outputs/dpo", "learning_rate": 5e-6, "include_num_input_tokens_seen": True}
    defaults |= {"per_device_train_batch_size": 4}
    post_train(build_trainer, (ModelArguments, PreferenceArguments, Arguments), defaults, steps=10)
