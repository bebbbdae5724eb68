"""`TrainingArguments` with the field `parallel_config`, and making stock ones join the other ranks."""

import copy
from dataclasses import dataclass, field

import torch
import transformers

from hf_parallel.distributed import launch
from hf_parallel.integrations.trainer.plugin_selection import plugin_from

FLAG_HELP = "The layout: a YAML or JSON file, a list like 'tp=2,pp=2,pp_schedule=zbv', or 'auto'."


@dataclass
class TrainingArguments(transformers.TrainingArguments):
    """`transformers.TrainingArguments`, with the field `parallel_config`. Without a GPU, ranks run on the CPU."""

    parallel_config: str | None = field(default=None, metadata={"help": FLAG_HELP})

    def __post_init__(self) -> None:
        launch.prepare_environment()
        self.use_cpu: bool = self.use_cpu or not torch.accelerator.is_available()
        super().__post_init__()
        if self.parallel_config is not None:
            plugin_from(self.parallel_config)  # Fail before a model is loaded.


def as_stock(args: transformers.TrainingArguments) -> transformers.TrainingArguments:
    """For `training_args.bin`, which must load without this package. The layout stays, as a plain attribute."""
    if type(args) is not TrainingArguments:
        return args
    stock = copy.copy(args)
    stock.__class__ = transformers.TrainingArguments
    return stock


def join_ranks(args: transformers.TrainingArguments, *, has_plugin: bool) -> None:
    """Stock arguments that were made first, on a machine without a GPU, believe that their process is alone."""
    if launch.world_size() == 1 or args.world_size > 1:
        return
    if not has_plugin:
        raise ValueError(
            f"{launch.world_size()} processes were launched, but each believes it is alone and would train its "
            "own copy. Give a parallel_plugin, use hf_parallel.TrainingArguments, or set use_cpu=True."
        )
    launch.start_process_group()
    args.use_cpu = args.use_cpu or not torch.accelerator.is_available()
    del args._setup_devices
    args._setup_devices  # noqa: B018 - a cached property that builds Accelerate's state
