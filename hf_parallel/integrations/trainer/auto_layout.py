"""`--parallel_config auto`: telling the planner what the Trainer knows of the run."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from transformers import GradientCheckpointingLayer
from transformers.trainer_utils import has_length

from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.distributed import launch
from hf_parallel.estimator.auto import choose_layout
from hf_parallel.estimator.optimizers import optimizer_like
from hf_parallel.integrations.trainer import argument_checks
from hf_parallel.integrations.trl.trainers import adapter_of
from hf_parallel.plugin import ParallelPlugin
from hf_parallel.utils.patching import temporarily

_SAMPLES_MEASURED = 512
_TOKEN_COLUMNS = ("input_ids", "labels", "chosen_ids", "rejected_ids")


def choose(trainer: Any, model: Any) -> ParallelPlugin:
    args, given = trainer.args, trainer._parallel_notes.given
    length = longest_sequence(given.get("train_dataset"), args, model)
    try:
        config = choose_layout(
            model,
            ranks=launch.world_size(),
            ranks_per_node=int(os.environ.get("LOCAL_WORLD_SIZE", launch.world_size())),
            device=args.device,
            seq_len=length,
            per_device_batch=args.per_device_train_batch_size,
            accumulation=args.gradient_accumulation_steps,
            check=lambda layout: check(trainer, layout, launch.world_size()),
            **job_of(args, model, optimizer_name(args, given)),
        )
    except ValueError as refusal:
        raise ValueError(
            f"`auto` finds no layout for rows of {length} tokens. {refusal} For another length, run "
            "`hf-parallel plan`. Data parallelism, as dp_replicate=N or dp_shard=N, needs no plan."
        ) from None
    asked = trainer.parallel_plugin
    return ParallelPlugin(**asdict(config) | {"log_throughput": asked.log_throughput, "async_save": asked.async_save})


def check(trainer: Any, layout: ParallelConfig, ranks: int) -> None:
    """Raises the ValueError with which the trainer would refuse `layout` on so many ranks."""
    with temporarily(launch, "world_size", lambda: ranks):
        argument_checks.check(trainer.args, layout)
        adapter_of(trainer).check(layout)


def job_of(args: Any, model: Any, optimizer: str) -> dict[str, Any]:
    """The fields of a `Job` that the arguments decide."""
    return {
        "autocast": torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else None,
        "optimizer": optimizer_like(optimizer),
        "is_compiled": args.torch_compile,
        **_checkpointing(args, model),
    }


def optimizer_name(args: Any, given: Mapping[str, Any]) -> str:
    built, kind = ((given.get(name) or [None])[0] for name in ("optimizers", "optimizer_cls_and_kwargs"))
    return getattr(kind or (built and type(built)), "__name__", args.optim.value)


def _checkpointing(args: Any, model: Any) -> dict[str, Any]:
    """As the Trainer will turn it on, or else as the script has."""
    if args.activation_checkpointing:
        options = args.activation_checkpointing_kwargs or {}
        every, offloads = options.get("every_n_layers", 1), bool(options.get("offload"))
        return {"recomputes": True, "every_n_layers": every, "offloads": offloads}
    flags = [part.gradient_checkpointing for part in model.modules() if isinstance(part, GradientCheckpointingLayer)]
    every = -(-len(flags) // sum(flags)) if any(flags) else 1
    return {"recomputes": getattr(model, "is_activation_checkpointing", False), "every_n_layers": every}


def longest_sequence(dataset: Any, args: Any, model: Any, seen: int = 0) -> int:
    """Of samples from all over the data. A stream not from `datasets` is left alone, as it may not start again."""
    import datasets  # only here, as `hf-parallel check` trains where it is not installed

    samples: list[Any] = []
    with torch.random.fork_rng(devices=[]):
        if isinstance(dataset, datasets.IterableDataset):
            samples = list(dataset.take(_SAMPLES_MEASURED))
        elif has_length(dataset) and not isinstance(dataset, torch.utils.data.IterableDataset):
            samples = [dataset[at] for at in range(0, len(dataset), max(len(dataset) // _SAMPLES_MEASURED, 1))]
    columns: list[Any] = [each.get(name) for each in samples if isinstance(each, Mapping) for name in _TOKEN_COLUMNS]
    lengths = [len(tokens) for tokens in columns if has_length(tokens)]
    settings = model.config.get_text_config() if hasattr(getattr(model, "config", None), "get_text_config") else None
    limits = getattr(args, "max_length", None), getattr(settings, "max_position_embeddings", None)
    return max([*lengths, seen]) or next(filter(None, limits), 1)
