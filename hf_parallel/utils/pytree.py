"""Reaching the tensors in nested tuples, lists, dicts and model outputs."""

import zlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_SCALARS = (type(None), bool, int, float, str)


def map_instances(kind: type, function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` to each `kind` in nested tuples, lists, dicts and model outputs."""
    if isinstance(tree, kind):
        return function(tree)
    if type(tree) in (tuple, list):  # Every block's arguments come this way, and the pytree takes ten times as long.
        return type(tree)([map_instances(kind, function, node) for node in tree])
    if type(tree) is dict:
        return {key: map_instances(kind, function, node) for key, node in tree.items()}
    if type(tree) in _SCALARS:
        return tree
    return _pytree.tree_map_only(kind, function, tree, is_leaf=lambda node: isinstance(node, kind))


def instances_in(kind: type, tree: Any) -> list[Any]:
    found: list[Any] = []

    def note(instance: Any) -> Any:
        found.append(instance)
        return instance

    map_instances(kind, note, tree)
    return found


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    return map_instances(Tensor, function, tree)


def tensors_in(tree: Any) -> list[Tensor]:
    return instances_in(Tensor, tree)


def on_meta(tree: Any) -> Any:
    """Only the shapes and dtypes of its tensors."""
    return map_tensors(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"), tree)


def checksum(tree: Any) -> int:
    """Of the shapes and values of all tensors."""
    total = 0
    for tensor in tensors_in(tree):
        values = tensor.detach().cpu().flatten().clone().view(torch.uint8)
        total = zlib.crc32(values.numpy().data, total + sum(tensor.shape))
    return total


def register_tensor_holder(dataclass: Any, field: str) -> None:
    """Let `map_tensors` reach the tensor in one field of a dataclass."""
    _pytree.register_pytree_node(
        dataclass,
        lambda holder: ([getattr(holder, field)], holder),
        lambda tensors, holder: replace(holder, **{field: next(iter(tensors))}),
    )


def map_input(function: Callable[[Tensor], Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """Apply `function` to the hidden states among a layer's arguments."""
    if args:
        return (function(args[0]), *args[1:]), kwargs
    name = "hidden_states" if "hidden_states" in kwargs else next(iter(kwargs))
    return args, {**kwargs, name: function(kwargs[name])}


def map_output(function: Callable[[Tensor], Tensor], output: Any) -> Any:
    """Apply `function` to the hidden states that a layer returned, alone or first in a tuple."""
    return (function(output[0]), *output[1:]) if isinstance(output, tuple) else function(output)
