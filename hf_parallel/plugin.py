"""The facade: a layout, and ways to make a model for it."""

from dataclasses import dataclass

from hf_parallel import launch
from hf_parallel.config import ParallelConfig


@dataclass(frozen=True, kw_only=True)
class ParallelPlugin(ParallelConfig):
    """How to spread training over ranks. Give it to `hf_parallel.Trainer` as `parallel_plugin`.

    Args:
        tp_size: Ranks that each hold a slice of every large matrix.
        cp_size: Ranks that each hold a part of every sequence.
        pp_size: Ranks that each hold some of the blocks.
        dp_shard_size: Data-parallel ranks that shard weights, gradients and optimizer state with FSDP2.
        dp_replicate_size: Plain data-parallel replicas. By default, the ranks that are left over.
        sequence_parallel: Between tensor-parallel layers, split activations along the sequence.
        cp_method: How context-parallel attention is computed.
        pp_schedule: "auto", "gpipe", "1f1b", "interleaved", "zbv" or "dualpipev".
        num_microbatches: The pieces that each per-device batch is cut into. By default, enough to fill the pipeline.
        plan: `{pattern: style}`, laid over the family's tensor-parallel plan.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        launch.start_process_group()
