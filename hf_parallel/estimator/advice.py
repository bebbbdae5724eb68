"""What to run in place of a layout that has run out of memory. It needs no other rank."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.distributed.parallel_dims import ParallelDims
from hf_parallel.estimator.formatting import shortage, size_of, spec_of
from hf_parallel.estimator.hardware import USABLE, Cluster
from hf_parallel.estimator.job import Job
from hf_parallel.estimator.planner import Estimate, Planner
from hf_parallel.estimator.report import flags_of
from hf_parallel.estimator.search import Ranking, rank_layouts
from hf_parallel.estimator.setting import Batching

_CLEARLY_LESS = 0.75  # than the estimate for what has failed
_MORE_DEVICES = (2, 4, 8, 16)
_NODE = 8


def advice(
    model: Any,
    cluster: Cluster,
    job: Job,
    failed: ParallelConfig,
    batching: Batching,
    *,
    check: Callable[[ParallelConfig, int], None] = lambda config, devices: None,
    seconds: float = math.inf,
) -> str:
    """It keeps the global batch. `check` refuses a layout on so many devices. After `seconds` it gives up."""
    deadline = time.monotonic() + seconds
    global_batch = batching.per_device * batching.accumulation * ParallelDims.of(failed, cluster.size).size("dp")

    def check_in_time(devices: int, config: ParallelConfig) -> None:
        if time.monotonic() > deadline:
            raise TimeoutError(f"It was given {seconds:.0f} s.")
        check(config, devices)

    def ranking_of(planner: Planner) -> Ranking:
        checked = partial(check_in_time, planner.cluster.size)
        return rank_layouts(
            planner, global_batch, checked, tries_checkpointing=not job.recomputes or job.every_n_layers > 1
        )

    planner = Planner(model, cluster, job)
    peak = planner.estimate(failed, batching).fullest.peak
    layout = spec_of(replace(failed, log_throughput=False, plan=None)) or f"dp_replicate={cluster.size}"
    lines = [
        f"With rows of {job.seq_len:,} tokens and a global batch of {global_batch:,}, the planner expects {layout} to "
        f"need {size_of(peak)} of a device's {size_of(cluster.device.memory)}."
    ]
    if peak <= cluster.usable:
        lines.append(
            "That should have fitted, so something that it does not count takes memory too, such as another process, a "
            "second model, an evaluation or generation. It has looked for a layout that needs clearly less."
        )
        cluster = replace(cluster, device=replace(cluster.device, memory=_CLEARLY_LESS * peak / USABLE))
    ranking = ranking_of(planner := planner.on(cluster))
    here = f"On these {cluster.size} devices" if cluster.size > 1 else "On this device"
    if ranking.fitting:
        return "\n".join([*lines, _to_run(ranking.fitting[0], f"{here},")])
    lines.append(f"{here}: {shortage(ranking)}")
    tried = cluster.size
    with suppress(TimeoutError):
        for size in (factor * cluster.size for factor in _MORE_DEVICES):
            per_node = cluster.per_node if cluster.per_node < cluster.size else min(size, max(cluster.size, _NODE))
            if fitting := ranking_of(planner.on(replace(cluster, size=size, per_node=per_node))).fitting:
                return "\n".join([*lines, _to_run(fitting[0], f"On {size} devices, {per_node} to a node,")])
            tried = size
    return "\n".join([*lines, f"Up to {tried} devices, it has found none. `hf-parallel plan` can try more."])


def _to_run(best: Estimate, where: str) -> str:
    flags = f"--parallel_config {spec_of(best.config)} {flags_of(best, changes_only=True)}"
    return f"{where} this should fit, in {size_of(best.fullest.peak)}:\n  {flags}"
