"""What a family declares."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch.distributed.tensor.parallel import ParallelStyle


@dataclass(frozen=True, kw_only=True)
class Decoder:
    """A stack of causal blocks that pass on hidden states and nothing else. Names are relative to `base_model`."""

    blocks: str = "layers"
    before_blocks: Sequence[str] = ()  # besides embeddings, what runs before the first block
    returns_tuple: bool = False  # a block returns (hidden states, attention weights)
    context_obstacle: str | None = None  # why context parallelism would be wrong


@dataclass(frozen=True)
class Plan:
    """`styles` is laid over the config's `base_model_tp_plan`. A pattern matches the end of a module's name.

    Sequence, context and pipeline parallelism need `decoder`.
    """

    styles: Mapping[str, str | ParallelStyle] = field(default_factory=dict)
    decoder: Decoder | None = None
    every_pattern_must_match: bool = False
