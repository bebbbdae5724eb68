"""Runs the recipe on two hosts, and checks its losses against one process. It needs root, Linux and iproute2.

The hosts are network namespaces that it makes and removes. One veth pair joins them, and they reach nothing else.
"""

import argparse
import json
import math
import os
import shutil
import signal
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LINK, ADDRESSES = "link0", ("192.0.2.1", "192.0.2.2")  # of a range that is reserved for examples
GLOBAL_BATCH, TIME_LIMIT, TOLERANCE = 4, 600, 1e-4
ACROSS_NODES = "spans several nodes"


def ip(*arguments: str) -> str:
    finished = subprocess.run(["ip", *arguments], capture_output=True, text=True)
    if finished.returncode:
        sys.exit(f"`ip {' '.join(arguments)}` failed: {finished.stderr.strip()}\nNetwork namespaces need root.")
    return finished.stdout


@contextmanager
def two_hosts() -> Iterator[list[str]]:
    hosts = [f"hf-parallel-{os.getpid()}-{number}" for number in range(2)]
    with ExitStack() as cleanup:
        for host in hosts:
            ip("netns", "add", host)
            cleanup.callback(remove, host)
        ip("link", "add", LINK, "netns", hosts[0], "type", "veth", "peer", "name", LINK, "netns", hosts[1])
        for host, address in zip(hosts, ADDRESSES, strict=True):
            ip("-n", host, "address", "add", f"{address}/30", "dev", LINK)
            for link in ("lo", LINK):
                ip("-n", host, "link", "set", link, "up")
        yield hosts


def remove(host: str) -> None:
    """With all that still runs on it, which only we can have started. The link goes with it."""
    for pid in ip("netns", "pids", host).split():
        with suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)
    ip("netns", "delete", host)


def bytes_crossed(host: str) -> int:
    (link,) = json.loads(ip("-n", host, "-json", "-statistics", "link", "show", LINK))
    return link["stats64"]["rx"]["bytes"] + link["stats64"]["tx"]["bytes"]


def make_model(folder: Path) -> None:
    """A tiny Llama that reads letters, as the hosts can download nothing."""
    import tokenizers
    import transformers

    letters = {letter: number for number, letter in enumerate(["</s>", *string.printable])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(letters, [], unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(folder)
    shutil.copy(ROOT / "benchmarks" / "tiny_llama.json", folder / "config.json")


def run_recipe(hosts: list[str], launchers: list[list[str]], flags: list[str], output: Path) -> tuple[list[float], str]:
    """Start a launcher on each host. Returns the logged losses and gradient norms, and all that was printed."""
    variables = {"GLOO_SOCKET_IFNAME": LINK, "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    log, deadline = output.with_suffix(".log"), time.monotonic() + TIME_LIMIT
    recipe = ["recipes/llama.py", "--output_dir", str(output), *flags]
    with log.open("w") as stream:
        processes = [
            subprocess.Popen(
                ["ip", "netns", "exec", host, sys.executable, "-m", "accelerate.commands.launch", *options, *recipe],
                cwd=ROOT,
                env=os.environ | variables,
                stdout=stream,
                stderr=stream,
            )
            for host, options in zip(hosts, launchers, strict=True)
        ]
    while (codes := [process.poll() for process in processes]) != [0] * len(hosts):
        if any(codes) or time.monotonic() > deadline:
            sys.exit(f"{log.read_text()}\nThe recipe {'failed' if any(codes) else 'ran out of time'}.")
        time.sleep(0.2)
    history = json.loads((output / "trainer_state.json").read_text())["log_history"]
    return [
        step[name] for step in history for name in ("loss", "grad_norm", "eval_loss") if name in step
    ], log.read_text()


def main(layouts: list[str], ranks: int, folder: Path) -> None:
    from hf_parallel.config.parallel_config import ParallelConfig

    sizes = [ParallelConfig.from_spec(layout).sizes(2 * ranks) for layout in layouts]
    make_model(folder)
    flags = ["--config_name", str(folder), "--tokenizer_name", str(folder), "--learning_rate", "0.001"]
    flags += ["--save_strategy", "steps", "--save_steps", "5"]
    cluster = ["--config_file", "configs/accelerate/several_nodes.yaml", "--main_process_ip", ADDRESSES[0]]
    cluster += ["--num_machines", "2", "--num_processes", str(2 * ranks)]
    launchers = [[*cluster, "--machine_rank", str(number)] for number in range(2)]

    def batch_of(data_ranks: int) -> list[str]:
        return ["--per_device_train_batch_size", str(GLOBAL_BATCH * ranks // data_ranks)]

    with two_hosts() as hosts:
        expected, _ = run_recipe(hosts[:1], [["--num_processes", "1"]], [*flags, *batch_of(1)], folder / "alone")
        for number, (layout, size) in enumerate(zip(layouts, sizes, strict=True)):
            before = bytes_crossed(hosts[0])
            own = [*flags, "--parallel_config", layout, *batch_of(size["dp_replicate"] * size["dp_shard"])]
            logged, printed = run_recipe(hosts, launchers, own, folder / f"run{number}")
            pairs = list(zip(logged, expected, strict=True))
            if not all(math.isclose(*pair, rel_tol=TOLERANCE) for pair in pairs):
                sys.exit(f"{layout} logged {logged}, but one process {expected}.")
            if (ACROSS_NODES in printed) != (ranks % size["tp"] > 0):
                sys.exit(f"{printed}\nThere must be a warning if, and only if, a tensor group {ACROSS_NODES}.")
            print(
                f"{layout}: {len(pairs)} losses and norms within {max(abs(a / b - 1) for a, b in pairs):.1e} of one "
                f"process's; {(bytes_crossed(hosts[0]) - before) / 2**20:.1f} MiB crossed the link",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layouts", nargs="*", default=["pp=2", "cp=2", "dp_shard=2", "tp=2"])
    parser.add_argument("--ranks-per-host", type=int, default=1)
    options = parser.parse_args()
    if not shutil.which("ip"):
        sys.exit("This needs the `ip` command, from iproute2.")
    for stop in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, lambda number, frame: sys.exit(128 + number))  # so that the hosts are removed
    with tempfile.TemporaryDirectory() as scratch:
        try:
            main(options.layouts, options.ranks_per_host, Path(scratch))
        except ValueError as error:
            sys.exit(f"error: {error}")
