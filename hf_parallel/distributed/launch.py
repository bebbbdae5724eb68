"""Joining the processes that a launcher started, on GPUs or on CPUs, and letting them exit cleanly."""

import atexit
import os
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import cache, wraps
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator, PartialState
from transformers import TrainingArguments

from hf_parallel.distributed import failures, fresh_store, watch


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))


def prepare_environment() -> None:
    """Set what Accelerate needs to join the launched processes. Without a GPU it must be told to use the CPU."""
    failures.install()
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
    _install_hooks()
    watch.start()


def start_process_group() -> None:
    """Start the default process group if a launcher started several processes and nobody has yet."""
    prepare_environment()
    if world_size() > 1 and not dist.is_initialized():
        PartialState._reset_state()  # It may have settled on one process already.
        on_cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true", "yes")
        PartialState(cpu=on_cpu, timeout=timedelta(seconds=TrainingArguments.ddp_timeout))  # NCCL's own is shorter.


def set_timeout(timeout: timedelta | None) -> None:
    """Of the default group, and of its store, in which NCCL waits for the other ranks of its first collective."""
    if timeout is not None and dist.group.WORLD is not None:
        dist.group.WORLD.set_timeout(timeout)
        dist.group.WORLD.get_group_store().set_timeout(timeout)
    watch.start()  # Whoever may have started the group comes here next.


@cache
def _install_hooks() -> None:
    """These three classes give their timeout only to a group that they start, and ours may be running by then."""

    def of_arguments(args: TrainingArguments) -> timedelta | None:
        return None if args.ddp_timeout == TrainingArguments.ddp_timeout else timedelta(seconds=args.ddp_timeout)

    _set_timeout_after(TrainingArguments, "__post_init__", lambda args, _: of_arguments(args))
    _set_timeout_after(Accelerator, "__init__", lambda made, _: made.init_handler and made.init_handler.timeout)
    _set_timeout_after(PartialState, "__init__", lambda _, options: options.get("timeout"))
    atexit.register(_wait_for_gloo_workers)
    fresh_store.install()


def _set_timeout_after(owner: type, name: str, timeout_of: Callable[[Any, dict[str, Any]], timedelta | None]) -> None:
    @wraps(stock := getattr(owner, name))
    def method(self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        set_timeout(timeout_of(self, kwargs))

    setattr(owner, name, method)


def _wait_for_gloo_workers() -> None:
    """A gloo worker takes the GIL to release a collective's tensors, after the caller has gone on.

    If the interpreter begins to finalize first, it ends that thread inside a C++ destructor, which aborts the process.
    `destroy_process_group` leaves the workers running while anything refers to their group. A worker that waits for
    another rank is asleep, so a rank that has failed does not hang here.

    The groups are not destroyed. Under NCCL that may wait for other ranks, and nothing here shows whether this one is
    leaving early by `sys.exit(1)`. Torch aborts what is left, which waits for nobody.
    """
    time.sleep(0.01)
    while any(map(_is_running_worker, Path("/proc/self/task").glob("*/stat"))):
        time.sleep(0.01)


def _is_running_worker(status: Path) -> bool:
    with suppress(OSError):  # The thread has ended.
        return b"(pt_gloo_runloop) R" in status.read_bytes()
    return False
