"""`ParallelPlugin`: a layout, and the ways to load or initialise a model for it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from torch import nn
from torch.optim import Optimizer

from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.distributed import launch
from hf_parallel.integrations.accelerate.loop import Loop
from hf_parallel.quantization.loading import from_pretrained_quantized
from hf_parallel.weights.from_config import from_config


@dataclass(frozen=True, kw_only=True)
class ParallelPlugin(ParallelConfig):
    """A layout, which says how training is spread over ranks. Give it to `hf_parallel.Trainer` as `parallel_plugin`.

    Args:
        tp_size: The number of tensor-parallel ranks. Each holds a shard of every large matrix.
        cp_size: The number of context-parallel ranks. Each holds some tokens of every sequence.
        pp_size: The number of pipeline-parallel ranks. Each holds some of the blocks.
        dp_shard_size: The number of data-parallel ranks that shard weights and optimizer state (FSDP, or ZeRO-3).
        dp_replicate_size: The number of data-parallel replicas, as in DDP. By default they fill the remaining ranks.
        ep_size: The number of ranks over which each MoE layer's experts are spread. It adds no ranks, and must divide
            the product of `cp_size`, `dp_shard_size` and `dp_replicate_size`.
        sequence_parallel: Whether to split activations along the sequence between tensor-parallel layers.
        cp_method: Either "ring", which passes keys and values from rank to rank, or "ulysses", which uses all-to-alls.
        cp_shard_weights: Whether FSDP shards the weights over the context-parallel ranks when `dp_shard_size` is 1 too.
        pp_schedule: One of "auto", "gpipe", "1f1b", "interleaved", "zbv" or "dualpipev".
        pp_partition: The number of blocks in each stage. By default, stages are balanced by estimated work and memory.
        num_microbatches: How many micro-batches to split each batch into, at most. By default, enough for a pipeline.
        mlp_tiles: On how many slices of the sequence each MLP runs in training. The backward pass recomputes each.
        selective_checkpointing: Whether activation checkpointing keeps attention's output, and recomputes the rest.
        plan: Changes to the model's tensor-parallel plan, as `{pattern: style}`.
        verify: Whether to compare a tiny version of an untested model with one process before training.
        log_throughput: Whether to add `tokens_per_second`, `mfu`, `peak_memory_gib` and `slowest_rank` to the Trainer's
            training logs, and `expert_imbalance` for a MoE model.
        shard_optimizer: Whether ranks that hold copies of a weight (`dp_replicate_size`, `cp_size`) shard its optimizer
            state and its update (ZeRO-1). In a pipeline with FSDP, it also keeps the blocks' gradients sharded.
        async_save: Whether training goes on while a checkpoint is written. It waits only for a copy to host memory.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        launch.start_process_group()

    def from_pretrained(self, auto_class: Any, name: str | Path, **kwargs: Any) -> Any:
        """Like `auto_class.from_pretrained(name, **kwargs)`, but each rank will read only its own shards.

        It reads them when the Trainer is built. Until then the model can be changed as usual, and any weight whose
        values are needed for that is read whole. With a `quantization_config`, weights are quantized as they are read.
        """
        self.sizes(launch.world_size())
        return from_pretrained_quantized(auto_class, name, kwargs, packs=self.shards_weights)

    def from_config(self, auto_class: Any, config: Any, seed: int = 0, **kwargs: Any) -> Any:
        """Like `auto_class.from_config(config, **kwargs)`, but each rank will initialize only its own shards.

        One seed gives the same model in every layout.
        """
        self.sizes(launch.world_size())
        return from_config(auto_class, config, seed, **kwargs)

    def prepare(self, accelerator: Accelerator, model: nn.Module, optimizer: Optimizer | None = None) -> Loop:
        """Transform `model` in place for a hand-written loop, and make `accelerator` see only the data-parallel ranks.

        Give the optimizer here if it exists already. Then give it, the loaders and schedulers to `accelerator.prepare`.
        """
        return Loop(self, accelerator, model, optimizer)
