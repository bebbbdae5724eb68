"""Losses of a library whose batches are more than rows: pairs, groups of completions, or rows that share an estimate.

A round is one batch of each data-parallel rank. One process would get it as a single batch, in one accumulation step.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from hf_parallel.engine.loss_weights import Inputs, Reduction

Join = Callable[[Sequence[Inputs]], dict[str, Any]]


@dataclass(frozen=True)
class RoundLoss:
    """Such a loss is never tried on regrouped rows. If it is not known to add up, it takes the exact way at once."""

    is_known: bool  # to be the mean that `reduction` says
    reduction: Reduction = Reduction("rows")  # noqa: RUF009 - it is frozen
    in_evaluation: Reduction | None = None  # if that differs
    spans_step: bool = False  # whether that is a mean over the whole step. Else the step is the sum of its rounds.
    # Adds what the loss would ask of other models, so that it then makes one call, which a pipeline can schedule.
    scored: Callable[[Sequence[Inputs]], Sequence[Inputs]] = list
    join: Join | None = None  # for batches that no collator can make again


@dataclass(frozen=True)
class Turn:
    """Where a micro-batch stands in its step."""

    round: int = 0
    number: int = 0  # in its round
    closes_round: bool = True
    closes_step: bool = True
    weight: float = 1.0
