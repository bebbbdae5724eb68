"""Rank the layouts that fit a model on some devices. It needs no weights and no GPU.

For each layout it estimates the memory of each rank, the pipeline bubble, the traffic, the step time and the
MFU, and it says why the others fail. It exits with 0 if a layout fits, 1 if none does, and 2 for bad input.

example:
  hf-parallel plan Qwen/Qwen3-32B --devices 64 --memory 80GB --seq-len 4096 --global-batch 256 --output layout.yaml
"""

import argparse
import gc
import json
import math
import re
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hf_parallel.check.report import measured_device
from hf_parallel.cli.flags import count, new_file
from hf_parallel.cli.models import add_model_arguments, read_config
from hf_parallel.estimator.hardware import KINDS, Cluster
from hf_parallel.estimator.optimizers import OPTIMIZERS

# The dtype of the weights, and of autocast.
_PRECISIONS = {
    "bf16": ("float32", "bfloat16"),
    "fp16": ("float32", "float16"),
    "fp32": ("float32", None),
    "pure-bf16": ("bfloat16", None),
}
_NODE, _LORA_RANK = 8, 16
_NOTHING_FITS = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    devices = parser.add_argument_group("the devices")
    add = devices.add_argument
    add("--devices", type=count, required=True, metavar="N", help="how many there are in all")
    add("--devices-per-node", type=count, metavar="N", help=f"tensor groups stay within a node (default: {_NODE})")
    either = devices.add_mutually_exclusive_group().add_argument
    either("--device-kind", type=str.lower, choices=KINDS, help="gives the figures below (default: h100)")
    either("--measured", type=Path, metavar="REPORT", help="take them from a report of `hf-parallel check`")
    add("--memory", type=_bytes, metavar="SIZE", help="of one device, like 80GB; as on data sheets, a GB is 2^30 bytes")
    add("--tflops", type=_rate, metavar="RATE", help="sustained by its matrix products, in the chosen precision")
    add("--link", type=_rate, metavar="GB/S", help="what a device can send within its node")
    add("--network", type=_rate, metavar="GB/S", help="what a device can send to other nodes")

    add = parser.add_argument_group("the training").add_argument
    add("--seq-len", type=count, required=True, metavar="L", help="tokens in a sequence")
    add("--global-batch", type=count, required=True, metavar="B", help="sequences in one optimizer step")
    add(
        "--precision",
        choices=_PRECISIONS,
        help="bf16 and fp16 are the Trainer's mixed precision, with fp32 weights; pure-bf16 is a model loaded in bf16 "
        "(default: bf16, but fp32 on cpu)",
    )
    add(
        "--lora",
        type=count,
        nargs="?",
        const=_LORA_RANK,
        metavar="RANK",
        help=f"train only LoRA on all linear layers ({_LORA_RANK})",
    )
    add(
        "--frozen-bits",
        type=int,
        choices=(4, 8, 16, 32),
        help="the width of the frozen weights; 4 is QLoRA. It implies --lora (default: 16, but 32 in fp32)",
    )
    add("--optimizer", choices=OPTIMIZERS, default="adamw", help="whose state is counted (default: adamw)")
    add(
        "--checkpointing",
        action=argparse.BooleanOptionalAction,
        help="activation checkpointing in every layout, or in none (default: in those where it helps)",
    )
    add("--checkpoint-every", type=count, metavar="N", help="checkpoint only every N-th block")
    add("--offload-checkpoints", action="store_true", help="keep the checkpoints in the host's memory")
    add("--compile", action="store_true", help="with torch_compile, which fuses the operations between products")
    add("--parallel_config", "--parallel-config", metavar="SPEC", help="estimate only this layout, like tp=2,ep=8")

    add = parser.add_argument_group("the output").add_argument
    add("--top", type=count, default=10, metavar="N", help="how many layouts the table shows (default: 10)")
    add("--json", action="store_true", help="print every layout as JSON, in bytes and seconds")
    add("--output", type=new_file, metavar="FILE", help="write the best for --parallel_config, as YAML or .json")
    add("--timeline", type=new_file, metavar="FILE.png", help="draw the best one's pipeline schedule")


