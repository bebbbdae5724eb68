"""The axes of a layout, their degrees and their order, and which ranks share a batch or a weight."""

import math
from dataclasses import dataclass
from typing import Any, Self

AXES = ("pp", "dp_replicate", "dp_shard", "cp", "tp")  # outermost first, so tensor-parallel ranks are neighbours
EXPERT_GROUPS = ("ep", "expert_fsdp", "expert_replicate")


@dataclass(frozen=True)
class ParallelDims:
    pp: int = 1
    dp_replicate: int = 1
    dp_shard: int = 1
    cp: int = 1
    tp: int = 1
    cp_shard_weights: bool = False
    ep: int = 1  # no axis of its own, but folded onto the ranks that hold different tokens

    @classmethod
    def of(cls, config: Any, world_size: int | None = None) -> Self:
        """Ranks that `config` leaves over become replicas. Without a `world_size` there are none to spare."""
        given = {axis: getattr(config, f"{axis}_size") for axis in AXES}
        needed = math.prod(size or 1 for size in given.values())
        if not world_size and not given["dp_replicate"]:  # Replicas will fill up to what the experts need.
            tokens = needed // (given["pp"] * given["tp"])
            world_size = needed * config.ep_size // math.gcd(config.ep_size, tokens)
        world_size = world_size or needed
        if world_size % needed or (given["dp_replicate"] and needed != world_size):
            layout = " x ".join(f"{axis}={size}" for axis, size in reversed(given.items()) if size and size > 1)
            raise ValueError(
                f"The layout {layout or 'dp_replicate=1'} needs {'' if given['dp_replicate'] else 'a multiple of '}"
                f"{needed} ranks, but this run has {world_size}. Change the sizes, or launch with "
                f"`accelerate launch --multi_gpu --num_processes {needed}` (on CPU too: `--cpu` starts one process)."
            )
        dims = cls(
            **given | {"dp_replicate": given["dp_replicate"] or world_size // needed},
            cp_shard_weights=config.cp_shard_weights,
            ep=config.ep_size,
        )
        if dims.size("dp_cp") % dims.ep:
            raise ValueError(
                f"ep_size={dims.ep} must divide dp_replicate x dp_shard x cp, which is {dims.size('dp_cp')} on "
                f"{world_size} ranks. These sizes work: {', '.join(map(str, dims.ep_sizes()))}."
            )
        return dims

    def ep_sizes(self) -> list[int]:
        ranks = self.size("dp_cp")
        return [size for size in range(1, ranks + 1) if ranks % size == 0]

    @property
    def degrees(self) -> dict[str, int]:
        return {axis: getattr(self, axis) for axis in AXES}

    def grid(self, group: str) -> dict[str, int]:
        """The ranks as a group sees them. Experts take what they can from FSDP's ranks, and the rest from replicas."""
        if group not in EXPERT_GROUPS:
            return self.degrees
        within = math.gcd(self.ep, self.size("fsdp"))
        across = self.ep // within
        replicas = {"expert_replicate": self.size("replicate") // across, "ep_across": across}
        return {
            "pp": self.pp,
            **replicas,
            "expert_fsdp": self.size("fsdp") // within,
            "ep_within": within,
            "tp": self.tp,
        }

    def axes(self, group: str) -> tuple[str, ...]:
        """Those of its grid along which the ranks of a process group lie. Each axis is a group too."""
        fsdp = ("dp_shard", "cp") if self.dp_shard > 1 or self.cp_shard_weights else ()
        return {
            "world": AXES,
            "dp": ("dp_replicate", "dp_shard"),  # ranks that read different samples
            "dp_cp": ("dp_replicate", "dp_shard", "cp"),  # ranks that hold different tokens
            "ep": ("ep_across", "ep_within"),  # ranks that hold different experts
            "model_parallel": ("pp", "cp", "tp"),  # ranks that share one batch
            "fsdp": fsdp,  # ranks over which FSDP shards a weight
            "replicate": ("dp_replicate",) if fsdp else ("dp_replicate", "cp"),  # ranks that hold the same shards
        }.get(group, (group,))

    def size(self, *groups: str) -> int:
        return math.prod(self.grid(group)[axis] for group in groups for axis in self.axes(group))

    def __str__(self) -> str:
        axes = " x ".join(f"{axis}={size}" for axis, size in self.degrees.items() if size > 1) or "one process"
        return axes + f" with ep={self.ep}" * (self.ep > 1)
