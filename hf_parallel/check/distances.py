"""How far a training run lies from one process's in fp32, and how far it may."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import Tensor

from hf_parallel.check.results import Measurement
from hf_parallel.distributed.shard_spec import Box, box_shape, index
from hf_parallel.verify.reference import TOLERANCE

_TIMES_STOCK = 2  # the promise in 16 bits
Key = tuple[int, str, Box]  # a step, a parameter, and a block of it


@dataclass
class Run:
    """What one rank saw."""

    losses: list[float] = field(default_factory=list)  # of each step
    norms: list[float] = field(default_factory=list)
    gradients: dict[Key, Tensor] = field(default_factory=dict)
    row_losses: list[float] = field(default_factory=list)  # only from the stock Trainer

    def first(self, steps: int) -> "Run":
        gradients = {key: values for key, values in self.gradients.items() if key[0] < steps}
        rows = len(self.row_losses) * steps // len(self.losses)
        return Run(self.losses[:steps], self.norms[:steps], gradients, self.row_losses[:rows])


@dataclass(frozen=True)
class Errors:
    """Of one rank. Those of loss and norm are relative, and in the worst step."""

    loss: float
    norm: float
    squared: dict[Key, float]
    largest: dict[Key, float]


def errors_of(run: Run, exact: Run) -> Errors:
    expected = {(step, name): values for (step, name, _), values in exact.gradients.items()}
    apart = {key: values.double() - expected[key[:2]][index(key[2])] for key, values in run.gradients.items()}
    apart = {key: values.nan_to_num(math.inf, math.inf, math.inf).abs() for key, values in apart.items()}
    return Errors(
        _largest(abs(ours / theirs - 1) for ours, theirs in zip(run.losses, exact.losses, strict=True)),
        _largest(abs(ours / theirs - 1) for ours, theirs in zip(run.norms, exact.norms, strict=True)),
        {key: float(values.square().sum()) for key, values in apart.items()},
        {key: float(values.max()) for key, values in apart.items()},
    )


def in_fp32(everyone: list[Errors], exact: Run) -> list[Measurement]:
    """Each value of each gradient counts, relative to the largest of its parameter."""
    largest = _by_parameter([each.largest for each in everyone], exact)
    errors = {key[:2]: max(largest[key[:2]]) / float(values.abs().max()) for key, values in exact.gradients.items()}
    (step, name), error = max(errors.items(), key=lambda item: item[1])
    return [
        Measurement("loss", _largest(each.loss for each in everyone), TOLERANCE),
        Measurement(f"gradient of {name} in step {step + 1}", error, TOLERANCE),
        Measurement("gradient norm", _largest(each.norm for each in everyone), TOLERANCE),
    ]


def in_bf16(everyone: list[Errors], exact: Run, stock: Run) -> list[Measurement]:
    loss, gradients = (_TIMES_STOCK * distance for distance in stock_distances(stock, exact))
    return [
        Measurement("loss", _largest(each.loss for each in everyone), loss),
        Measurement("gradients", _gradient_distance(everyone, exact), gradients),
        # Two norms differ by no more than the norm of the difference.
        Measurement("gradient norm", _largest(each.norm for each in everyone), gradients),
    ]


def stock_distances(stock: Run, exact: Run) -> tuple[float, float]:
    """Of loss and gradients. In a step's loss the errors of the rows may cancel by luck, so the rows count apart."""
    loss = math.dist(stock.row_losses, exact.row_losses) / math.hypot(*exact.row_losses)
    return loss, _gradient_distance([errors_of(stock, exact)], exact)


def _gradient_distance(everyone: list[Errors], exact: Run) -> float:
    """The relative L2 error over all gradients of all steps."""
    squared = sum(map(sum, _by_parameter([each.squared for each in everyone], exact).values()))
    return math.sqrt(squared / sum(float(values.square().sum()) for values in exact.gradients.values()))


def _by_parameter(everyone: list[dict[Key, float]], exact: Run) -> dict[tuple[int, str], list[float]]:
    """The error of each block's worst copy. It is infinite where the ranks' blocks do not cover a parameter."""
    worst: dict[tuple[int, str], dict[Box, float]] = defaultdict(dict)
    for (step, name, box), error in (item for errors in everyone for item in errors.items()):
        worst[step, name][box] = max(error, worst[step, name].get(box, 0))
    errors = {}
    for (step, name, _), values in exact.gradients.items():
        is_covered = sum(box_shape(box).numel() for box in worst[step, name]) == values.numel()
        errors[step, name] = list(worst[step, name].values()) if is_covered else [math.inf]
    return errors


def _largest(errors: Iterable[float]) -> float:
    return max(math.inf if math.isnan(error) else error for error in errors)
