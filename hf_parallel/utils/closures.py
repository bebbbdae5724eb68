"""The places in which a function can leave a value for another: its closure, its globals, and what they hold.

Of an object, only those attributes count whose names are in the function's code, or in that of a function it reaches.
"""

import dis
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import islice, pairwise
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

_DEPTH, _MOST_ENTRIES = 10, 256  # A hook may reach a whole dataset.
_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "transformers", "accelerate", "peft", "wandb", "hf_parallel"}
Place = Callable[[], Sequence[Any]]  # gives what is there now


@dataclass
class Reach:
    """Of one function. A place has the same key for all who reach it."""

    places: dict[object, Place] = field(default_factory=dict)
    # The variables and attributes that are each place, or hold the container that it is.
    names: defaultdict[object, set[str]] = field(default_factory=lambda: defaultdict(set))
    codes: list[CodeType] = field(default_factory=list)  # of the function, and of those that it may call


def reach_of(function: Callable[..., Any], given: Any) -> Reach:
    """When it is `given` an object."""
    words = {"__call__"}
    while True:
        reach, level, known = Reach(), [("", function), ("", given)], len(words)
        for _ in range(_DEPTH):
            reach.codes += [each.__code__ for _, each in level if _is_users(each)]
            words.update(word for code in reach.codes for word in _names_in(code))
            found = [(key, own or name, at) for name, each in level for key, own, at in _places_in(each, words)]
            level = []
            for key, name, place in found:
                level += [] if name in reach.names[key] else [(name, value) for value in place()]
                reach.places[key] = place
                reach.names[key].add(name)
        if len(words) == known:
            return reach


def watching(places: dict[object, Place]) -> Callable[[], dict[object, Sequence[Any]]]:
    """Returns a function that gives the places which have changed since, each with what is there now."""
    before = {key: place() for key, place in places.items()}

    def changes() -> dict[object, Sequence[Any]]:
        now = {key: place() for key, place in places.items()}
        return {key: values for key, values in now.items() if [*map(_mark, values)] != [*map(_mark, before[key])]}

    return changes


def code_of(function: Any) -> CodeType | None:
    """The same for the functions that one definition has made."""
    while isinstance(function, partial | MethodType):
        function = function.func if isinstance(function, partial) else function.__func__
    return getattr(function if isinstance(function, FunctionType) else type(function).__call__, "__code__", None)


@cache
def may_return_a_value(code: CodeType | None) -> bool:
    """A lambda always does, if only the None of what it calls, so that says nothing."""
    steps = pairwise(dis.get_instructions(code)) if code and code.co_name != "<lambda>" else ()
    returns = ((before, step) for before, step in steps if step.opname == "RETURN_VALUE")
    return any(before.opname != "LOAD_CONST" or step.is_jump_target for before, step in returns)


def _places_in(value: Any, names: set[str]) -> Iterator[tuple[object, str, Place]]:
    """Each with its key, and its name if it has one."""
    if _is_users(value):
        code = value.__code__
        for name, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
            yield id(cell), name, partial(_in_cell, cell)
        defaults = zip(code.co_varnames[: code.co_argcount][::-1], (value.__defaults__ or ())[::-1], strict=False)
        yield from _arguments(value, dict(defaults) | (value.__kwdefaults__ or {}))
        for name in _names_in(code):
            yield (id(value.__globals__), name), name, partial(_entries, [value.__globals__], name)
    elif isinstance(value, MethodType):
        yield id(value), "", partial(tuple, [value.__func__, value.__self__])
    elif isinstance(value, partial):
        yield id(value), "", partial(tuple, [value.func])
        parameters = getattr(code_of(value), "co_varnames", ())[not isinstance(value.func, FunctionType) :]
        yield from _arguments(value, dict(zip(parameters, value.args, strict=False)) | value.keywords)
    elif isinstance(value, Tensor):
        yield id(value), "", lambda: [0 if value.is_inference() else value._version, value]
    elif isinstance(value, dict | list | tuple | deque | nn.ModuleList):
        yield id(value), "", partial(_last_entries, value)
    elif hasattr(value, "__dict__") and not isinstance(value, FunctionType):
        own = vars(value)
        tables = [own, *(own.get(table, {}) for table in ("_modules", "_buffers", "_parameters"))]
        tables += [vars(kind) for kind in type(value).__mro__ if kind.__module__.partition(".")[0] not in _LIBRARIES]
        for name in names:
            yield (id(value), name), name, partial(_entries, tables, name)


def _arguments(function: Any, bound: dict[str, Any]) -> Iterator[tuple[object, str, Place]]:
    for name, value in bound.items():
        yield (id(function), name), name, partial(tuple, [value])


def _is_users(value: Any) -> bool:
    return isinstance(value, FunctionType) and str(value.__module__).partition(".")[0] not in _LIBRARIES


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:  # as for `setattr`, and in comprehensions
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            yield constant


def _entries(tables: Sequence[Any], name: str) -> list[Any]:
    return [table[name] for table in tables if name in table]


def _last_entries(values: Any) -> list[Any]:
    return [len(values), *islice(reversed(values.values() if isinstance(values, dict) else values), _MOST_ENTRIES)]


def _in_cell(cell: CellType) -> list[Any]:
    with suppress(ValueError):  # It is empty.
        return [cell.cell_contents]
    return []


def _mark(value: Any) -> object:
    return value if type(value) is int else (id(value),)
