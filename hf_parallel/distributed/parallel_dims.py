"""The axes of a layout, their degrees and their order, and which ranks share a batch or a weight."""

import math
from dataclasses import dataclass
from typing import Any, Self

AXES = ("pp", "dp_replicate", "dp_shard", "cp", "tp")  # outermost first, so tensor-parallel ranks are neighbours
WEIGHT_GROUPS = ("tp", "fsdp", "replicate")  # Together they span the ranks of one pipeline stage.


@dataclass(frozen=True)
class ParallelDims:
    pp: int = 1
    dp_replicate: int = 1
    dp_shard: int = 1
    cp: int = 1
    tp: int = 1
    cp_shard_weights: bool = False

    @classmethod
    def of(cls, config: Any, world_size: int | None = None) -> Self:
        """Ranks that `config` leaves over become replicas. Without a `world_size` there are none to spare."""
        given = {axis: getattr(config, f"{axis}_size") for axis in AXES}
        needed = math.prod(size or 1 for size in given.values())
        world_size = world_size or needed
        if world_size % needed or (given["dp_replicate"] and needed != world_size):
            layout = " x ".join(f"{axis}={size}" for axis, size in reversed(given.items()) if size and size > 1)
            raise ValueError(
                f"The layout {layout or 'dp_replicate=1'} needs {'' if given['dp_replicate'] else 'a multiple of '}"
                f"{needed} ranks, but this run has {world_size}. Change the sizes, or launch with "
                f"`accelerate launch --multi_gpu --num_processes {needed}` (on CPU too: `--cpu` starts one process)."
            )
        return cls(
            **given | {"dp_replicate": given["dp_replicate"] or world_size // needed},
            cp_shard_weights=config.cp_shard_weights,
        )

    @property
    def degrees(self) -> dict[str, int]:
        return {axis: getattr(self, axis) for axis in AXES}

    def axes(self, group: str) -> tuple[str, ...]:
        """Those along which the ranks of a process group lie. Each axis is a group too."""
        fsdp = ("dp_shard", "cp") if self.dp_shard > 1 or self.cp_shard_weights else ()
        return {
            "world": AXES,
            "dp": ("dp_replicate", "dp_shard"),  # ranks that read different samples
            "model_parallel": ("pp", "cp", "tp"),  # ranks that share one batch
            "fsdp": fsdp,  # ranks over which FSDP shards a weight
            "replicate": ("dp_replicate",) if fsdp else ("dp_replicate", "cp"),  # ranks that hold the same shards
        }.get(group, (group,))

    def size(self, *groups: str) -> int:
        return math.prod(getattr(self, axis) for group in groups for axis in self.axes(group))

    def __str__(self) -> str:
        return " x ".join(f"{axis}={size}" for axis, size in self.degrees.items() if size > 1) or "one process"
