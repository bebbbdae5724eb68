"""The facade: a layout, and ways to make a model for it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from torch import nn
from torch.optim import Optimizer

from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.distributed import launch
from hf_parallel.integrations.accelerate.loop import Loop
from hf_parallel.weights.from_config import from_config
from hf_parallel.weights.from_pretrained import from_pretrained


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
        cp_method: "ring", which passes keys and values around, or "ulysses", which trades tokens for heads.
        pp_schedule: "auto", "gpipe", "1f1b", "interleaved", "zbv" or "dualpipev".
        pp_partition: The number of blocks in each stage. By default, stages are balanced by estimated work and memory.
        num_microbatches: Micro-batches for each per-device batch. By default, enough to fill the pipeline.
        plan: `{pattern: style}`, laid over the family's tensor-parallel plan.
        verify: Before training an architecture that has no tested plan, compare a tiny model of it with one process.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        launch.start_process_group()

    def from_pretrained(self, auto_class: Any, name: str | Path, **kwargs: Any) -> Any:
        """Like `auto_class.from_pretrained(name, **kwargs)`, but each rank will read only its share of the weights.

        It reads them when the Trainer is built. Until then the model can be changed as usual, and what that needs is
        read whole.
        """
        self.sizes(launch.world_size())
        return from_pretrained(auto_class, name, **kwargs)

    def from_config(self, auto_class: Any, config: Any, seed: int = 0, **kwargs: Any) -> Any:
        """Like `auto_class.from_config(config, **kwargs)`, but each rank will draw only its share of the weights.

        One seed gives the same model in every layout.
        """
        self.sizes(launch.world_size())
        return from_config(auto_class, config, seed, **kwargs)

    def prepare(self, accelerator: Accelerator, model: nn.Module, optimizer: Optimizer | None = None) -> Loop:
        """For a hand-written loop: transform `model` in place, and make `accelerator` see only the data ranks.

        Give the optimizer here if it exists already. Then give it, the loaders and schedulers to `accelerator.prepare`.
        """
        return Loop(self, accelerator, model, optimizer)
