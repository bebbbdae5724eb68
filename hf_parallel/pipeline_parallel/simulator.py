"""Simulating a schedule, to find its bubble: each rank works through its order, and waits for what it needs."""

from collections import deque
from collections.abc import Iterator, Sequence

from hf_parallel.pipeline_parallel.partition import Cost
from hf_parallel.pipeline_parallel.schedules import Action, Schedule


def step_time(schedule: Schedule, stages: Sequence[Cost], count: int, *, recomputes: bool = False) -> float:
    """Of `count` micro-batches, in the units of `stages`. Transfers take no time."""
    orders = schedule.orders(len(stages) // schedule.stages_per_rank, count)
    return max((end for *_, end in passes(orders, stages, recomputes=recomputes)), default=0.0)


def passes(
    orders: Sequence[Sequence[Action]], stages: Sequence[Cost], *, recomputes: bool
) -> Iterator[tuple[int, Action, float, float]]:
    """Each action in the ranks' `orders`: its rank, itself, its start and its end."""
    queues = [deque(order) for order in orders]
    clocks = [0.0] * len(queues)
    ended: dict[tuple[int, bool, int], float] = {}  # by stage, whether it is the forward pass, and micro-batch
    while any(queues):
        for rank, queue in enumerate(queues):
            while queue:
                stage, kind, number = queue[0]
                needed = stage - 1 if kind == "F" else stage + 1
                waits = kind != "W" and 0 <= needed < len(stages)
                if waits and (needed, kind == "F", number) not in ended:
                    break
                start = max(clocks[rank], ended[needed, kind == "F", number] if waits else 0)
                clocks[rank] = start + _duration(stages[stage], kind, recomputes)
                ended.setdefault((stage, kind == "F", number), clocks[rank])
                yield rank, queue.popleft(), start, clocks[rank]


def _duration(cost: Cost, kind: str, recomputes: bool) -> float:
    """Where blocks are recomputed the backward pass is not split, and its first half does all."""
    backward = cost.to_inputs + cost.to_weights + cost.forward * recomputes
    inputs, weights = (backward, 0.0) if recomputes else (cost.to_inputs, cost.to_weights)
    return {"F": cost.forward, "B": backward, "I": inputs, "W": weights}[kind]
