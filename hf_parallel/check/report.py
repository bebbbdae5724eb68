"""The report: as a table, as JSON, and read back as a device to plan for. It imports no torch."""

import json
import math
import platform
from collections import Counter
from dataclasses import dataclass, field, replace
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from hf_parallel.check.results import START, Result
from hf_parallel.estimator.hardware import KINDS, Device

_FORMAT = "hf-parallel check 1"
_LIBRARIES = ("hf-parallel", "torch", "triton", "transformers", "accelerate")
# Fields of `Device`: what each is called, and its unit with the unit's size.
_RATES = {
    "flops": ("fp32 matmul", "TFLOPS", 1e12),
    "half_flops": ("16-bit matmul", "TFLOPS", 1e12),
    "memory_rate": ("memory bandwidth", "GB/s", 1e9),
    "link_rate": ("link within a node", "GB/s", 1e9),
    "network_rate": ("link between nodes", "GB/s", 1e9),
    "latency": ("latency of a hop", "us", 1e-6),
}
_ROW = "{:34}{:>12}{:>9}{:>9}{:>7}  {}".format
HEADER = _ROW("case", "result", "error", "bound", "time", "").rstrip()


@dataclass
class Report:
    ranks: dict[str, Any]  # how many, and over which backend
    versions: dict[str, str | None]
    devices: list[dict[str, Any]] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    rates: dict[str, float] = field(default_factory=dict)  # of the slowest rank, which the others wait for
    is_finished: bool = False

    def add(self, result: Result, facts: list[dict[str, Any]]) -> None:
        self.results.append(result)
        if result.name == START:
            self.devices = facts
        for name in _RATES:
            if values := [each[name] for each in facts if name in each]:
                self.rates[name] = max(values) if name == "latency" else min(values)

    @property
    def has_passed(self) -> bool:
        return self.is_finished and not any(result.is_bad for result in self.results)

    def write(self, path: Path) -> None:
        data = {
            "format": _FORMAT,
            "passed": self.has_passed,
            "finished": self.is_finished,
            "versions": self.versions,
            **self.ranks,
            "devices": self.devices,
            "rates": self.rates,
            "cases": [_entry(result) for result in self.results],
        }
        path.write_text(json.dumps(data, indent=2, allow_nan=False) + "\n")

    def summary(self) -> str:
        lines = [
            f"{label:20}{self.rates[name] / size:>12,.4g} {unit}"
            for name, (label, unit, size) in _RATES.items()
            if name in self.rates
        ]
        lines = ["Rates of the slowest rank:", *(f"  {line}" for line in lines), ""] if lines else []
        if traced := sum(result.note.endswith("aot_eager") for result in self.results):
            lines.append(
                f"{traced} compiled cases used the aot_eager backend, to save time or for want of a C++ compiler. It "
                "traces the same graphs as Inductor, and generates no kernels."
            )
        counts = Counter(result.status for result in self.results)
        if counts["out of time"]:
            lines.append("To run the cases that were out of time, raise --time-limit, or name them with --only.")
        tally = ", ".join(f"{count} {status}" for status, count in counts.items())
        bad = [result.name for result in self.results if result.is_bad and result.status != "out of time"]
        verdict = "PASSED" if self.has_passed else "FAILED" if bad else "INCOMPLETE"
        return "\n".join([*lines, f"{verdict}: {tally}.", *(f"  {name}" for name in bad)])


def installed_versions() -> dict[str, str | None]:
    found = {name: next((each.version for each in distributions(name=name)), None) for name in _LIBRARIES}
    return {"python": platform.python_version(), "system": platform.platform(), **found}


def row(result: Result) -> str:
    """With the error that comes nearest to its bound."""
    worst = result.worst
    figures = [f"{size:.1e}" if size else "0" for size in (worst.error, worst.bound)] if worst else ["", ""]
    note = "; ".join(filter(None, [worst.of if worst and not worst.holds else "", result.note]))
    status = result.status.upper() if result.is_bad else result.status
    return _ROW(result.name, status, *figures, f"{result.seconds:.1f}" if result.seconds else "", note).rstrip()


def _entry(result: Result) -> dict[str, Any]:
    """JSON has no number that is not finite."""
    return vars(result) | {
        "seconds": round(result.seconds, 2),
        "measurements": [
            vars(each) | {"error": each.error if math.isfinite(each.error) else str(each.error)}
            for each in result.measurements
        ],
    }


def measured_device(path: Path) -> Device:
    """The kind of the report's devices, with their least memory and the rates that were measured."""
    try:
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise ValueError(f"Cannot read the report {path}: {error.strerror}.") from None
    except ValueError as error:
        raise ValueError(f"The report {path} is not valid JSON: {error}.") from None
    if not isinstance(data, dict) or data.get("format") != _FORMAT:
        raise ValueError(f"{path} is not a report of `hf-parallel check`: its format is not {_FORMAT!r}.")
    if not (rates := data.get("rates")):
        raise ValueError(f"The report {path} has no rates. Run `hf-parallel check --only rate`.")
    damaged = f"The report {path} is damaged"
    try:
        kind, memories = KINDS[data["devices"][0]["kind"]], [device["memory"] for device in data["devices"]]
        figures = [*rates.items(), *(("memory", memory) for memory in memories)]
    except (LookupError, TypeError, AttributeError):
        raise ValueError(f"{damaged}: its devices or rates are not as `check` writes them.") from None
    if unknown := rates.keys() - _RATES.keys():
        raise ValueError(f"{damaged}: it has an unknown rate, {min(unknown)!r}.")
    for name, value in figures:
        if type(value) not in (int, float) or not 0 < value < 1e30:
            raise ValueError(f"{damaged}: {name} must be a number above 0, not {value!r}.")
    return replace(kind, memory=min(memories), measured=tuple(rates), **rates)
