"""The `TrainingArguments` that a plugin refuses or ignores. A test holds every field to one of three kinds."""

import logging
import os
from collections.abc import Iterator

import transformers

from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.distributed import launch
from hf_parallel.distributed.parallel_dims import ParallelDims

logger = logging.getLogger("hf_parallel")


def check(args: transformers.TrainingArguments, config: ParallelConfig) -> None:
    for option, remedy in _refused(args, config):
        raise ValueError(f"{option} cannot be used together with a parallel plugin. {remedy}")


def _refused(args: transformers.TrainingArguments, config: ParallelConfig) -> Iterator[tuple[str, str]]:
    """Each option that is in use and cannot be, with its remedy."""
    optim, data_ranks = args.optim.value, ParallelDims.of(config, launch.world_size()).size("dp")
    if args.parallelism_config is not None or _is_set("ACCELERATE_USE_PARALLELISM_CONFIG"):
        yield "parallelism_config", "Give its sizes to the plugin, as in ParallelPlugin(tp_size=2, dp_shard_size=2)."
    if args.fsdp or _is_set("ACCELERATE_USE_FSDP"):
        yield "fsdp", "Remove it, and write dp_shard_size=N in the plugin."
    if args.deepspeed_plugin is not None:
        yield "deepspeed", "Remove it; for ZeRO, write dp_shard_size=N in the plugin."
    if args.auto_find_batch_size:
        yield "auto_find_batch_size", "Ranks would differ. Set per_device_train_batch_size, or num_microbatches."
    if args.accelerator_config.split_batches:
        yield "split_batches", "Remove it, and give the batch size of one replica."
    if not args.dataloader_in_order:
        yield "dataloader_in_order=False", "Ranks would read different orders. Remove it."
    if optim.endswith(("lomo", "layerwise")):
        yield f"optim={optim!r}", "It updates weights before gradients are all-reduced. Use another, such as AdamW."
    if config.cp_size > 1 and args.use_cache:
        yield "use_cache under cp_size", "Remove it: a rank has only some keys."
    if (config.pp_size > 1 or config.uses_fsdp) and "underflow_overflow" in args.debug:
        option = "debug='underflow_overflow' under pp_size or dp_shard_size"
        yield option, "It would look at weights that lie on other ranks. Use tp_size, cp_size or dp_replicate_size."
    if (config.pp_size > 1 or config.uses_fsdp) and (args.bf16_full_eval or args.fp16_full_eval):
        option = "bf16_full_eval or fp16_full_eval under pp_size or dp_shard_size"
        yield option, "They convert weights that are sharded already. Use bf16 or fp16, or load the model with dtype=."
    if data_ranks > 1 and args.batch_eval_metrics and "inputs" in args.include_for_metrics:
        option = "batch_eval_metrics with inputs in include_for_metrics"
        yield option, "It would pair one data rank's inputs with the predictions of all. Remove one of the two."


def warn_of_nothing_to_select(args: transformers.TrainingArguments, config: ParallelConfig, recomputes: bool) -> None:
    if config.selective_checkpointing and not recomputes and args.should_log:
        logger.warning("selective_checkpointing has no effect until activation_checkpointing is turned on.")


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() == "true"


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
