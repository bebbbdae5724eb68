"""Check that a layout gives one process's loss and gradients, on padded and on packed batches.

It makes a tiny model of MODEL from its config alone, and starts the ranks itself, on the CPU:

  hf-parallel verify HuggingFaceTB/SmolLM2-135M-Instruct --parallel_config tp=2,pp=2

Under a launcher it uses the ranks and devices that it was given, which tests a cluster:

  accelerate launch --multi_gpu --num_processes 8 --no_python hf-parallel verify MODEL --parallel_config tp=2,pp=2

The exit code is 0 if all agrees, 1 if something differs, and 2 if the input or the layout is refused.
"""

import argparse
import os
import sys
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

from hf_parallel.cli.models import add_model_arguments, read_config

if TYPE_CHECKING:
    from hf_parallel.verify.verdict import Verdict

_AGREES = "The layout gives one process's loss and gradients, to {:.1e}."
_MOST_RANKS = 64  # that it starts on one machine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add, default = parser.add_argument, os.environ.get("HF_PARALLEL_CONFIG")
    usage = "a layout file, or a list such as tp=2,pp=2 (default: $HF_PARALLEL_CONFIG)"
    add("--parallel_config", "--parallel-config", metavar="SPEC", default=default, required=not default, help=usage)
    add("--real-weights", action="store_true", help="use the model itself, in fp32, and not a tiny model")
    add("--timeout", type=_seconds, default="600", metavar="SECONDS", help="how long a rank waits (default: 600)")


def run(arguments: argparse.Namespace) -> int:
    if arguments.parallel_config.strip().lower() == "auto":
        raise ValueError("'auto' is no layout yet. `hf-parallel plan --output FILE` writes the one to verify.")
    import torch
    import transformers

    from hf_parallel.config.parallel_config import ParallelConfig
    from hf_parallel.config.step_shape import StepShape
    from hf_parallel.distributed import launch
    from hf_parallel.distributed.parallel_dims import ParallelDims
    from hf_parallel.verify import ranks, verdict
    from hf_parallel.verify.tiny_model import NoTinyModel, Original

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    layout = ParallelConfig.from_spec(arguments.parallel_config)
    is_launched = "WORLD_SIZE" in os.environ or torch.distributed.is_initialized()
    if is_launched:
        size = launch.world_size()
    else:
        size = ParallelDims.of(layout).size("world")
        torch.set_num_threads(1)  # A fork would lose the others.
        if size > _MOST_RANKS:
            raise ValueError(
                f"The layout has {size} ranks, and at most {_MOST_RANKS} are started on one machine. "
                "Lower its data-parallel sizes, or run this command under `accelerate launch`."
            )
    sizes = layout.sizes(size) | {"ep": layout.ep_size}

    model = _empty_with_head(arguments)
    original = Original.of(model)
    layout = verdict.settled(model, layout, size, StepShape.of(layout, model, 1))
    if arguments.real_weights:
        verify = partial(verdict.verify_weights, partial(_load, type(model), arguments.model, model.config))
    else:
        verify = partial(verdict.verify_tiny_model, original)
    device = ranks.join_launched_ranks() if is_launched else torch.device("cpu")
    job = partial(verify, layout, device, arguments.timeout)
    try:
        result = job() if is_launched else ranks.run_on_new_ranks(size, job, arguments.timeout)
    except NoTinyModel as cause:
        raise ValueError(f"No tiny model of {type(model).__name__} can be made: {cause}. Try --real-weights.") from None
    if result.stopped and result.stopped.is_refusal:
        raise ValueError(result.fault)

    if ranks.world().rank == 0:
        axes = [f"{axis}={n}" for axis, n in sizes.items() if n > 1] + [layout.pp_schedule] * (layout.pp_size > 1)
        subject = f"a tiny model with {len(result.tiny.blocks)} blocks" if result.tiny else "its own weights"
        print(f"{type(model).__name__}, {subject}, on {size} x {device.type}: {', '.join(axes) or 'one process'}\n")
        print(*_table(result), result.fault or _AGREES.format(result.comparisons[0].tolerance), sep="\n")
        if result.why_no_images:
            print(f"It was compared on text alone: {result.why_no_images}.")
        sys.stdout.flush()
    ranks.world().all_gather_object(None)  # A launcher ends all ranks as soon as one exits with an error.
    return 1 if result.fault else 0


def _empty_with_head(arguments: argparse.Namespace) -> Any:
    """The full-size model, with no memory for its weights. One that was saved with no head would have no loss."""
    import torch
    from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

    from hf_parallel.estimator.empty_model import empty_model

    config = read_config(arguments)
    if config.architectures == [MODEL_MAPPING_NAMES.get(config.model_type)]:
        config.architectures = None
    return empty_model(config, torch.float32, trusted=arguments.trust_remote_code)


def _table(result: "Verdict") -> list[str]:
    row = "{:8}{:>11}{:>13}{:>12}{:>11}{:>13}  {}".format
    lines = [row("batch", "loss", "one process", "loss error", "gradients", "worst error", "").rstrip()]
    for each in result.comparisons:
        losses = f"{each.loss:.6f}", f"{each.expected_loss:.6f}", f"{each.loss_error:.1e}"
        gradients = len(each.gradient_errors), f"{max(each.gradient_errors.values()):.1e}"
        lines.append(row(each.batch, *losses, *gradients, "ok" if each.agrees else "DIFFERS"))
    return [*lines, ""] if result.comparisons else []


def _load(kind: Any, name: str, config: Any) -> Any:
    import torch

    from hf_parallel.weights.from_pretrained import from_pretrained

    return from_pretrained(kind, name.removesuffix("config.json") or ".", config=config, dtype=torch.float32)


def _seconds(text: str) -> timedelta:
    if not text.isdecimal() or not 0 < int(text) < 10**9:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number of seconds")
    return timedelta(seconds=int(text))
