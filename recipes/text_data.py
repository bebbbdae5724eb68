"""The texts that a recipe trains on: a dataset, a file, or the Python language reference."""

import codecs
import csv
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import datasets

_BUILDERS = {".txt": "text", ".text": "text", ".md": "text", ".jsonl": "json", ".json": "json", ".ndjson": "json"}
_BUILDERS |= {".csv": "csv", ".tsv": "csv", ".parquet": "parquet"}


@dataclass
class DataArguments:
    dataset_name: str | None = field(default=None, metadata={"help": "A dataset on the Hub, or its folder."})
    dataset_config_name: str | None = field(default=None, metadata={"help": "Which of its configurations."})
    train_file: str | None = field(default=None, metadata={"help": "A text, JSON Lines, CSV or Parquet file."})
    validation_file: str | None = field(
        default=None, metadata={"help": "Else a part of the training text is held out."}
    )
    text_column: str | None = field(default=None, metadata={"help": "By default 'text', or the only column of text."})
    block_size: int = field(default=128, metadata={"help": "The tokens in one sample."})
    max_eval_samples: int = field(default=16, metadata={"help": "The most blocks to evaluate on."})

    def __post_init__(self) -> None:
        if self.dataset_name and self.train_file:
            raise ValueError("Give --dataset_name or --train_file, not both.")
        if self.block_size < 2 or self.max_eval_samples < 1:
            raise ValueError("--block_size must be at least 2, and --max_eval_samples at least 1.")


def load_texts(data: DataArguments) -> tuple[datasets.Dataset, datasets.Dataset | None]:
    """The training texts, and the held-out ones if any were given, each in a column named "text"."""
    held_out = None
    if data.train_file:
        training = _read_file(data.train_file, data.text_column)
    elif data.dataset_name:
        splits = datasets.load_dataset(data.dataset_name, data.dataset_config_name)
        if "train" not in splits:
            raise ValueError(f"{data.dataset_name} has no train split, only {', '.join(splits)}.")
        training = _texts(splits["train"], data.text_column, data.dataset_name)
        if name := next((name for name in ("validation", "test") if name in splits), None):
            held_out = _texts(splits[name], data.text_column, data.dataset_name)
    else:
        # Some topics repeat, and a repeat in the held-out text would flatter its loss.
        training = datasets.Dataset.from_dict({"text": list(dict.fromkeys(topics[name] for name in sorted(topics)))})
    return training, _read_file(data.validation_file, data.text_column) if data.validation_file else held_out


def _read_file(name: str, column: str | None) -> datasets.Dataset:
    path = Path(name).expanduser()
    if not path.is_file():
        raise ValueError(f"The data file {name!r} does not exist.")
    if (builder := _BUILDERS.get(path.suffix.lower())) is None:
        raise ValueError(f"Cannot tell the format of {name!r}. Its name must end in one of {', '.join(_BUILDERS)}.")
    try:
        options: dict[str, Any] = {} if builder == "parquet" else {"encoding": _encoding(path)}
        if builder == "text":
            options["sample_by"] = "document"
        if builder == "csv":
            options |= {"sep": _separator(path, options["encoding"]), "keep_default_na": False, "index_col": False}
        with warnings.catch_warnings():
            # pandas only warns when it drops the end of a row that has more values than the header.
            warnings.filterwarnings("error", "Length of header or names does not match")
            rows = datasets.load_dataset(builder, data_files=str(path), split="train", **options)
    except (ValueError, StopIteration, datasets.exceptions.DatasetGenerationError) as error:
        raise ValueError(
            f"Cannot read {name!r} as {builder}: {str(error.__cause__ or error) or 'it is empty'}"
        ) from None
    return _texts(rows, column, name)


def _encoding(path: Path) -> str:
    with path.open("rb") as stream:
        start = stream.read(3)
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return "utf-8-sig" if start == codecs.BOM_UTF8 else "utf-8"


def _separator(path: Path, encoding: str) -> str:
    """The one that cuts the header into the most columns."""
    with path.open(encoding=encoding) as stream:
        header = next(line for line in stream if line.strip())
    choices = "\t" if path.suffix.lower() == ".tsv" else ",;\t|"
    return max(choices, key=lambda separator: len(next(csv.reader([header], delimiter=separator))))


def _texts(rows: datasets.Dataset, column: str | None, source: str) -> datasets.Dataset:
    textual = [name for name, kind in rows.features.items() if "string" in getattr(kind, "dtype", "")]
    named = [name for name in textual if name.strip().lower() == (column or "text").lower()]
    found = named or ([] if column else textual)
    if len(found) != 1:
        raise ValueError(
            f"Cannot tell which column of {source!r} to train on. Give --text_column; its text columns are {textual}."
        )
    rows = rows.select_columns(found).rename_columns({found[0]: "text"})
    rows = rows.filter(lambda text: bool(text and text.strip()), input_columns="text")
    if len(rows) == 0:
        raise ValueError(f"{source!r} holds no text.")
    return rows
