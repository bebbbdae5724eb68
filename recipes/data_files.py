"""Reading a data file as people save it. No type is guessed: every plain value arrives as the text that was written."""

import csv
import json
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

import datasets

Row = dict[str, Any]


def read_file(name: str) -> datasets.Dataset:
    path = Path(name).expanduser()
    if not path.is_file():
        raise ValueError(f"The data file {name!r} does not exist.")
    if (suffix := path.suffix.lower()) not in (suffixes := [*_READERS, ".parquet"]):
        raise ValueError(f"Cannot tell the format of {name!r}. Its name must end in one of {', '.join(suffixes)}.")
    try:
        if suffix == ".parquet":
            return datasets.load_dataset("parquet", data_files=str(path), split="train")
        # The rows go to a cache on disk, so a file need not fit in memory. Its size and age tell whether it changed.
        features, status = _features(path), path.stat()
        source = {"path": path.resolve(), "features": features, "version": (status.st_size, status.st_mtime_ns)}
        return datasets.Dataset.from_generator(_filled_rows, features, gen_kwargs=source)
    except UnicodeError as error:
        raise ValueError(f"Cannot read {name!r}: {error}. Save it as UTF-8.") from None
    except (ValueError, OSError, RecursionError, datasets.exceptions.DatasetGenerationError) as error:
        raise ValueError(f"Cannot read {name!r}: {' '.join(str(error.__cause__ or error).split())}") from None


def _features(path: Path) -> datasets.Features:
    is_nested: dict[str, bool] = {}
    for row in _rows(path):
        for column, value in row.items():
            is_nested[column] = is_nested.get(column, False) or isinstance(value, list | dict)
    if not is_nested:
        raise ValueError("it is empty, or has only a header.")
    return datasets.Features(
        {column: datasets.Json() if nested else datasets.Value("large_string") for column, nested in is_nested.items()}
    )


def _filled_rows(path: Path, features: datasets.Features, version: object) -> Iterator[Row]:
    for row in _rows(path):
        values = {column: row.get(column) for column in features}
        yield {column: json.dumps(value) if isinstance(value, bool) else value for column, value in values.items()}


def _rows(path: Path) -> Iterator[Row]:
    with path.open("rb") as raw:
        encoding = json.detect_encoding(start := raw.read(8192))
    if encoding.endswith(("-le", "-be")):  # These are its guesses where there is no mark, and can be wrong.
        encoding = "utf-8"
    # Scraped text holds stray NULs. In a wider encoding, every other byte of most scripts is NUL or another low one.
    start = start.rstrip(b"\0")
    if encoding == "utf-8" and b"\0" in start and sum(byte < 32 for byte in start) > 0.4 * len(start):
        raise UnicodeError("it is full of NUL bytes, as UTF-16 or UTF-32 without a byte-order mark is")
    with path.open(encoding=encoding) as stream:
        yield from _READERS[path.suffix.lower()](stream)


def _text_rows(stream: TextIO) -> Iterator[Row]:
    yield {"text": stream.read().rstrip().lstrip("\n")}


def _json_rows(stream: TextIO) -> Iterator[Row]:
    for line, value in _json_values(stream):
        for row in value if isinstance(value, list) else [value]:
            if isinstance(row, list):
                raise ValueError(f'line {line} holds a list where a row like {{"text": "..."}} belongs.')
            if row is not None:
                yield row if isinstance(row, dict) else {"text": row}


def _json_values(stream: TextIO) -> Iterator[tuple[int, Any]]:
    """Each value with its first line. JSON Lines has one on each line, and JSON one that may take all of them."""
    decode = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None).decode
    line, text = 1, ""
    while (more := stream.read(len(text)) + stream.readline()) or text:  # An unfinished value doubles in length.
        text += more
        try:
            if text.strip():
                yield line, decode(text)
            line, text = line + text.count("\n"), ""
        except json.JSONDecodeError as error:
            if error.pos < len(text) or not more:
                cause = f"{error.msg.removesuffix(' at')} at character {error.colno}"
                start = f" It is part of a value that starts on line {line}." if error.lineno > 1 else ""
                raise ValueError(f"line {line + error.lineno - 1} is not JSON. {cause}.{start}") from None


def _table_rows(stream: TextIO) -> Iterator[Row]:
    header: list[str] = []
    for line, cells in _table_cells(stream):
        if not header:
            header = cells
            if twice := {name for name in header if name and header.count(name) > 1}:
                raise ValueError(f"its header, on line {line}, names {twice.pop()!r} twice.")
            # Only the first column may lack a name, as the row numbers that pandas writes do.
            named = {number: name for number, name in enumerate(header) if name}
        elif any(cell for number, cell in enumerate(cells) if number and number not in named) or (
            len(cells) == 1 < len(named)
        ):
            raise ValueError(
                f"the values on line {line} do not match the header, {[*named.values()]}. The file must start with "
                "the names of its columns, and a text that holds the separator or a line break needs quotes around it."
            )
        elif cells != header:  # Joined files repeat it.
            yield {name: cells[number] for number, name in named.items() if number < len(cells)}


def _table_cells(stream: TextIO) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold anything. The separator is the one that cuts the first of them into the most cells."""
    csv.field_size_limit(2**31 - 1)
    skipped, first = next(((n, line) for n, line in enumerate(stream) if line.strip(' ,;|"\t\n')), (0, ""))
    choices = "\t,;|" if stream.name.lower().endswith(".tsv") else ",;\t|"
    separator = max(choices, key=lambda choice: len(next(csv.reader([first], delimiter=choice))))
    if first.lower().startswith("sep="):  # Excel's way to declare it
        separator, first = first[4:5], "\n"
    lines = (line.removeprefix("\ufeff") for line in chain([first], stream))  # Joined files repeat the mark.
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = skipped + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, [cell.strip() for cell in cells]
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f'a quote on line {line} is not closed, or text follows it ({error}). Within quotes, write "" for a quote.'
        ) from None


_READERS: dict[str, Callable[[TextIO], Iterator[Row]]] = {
    **dict.fromkeys((".txt", ".text", ".md"), _text_rows),
    **dict.fromkeys((".jsonl", ".json", ".ndjson"), _json_rows),
    **dict.fromkeys((".csv", ".tsv"), _table_rows),
}
