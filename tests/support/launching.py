"""Whole processes, as users start them."""

import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[2]
_reservations = []


def free_port():
    """It stays bound, so the system gives it to nobody else. A server that asks for it by number may still listen."""
    _reservations.append(reservation := socket.socket())
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    return reservation.getsockname()[1]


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
    return finish(start(*arguments), time_limit)


def torchrun(*command, ranks=2, nodes=1, options=(), time_limit=240):
    """The exit code and the output of each node's launcher. All are on this machine."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks, "--nnodes", nodes, *options]
    launcher += ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    launchers = [start(*launcher, "--node-rank", node, *command) for node in range(nodes)]
    with ThreadPoolExecutor(nodes) as readers:
        return list(readers.map(lambda process: finish(process, time_limit), launchers))


def start(*arguments):
    return subprocess.Popen(
        [*map(str, arguments)],
        cwd=ROOT,
        env=dict(os.environ, GLOO_SOCKET_IFNAME="lo", PYTHONPATH=str(ROOT)),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def finish(process, time_limit):
    with process:
        try:
            output, _ = process.communicate(timeout=time_limit)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGTERM)  # The launcher ends its ranks.
            raise
    return process.returncode, output
