"""Where a recipe's rows come from, which columns it reads, and which rows it holds out."""

import logging
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import datasets
from data_files import read_file

_log = logging.getLogger("hf_parallel")
_SAMPLED_ROWS = 100


@dataclass
class SourceArguments:
    dataset_name: str | None = field(default=None, metadata={"help": "A dataset on the Hub, or its folder."})
    dataset_config_name: str | None = field(default=None, metadata={"help": "Which of its configurations."})
    train_file: str | None = field(default=None, metadata={"help": "A text, JSON, JSON Lines, CSV or Parquet file."})
    validation_file: str | None = field(default=None, metadata={"help": "Else some training samples are held out."})
    max_eval_samples: int = field(default=16, metadata={"help": "The most samples to evaluate on."})

    def __post_init__(self) -> None:
        if self.dataset_name and self.train_file:
            raise ValueError("Give --dataset_name or --train_file, not both.")
        if self.max_eval_samples < 1:
            raise ValueError("--max_eval_samples must be at least 1.")


@dataclass(frozen=True)
class Table:
    rows: datasets.Dataset
    source: str

    def named(self, *names: str) -> list[str]:
        """The columns that have one of these names, in any case and spacing."""
        return [column for column in self.rows.column_names if _bare(column) in map(_bare, names)]

    def column(self, flag: str, given: str | None, usual: Sequence[str], taken: Collection[str] = ()) -> str:
        """The column that `flag` gave; else the one with the first of the usual names, or with any; else the only
        column of words that is not taken."""
        if given:
            found = [given] if given in self.rows.column_names else self.named(given)
        else:
            candidates = (self.named(usual[0]), self.named(*usual), self._columns_of_words(usual))
            found = next(filter(None, ([name for name in names if name not in taken] for names in candidates)), [])
        if len(found) != 1:
            problem = f"has no column {given!r}" if given else f"has no column that is clearly the {usual[0]}"
            raise ValueError(f"{self.source!r} {problem}. Give {flag}; its columns are {self.rows.column_names}.")
        return found[0]

    def texts(self, **columns: str) -> datasets.Dataset:
        """These columns as text, under new names. A row whose first is blank is left out; the others must be filled."""
        (first, *others), features = columns.values(), self.rows.features

        def as_text(column: str, value: object) -> str:
            if isinstance(features[column], datasets.ClassLabel) and isinstance(value, int):
                return features[column].names[value] if value >= 0 else ""
            if isinstance(value, list | dict):
                raise ValueError(f"The column {column!r} of {self.source!r} holds {value!r:.80}, which is not text.")
            return "" if value is None else str(value)

        def is_kept(row: dict[str, object]) -> bool:
            if not as_text(first, row[first]).strip():
                return False
            for column in others:
                if isinstance(features[column], datasets.ClassLabel) and row[column] == -1:  # The Hub's "unlabelled"
                    return False
                if not as_text(column, row[column]).strip():
                    raise ValueError(f"In {self.source!r}, the row with {row[first]!r:.80} has nothing in {column!r}.")
            return True

        rows = self.rows.select_columns(list({*columns.values()})).filter(is_kept)
        if len(rows) == 0:
            raise ValueError(f"{self.source!r} holds no text in the column {first!r}.")
        _log.info("%s: %d rows of %s", self.source, len(rows), ", ".join(map(repr, columns.values())))
        return rows.map(
            lambda row: {name: as_text(column, row[column]) for name, column in columns.items()},
            remove_columns=rows.column_names,
            features=datasets.Features(dict.fromkeys(columns, datasets.Value("large_string"))),
        )

    def _columns_of_words(self, usual: Sequence[str]) -> list[str]:
        """None if a title or a first sample seems to have been taken for the header."""
        sample = self.rows[:_SAMPLED_ROWS]
        for name, values in sample.items():
            if (
                len(name.split()) > 4
                or name.endswith((".", "!", "?"))
                or {*map(_bare, map(str, values[:5]))} & {*usual}
            ):
                return []
        return [name for name in sample if any(isinstance(v, str) and any(map(str.isalpha, v)) for v in sample[name])]


def _bare(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()


def load_splits(
    data: SourceArguments, select: Callable[[Table], datasets.Dataset], examples: Callable[[], datasets.Dataset]
) -> tuple[datasets.Dataset, datasets.Dataset | None]:
    """What `select` takes from the training rows, and from the held-out ones if any were given."""
    held_out = None
    if data.train_file:
        training = select(Table(read_file(data.train_file), data.train_file))
    elif data.dataset_name:
        splits = datasets.load_dataset(data.dataset_name, data.dataset_config_name)
        if "train" not in splits:
            raise ValueError(f"{data.dataset_name} has no train split, only {', '.join(splits)}.")
        training = select(Table(splits["train"], data.dataset_name))
        held_out = next((Table(splits[n], data.dataset_name) for n in ("validation", "test") if n in splits), None)
    else:
        training = examples()
    if data.validation_file:
        held_out = Table(read_file(data.validation_file), data.validation_file)
    return training, held_out and select(held_out)


def hold_out(
    training: datasets.Dataset, held_out: datasets.Dataset | None, data: SourceArguments, seed: int
) -> tuple[datasets.Dataset, datasets.Dataset]:
    """Up to a tenth of the samples, if none were given. Of too many, some from all over: a file may be sorted."""
    if held_out is None:
        if len(training) < 2:
            raise ValueError("There is only one sample, so none can be held out. Give more, or --validation_file.")
        size = max(1, min(data.max_eval_samples, len(training) // 10))
        training, held_out = training.train_test_split(test_size=size, seed=seed).values()
    count = min(len(held_out), data.max_eval_samples)
    return training, held_out.select([number * len(held_out) // count for number in range(count)])
