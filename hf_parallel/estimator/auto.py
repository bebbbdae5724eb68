"""`auto`: choosing the layout of a run that is about to start."""

import logging
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.distributed.mesh import Axis
from hf_parallel.estimator.formatting import shortage, size_of, spec_of
from hf_parallel.estimator.hardware import UNKNOWN, Cluster
from hf_parallel.estimator.job import Job
from hf_parallel.estimator.machine import device_like
from hf_parallel.estimator.planner import Planner
from hf_parallel.estimator.quantized import as_plain
from hf_parallel.estimator.search import Check, rank_layouts
from hf_parallel.estimator.setting import Batching

logger = logging.getLogger("hf_parallel")


def choose_layout(
    model: Any,
    *,
    ranks: int,
    ranks_per_node: int,
    device: torch.device,
    seq_len: int,
    per_device_batch: int,
    accumulation: int,
    check: Check = lambda config: None,
    **job: Any,
) -> ParallelConfig:
    """The layout that fits and should train the most tokens a second, or a ValueError that says what is short.

    `model` is not sharded yet, and none of its weights is read. `job` has the other fields of a `Job`.
    A layout for which `check` raises a ValueError is passed over, as one that the optimizer cannot take.
    In a process group of `ranks`, all must call this, and all plan for the least memory and the longest sequence.
    """
    if min(ranks, ranks_per_node, per_device_batch, accumulation) < 1:
        raise ValueError("The ranks, the ranks per node, the batch size and the accumulation must each be at least 1.")
    world = Axis(dist.group.WORLD if dist.is_initialized() and dist.get_world_size() == ranks else None)
    mine = device_like(device, min(ranks_per_node, ranks)), ranks_per_node, seq_len
    devices, nodes, lengths = zip(*world.all_gather_object(mine), strict=True)
    cluster = Cluster(replace(devices[0], memory=min(each.memory for each in devices)), ranks, min(nodes))
    if cluster.device.name == UNKNOWN.name and world.rank == 0:
        product = torch.get_device_module(device).get_device_name(device)
        logger.warning("`auto` does not know the %s. It plans with this card's memory, and an A100's rates.", product)
    model, bits = as_plain(model)
    planner = Planner(model, cluster, Job(max(lengths), quantized_bits=bits, **job))
    ranking = rank_layouts(planner, Batching(per_device_batch, accumulation), check)
    if not ranking.fitting:
        raise ValueError(shortage(ranking))
    best = ranking.fitting[0]
    facts = spec_of(best.config), best.global_batch, size_of(best.fullest.peak)
    logger.info("Chose %s: a global batch of %d, and an estimated %s on the fullest rank", *facts)
    for note in planner.assumptions():
        logger.info(note)
    return best.config
