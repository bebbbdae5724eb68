"""The sustained rates that the estimator plans with, under the names and in the units of its `Device`."""

import math
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

from hf_parallel.check.placement import Placement
from hf_parallel.check.results import Findings
from hf_parallel.distributed.mesh import Axis
from hf_parallel.ops import onednn
from hf_parallel.verify.ranks import as_a_trial, on_groups_of_its_own, world

_ROUNDS, _ROUND_SECONDS = 5, 0.2
_MIB = 2**20


def matmul(placement: Placement) -> Findings:
    half = torch.bfloat16 if placement.has_bf16 else torch.float16
    # Many processors have no 16-bit instructions, and are then a hundred times slower.
    sides = (4096, 8192) if placement.gpus else (1024, 256)
    rates = {}
    for name, dtype, side in zip(("flops", "half_flops"), (torch.float32, half), sides, strict=True):
        with as_a_trial(placement.device):
            tokens, weight = torch.randn(2, side, side, device=placement.device, dtype=dtype)
            rates[name] = 2 * side**3 / _seconds_on_own_device(partial(onednn.times, tokens, weight.T), placement)
    return Findings(facts=rates)


def memory(placement: Placement) -> Findings:
    """Reads and writes together, of more than a cache holds."""
    source, target = torch.ones(2, (512 if placement.gpus else 128) * _MIB // 4, device=placement.device)
    seconds = _seconds_on_own_device(partial(torch.neg, source, out=target), placement)
    return Findings(facts={"memory_rate": 2 * source.nbytes / seconds})


def links(placement: Placement) -> Findings:
    """By all-reduces within each node, and between the ranks that have the same place on their nodes."""
    if placement.size == 1 or placement.shares_gpus:
        return Findings(note="It needs a device for each of two ranks.", is_skipped=True)
    grid, device, rates = torch.arange(placement.size).view(-1, placement.per_node), placement.device, {}
    with on_groups_of_its_own(device):
        for name, rows in (("link_rate", grid), ("network_rate", grid.T)):
            if (size := rows.shape[1]) > 1:
                group, _ = dist.new_subgroups_by_enumeration(rows.tolist())
                large = torch.zeros((256 if placement.gpus else 16) * _MIB // 4, device=device)
                slow, quick = (
                    _seconds(partial(dist.all_reduce, values, group=group), device, world())
                    for values in (large, large[:1])
                )
                # As in a ring: 2 (n - 1) hops, in each of which a rank sends an nth.
                rates[name] = 2 * (size - 1) / size * large.nbytes / slow
                rates.setdefault("latency", quick / (2 * (size - 1)))
    return Findings(facts=rates)


def _seconds_on_own_device(work: Callable[[], object], placement: Placement) -> float:
    """All devices work at once, as in training. Ranks that share one take turns."""
    turns = -(-placement.per_node // placement.gpus) if placement.gpus else 1
    mine = dist.get_rank() % placement.per_node // placement.gpus if placement.gpus else 0
    for turn in range(turns):
        world().all_gather_object(None)
        if turn == mine:
            seconds = _seconds(work, placement.device, Axis())
    return seconds


def _seconds(work: Callable[[], object], device: torch.device, together: Axis) -> float:
    """Of one call, in the median round. The ranks of `together` make the same number of calls."""

    def timed(calls: int) -> float:
        torch.get_device_module(device).synchronize(device)
        start = time.perf_counter()
        for _ in range(calls):
            work()
        torch.get_device_module(device).synchronize(device)
        return (time.perf_counter() - start) / calls

    timed(1)  # The first call loads kernels and opens connections.
    calls = math.ceil(_ROUND_SECONDS / max(together.all_gather_object(timed(2))))
    return sorted(timed(calls) for _ in range(_ROUNDS))[_ROUNDS // 2]
