"""Dropout that knows whether the ranks of a group hold the same input."""

from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from hf_parallel.distributed.mesh import Axis
from hf_parallel.tensor_parallel.style import Sharding
from hf_parallel.utils.rng import draw, mix, seeded


class _GroupDropout(nn.Dropout):
    """The seed of each mask comes from the default generator, so checkpointing replays it and `manual_seed` sets it."""

    def __init__(self, p: float = 0.5, inplace: bool = False, process_group: ProcessGroup | None = None) -> None:
        super().__init__(p, inplace)
        self._axis = Axis(process_group or dist.group.WORLD)

    @classmethod
    def from_native_module(cls, module: nn.Dropout, process_group: ProcessGroup | None = None) -> Self:
        if not isinstance(module, nn.Dropout):
            raise TypeError(f"{cls.__name__} replaces an nn.Dropout, not {type(module).__name__}.")
        return cls(module.p, module.inplace, process_group).train(module.training)

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return input
        return self._on_its_stream(input)

    @torch.compiler.disable
    def _on_its_stream(self, input: Tensor) -> Tensor:
        with seeded(self._seed(input.device), input.device):
            return super().forward(input)

    def _seed(self, device: torch.device) -> int:
        raise NotImplementedError


class DropoutForParallelInput(_GroupDropout):
    """Draws a different mask on each rank of `process_group`, which by default is all ranks."""

    def _seed(self, device: torch.device) -> int:
        return mix(draw(), self._axis.rank)


class DropoutForReplicatedInput(_GroupDropout):
    """Draws the same mask on each rank of `process_group`, which by default is all ranks."""

    _seeded_alike = False  # True under the Trainer, which saves a collective for each mask.

    def _seed(self, device: torch.device) -> int:
        seed = draw()
        return seed if self._seeded_alike else int(self._axis.all_gather(torch.tensor(seed, device=device))[0])


def swap_dropout(module: nn.Module, sharding: Sharding, *, parallel: bool = False) -> None:
    """Replace each `nn.Dropout` below `module` by the kind that its input calls for."""
    for name, child in module.named_children():
        child_parallel = parallel or child in sharding.parallel_inputs
        if type(child) is nn.Dropout:
            kind = DropoutForParallelInput if child_parallel else DropoutForReplicatedInput
            dropout = kind.from_native_module(child, sharding.axis.group)
            if isinstance(dropout, DropoutForReplicatedInput):
                dropout._seeded_alike = True
            setattr(module, name, dropout)
            sharding.reseeding.add(dropout)
        else:
            swap_dropout(child, sharding, parallel=child_parallel)
