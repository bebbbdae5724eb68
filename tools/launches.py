"""Launches a tiny Trainer script many times in a row, and reports how each launch ended.

A process that aborts while it exits does so once in dozens of launches, and only under a real launcher.
"""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from itertools import cycle, islice
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SCRIPT = ROOT / "tests" / "packaging" / "their_script.py"
TIMED_OUT = "no exit in time"


def launch(layout: str, ranks: int, time_limit: float) -> tuple[str, str]:
    """Returns how the launcher ended, and all that was printed. It exits with 0 only if every rank did."""
    with socket.socket() as reservation, tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # Only the launcher, which names it, gets it.
        reservation.bind(("127.0.0.1", 0))
        command = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", str(ranks)]
        command += ["--main_process_ip", "127.0.0.1", "--main_process_port", str(reservation.getsockname()[1])]
        command += ["-m", "hf_parallel", str(SCRIPT), "--output_dir", folder, "--parallel_config", layout]
        variables = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
        with subprocess.Popen(command, cwd=ROOT, env=variables | os.environ, stdout=log, stderr=log) as launcher:
            try:
                ending = f"exit code {launcher.wait(time_limit)}"
            except subprocess.TimeoutExpired:
                ending = TIMED_OUT
            finally:
                launcher.terminate()  # It ends its ranks.
        log.seek(0)
        return ending, log.read()


def main(count: int, layouts: list[str], ranks: int, time_limit: float) -> bool:
    endings = Counter[str]()
    for number, layout in enumerate(islice(cycle(layouts), count), 1):
        start = time.monotonic()
        ending, printed = launch(layout, ranks, time_limit)
        endings[ending] += 1
        if ending != "exit code 0":
            print(printed)
        print(f"{number}. {layout}: {ending} after {time.monotonic() - start:.1f} s", flush=True)
    print(", ".join(f"{times} of {count} with {ending}" for ending, times in endings.most_common()))
    return endings["exit code 0"] == count


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", nargs="?", type=int, default=100)
    parser.add_argument("--layouts", nargs="+", default=["pp=2", "cp=2"], help="taken in turn")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--time-limit", type=float, default=180, help="in seconds, for each launch")
    sys.exit(0 if main(**vars(parser.parse_args())) else 1)
