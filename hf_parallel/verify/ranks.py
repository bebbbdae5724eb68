"""Starting ranks on this machine, and lending ranks that exist to a trial that must leave no trace."""

import logging
import os
import pickle
import random
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy
import torch
import torch.distributed as dist
import torch.distributed.tensor.debug
import torch.multiprocessing
from accelerate import PartialState
from torch.distributed import ProcessGroup

from hf_parallel.distributed import launch
from hf_parallel.distributed.mesh import Axis
from hf_parallel.utils.patching import temporarily
from hf_parallel.utils.rng import seeded

_UNUSED_TAG = 2**20


class Stopped(Exception):
    """A rank met an error. All ranks raise it, with the same text."""

    def __init__(self, text: str, is_refusal: bool) -> None:
        super().__init__(text, is_refusal)
        self.text, self.is_refusal = text, is_refusal


def run_on_new_ranks(size: int, function: Callable[[], Any], timeout: timedelta) -> Any:
    """Call `function` in `size` processes on the CPU, and return the first one's result."""
    # A fork spares each rank the imports. Elsewhere the system's libraries do not survive one.
    method = "fork" if sys.platform == "linux" else "spawn"
    with tempfile.TemporaryDirectory() as folder:
        arguments = size, Path(folder), function, timeout
        try:
            torch.multiprocessing.start_processes(_as_rank, arguments, size, start_method=method)
        except torch.multiprocessing.ProcessExitedException as error:
            raise OSError(f"A rank was ended, perhaps for want of memory: {error}") from None
        result = pickle.loads(Path(folder, "result").read_bytes())
    if isinstance(result, Exception):
        raise result
    return result


def _as_rank(rank: int, size: int, folder: Path, function: Callable[[], Any], timeout: timedelta) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", (folder / "store").as_uri(), timeout, world_size=size, rank=rank)
    try:
        result = function()
    except ValueError as refusal:
        result = refusal
    if rank == 0:
        (folder / "result").write_bytes(pickle.dumps(result))
    dist.barrier()
    dist.destroy_process_group()


def join_launched_ranks() -> torch.device:
    """Returns this rank's device."""
    launch.start_process_group()
    return torch.device("cpu") if (device := PartialState().device).type == "cpu" else device


def world() -> Axis:
    return Axis(dist.group.WORLD)


@contextmanager
def as_a_trial(device: torch.device) -> Iterator[None]:
    """The body runs in exact fp32 and in silence, and the script's random generators do not notice."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(numpy.random.set_state, numpy.random.get_state())
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(max(logging.ERROR, logging.root.manager.disable))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        for context in (seeded(0, device), torch.enable_grad(), torch.autocast(device.type, enabled=False)):
            stack.enter_context(context)
        stack.enter_context(exact_fp32())
        yield


@contextmanager
def exact_fp32() -> Iterator[None]:
    """No TF32 in matrix products, nor in cuDNN's convolutions and RNNs, where it is the default."""
    with ExitStack() as stack:
        try:
            if (precision := torch.get_float32_matmul_precision()) != "highest":
                stack.callback(torch.set_float32_matmul_precision, precision)
                torch.set_float32_matmul_precision("highest")
        except RuntimeError:  # TF32 was turned on in the newer way, and torch does not let the two be mixed.
            stack.enter_context(temporarily(torch.backends.cuda.matmul, "fp32_precision", "ieee"))
        with suppress(RuntimeError):  # likewise
            stack.enter_context(temporarily(torch.backends.cudnn, "allow_tf32", False))
        for operation in (torch.backends.cudnn.conv, torch.backends.cudnn.rnn):  # type: ignore[attr-defined]
            if operation.fp32_precision == "tf32":
                stack.enter_context(temporarily(operation, "fp32_precision", "ieee"))
        yield


@contextmanager
def on_groups_of_its_own(device: torch.device) -> Iterator[None]:
    """Destroys the process groups that the body makes. If it fails on any rank, all raise `Stopped`."""
    before, failure = _groups(), None
    try:
        yield
    except Exception as error:
        if device.type != "cpu" and not _is_refusal(error):
            raise  # Nothing but the launcher wakes a rank that waits in NCCL.
        failure = error
    made = [group for group in _groups() if group not in before]
    if failure is not None and device.type == "cpu":
        for group in made:
            _hang_up(group)
    failures = [each for each in world().all_gather_object(failure and _summary(failure)) if each]
    for group in reversed(made):
        dist.destroy_process_group(group)
    # Its entries name their groups, and an equal mesh of the real model would find them.
    torch.distributed.tensor.debug._clear_sharding_prop_cache()
    if failures:
        _, text, is_refusal = min(failures, key=lambda each: each[0])
        raise Stopped(text, is_refusal) from failure


def _groups() -> list[ProcessGroup]:
    return list(dist.distributed_c10d._world.pg_map)


def _hang_up(group: ProcessGroup) -> None:
    """When a wait times out, gloo closes its connections, and so wakes the ranks that wait for this one."""
    for peer in set(range(group.size())) - {group.rank()}:
        with suppress(RuntimeError):
            group.recv([torch.zeros(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def _is_refusal(error: Exception) -> bool:
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return isinstance(error, ValueError) and bool(modules) and modules[-1].startswith("hf_parallel.")


def _summary(error: Exception) -> tuple[bool, str, bool]:
    """Starts with whether the error only follows from another rank's hanging up."""
    while "failed to run" in str(error) and isinstance(error.__cause__, Exception):  # as a pipeline stage wraps it
        error = error.__cause__
    text, is_refusal = " ".join(str(error).split()), _is_refusal(error)
    follows = "gloo" in text or "pair closure" in text
    return follows, text if is_refusal else f"{type(error).__name__}: {text}".removesuffix(": "), is_refusal
