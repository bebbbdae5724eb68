"""A schedule's pipeline bubble, and the micro-batches that each rank has in flight."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from hf_parallel.pipeline_parallel.partition import Cost
from hf_parallel.pipeline_parallel.schedules import SCHEDULES, Action
from hf_parallel.pipeline_parallel.simulator import passes

Moments = list[dict[int, "Held"]]  # those at which a rank may be fullest, by stage
_STEADY = 4  # micro-batches for each pipeline rank, beyond which every schedule only repeats itself


class Held(NamedTuple):
    """One stage's state, at the start of a backward pass on its rank."""

    batches: int = 0  # micro-batches whose activations are alive
    halfway: int = 0  # of these, those between the halves of a split backward pass
    has_gradients: bool = False


@dataclass(frozen=True)
class Bubble:
    stretch: float  # the schedule's time over the busiest rank's work
    moments: list[Moments]  # of each rank


def bubble(schedule: str, costs: Sequence[Cost], count: int, *, recomputes: bool) -> Bubble:
    pp_size = len(costs) // SCHEDULES[schedule].stages_per_rank
    # The interleaved schedule is another one where the count does not divide into rounds.
    shown = count if schedule == "gpipe" or count % (count // pp_size or 1) else min(count, _STEADY * pp_size)
    waiting, moments = _simulated(schedule, tuple(costs), shown, recomputes)
    return Bubble(1 + waiting * shown / count, moments)


@lru_cache(maxsize=256)
def _simulated(schedule: str, costs: tuple[Cost, ...], count: int, recomputes: bool) -> tuple[float, list[Moments]]:
    orders = SCHEDULES[schedule].orders(len(costs) // SCHEDULES[schedule].stages_per_rank, count)
    work, end = [0.0] * len(orders), 0.0
    for rank, _, start, stop in passes(orders, costs, recomputes=recomputes):
        work[rank], end = work[rank] + stop - start, max(end, stop)
    return end / max(work) - 1 if end else 0, [_fullest_moments(order, not recomputes) for order in orders]


def _fullest_moments(order: Sequence[Action], splits: bool) -> Moments:
    state = dict.fromkeys(sorted({stage for stage, _, _ in order}), Held())
    seen = set()
    for stage, kind, _ in order:
        batches, halfway, has_gradients = state[stage]
        if kind == "F":
            state[stage] = Held(batches + 1, halfway, has_gradients)
        elif kind == "I" and splits:
            seen.add(tuple(state.values()))
            state[stage] = Held(batches, halfway + 1, has_gradients)
        elif kind != "W" or splits:
            seen.add(tuple(state.values()))
            state[stage] = Held(batches - 1, halfway - (kind == "W"), True)
    seen.add(tuple(state.values()))
    fullest: list[tuple[Held, ...]] = []
    for moment in sorted(seen, reverse=True):
        if not any(_covers(other, moment) for other in fullest):
            fullest.append(moment)
    return [dict(zip(state, moment, strict=True)) for moment in fullest]


def _covers(first: Sequence[Held], second: Sequence[Held]) -> bool:
    """One that is halfway may hold more than a whole one, or less."""
    return all(
        one.batches - one.halfway >= other.batches - other.halfway
        and one.halfway >= other.halfway
        and one.has_gradients >= other.has_gradients
        for one, other in zip(first, second, strict=True)
    )
