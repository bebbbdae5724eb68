"""The `--parallel_config` flag, and which training arguments go with a plugin."""

import os
from dataclasses import dataclass, field

import torch
import transformers

from hf_parallel import launch
from hf_parallel.config import ParallelConfig
from hf_parallel.plugin import ParallelPlugin

VARIABLE = "HF_PARALLEL_CONFIG"
# Refused here to fail early. Any optimizer is checked again once it exists.
_WHOLE_MATRIX_OPTIMIZERS = ("adafactor", "galore", "apollo", "lomo", "adalomo", "muon")


@dataclass
class TrainingArguments(transformers.TrainingArguments):
    """The stock arguments, and `parallel_config`. Without a GPU, launched processes join as CPU ranks."""

    parallel_config: str | None = field(
        default=None,
        metadata={"help": "The layout: a YAML or JSON file, or a list like 'tp=2,pp=2,pp_schedule=zbv'."},
    )

    def __post_init__(self) -> None:
        launch.prepare_environment()
        self.use_cpu: bool = self.use_cpu or not torch.accelerator.is_available()
        super().__post_init__()
        if self.parallel_config is not None:
            ParallelPlugin.from_spec(self.parallel_config)  # Fail before a model is loaded.


def choose_plugin(given: ParallelPlugin | None, args: transformers.TrainingArguments) -> ParallelPlugin | None:
    if given is not None and not isinstance(given, ParallelPlugin):
        raise TypeError(
            f"parallel_plugin takes a ParallelPlugin, not {given!r}. For text, use ParallelPlugin.from_spec."
        )
    spec = getattr(args, "parallel_config", None) or os.environ.get(VARIABLE)
    return given or (ParallelPlugin.from_spec(spec) if spec else None)


def join_ranks(args: transformers.TrainingArguments, plugin: ParallelPlugin | None) -> None:
    """Stock arguments that were made first, on a machine without a GPU, believe that their process is alone."""
    if launch.world_size() == 1 or args.world_size > 1:
        return
    if plugin is None:
        raise ValueError(
            f"{launch.world_size()} processes were launched, but each believes it is alone and would train its "
            "own copy. Give a parallel_plugin, use hf_parallel.TrainingArguments, or set use_cpu=True."
        )
    launch.start_process_group()
    args.use_cpu = args.use_cpu or not torch.accelerator.is_available()
    del args._setup_devices
    args._setup_devices  # noqa: B018 - a cached property that builds Accelerate's state


def check_arguments(args: transformers.TrainingArguments, config: ParallelConfig) -> None:
    def is_set(variable: str) -> bool:
        return os.environ.get(variable, "").lower() == "true"

    data_ranks = launch.world_size() // (config.tp_size * config.cp_size * config.pp_size)
    refused = {
        "parallelism_config": (
            args.parallelism_config is not None or is_set("ACCELERATE_USE_PARALLELISM_CONFIG"),
            "Remove it, and give its sizes to the plugin, as in ParallelPlugin(tp_size=2, dp_shard_size=2).",
        ),
        "fsdp": (args.fsdp or is_set("ACCELERATE_USE_FSDP"), "Remove it, and write dp_shard_size=N in the plugin."),
        "deepspeed": (args.deepspeed_plugin is not None, "Remove it; for ZeRO, write dp_shard_size=N in the plugin."),
        "auto_find_batch_size": (
            args.auto_find_batch_size,
            "Ranks would choose different sizes. Set per_device_train_batch_size, or num_microbatches.",
        ),
        "use_liger_kernel": (
            args.use_liger_kernel,
            "Remove it: the plugin computes the head and loss in chunks itself.",
        ),
        "torch_compile": (args.torch_compile, "Remove it."),
        "split_batches": (args.accelerator_config.split_batches, "Remove it, and give the batch size of one replica."),
        "dataloader_in_order=False": (not args.dataloader_in_order, "Ranks would read different orders. Remove it."),
        "train_sampling_strategy='batch_rebalance'": (
            args.train_sampling_strategy == "batch_rebalance",
            "Use 'group_by_length' or 'random'.",
        ),
        "neftune_noise_alpha under cp_size": (
            args.neftune_noise_alpha is not None and config.cp_size > 1,
            "Its noise depends on the length of the sequence. Use tp_size or pp_size.",
        ),
        "use_cache under cp_size": (args.use_cache and config.cp_size > 1, "Remove it: a rank has only some keys."),
        "bf16_full_eval or fp16_full_eval under pp_size or dp_shard_size": (
            (args.bf16_full_eval or args.fp16_full_eval) and config.pp_size * config.dp_shard_size > 1,
            "They convert weights that are sharded already. Use bf16 or fp16, or load the model with dtype=.",
        ),
        "batch_eval_metrics with inputs in include_for_metrics": (
            args.batch_eval_metrics and "inputs" in args.include_for_metrics and data_ranks > 1,
            "It would pair one data rank's inputs with the predictions of all. Remove one of the two.",
        ),
        f"optim={args.optim.value!r} under tp_size or dp_shard_size": (
            config.tp_size * config.dp_shard_size > 1 and args.optim.value.startswith(_WHOLE_MATRIX_OPTIMIZERS),
            "It looks at whole matrices. Use AdamW or SGD; or pp_size, cp_size and dp_replicate_size.",
        ),
        "predict_with_generate": (
            getattr(args, "predict_with_generate", False),
            "Save the model, and generate with the saved one.",
        ),
    }
    for option, (is_used, remedy) in refused.items():
        if is_used:
            raise ValueError(f"{option} cannot be used together with a parallel plugin. {remedy}")
