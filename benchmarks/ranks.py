"""Running one measurement on fresh ranks."""

import json
import os
import subprocess
import sys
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
