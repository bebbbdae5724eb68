"""The texts that a language model trains on: a dataset, a file, or the Python language reference."""

from dataclasses import dataclass, field

import datasets
from data_sources import SourceArguments, Table, load_splits
from examples import language_reference

TEXT_COLUMNS = ("text", "content", "body", "document", "sentence", "review")


@dataclass
class DataArguments(SourceArguments):
    text_column: str | None = field(default=None, metadata={"help": "By default 'text', or the only column of text."})
    block_size: int = field(default=128, metadata={"help": "The tokens in one sample."})

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.block_size < 2:
            raise ValueError("--block_size must be at least 2.")


def load_texts(data: DataArguments) -> tuple[datasets.Dataset, datasets.Dataset | None]:
    """The training texts, and the held-out ones if any were given, each in a column named "text"."""

    def select(table: Table) -> datasets.Dataset:
        return table.texts(text=table.column("--text_column", data.text_column, TEXT_COLUMNS))

    return load_splits(data, select, language_reference)
