"""The places in which a function can leave a value for another: its closure, its globals, and what they hold.

Of an object, only those attributes count whose names are in the function's code, or in that of a function it reaches.
"""

import dis
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import islice, pairwise
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

_DEPTH, _MOST_ENTRIES = 10, 256  # A hook may reach a whole dataset.
_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "transformers", "accelerate", "peft", "wandb", "hf_parallel"}
Place = Callable[[], Sequence[Any]]  # gives what is there now


def places_of(function: Callable[..., Any], given: Any) -> dict[object, Place]:
    """Those that `function` can reach when it is `given` an object, by a key that is the same for all who reach one."""
    names = {"__call__"}
    while True:
        found: dict[object, Place] = {}
        level, known = [function, given], len(names)
        for _ in range(_DEPTH):
            names.update(name for each in level if _is_users(each) for name in _names_in(each.__code__))
            new = {key: place for each in level for key, place in _places_in(each, names) if key not in found}
            found |= new
            level = [value for place in new.values() for value in place()]
        if len(names) == known:
            return found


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


def _places_in(value: Any, names: set[str]) -> Iterator[tuple[object, Place]]:
    if _is_users(value):
        yield id(value), partial(tuple, [*(value.__closure__ or ()), *(value.__defaults__ or ())])
        for name in _names_in(value.__code__):
            yield (id(value.__globals__), name), partial(_entries, [value.__globals__], name)
    elif isinstance(value, MethodType):
        yield id(value), partial(tuple, [value.__func__, value.__self__])
    elif isinstance(value, partial):
        yield id(value), partial(tuple, [value.func, *value.args, *value.keywords.values()])
    elif isinstance(value, CellType):
        yield id(value), partial(_in_cell, value)
    elif isinstance(value, Tensor):
        yield id(value), lambda: [0 if value.is_inference() else value._version, value]
    elif isinstance(value, dict | list | tuple | deque | nn.ModuleList):
        yield id(value), partial(_last_entries, value)
    elif hasattr(value, "__dict__") and not isinstance(value, FunctionType):
        own = vars(value)
        tables = [own, *(own.get(table, {}) for table in ("_modules", "_buffers", "_parameters"))]
        tables += [vars(kind) for kind in type(value).__mro__ if kind.__module__.partition(".")[0] not in _LIBRARIES]
        for name in names:
            yield (id(value), name), partial(_entries, tables, name)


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
