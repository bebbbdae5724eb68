"""What the recipes train on when they are given no data. It ships with Python, or is generated."""

import inspect
import random
from datetime import date, timedelta
from importlib import import_module
from pydoc_data.topics import topics

from datasets import Dataset

_MODULES = ("decimal", "logging", "mailbox", "os")
_DATE_FORMS = ("{0:%B} {0.day}, {0.year}", "{0.day} {0:%B} {0.year}", "{0:%A}, {0:%B} {0.day}, {0.year}")


def language_reference() -> Dataset:
    # Some topics repeat, and a repeat in the held-out text would flatter its loss.
    return Dataset.from_dict({"text": list(dict.fromkeys(topics[name] for name in sorted(topics)))})


def docstrings() -> Dataset:
    """The first line of each docstring in four standard modules, labelled with its module."""
    labels: dict[str, str] = {}
    for module in _MODULES:
        members = [value for name, value in inspect.getmembers(import_module(module)) if not name.startswith("_")]
        classes = filter(inspect.isclass, list(members))
        members += [value for kind in classes for name, value in vars(kind).items() if not name.startswith("_")]
        for member in members:
            if inspect.isroutine(member) and member.__doc__:
                labels.setdefault(member.__doc__.strip().partition("\n")[0], module)
    return Dataset.from_dict({"text": list(labels), "label": list(labels.values())})


def dates(count: int = 2000) -> Dataset:
    """Different dates in words, and as ISO 8601 writes them."""
    chance = random.Random(0)
    days = [date(1950, 1, 1) + timedelta(number) for number in chance.sample(range(30_000), count)]
    sources = [chance.choice(_DATE_FORMS).format(day) for day in days]
    return Dataset.from_dict({"source": sources, "target": [day.isoformat() for day in days]})


def conversations() -> Dataset:
    """Two questions about dates in each, with their answers."""
    turns = [
        [
            {"role": "user", "content": f"Log the date {row['source']}."},
            {"role": "assistant", "content": f"Logged as {row['target']}."},
        ]
        for row in dates()
    ]
    return Dataset.from_dict({"messages": [one + two for one, two in zip(turns[::2], turns[1::2], strict=True)]})


def preferences() -> Dataset:
    """The worse answer has the day before the month."""
    rows = [
        {
            "prompt": f"Write {row['source']} in ISO 8601.",
            "chosen": row["target"],
            "rejected": "{0}-{2}-{1}".format(*row["target"].split("-")),
        }
        for row in dates()
    ]
    return Dataset.from_list([row for row in rows if row["chosen"] != row["rejected"]])


def questions() -> Dataset:
    rows = [
        {"prompt": f"Which year is {row['source']} in? Give the year only.", "answer": row["target"][:4]}
        for row in dates()
    ]
    return Dataset.from_list(rows)
