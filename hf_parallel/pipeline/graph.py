"""Questions about the autograd graph of one stage."""

from collections import Counter
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node


def can_split_backward(output: Node | None, received: Tensor) -> bool:
    """Whether torch can split the backward pass into a half for the input and a half for the weights.

    The second half starts again at each node where weights join the path from the input. That is right only if all
    that derives from weights alone joins at one node. It is not for a decoder's embedding in the middle of a stage,
    nor for weights that a reentrant checkpoint hides from the graph. A compiled block has one node for both halves.
    """
    if output is None:
        return False
    readers: Counter[Any] = Counter()
    on_the_path: dict[Any, bool] = {}
    waiting = [(output, False)]
    while waiting:
        node, is_expanded = waiting.pop()
        sources = {source for source, _ in node.next_functions if source is not None}
        if is_expanded:
            on_the_path[node] = getattr(node, "variable", None) is received or any(on_the_path[s] for s in sources)
        elif "Checkpoint" in node.name() or "Compiled" in node.name():
            return False
        elif node not in on_the_path:
            readers.update(sources)
            waiting += [(node, True), *((source, False) for source in sources)]
    return on_the_path[output] and all(on_the_path[node] or count == 1 for node, count in readers.items())


def derives_from(output: Tensor, leaf: Tensor) -> bool:
    seen: set[Any] = set()
    nodes: set[Any] = {output.grad_fn} - {None}
    while nodes:
        seen |= nodes
        nodes = {source for node in nodes for source, _ in node.next_functions if source is not None} - seen
    return any(getattr(node, "variable", None) is leaf for node in seen)
