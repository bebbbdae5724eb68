"""What kind of device this process has, and how much memory."""

import math
import os
import resource
from dataclasses import replace
from pathlib import Path

import psutil
import torch

from hf_parallel.estimator.hardware import GIB, KINDS, Device, kind_named

_CPU_PROCESS_BYTES = GIB // 2  # Python, with torch and Transformers imported


def device_like(device: torch.device, per_node: int) -> Device:
    """The kind of a device of this machine, with its own memory."""
    if device.type == "cpu":
        installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        memory = min(installed, cgroup_limit()) / per_node - _CPU_PROCESS_BYTES
        return replace(KINDS["cpu"], memory=max(min(memory, _left_under_ulimit()), 0))
    properties = torch.get_device_module(device).get_device_properties(device)
    return replace(kind_named(properties.name), memory=properties.total_memory)


def _left_under_ulimit() -> float:
    """What this process may still allocate, if it has limits of its own."""
    used = psutil.Process().memory_info()
    sizes = {resource.RLIMIT_AS: used.vms, resource.RLIMIT_DATA: getattr(used, "data", 0)}
    limits = [(resource.getrlimit(kind)[0], size) for kind, size in sizes.items()]
    return min((limit - size for limit, size in limits if limit != resource.RLIM_INFINITY), default=math.inf)


def cgroup_limit(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float:
    """The tightest memory limit on this process's control group and those above it, in version 1 or 2."""
    limits = [math.inf]
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            folder, name = (root / "memory", "memory.limit_in_bytes") if controllers else (root, "memory.max")
            own = Path(group.lstrip("/"))
            files = [file for part in (own, *own.parents) if (file := folder / part / name).exists()]
            limits += [int(text) for file in files if (text := file.read_text().strip()).isdigit()]
    return min(limits)
