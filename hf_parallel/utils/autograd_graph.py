"""Walking back from a tensor through the graph that autograd has recorded."""

from typing import Any

from torch import Tensor


def nodes_behind(output: Tensor, *, but_through: str = "") -> set[Any]:
    """`but_through` names a kind of node, behind which nothing counts."""
    seen: set[Any] = set()
    nodes: set[Any] = {output.grad_fn} - {None}
    while nodes:
        seen |= nodes
        nodes = {source for node in nodes for source, _ in node.next_functions if source is not None} - seen
        nodes = {node for node in nodes if node.name() != but_through} if but_through else nodes
    return seen


def derives_from(output: Tensor, *leaves: Tensor, but_through: str = "") -> bool:
    nodes = nodes_behind(output, but_through=but_through)
    return any(getattr(node, "variable", None) is leaf for node in nodes for leaf in leaves)
