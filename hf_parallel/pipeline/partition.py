"""Where to cut a list of blocks into stages."""

from collections.abc import Sequence
from itertools import accumulate, pairwise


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
