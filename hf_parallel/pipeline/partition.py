"""Where to cut a list of blocks into stages."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any


def partition(costs: Sequence[int], head_cost: int, stages: int) -> list[range]:
    """Consecutive, non-empty ranges of blocks that make the slowest stage fastest. The last also runs the head.

    Among such cuts it takes the most even one.
    """
    before = [0, *accumulate(costs)]
    before[-1] += head_cost
    # For each number of leading blocks: the slowest stage, the sum of squared costs, and the cuts.
    best: dict[int, tuple[int, int, tuple[int, ...]]] = {0: (0, 0, (0,))}
    for stage in range(1, stages + 1):
        best = {
            stop: min(
                (max(slowest, cost := before[stop] - before[start]), squares + cost**2, (*cuts, stop))
                for start, (slowest, squares, cuts) in best.items()
                if start < stop
            )
            for stop in range(stage, len(costs) + 1)
        }
    return [range(start, stop) for start, stop in pairwise(best[len(costs)][2])]


def cost_of(module: Any) -> int:
    """Multiplications for each token: one for each weight, but a token meets only some of the stacked experts."""
    if module is None:
        return 0
    own = sum(parameter.numel() for parameter in module.parameters(recurse=False))
    if hasattr(module, "is_concatenated"):
        own = own * module.config.num_experts_per_tok // module.num_experts
    return own + sum(map(cost_of, module.children()))
