"""The places in which a function can leave a value for another: its closure, its globals, and what they hold."""

import inspect
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

_DEPTH, _MOST_ENTRIES = 6, 256  # A hook may reach a whole dataset.
Place = Callable[[], Sequence[Any]]  # gives what is there now


def places_of(roots: Sequence[Any], modules: Collection[nn.Module]) -> dict[object, Place]:
    """By a key that is the same for all who reach a place. Of a model, only the attributes of `modules` count."""
    found: dict[object, Place] = {}
    level = list(roots)
    for _ in range(_DEPTH):
        new = {key: place for each in level for key, place in _places_in(each, modules) if key not in found}
        found |= new
        level = [value for place in new.values() for value in place()]
    return found


def watching(places: dict[object, Place]) -> Callable[[], set[object]]:
    """Returns a function that gives the keys of the places which have changed since."""
    before = {key: place() for key, place in places.items()}
    return lambda: {key for key, place in places.items() if not _is_same(before[key], place())}


def code_of(function: Any) -> object:
    """Equal for the functions that one definition has made."""
    while isinstance(function, partial | MethodType):
        function = function.func if isinstance(function, partial) else function.__func__
    return getattr(function, "__code__", type(function))


def _places_in(value: Any, modules: Collection[nn.Module]) -> Iterator[tuple[object, Place]]:
    match value:
        case FunctionType():
            yield id(value), lambda: [*(value.__closure__ or ()), *(value.__defaults__ or ())]
            for name in value.__code__.co_names:
                yield (id(value.__globals__), name), lambda name=name: [value.__globals__.get(name)]  # type: ignore[misc]
        case MethodType():
            yield id(value), lambda held=(value.__func__, value.__self__): held  # type: ignore[misc]
        case partial():
            yield id(value), lambda: [value.func, *value.args, *value.keywords.values()]
        case CellType():
            yield id(value), partial(_in_cell, value)
        case Tensor():
            yield id(value), lambda: [0 if value.is_inference() else value._version]
        case dict():
            yield id(value), lambda: [len(value), *islice(reversed(value.values()), _MOST_ENTRIES)]
        case list() | tuple() | deque():
            yield id(value), lambda: [len(value), *islice(reversed(value), _MOST_ENTRIES)]
        case nn.Module():
            for module in filter(modules.__contains__, value.modules()):
                yield id(module), partial(_own_attributes, module)
        case _ if hasattr(value, "__dict__") and not isinstance(value, ModuleType) and not inspect.isclass(value):
            yield id(value), lambda: [*vars(value).values()]


def _in_cell(cell: CellType) -> list[Any]:
    with suppress(ValueError):  # It is empty.
        return [cell.cell_contents]
    return []


def _own_attributes(module: nn.Module) -> list[Any]:
    return [value for name, value in vars(module).items() if name not in _OF_EVERY_MODULE and name != "forward"]


def _is_same(before: Sequence[Any], now: Sequence[Any]) -> bool:
    return len(before) == len(now) and all(
        x is y or (type(x) is type(y) is int and x == y) for x, y in zip(before, now, strict=True)
    )


_OF_EVERY_MODULE = set(vars(nn.Module()))
