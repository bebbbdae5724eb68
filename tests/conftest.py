import gc
import os
import zlib
from collections import defaultdict

os.environ.update(OMP_NUM_THREADS="1", HF_HUB_DISABLE_PROGRESS_BARS="1", TOKENIZERS_PARALLELISM="false")
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")
if hasattr(os, "SCHED_BATCH"):
    # A gloo thread that wakes would take the core of the thread whose lock it needs, and spin. Ranks inherit this.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

import pytest
import torch

from tests.support.pool import Pool


@pytest.fixture(scope="session")
def pool():
    ranks = Pool()
    yield ranks
    ranks.close()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a `sampled` test, a fixed quarter of the cases stays, and at least two. The sweep runs the others."""
    cases = defaultdict(list)
    for item in items:
        if item.get_closest_marker("sampled"):
            cases[item.function].append(item)
    for group in cases.values():
        for item in sorted(group, key=lambda item: zlib.crc32(item.name.encode()))[max(2, len(group) // 4) :]:
            item.add_marker(pytest.mark.sweep)


def pytest_runtest_setup(item):
    # Every Trainer collects garbage, which takes longer than training a tiny model if it visits all that is imported.
    gc.collect()
    gc.freeze()
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
