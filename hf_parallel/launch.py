"""Joining the processes that a launcher started, on GPUs or on CPUs."""

import os

import torch
import torch.distributed as dist
from accelerate import PartialState


def launched_processes() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def choose_cpu_without_accelerator() -> None:
    """Without a GPU, Accelerate joins launched processes only if it is told to use the CPU."""
    if launched_processes() == 1 or dist.is_initialized():
        return
    missing = [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]
    if missing:
        raise ValueError(
            f"WORLD_SIZE says that there are {launched_processes()} processes, but {', '.join(missing)} is not set, "
            "so each believes it is alone. Start them with `accelerate launch --multi_gpu` or `torchrun`."
        )
    if not torch.accelerator.is_available():
        os.environ["ACCELERATE_USE_CPU"] = "true"


def start_process_group() -> None:
    """Start the default process group if a launcher started several processes and nobody has yet."""
    if launched_processes() == 1 or dist.is_initialized():
        return
    choose_cpu_without_accelerator()
    # Stock TrainingArguments may have settled on one process already.
    PartialState._reset_state()
    PartialState(cpu=os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true", "yes"))


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1
