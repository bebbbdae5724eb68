"""The training arguments that do not simply work with a plugin. A test holds every field to one of three kinds."""

import logging
import os

import transformers

from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.distributed import launch
from hf_parallel.distributed.parallel_dims import ParallelDims

logger = logging.getLogger("hf_parallel")
# Refused here to fail early. Any optimizer is checked again once it exists.
_WHOLE_MATRIX_OPTIMIZERS = ("adafactor", "galore", "apollo", "muon", "stable_adamw")


def check(args: transformers.TrainingArguments, config: ParallelConfig) -> None:
    def is_set(variable: str) -> bool:
        return os.environ.get(variable, "").lower() == "true"

    data_ranks = ParallelDims.of(config, launch.world_size()).size("dp")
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
        "split_batches": (args.accelerator_config.split_batches, "Remove it, and give the batch size of one replica."),
        "dataloader_in_order=False": (not args.dataloader_in_order, "Ranks would read different orders. Remove it."),
        f"optim={args.optim.value!r}": (
            args.optim.value.endswith(("lomo", "layerwise")),
            "It updates weights during the backward pass, before gradients are reduced. Use another, such as AdamW.",
        ),
        "debug='underflow_overflow' under pp_size or dp_shard_size": (
            "underflow_overflow" in args.debug and (config.pp_size > 1 or config.uses_fsdp),
            "It would look at weights that lie on other ranks. Use tp_size, cp_size or dp_replicate_size.",
        ),
        "neftune_noise_alpha under cp_size": (
            args.neftune_noise_alpha is not None and config.cp_size > 1,
            "Its noise depends on the length of the sequence. Use tp_size or pp_size.",
        ),
        "use_cache under cp_size": (args.use_cache and config.cp_size > 1, "Remove it: a rank has only some keys."),
        "bf16_full_eval or fp16_full_eval under pp_size or dp_shard_size": (
            (args.bf16_full_eval or args.fp16_full_eval) and (config.pp_size > 1 or config.uses_fsdp),
            "They convert weights that are sharded already. Use bf16 or fp16, or load the model with dtype=.",
        ),
        "batch_eval_metrics with inputs in include_for_metrics": (
            args.batch_eval_metrics and "inputs" in args.include_for_metrics and data_ranks > 1,
            "It would pair one data rank's inputs with the predictions of all. Remove one of the two.",
        ),
        f"optim={args.optim.value!r} under tp_size or dp_shard_size": (
            config.shards_matrices and args.optim.value.startswith(_WHOLE_MATRIX_OPTIMIZERS),
            "It looks at whole matrices. Use AdamW or SGD; or pp_size, cp_size and dp_replicate_size.",
        ),
    }
    for option, (is_used, remedy) in refused.items():
        if is_used:
            raise ValueError(f"{option} cannot be used together with a parallel plugin. {remedy}")


def warn_of_unused(args: transformers.TrainingArguments) -> None:
    """These tune machinery of the stock Trainer that is not used. In one process, too, they change no result."""
    unused = {
        "average_tokens_across_devices=False": (
            not args.average_tokens_across_devices and launch.world_size() > 1,
            "the loss is always that of the global batch",
        ),
        "ddp_static_graph": (args.ddp_static_graph, "the model is not wrapped in DDP"),
        "ddp_broadcast_buffers": (args.ddp_broadcast_buffers, "each rank keeps its own buffers after the start"),
        "ddp_bucket_cap_mb": (args.ddp_bucket_cap_mb is not None, "the model is not wrapped in DDP"),
        "dispatch_batches": (args.accelerator_config.dispatch_batches, "every rank reads its own batches"),
        "even_batches=False": (not args.accelerator_config.even_batches, "no sample is ever repeated"),
    }
    for option, (is_given, reason) in unused.items():
        if is_given and args.should_log:
            logger.warning("%s has no effect under a parallel plugin: %s.", option, reason)
