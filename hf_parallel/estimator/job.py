"""How a model is trained, whatever the layout."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Job:
    seq_len: int
    autocast: torch.dtype | None = None
    recomputes: bool = False  # activation checkpointing, of which the next two are the stock options
    every_n_layers: int = 1
    offloads: bool = False
    optimizer: str = "adamw"  # one of `OPTIMIZERS`
    quantized_bits: float | None = None  # for each value of the blocks' frozen linear layers, with its scales
    is_compiled: bool = False
