"""Measuring a pipeline's bubble: the share of the schedule's time in which its ranks compute nothing."""

from collections.abc import Sequence

import torch

from hf_parallel.utils.stopwatch import Stopwatch


class BubbleMeter:
    """A GPU's stream waits for a transfer before it passes the start of a pass, so there too the wait is left out."""

    def __init__(self, device: torch.device) -> None:
        self.schedule, self.passes = Stopwatch(device), Stopwatch(device)

    def catch_up(self) -> None:
        self.schedule.catch_up()
        self.passes.catch_up()

    def take_seconds(self) -> tuple[float, float]:
        return self.schedule.take_seconds(), self.passes.take_seconds()


def bubble_of(schedules: Sequence[float], passes: Sequence[float], pp_size: int) -> float | None:
    """From the seconds of all ranks, whose outermost axis is the pipeline's. None if no schedule has run.

    The ranks of a pipeline start together, and one that ends early is idle until the last does.
    """
    pipelines = len(schedules) // pp_size
    available = pp_size * sum(max(schedules[first::pipelines]) for first in range(pipelines))
    return 1 - sum(passes) / available if available else None
