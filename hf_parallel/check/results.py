"""What a case finds on one rank, and what the report says of it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

# "failed" is a wrong number and "error" an exception. A case is "skipped" for a cause that its note gives.
Status = Literal["ok", "failed", "error", "crashed", "hung", "skipped", "out of time"]
START = "ranks/start"  # the case whose facts describe the devices


@dataclass(frozen=True)
class Measurement:
    of: str
    error: float
    bound: float

    @property
    def holds(self) -> bool:
        return self.error <= self.bound

    @property
    def severity(self) -> float:
        """The share of its bound that the error takes."""
        if self.holds:
            return self.error / self.bound if self.bound else 0
        return self.error / self.bound if self.bound and not math.isnan(self.error) else math.inf


@dataclass(frozen=True)
class Findings:
    """Of one rank."""

    measurements: list[Measurement] = field(default_factory=list)
    note: str = ""
    facts: dict[str, Any] = field(default_factory=dict)
    is_skipped: bool = False


@dataclass(frozen=True)
class Result:
    name: str
    status: Status
    note: str = ""
    measurements: list[Measurement] = field(default_factory=list)
    seconds: float = 0
    log: str = ""  # the traceback, or the last output of ranks that crashed or hung

    @property
    def is_bad(self) -> bool:
        return self.status not in ("ok", "skipped")

    @property
    def worst(self) -> Measurement | None:
        return max(self.measurements, key=lambda each: each.severity, default=None)


def worst_of_each(measurements: Iterable[Measurement]) -> list[Measurement]:
    worst: dict[str, Measurement] = {}
    for each in measurements:
        worst[each.of] = max(worst.get(each.of, each), each, key=lambda one: one.severity)
    return list(worst.values())
