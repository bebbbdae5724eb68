"""All that is known about one layout before its memory and speed are estimated."""

from dataclasses import dataclass
from functools import cached_property

import torch

from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.context_parallel.load_balance import shard_length
from hf_parallel.distributed.head_sharding import Share as HeadShare
from hf_parallel.distributed.parallel_dims import ParallelDims
from hf_parallel.estimator.block_profile import Job
from hf_parallel.estimator.bubble import Bubble
from hf_parallel.estimator.hardware import Cluster
from hf_parallel.estimator.stages import Share, Stage


@dataclass(frozen=True)
class Batching:
    per_device: int
    accumulation: int


@dataclass(frozen=True)
class HeadSize:
    """This rank's part of a language-model head whose loss is computed in chunks."""

    rows: int
    features: int
    dtype: torch.dtype
    trained: bool

    def flops(self, tokens: float) -> float:
        """Of the logits and their gradients, all of which the forward pass computes."""
        return 2 * tokens * self.rows * self.features * (2 + self.trained)


@dataclass(frozen=True)
class Setting:
    config: ParallelConfig
    cluster: Cluster
    job: Job
    batching: Batching
    chunks: int  # micro-batches that each batch is split into
    stages: list[Stage]
    shares: list[Share]  # of each pipeline rank
    bubble: Bubble
    head: HeadSize | None
    heads: HeadShare | None  # of attention, on this tensor-parallel rank
    splits_in_collator: bool
    itemsize: int  # in which products are computed
    widening: int  # 2 if gradients have 16 bits, as they are all-reduced in 32
    narrowing: float  # 0.5 if fp32 weights are used in 16 bits, as FSDP all-gathers blocks in those

    @cached_property
    def count(self) -> int:
        """Of micro-batches in a step."""
        return self.chunks * self.batching.accumulation

    @cached_property
    def dims(self) -> ParallelDims:
        return ParallelDims.of(self.config, self.cluster.size)

    @cached_property
    def shards(self) -> int:
        """The ranks over which FSDP shards a weight."""
        return self.dims.size("fsdp")

    @cached_property
    def in_blocks(self) -> float:
        """The part of a row that a rank's blocks see."""
        cp_size, length = self.config.cp_size, self.job.seq_len
        return shard_length(length, cp_size) / length if cp_size > 1 else 1

    @cached_property
    def in_ends(self) -> float:
        return self.in_blocks if self.splits_in_collator else 1

    def gathered(self, share: Share) -> float:
        """The bytes of a pipeline rank's weights when FSDP has all-gathered them."""
        return share.ends.all + self.narrowing * (share.whole.all - share.ends.all)

    def head_of(self, stage: int) -> HeadSize | None:
        return self.head if stage == len(self.stages) - 1 else None
