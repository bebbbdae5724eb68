"""Joining the processes that a launcher started, on GPUs or on CPUs."""

import os

import torch
import torch.distributed as dist
from accelerate import PartialState


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))


def prepare_environment() -> None:
    """Set what Accelerate needs to join the launched processes. Without a GPU it must be told to use the CPU."""
    if world_size() == 1:
        return
    if dist.is_initialized():  # perhaps by the script itself, with no launcher
        for name, value in {"WORLD_SIZE": world_size(), "RANK": dist.get_rank(), "LOCAL_RANK": dist.get_rank()}.items():
            os.environ.setdefault(name, str(value))
    elif missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
        raise ValueError(
            f"WORLD_SIZE says that there are {world_size()} processes, but without {', '.join(missing)} each believes "
            "it is alone. Start them with `accelerate launch --multi_gpu` or `torchrun`."
        )
    if not torch.accelerator.is_available():
        os.environ["ACCELERATE_USE_CPU"] = "true"


def start_process_group() -> None:
    """Start the default process group if a launcher started several processes and nobody has yet."""
    prepare_environment()
    if world_size() > 1 and not dist.is_initialized():
        PartialState._reset_state()  # It may have settled on one process already.
        PartialState(cpu=os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true", "yes"))
