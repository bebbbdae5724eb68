"""Whole processes, as users start them."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(*command, ranks=2, options=(), time_limit=240):
    """Run `accelerate launch`, and return its exit code and all that it printed."""
    several = ["--multi_gpu", "--main_process_ip", "127.0.0.1", "--main_process_port", free_port()] if ranks > 1 else []
    arguments = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--num_processes",
        ranks,
        *several,
        *options,
        *command,
    ]
    environment = dict(os.environ, GLOO_SOCKET_IFNAME="lo", PYTHONPATH=str(ROOT))
    with subprocess.Popen(
        [*map(str, arguments)],
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=time_limit)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGTERM)  # The launcher ends its ranks.
            raise
    return process.returncode, output
