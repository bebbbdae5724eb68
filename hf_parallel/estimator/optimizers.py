"""The bytes of state that each kind of optimizer keeps for a parameter."""

import math
from collections.abc import Callable
from typing import NamedTuple

_BLOCK = 256  # values of 8-bit state that share an fp32 scale
_FEWEST_QUANTIZED = 4096  # values of a parameter, below which its state stays in fp32


class Trained(NamedTuple):
    shape: tuple[int, ...]
    itemsize: int
    is_in_block: bool
    is_embedding: bool

    @property
    def values(self) -> int:
        return math.prod(self.shape)


class Optimizer(NamedTuple):
    state: Callable[[Trained], int]
    takes_whole_matrices: bool = False  # Then one rank gathers each, and updates it.


def _adamw(weight: Trained) -> int:
    return 2 * weight.values * weight.itemsize


def _adamw_8bit(weight: Trained) -> int:
    """That of bitsandbytes, whose state for embeddings the Trainer keeps in fp32."""
    if weight.is_embedding or weight.values < _FEWEST_QUANTIZED:
        return 2 * 4 * weight.values
    return 2 * (weight.values + 4 * -(-weight.values // _BLOCK))


def _adafactor(weight: Trained) -> int:
    """A mean for each row and each column, and no momentum."""
    if len(weight.shape) < 2:
        return 4 * weight.values
    *stack, rows, columns = weight.shape
    return 4 * math.prod(stack) * (rows + columns)


def _muon(weight: Trained) -> int:
    """Momentum for the matrices of blocks. All else is left to AdamW."""
    return weight.values * weight.itemsize if weight.is_in_block and len(weight.shape) > 1 else _adamw(weight)


OPTIMIZERS = {
    "adamw": Optimizer(_adamw),
    "adamw_8bit": Optimizer(_adamw_8bit),
    "adafactor": Optimizer(_adafactor, takes_whole_matrices=True),
    "muon": Optimizer(_muon, takes_whole_matrices=True),
}


def optimizer_like(name: str) -> str:
    """For the Trainer's `optim`, or the name of a class. Any that is not known is taken for AdamW."""
    marks = {"adafactor": "adafactor", "muon": "muon", "8bit": "adamw_8bit"}
    return next((kind for mark, kind in marks.items() if mark in name.lower()), "adamw")
