"""Running one measurement on fresh ranks."""

import importlib
import json
import multiprocessing
import os
import socket
import subprocess
import sys
import time
import traceback
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

_MARK = "RESULT "


def measure(script: str, ranks: int, *arguments: str, exact_memory: bool = False) -> list[dict[str, Any]]:
    """Run `script --measure ...` under torchrun, and return what each rank reported."""
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += [f"--nproc-per-node={ranks}", script, "--measure", *arguments]
    environment = dict(os.environ, OMP_NUM_THREADS="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
    if exact_memory:  # Then glibc gives each freed tensor back, and resident memory is what tensors hold.
        environment["MALLOC_MMAP_THRESHOLD_"] = str(2**14)
    finished = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1800)
    if finished.returncode:
        sys.exit(finished.stderr)
    return [json.loads(line.partition(_MARK)[2]) for line in finished.stdout.splitlines() if _MARK in line]


def report(**figures: object) -> None:
    os.write(sys.stdout.fileno(), f"\n{_MARK}{json.dumps(figures)}\n".encode())


def resident_bytes(field: str = "VmRSS") -> int:
    """Of this process, on Linux: now, or with "VmHWM" at its peak. Mapped files count."""
    return next(
        int(line.split()[1]) * 1024
        for line in Path("/proc/self/status").read_text().splitlines()
        if line.startswith(field)
    )


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


class RankFailure(RuntimeError):
    pass


def on_ranks(ranks: int, function: str, *arguments: Any, time_limit: float = 1800) -> list[Any]:
    """Call `function`, written as "module.name", on new ranks that share the cores out, and return their results.

    They fork from a server that has done the slow imports, so the caller need not import torch at all.
    """
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Else asking for a GPU would make it unusable after a fork.
    os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["hf_parallel.integrations.trainer.trainer", "transformers.models.llama.modeling_llama"]
    )
    variables = {"OMP_NUM_THREADS": max(1, cores() // ranks), "GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
    variables |= {"MASTER_PORT": _free_port(), "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks} if ranks > 1 else {}
    pipes, processes = [], []
    try:
        for rank in range(ranks):
            ours, theirs = context.Pipe(duplex=False)
            place = {"RANK": rank, "LOCAL_RANK": rank} if ranks > 1 else {}
            process = context.Process(target=_run, args=(theirs, variables | place, function, arguments))
            process.start()
            theirs.close()
            pipes.append(ours)
            processes.append(process)
        return _collect(pipes, time.monotonic() + time_limit)
    finally:
        for process in processes:
            process.kill()
            process.join()


def cores() -> int:
    return len(os.sched_getaffinity(0))


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _collect(pipes: list[Connection], deadline: float) -> list[Any]:
    results: dict[int, Any] = {}
    while waiting := [pipe for rank, pipe in enumerate(pipes) if rank not in results]:
        if not (ready := wait(waiting, max(deadline - time.monotonic(), 0))):
            raise RankFailure("The ranks ran out of time.")
        for rank in (rank for rank, pipe in enumerate(pipes) if pipe in ready):
            try:
                failed, results[rank] = pipes[rank].recv()
            except EOFError:
                raise RankFailure(f"Rank {rank} died, perhaps for want of memory.") from None
            if failed:
                raise RankFailure(f"Rank {rank} failed:\n{results[rank]}")
    return [results[rank] for rank in range(len(pipes))]


def _run(pipe: Connection, variables: dict[str, object], function: str, arguments: tuple[Any, ...]) -> None:
    import torch
    import torch.distributed as dist

    os.environ.update({name: str(value) for name, value in variables.items()})
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    try:
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
        else:
            os.environ["ACCELERATE_USE_CPU"] = "true"
        if "RANK" in variables:
            dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
        module, _, name = function.rpartition(".")
        result = getattr(importlib.import_module(module), name)(*arguments)
        if dist.is_initialized():
            dist.barrier()
        pipe.send((False, result))
    except Exception:
        pipe.send((True, traceback.format_exc()))
