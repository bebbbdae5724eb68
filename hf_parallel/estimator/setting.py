"""All that is known about one layout before its memory and speed are estimated."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.context_parallel.load_balance import shard_length
from hf_parallel.distributed.parallel_dims import ParallelDims
from hf_parallel.estimator.bubble import Bubble
from hf_parallel.estimator.hardware import Cluster
from hf_parallel.estimator.job import Job
from hf_parallel.estimator.recomputation import Recomputation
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


class Group(NamedTuple):
    """Of ranks that lie `stride` apart."""

    stride: int
    size: int


@dataclass(frozen=True)
class Groups:
    """Where the data ranks' groups lie in the cluster, as `ParallelDims.grid` has them."""

    dp: int  # ranks that read different samples
    fsdp: Group
    replicate: Group
    ep: tuple[Group, Group]  # within FSDP's ranks, and across replicas
    expert_fsdp: Group
    expert_replicate: Group

    @classmethod
    def of(cls, dims: ParallelDims) -> "Groups":
        along, stride = {}, 1
        for axis, size in reversed(dims.grid("ep").items()):
            along[axis], stride = Group(stride, size), stride * size
        fsdp = Group(dims.tp, dims.size("fsdp"))
        replicate = Group(fsdp.stride * fsdp.size, dims.size("replicate"))
        ep = along["ep_within"], along["ep_across"]
        return cls(dims.size("dp"), fsdp, replicate, ep, along["expert_fsdp"], along["expert_replicate"])


class Holding(NamedTuple):
    """Those parameters of a pipeline rank that are sharded and replicated over the same ranks."""

    share: Share
    fsdp: Group
    replicate: Group


@dataclass(frozen=True)
class Setting:
    config: ParallelConfig
    groups: Groups
    cluster: Cluster
    job: Job
    batching: Batching
    chunks: int  # micro-batches that each batch is split into
    stages: list[Stage]
    recomputations: list[Recomputation]  # of each stage
    shares: list[Share]  # of each pipeline rank, but for experts that are dealt out
    expert_shares: list[Share]  # none without `ep_size`
    bubble: Bubble
    head: HeadSize | None
    splits_in_collator: bool
    itemsize: int  # in which products are computed
    widening: int  # 2 if gradients have 16 bits, as they are all-reduced in 32
    narrowing: float  # 0.5 if fp32 weights are used in 16 bits, as FSDP all-gathers blocks in those

    @cached_property
    def count(self) -> int:
        """Of micro-batches in a step."""
        return self.chunks * self.batching.accumulation

    @cached_property
    def holdings(self) -> list[list[Holding]]:
        """Of each pipeline rank."""
        groups = self.groups
        holdings = [[Holding(share, groups.fsdp, groups.replicate)] for share in self.shares]
        for rank, share in enumerate(self.expert_shares):
            if share.shapes:  # A stage may have only dense blocks.
                holdings[rank].append(Holding(share, groups.expert_fsdp, groups.expert_replicate))
        return holdings

    @cached_property
    def in_blocks(self) -> float:
        """The part of a row that a rank's blocks see, and its chunked loss."""
        cp_size, length = self.config.cp_size, self.job.seq_len
        return shard_length(length, cp_size) / length if cp_size > 1 else 1

    @cached_property
    def in_ends(self) -> float:
        return self.in_blocks if self.splits_in_collator else 1

    def updaters(self, holding: Holding) -> int:
        """The ranks among which its optimizer state is sharded."""
        return holding.fsdp.size * (holding.replicate.size if self.config.shard_optimizer else 1)

    def gathered(self, share: Share) -> float:
        """The bytes of a pipeline rank's weights when FSDP has all-gathered them."""
        return share.ends.all + self.narrowing * (share.whole.all - share.ends.all)

    def head_of(self, stage: int) -> HeadSize | None:
        return self.head if stage == len(self.stages) - 1 else None
