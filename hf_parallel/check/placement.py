"""Which ranks the check runs on: how many, on which devices, and over which backend."""

import os
import platform
import socket
from dataclasses import dataclass
from typing import Self

import torch
import torch.distributed as dist

from hf_parallel.check.results import Findings
from hf_parallel.distributed import launch
from hf_parallel.estimator.machine import device_like

_MOST_RANKS = 64  # that it starts on one machine


@dataclass(frozen=True)
class Placement:
    size: int
    per_node: int
    gpus: int  # on this node
    launched_as: int | None = None  # the rank that a launcher gave this process

    @classmethod
    def here(cls, ranks: int | None) -> Self:
        gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if (size := launch.world_size()) > 1:
            launch.prepare_environment()
            if ranks not in (None, size):
                raise ValueError(f"--ranks is {ranks}, but the launcher started {size}. Remove one of the two.")
            return cls(size, int(os.environ.get("LOCAL_WORLD_SIZE", size)), gpus, int(os.environ["RANK"]))
        if (size := ranks or max(gpus, 2)) > _MOST_RANKS:
            raise ValueError(f"At most {_MOST_RANKS} ranks are started on one machine, not {size}.")
        return cls(size, size, gpus)

    @property
    def shares_gpus(self) -> bool:
        return 0 < self.gpus < self.per_node

    @property
    def backend(self) -> str:
        """NCCL refuses two ranks on one GPU."""
        return "nccl" if self.gpus and not self.shares_gpus else "gloo"

    @property
    def my_ranks(self) -> list[int]:
        """Those that this process starts and watches."""
        return list(range(self.size)) if self.launched_as is None else [self.launched_as]

    @property
    def degree(self) -> int:
        """Of a model-parallel axis. The ranks that are left over are replicas."""
        return next((n for n in (4, 3, 2) if self.size % n == 0), self.size)

    @property
    def device(self) -> torch.device:
        """Of the rank that asks."""
        return torch.device("cuda", torch.cuda.current_device()) if self.gpus else torch.device("cpu")

    @property
    def has_bf16(self) -> bool:
        """Of the rank that asks."""
        return not self.gpus or torch.cuda.is_bf16_supported(including_emulation=False)

    def __str__(self) -> str:
        ranks = f"{self.size} {'GPU' if self.gpus else 'CPU'} rank{'s' * (self.size > 1)} over {self.backend}"
        return ranks + f", {self.per_node} on {self.gpus} GPU{'s' * (self.gpus > 1)}" * self.shares_gpus


def describe_rank(placement: Placement) -> Findings:
    device = placement.device
    like = device_like(device, placement.per_node)
    facts = {"rank": dist.get_rank(), "host": socket.gethostname(), "device": str(device), "name": platform.machine()}
    if placement.gpus:
        facts["name"] = torch.cuda.get_device_name(device)
        facts["capability"] = "{}.{}".format(*torch.cuda.get_device_capability(device))
        facts["cudnn"] = torch.backends.cudnn.version()
    if placement.backend == "nccl":
        facts["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return Findings(note=str(facts["name"]), facts=facts | {"kind": like.name, "memory": round(like.memory)})
