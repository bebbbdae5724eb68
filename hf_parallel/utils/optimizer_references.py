"""Reaching all that an optimizer knows a parameter by: its groups and state, its own tables, and inner optimizers."""

import copy
import operator
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hf_parallel.utils.pytree import tensors_in

HOOK_TABLES = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
_MOST_COPIED = 2**16


def optimizers_in(optimizer: Optimizer) -> list[Optimizer]:
    """It, and those that it wraps. Of several that share their state, the first."""
    found = [node for node in _nodes(optimizer) if isinstance(node, Optimizer)]
    by_state = {id(vars(each).get("state", each)): each for each in reversed(found)}
    return [each for each in found if each in by_state.values()]


def state_table(optimizer: Optimizer) -> dict[Any, Any]:
    """Its own. A wrapper may have none, or only show that of the optimizers in it."""
    return vars(optimizer).get("state", {})


def state_tables(optimizer: Optimizer) -> list[dict[Any, Any]]:
    return [state_table(each) for each in optimizers_in(optimizer)]


def tables_in(optimizer: Optimizer) -> list[dict[Any, Any]]:
    """Its attributes, its groups, each parameter's state, and any other dictionary that it has."""
    return [node for node in _nodes(optimizer) if isinstance(node, dict)]


def tensors_beside_state(optimizer: Optimizer) -> list[Tensor]:
    """Those that it keeps in attributes or in its groups, but for the parameters."""
    in_state = set(map(id, tensors_in([list(table.values()) for table in state_tables(optimizer)])))
    containers = (node for node in _nodes(optimizer) if isinstance(node, dict | list | tuple))
    values = (value for each in containers for value in (each.values() if isinstance(each, dict) else each))
    return [v for v in values if isinstance(v, Tensor) and not isinstance(v, nn.Parameter) and id(v) not in in_state]


def parameters_of(optimizer: Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def rebind(optimizer: Optimizer, replacements: Mapping[Any, Tensor]) -> None:
    """Put other tensors wherever it refers to these, or to their `id`."""
    by_id = {id(old): new for old, new in replacements.items()}

    def swapped(value: Any) -> Any:
        if type(value) is tuple:
            return value if _are_same(new := tuple(map(swapped, value)), value) else new
        return id(by_id[value]) if type(value) is int and value in by_id else by_id.get(id(value), value)

    for node in [node for node in _nodes(optimizer) if isinstance(node, dict | list | set)]:
        old = list(node.items() if isinstance(node, dict) else node)
        if not _are_same(new := list(map(swapped, old)), old):
            node.clear()
            _fill(node, new)


@contextmanager
def rebound(optimizer: Optimizer, replacements: Mapping[Any, Tensor]) -> Iterator[None]:
    rebind(optimizer, replacements)
    try:
        yield
    finally:
        rebind(optimizer, {new: old for old, new in replacements.items()})


def scratch_copy(optimizer: Optimizer) -> Optimizer:
    """Of the same parameters, with no hooks and no large tensors. `deepcopy` would drop all but groups and state."""
    copies: dict[int, Any] = {id(node): _empty_like(node) for node in _nodes(optimizer)}

    def copied(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(copied, value))
        if isinstance(value, MethodType):
            return MethodType(value.__func__, copied(value.__self__))
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            is_small = type(value) is Tensor and value.numel() <= _MOST_COPIED
            return value.clone() if is_small else torch.empty(value.shape, dtype=value.dtype, device="meta")
        return copies.get(id(value), value)

    for node in _nodes(optimizer):
        if (new := copies[id(node)]) is node:
            continue
        if isinstance(node, dict | list | set):
            _fill(new, map(copied, node.items() if isinstance(node, dict) else node))
        else:
            new.__dict__ = copies[id(vars(node))]
    for each in (new for new in copies.values() if isinstance(new, Optimizer)):
        vars(each).update({table: {} for table in HOOK_TABLES})
        for name in [name for name in vars(each) if isinstance(getattr(type(each), name, None), FunctionType)]:
            delattr(each, name)  # A wrapper of a method, like a scheduler's of `step`, would call the original's.
    return copies[id(optimizer)]


def _are_same(first: Iterable[Any], second: Iterable[Any]) -> bool:
    return all(map(operator.is_, first, second))


def _fill(container: Any, entries: Iterable[Any]) -> None:
    if isinstance(container, list):
        container.extend(entries)
    else:
        container.update(dict(entries) if isinstance(container, dict) else entries)


def _empty_like(node: Any) -> Any:
    if isinstance(node, dict | list | set):
        (empty := copy.copy(node)).clear()
        return empty
    return node if isinstance(node, tuple | nn.Module) else object.__new__(type(node))


def _nodes(optimizer: Optimizer) -> Iterator[Any]:
    """Containers, modules, and objects from an optimizer's own package, like the manager of bitsandbytes."""
    packages, seen, waiting = set[str](), set[int](), list[Any]([optimizer])
    for node in waiting:
        if id(node) in seen or isinstance(node, Tensor):
            continue
        if isinstance(node, Optimizer):
            packages |= {_package_of(kind) for kind in type(node).__mro__} - {"torch", "builtins"}
        if isinstance(node, dict | list | tuple | set):
            waiting += node.values() if isinstance(node, dict) else node
        elif isinstance(node, nn.Module):
            waiting += [module._parameters for module in node.modules()]
        elif isinstance(node, Optimizer) or (_package_of(type(node)) in packages and _is_plain_object(node)):
            waiting.append(vars(node))
        else:
            continue
        seen.add(id(node))
        yield node


def _package_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _is_plain_object(value: object) -> bool:
    return type(value).__new__ is object.__new__ and hasattr(value, "__dict__")
