"""A question about the autograd graph of one stage."""

from typing import Any

from torch import Tensor


def derives_from(output: Tensor, leaf: Tensor) -> bool:
    seen: set[Any] = set()
    nodes: set[Any] = {output.grad_fn} - {None}
    while nodes:
        seen |= nodes
        nodes = {source for node in nodes for source, _ in node.next_functions if source is not None} - seen
    return any(getattr(node, "variable", None) is leaf for node in seen)
