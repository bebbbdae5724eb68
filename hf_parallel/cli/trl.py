"""Run one of TRL's training commands, such as `trl sft`, in a layout.

  hf-parallel trl sft --config x.yaml
  hf-parallel trl grpo --config x.yaml --parallel_config tp=2,dp_shard=4

The layout is the flag, or `parallel_config` in the file, or $HF_PARALLEL_CONFIG. One rank starts on each GPU, or
without a GPU as many as the layout needs. torchrun's options change that, as flags or in the file, and so do
Accelerate's num_processes, num_machines, machine_rank, main_process_ip and main_process_port. The rest is TRL's.
"""

import argparse
import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml

_SCRIPTS = ("sft", "dpo", "kto", "reward", "grpo", "rloo", "distillation")
_OF_TORCHRUN = ["nproc_per_node", "nnodes", "node_rank", "master_addr", "master_port", "max_restarts"]
_OF_TORCHRUN += ["rdzv_backend", "rdzv_endpoint", "rdzv_id"]
_OF_ACCELERATE = {"num_machines": "nnodes", "machine_rank": "node_rank"}
_OF_ACCELERATE |= {"main_process_ip": "master_addr", "main_process_port": "master_port"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("script", choices=_SCRIPTS)
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="those of TRL's command")


def run(arguments: argparse.Namespace) -> int:
    if find_spec("trl") is None:
        raise ValueError("TRL is not installed. Run `pip install trl`.")
    command = launch_command(arguments.script, arguments.flags)
    os.execv(command[0], command)


def launch_command(script: str, flags: list[str]) -> list[str]:
    parser = argparse.ArgumentParser(prog=f"hf-parallel trl {script}", add_help=False, allow_abbrev=False)
    for name in (*_OF_TORCHRUN, *_OF_ACCELERATE, "num_processes", "accelerate_config", "config", "parallel_config"):
        parser.add_argument(*{f"--{name}", f"--{name.replace('_', '-')}"}, dest=name, default=argparse.SUPPRESS)
    given, others = parser.parse_known_args(flags)
    settings = (_read(Path(given.config)) if "config" in given else {}) | vars(given)
    if "accelerate_config" in settings:
        raise ValueError("accelerate_config cannot be used with a layout. For ZeRO, write dp_shard=N in the layout.")
    layout = settings.get("parallel_config") or (settings.get("env") or {}).get("HF_PARALLEL_CONFIG")
    layout = layout or os.environ.get("HF_PARALLEL_CONFIG")

    options = {_OF_ACCELERATE.get(n, n): settings[n] for n in (*_OF_ACCELERATE, *_OF_TORCHRUN) if n in settings}
    if "num_processes" in settings:
        options["nproc_per_node"] = int(settings["num_processes"]) // int(options.get("nnodes", 1))
    options.setdefault("nproc_per_node", 1 if {"-h", "--help"} & {*flags} else _ranks(layout))  # That checks it too.
    is_alone = options.keys() <= {"nproc_per_node", "max_restarts"}
    launcher = [f"--{name}={value}" for name, value in options.items()]
    launcher += ["--rdzv_backend=c10d", "--rdzv_endpoint=127.0.0.1:0", "--local_addr=127.0.0.1"] * is_alone
    kept = [
        word for name in ("config", "parallel_config") if name in given for word in (f"--{name}", vars(given)[name])
    ]
    runner = ["-m", "hf_parallel", "-m", f"trl.scripts.{script}", *kept, *others]
    return [sys.executable, "-m", "torch.distributed.run", *launcher, *runner]


def _read(path: Path) -> dict[str, Any]:
    try:
        settings = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not YAML: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{path} must map the names of options to their values.")
    return settings


def _ranks(layout: Any) -> int:
    import torch  # only here, so that the help does not wait for it

    from hf_parallel.config.parallel_config import ParallelConfig
    from hf_parallel.distributed.parallel_dims import ParallelDims

    if not layout:
        raise ValueError("No layout was given. Add parallel_config to the file or the flags, such as tp=2 or auto.")
    is_automatic = str(layout).strip().lower().startswith("auto")
    needed = 1 if is_automatic else ParallelDims.of(ParallelConfig.from_spec(layout)).size("world")
    return torch.accelerator.device_count() or needed
