"""Fine-tune T5, or another encoder-decoder, on pairs of texts, and score what it generates, in any layout.

accelerate launch --multi_gpu --num_processes 2 recipes/t5.py --parallel_config pp=2
"""

from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import Any

import datasets
import transformers
from common import ModelArguments, TrainingArguments, layout, load_model, load_tokenizer, main
from data_sources import SourceArguments, Table, hold_out, load_splits
from examples import dates
from transformers import AutoModelForSeq2SeqLM, DataCollatorForSeq2Seq, EvalPrediction

import hf_parallel

_SOURCES = ("source", "input", "text", "document", "article", "question", "prompt")
_TARGETS = ("target", "output", "summary", "highlights", "answer", "completion", "response")


@dataclass
class PairArguments(SourceArguments):
    source_column: str | None = field(default=None, metadata={"help": "What the model reads."})
    target_column: str | None = field(default=None, metadata={"help": "What it should write."})
    source_prefix: str = field(default="", metadata={"help": "Put before each source, such as 'summarize: '."})
    max_source_length: int = field(default=512, metadata={"help": "Longer sources lose their end."})
    max_target_length: int = field(default=64, metadata={"help": "Longer targets lose their end."})

    def __post_init__(self) -> None:
        super().__post_init__()
        if min(self.max_source_length, self.max_target_length) < 3:
            raise ValueError("--max_source_length and --max_target_length must be at least 3.")


@dataclass
class Seq2SeqArguments(TrainingArguments, transformers.Seq2SeqTrainingArguments):
    predict_with_generate: bool = True


def select_pairs(table: Table, data: PairArguments) -> datasets.Dataset:
    sources = table.named(data.source_column) if data.source_column else table.named(*_SOURCES)
    target = table.column("--target_column", data.target_column, _TARGETS, sources)
    return table.texts(source=table.column("--source_column", data.source_column, _SOURCES, [target]), target=target)


def word_f1(written: list[str], wanted: list[str]) -> float:
    return 2 * (Counter(written) & Counter(wanted)).total() / max(len(written) + len(wanted), 1)


def score(result: EvalPrediction, tokenizer: Any) -> dict[str, float]:
    written, wanted = (
        [tokenizer.decode(row[row >= 0], skip_special_tokens=True).split() for row in rows]
        for rows in (result.predictions, result.label_ids)
    )
    exact = [ours == theirs for ours, theirs in zip(written, wanted, strict=True)]
    return {"exact_match": fmean(exact), "word_f1": fmean(map(word_f1, written, wanted))}


def build_trainer(source: ModelArguments, data: PairArguments, args: Seq2SeqArguments) -> hf_parallel.Trainer:
    splits = hold_out(*load_splits(data, lambda table: select_pairs(table, data), dates), data, args.seed)
    model = load_model(AutoModelForSeq2SeqLM, source, args)
    tokenizer = load_tokenizer(source, model)
    args.generation_max_length = args.generation_max_length or data.max_target_length + 1  # and the start token

    def encode(rows: dict[str, list[str]]) -> dict[str, Any]:
        sources = [data.source_prefix + text for text in rows["source"]]
        targets = tokenizer(text_target=rows["target"], truncation=True, max_length=data.max_target_length)
        inputs = tokenizer(sources, truncation=True, max_length=data.max_source_length, return_token_type_ids=False)
        return {**inputs, "labels": targets["input_ids"]}

    training, held_out = (rows.map(encode, batched=True, remove_columns=rows.column_names) for rows in splits)
    return hf_parallel.Seq2SeqTrainer(
        model=model,
        args=args,
        train_dataset=training,
        eval_dataset=held_out,
        data_collator=DataCollatorForSeq2Seq(tokenizer, model),
        processing_class=tokenizer,
        compute_metrics=partial(score, tokenizer=tokenizer) if args.predict_with_generate else None,
        parallel_plugin=layout(args),
    )


if __name__ == "__main__":
    defaults = {
        "model_name_or_path": "google-t5/t5-small",
        "output_dir": "outputs/t5",
        "learning_rate": 1e-3,
        "per_device_train_batch_size": 16,
        "per_device_eval_batch_size": 32,
        "max_eval_samples": 32,
    }
    main(build_trainer, (ModelArguments, PairArguments, Seq2SeqArguments), defaults, steps=60)
