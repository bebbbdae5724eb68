"""`--parallel_config auto`: telling the planner what the Trainer knows of the run."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from transformers.trainer_utils import has_length

from hf_parallel import launch
from hf_parallel.planning.auto import choose_layout
from hf_parallel.plugin import ParallelPlugin

_SAMPLES_MEASURED = 512
_TOKEN_COLUMNS = ("input_ids", "labels", "chosen_ids", "rejected_ids")


def choose(trainer: Any, model: Any) -> ParallelPlugin:
    args = trainer.args
    config = choose_layout(
        model,
        ranks=launch.world_size(),
        ranks_per_node=int(os.environ.get("LOCAL_WORLD_SIZE", launch.world_size())),
        device=args.device,
        seq_len=_longest_sequence(trainer._parallel_notes.given.get("train_dataset"), args, model),
        per_device_batch=args.per_device_train_batch_size,
        accumulation=args.gradient_accumulation_steps,
        autocast=torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else None,
        checkpointing=bool(args.activation_checkpointing or getattr(model, "is_activation_checkpointing", False)),
    )
    return ParallelPlugin(**asdict(config))


def _longest_sequence(dataset: Any, args: Any, model: Any) -> int:
    """Of samples from all over the data. A stream is not touched, as it may not start again."""
    lengths = []
    if has_length(dataset) and not isinstance(dataset, torch.utils.data.IterableDataset):
        with torch.random.fork_rng(devices=[]):
            samples = [dataset[at] for at in range(0, len(dataset), max(len(dataset) // _SAMPLES_MEASURED, 1))]
        columns: list[Any] = [
            sample.get(name) for sample in samples if isinstance(sample, Mapping) for name in _TOKEN_COLUMNS
        ]
        lengths = [len(tokens) for tokens in columns if has_length(tokens)]
    settings = model.config.get_text_config() if hasattr(getattr(model, "config", None), "get_text_config") else None
    limits = getattr(args, "max_length", None), getattr(settings, "max_position_embeddings", None)
    return max(lengths, default=0) or next(filter(None, limits), 1)
