"""The planner stays near the runs that others have published. Its figures are computed, and no time is measured."""

import sys

import pytest

from tests.support.launching import ROOT

sys.path.insert(0, str(ROOT / "benchmarks"))
from published import MOST_ERROR, RUNS


@pytest.mark.parametrize("run", RUNS, ids=lambda run: run.name)
@pytest.mark.sweep
def test_the_estimate_is_near(run):
    assert run.estimate().tokens_per_second / run.cluster.size == pytest.approx(run.tokens_per_second, rel=MOST_ERROR)
