"""The pipeline bubble of each schedule."""

import pytest

from hf_parallel.estimator.bubble import bubble
from hf_parallel.pipeline_parallel.partition import Cost
from hf_parallel.pipeline_parallel.schedules import SCHEDULES
from hf_parallel.pipeline_parallel.simulator import step_time


@pytest.mark.parametrize("count", [3, 16, 41, 64])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_many_microbatches_are_extrapolated_from_a_few(schedule, count):
    per_rank = SCHEDULES[schedule].stages_per_rank
    costs = [Cost(1, 1, 1)] * 4 * per_rank
    found = bubble(schedule, costs, count, recomputes=False)
    assert found.stretch * 3 * per_rank * count == pytest.approx(step_time(SCHEDULES[schedule], costs, count), rel=0.02)
    held = [max(sum(stage.batches for stage in moment.values()) for moment in rank) for rank in found.moments]
    if schedule in ("gpipe", "1f1b"):
        assert held == ([4, 3, 2, 1] if schedule == "1f1b" and count >= 4 else [count] * 4)