def run(arguments: argparse.Namespace) -> int:
    if arguments.timeline and not find_spec("matplotlib"):
        raise ValueError("--timeline needs matplotlib: pip install 'hf-parallel[plot]'")
    if arguments.timeline and arguments.timeline.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--timeline takes a .png, .svg or .pdf file, not {str(arguments.timeline)!r}.")
    if arguments.checkpointing is False and (arguments.checkpoint_every or arguments.offload_checkpoints):
        raise ValueError("--no-checkpointing cannot go with --checkpoint-every or --offload-checkpoints.")
    gc.disable()  # It would walk all of torch and the model again and again.
    try:
        planner = _planner(arguments, read_config(arguments))
    finally:
        gc.freeze()
        gc.enable()

    from hf_parallel.config.parallel_config import ParallelConfig
    from hf_parallel.estimator import report
    from hf_parallel.estimator.formatting import shortage
    from hf_parallel.estimator.search import rank_layouts, rank_one

    is_open = arguments.checkpointing is None and not planner.job.recomputes
    if arguments.parallel_config in (None, "auto"):
        ranking = rank_layouts(planner, arguments.global_batch, tries_checkpointing=is_open)
    else:
        layout = ParallelConfig.from_spec(arguments.parallel_config)
        ranking = rank_one(planner, layout, arguments.global_batch, tries_checkpointing=is_open)
    if arguments.json:
        print(json.dumps(report.as_data(planner, ranking), indent=2))
    else:
        print(report.as_text(planner, ranking, arguments.top))
    if not ranking.fitting:
        print(f"hf-parallel plan: {shortage(ranking)}", file=sys.stderr)
        return _NOTHING_FITS
    if arguments.output:
        report.write_layout(ranking.fitting[0], arguments.output)
    if arguments.timeline:
        from hf_parallel.estimator.timeline_plot import draw_timeline

        draw_timeline(planner, ranking.fitting[0], arguments.timeline)
    return 0


def _planner(arguments: argparse.Namespace, config: Any) -> Any:
    import torch

    from hf_parallel.estimator.empty_model import empty_model
    from hf_parallel.estimator.job import Job
    from hf_parallel.estimator.planner import Planner
    from hf_parallel.estimator.quantized import bits_with_scales

    cluster = _cluster(arguments)
    weights, autocast = _PRECISIONS[arguments.precision or ("fp32" if cluster.device.is_cpu else "bf16")]
    bits = arguments.frozen_bits
    if lora_rank := arguments.lora or (bits and _LORA_RANK):  # Only the adapters need fp32.
        weights = {32: "float32", 16: autocast or "bfloat16"}.get(bits, autocast or weights)
    model = empty_model(config, getattr(torch, weights), lora_rank=lora_rank, trusted=arguments.trust_remote_code)
    if arguments.seq_len > (getattr(config.get_text_config(), "max_position_embeddings", None) or math.inf):
        print("hf-parallel plan: --seq-len is beyond the model's max_position_embeddings.", file=sys.stderr)
    job = Job(
        arguments.seq_len,
        getattr(torch, autocast) if autocast else None,
        recomputes=bool(arguments.checkpointing or arguments.checkpoint_every or arguments.offload_checkpoints),
        every_n_layers=arguments.checkpoint_every or 1,
        offloads=arguments.offload_checkpoints,
        optimizer=arguments.optimizer,
        quantized_bits=bits_with_scales(bits) if bits in (4, 8) else None,
        is_compiled=arguments.compile,
    )
    return Planner(model, cluster, job)


def _cluster(arguments: argparse.Namespace) -> Cluster:
    given = {
        "memory": arguments.memory,
        **dict.fromkeys(["flops", "half_flops"], arguments.tflops and arguments.tflops * 1e12),
        "link_rate": arguments.link and arguments.link * 1e9,
        "network_rate": arguments.network and arguments.network * 1e9,
    }
    kind = measured_device(arguments.measured) if arguments.measured else KINDS[arguments.device_kind or "h100"]
    device = replace(kind, **{name: value for name, value in given.items() if value})
    if arguments.tflops and not (arguments.device_kind or arguments.measured):
        device = replace(device, peaks=None)  # It is some other card, so its MFU is not known.
    return Cluster(device, arguments.devices, min(arguments.devices_per_node or _NODE, arguments.devices))


def _rate(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+", text) or not float(text):
        raise argparse.ArgumentTypeError(f"expected a number above 0, not {text!r}")
    return float(text)


def _bytes(text: str) -> float:
    match = re.fullmatch(r"(\d*\.?\d+) *([kmgt])(i?b)?", text.strip().lower())
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError(f"expected a size with its unit, like 80GB or 512MB, not {text!r}")
    return float(match[1]) * 1024 ** (1 + "kmgt".index(match[2]))
