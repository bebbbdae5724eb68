"""What a family declares."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch.distributed.tensor.parallel import ParallelStyle


@dataclass(frozen=True)
class Plan:
    """`styles` is laid over the config's `base_model_tp_plan`. A pattern matches the end of a module's name."""

    styles: Mapping[str, str | ParallelStyle] = field(default_factory=dict)
    decoder: bool = False  # one stack of causal blocks, which sequence parallelism is known to fit
    takes_positions: bool = True  # from `position_ids`, or else counts them from zero
    every_pattern_must_match: bool = False
