"""How many micro-batches one optimizer step has on each data-parallel rank."""

import math
from dataclasses import dataclass
from typing import Any, Self

from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.modeling.router_logits import has_router_loss


@dataclass(frozen=True)
class StepShape:
    batches: int = 1  # the accumulation steps
    chunks: int = 1  # micro-batches in each
    recomputes: bool = False  # activation checkpointing, or `mlp_tiles`

    @classmethod
    def of(
        cls, config: ParallelConfig, model: Any, batches: int, rows: float = math.inf, recomputes: bool = False
    ) -> Self:
        chunks = min(config.chunks(batches, router_loss=has_router_loss(model)), rows)
        return cls(batches, int(chunks), recomputes or config.mlp_tiles > 1)

    @property
    def microbatches(self) -> int:
        return self.batches * self.chunks
