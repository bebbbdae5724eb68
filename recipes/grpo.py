"""Teach a chat model to give answers that can be checked, with TRL's GRPO, in any layout.

accelerate launch --multi_gpu --num_processes 2 recipes/grpo.py --parallel_config dp_shard=2 --train_file questions.csv
"""

from dataclasses import dataclass, field
from difflib import SequenceMatcher
from typing import Any

import datasets
from chat_data import ANSWERS, PROMPTS, Turns
from common import ModelArguments, layout
from data_sources import SourceArguments, Table, hold_out, load_splits
from examples import questions
from trl_common import as_turns, chat_tokenizer, post_train, trl

import hf_parallel


@dataclass
class QuestionArguments(SourceArguments):
    prompt_column: str | None = field(default=None, metadata={"help": "What the user asks."})
    completion_column: str | None = field(default=None, metadata={"help": "The right answer."})


@dataclass
class Arguments(trl.GRPOConfig, hf_parallel.TrainingArguments):
    pass


def exact_match(completions: list[Turns], answer: list[str], **_: Any) -> list[float]:
    return [
        float(_bare(turns[-1]["content"]) == _bare(right)) for turns, right in zip(completions, answer, strict=True)
    ]


def similarity(completions: list[Turns], answer: list[str], **_: Any) -> list[float]:
    """It tells completions apart while none is right yet."""
    pairs = zip(completions, answer, strict=True)
    return [SequenceMatcher(None, _bare(turns[-1]["content"]), _bare(right)).ratio() for turns, right in pairs]


def _bare(text: str) -> str:
    return " ".join(text.casefold().split()).rstrip(".")


def select_questions(table: Table, data: QuestionArguments) -> datasets.Dataset:
    answer = table.column("--completion_column", data.completion_column, ANSWERS, table.named(*PROMPTS))
    return table.texts(prompt=table.column("--prompt_column", data.prompt_column, PROMPTS, [answer]), answer=answer)


def build_trainer(source: ModelArguments, data: QuestionArguments, args: Any) -> Any:
    splits = hold_out(*load_splits(data, lambda table: select_questions(table, data), questions), data, args.seed)
    training, held_out = (as_turns(rows, prompt="user") for rows in splits)
    options: dict[str, Any] = {"processing_class": chat_tokenizer(source), "parallel_plugin": layout(args)}
    return trl.GRPOTrainer(source.model_name_or_path, [exact_match, similarity], args, training, held_out, **options)


if __name__ == "__main__":
    defaults = {"output_dir": "outputs/grpo", "learning_rate": 2e-5, "max_completion_length": 12}
    defaults |= {"num_generations": 8, "num_generations_eval": 2, "per_device_train_batch_size": 8}
    post_train(build_trainer, (ModelArguments, QuestionArguments, Arguments), defaults, steps=10)
