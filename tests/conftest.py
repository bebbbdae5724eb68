import gc
import os
from collections import defaultdict

os.environ.update(OMP_NUM_THREADS="1", HF_HUB_DISABLE_PROGRESS_BARS="1", TOKENIZERS_PARALLELISM="false")
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")
if hasattr(os, "SCHED_BATCH"):
    # A gloo thread that wakes would take the core of the thread whose lock it needs, and spin. Ranks inherit this.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

import pytest
import torch

from tests.support import offline, sampling  # noqa: F401
from tests.support.pool import Pool


@pytest.fixture(scope="session")
def pool():
    ranks = Pool()
    yield ranks
    ranks.close()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    tests = defaultdict(list)
    for item in items:
        if item.get_closest_marker("sampled") and not item.get_closest_marker("sweep"):
            tests[item.function].append(item)
    for cases in tests.values():
        marker = cases[0].get_closest_marker("sampled")
        kept = sampling.select([case.callspec.params for case in cases], marker.args, **marker.kwargs)
        for index, case in enumerate(cases):
            if index not in kept:
                case.add_marker(pytest.mark.sweep)


def pytest_runtest_setup(item):
    # Every Trainer collects garbage, which takes longer than training a tiny model if it visits all that is imported.
    gc.collect()
    gc.freeze()
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
