"""Fine-tune BERT, or another encoder, to classify texts or pairs of texts, in any layout.

accelerate launch --multi_gpu --num_processes 2 recipes/bert_classification.py --parallel_config tp=2
"""

import re
import unicodedata
from dataclasses import dataclass, field
from typing import Any

import datasets
from common import ModelArguments, TrainingArguments, layout, load_model, load_tokenizer, log, main
from data_sources import SourceArguments, Table, hold_out, load_splits
from examples import docstrings
from text_data import TEXT_COLUMNS
from transformers import AutoModelForSequenceClassification, DataCollatorWithPadding, EvalPrediction

import hf_parallel

_LABEL_COLUMNS = ("label", "labels", "class", "category", "target", "sentiment", "intent")


@dataclass
class LabelledArguments(SourceArguments):
    text_column: str | None = field(default=None, metadata={"help": "By default 'text', or the only column of text."})
    text_pair_column: str | None = field(default=None, metadata={"help": "A second text, if pairs are classified."})
    label_column: str | None = field(default=None, metadata={"help": "By default 'label'. Names or numbers."})
    max_length: int = field(default=128, metadata={"help": "Longer texts lose their end."})


def select_labelled(table: Table, data: LabelledArguments) -> datasets.Dataset:
    texts = table.named(*TEXT_COLUMNS, *filter(None, [data.text_column, data.text_pair_column]))
    others = {"label": table.column("--label_column", data.label_column, _LABEL_COLUMNS, texts)}
    if data.text_pair_column:
        others["text_pair"] = table.column("--text_pair_column", data.text_pair_column, ())
    return table.texts(text=table.column("--text_column", data.text_column, TEXT_COLUMNS, others.values()), **others)


def class_of(label: str) -> str:
    """What `Spam` and `spam `, or `1` and `1.0`, have in common."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", " ".join(unicodedata.normalize("NFKC", label).split()).casefold())


def class_names(training: datasets.Dataset, held_out: datasets.Dataset | None) -> dict[str, str]:
    """Each class, in the order of the model's outputs, and its first spelling."""
    names = {class_of(label): label.strip() for label in reversed(training.unique("label"))}
    if not 2 <= len(names) <= max(20, len(training) // 2):
        raise ValueError(
            f"The {len(training)} training samples have {len(names)} different labels, such as {min(names)!r:.80}. "
            "It takes at least two classes, with several samples each. Is --label_column the right one?"
        )
    if held_out and (unseen := [label for label in held_out.unique("label") if class_of(label) not in names]):
        raise ValueError(f"The held-out label {unseen[0]!r} is not among those of training, {sorted(names)!r:.200}.")
    return {key: names[key] for key in sorted(names, key=lambda key: key.zfill(20) if key.isdecimal() else key)}


def accuracy(result: EvalPrediction) -> dict[str, float]:
    return {"accuracy": float((result.predictions == result.label_ids).mean())}


def best_class(logits: Any, labels: object) -> Any:
    return (logits[0] if isinstance(logits, tuple) else logits).argmax(-1)


def build_trainer(source: ModelArguments, data: LabelledArguments, args: TrainingArguments) -> hf_parallel.Trainer:
    splits = load_splits(data, lambda table: select_labelled(table, data), docstrings)
    names = class_names(*splits)
    numbers = {key: number for number, key in enumerate(names)}
    log.info("%d classes: %.300s", len(names), ", ".join(names.values()))
    model = load_model(
        AutoModelForSequenceClassification,
        source,
        args,
        id2label=dict(enumerate(names.values())),
        label2id={name: number for number, name in enumerate(names.values())},
        problem_type="single_label_classification",
        ignore_mismatched_sizes=True,  # A head for other classes is replaced.
    )
    tokenizer = load_tokenizer(source, model)
    length = min(data.max_length, tokenizer.model_max_length)
    if length <= tokenizer.num_special_tokens_to_add(pair=bool(data.text_pair_column)):
        raise ValueError(f"--max_length {data.max_length} leaves no room for text.")

    def encode(rows: dict[str, list[str]]) -> dict[str, Any]:
        tokens = tokenizer(rows["text"], rows.get("text_pair"), truncation=True, max_length=length)
        return {**tokens, "labels": [numbers[class_of(label)] for label in rows["label"]]}

    training, held_out = (
        rows.map(encode, batched=True, remove_columns=rows.column_names) for rows in hold_out(*splits, data, args.seed)
    )
    return hf_parallel.Trainer(
        model=model,
        args=args,
        train_dataset=training,
        eval_dataset=held_out,
        data_collator=DataCollatorWithPadding(tokenizer),
        processing_class=tokenizer,
        compute_metrics=accuracy,
        preprocess_logits_for_metrics=best_class,
        parallel_plugin=layout(args),
    )


if __name__ == "__main__":
    defaults = {
        "model_name_or_path": "google-bert/bert-base-uncased",
        "output_dir": "outputs/bert_classification",
        "learning_rate": 5e-5,
        "per_device_train_batch_size": 16,
        "max_eval_samples": 256,
    }
    main(build_trainer, (ModelArguments, LabelledArguments, TrainingArguments), defaults, steps=30)
