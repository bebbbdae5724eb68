"""The cases in their order, and running them within a time limit."""

import os
import shutil
import tempfile
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

from hf_parallel.check import attention, rates, training
from hf_parallel.check.collectives import COLLECTIVES, PROMISED_BY_GLOO, try_collective, with_compiled_forms
from hf_parallel.check.placement import Placement, describe_rank
from hf_parallel.check.results import START, Findings, Result, worst_of_each
from hf_parallel.check.supervisor import RankFailure, Ranks, Supervisors

_OF_ALL_AXES = ["broadcast", "all_reduce", "all_gather"]
# The layout of each, and the further collectives that it calls.
_AXES: dict[str, tuple[str, list[str]]] = {
    "tp": ("tp={degree}", []),
    "tp_sequence": ("tp={degree},sequence_parallel=true", ["reduce_scatter"]),
    "cp_ring": ("cp={degree}", ["all_to_all"]),
    "cp_ulysses": ("cp={degree},cp_method=ulysses", ["all_to_all"]),
    "pp": ("pp={degree}", ["send_recv"]),
    "ep": ("ep={degree}", ["all_to_all"]),
    "dp_shard": ("dp_shard={size}", ["reduce_scatter"]),
    "dp_replicate": ("dp_replicate={size}", []),
}
# Inductor gets no further case once it has taken so many seconds. Then `aot_eager` traces the same graphs, forward and
# backward, and only generates no kernels. On a CPU, where the C++ compiler is slow, that is after the first.
_INDUCTOR_ON_GPUS, _INDUCTOR_ON_CPUS = 180, 1e-3


@dataclass(frozen=True)
class Case:
    name: str
    job: Callable[..., Findings]  # called on each rank
    needs: list[str] = field(default_factory=lambda: [START])  # earlier cases, without which it is skipped
    is_alone: bool = False  # whether it runs in one process
    is_compiled: bool = False  # then the job takes a `backend`
    may_be_lacking: bool = False  # then a failure says only that this backend lacks it
    most_seconds: float = float("inf")


def cases(placement: Placement, folder: Path) -> Iterator[Case]:
    """What is quick and what others need comes first, and of the compiled ones what people run: bf16."""
    axes = list(_AXES) if placement.size > 1 else ["dp_replicate"]
    for moe in (False, True) if "ep" in axes else (False,):
        fp32, bf16 = (f"one_process/{training.reference(precision, moe=moe)}" for precision in ("fp32", "bf16"))
        yield Case(fp32, partial(training.stock_in_fp32, placement, folder, moe=moe), [], is_alone=True)
        yield Case(bf16, partial(training.stock_in_bf16, placement, folder, moe=moe), [fp32], is_alone=True)
    yield Case(START, partial(describe_rank, placement), [])
    for name in COLLECTIVES:
        job, is_optional = partial(try_collective, placement, name), name not in PROMISED_BY_GLOO
        # Where the first finds no way between the ranks, each of the others would only wait as long.
        needs = [START] if name == "broadcast" else [START, "collective/broadcast"]
        yield Case(
            f"collective/{name}", job, needs, may_be_lacking=placement.shares_gpus and is_optional, most_seconds=60
        )
    basics = [f"collective/{name}" for name in _OF_ALL_AXES]
    for rate in (rates.matmul, rates.memory, rates.links):
        yield Case(f"rate/{rate.__name__}", partial(rate, placement), basics)
    for precision in attention.DTYPES:
        for name in attention.kernels_of(placement):
            yield Case(f"attention/{name}/{precision}", partial(attention.try_kernel, placement, name, precision))
        yield Case(f"attention/ring/{precision}", partial(attention.try_ring, placement, precision))
    for mode, precision in (("eager", "fp32"), ("eager", "bf16"), ("compiled", "bf16"), ("compiled", "fp32")):
        yield from (_training(placement, folder, axis, precision, mode) for axis in axes)
    yield _training(placement, folder, axes[0], "bf16", "recompiled")  # for shapes that change, which takes long


def _training(placement: Placement, folder: Path, axis: str, precision: str, mode: str) -> Case:
    layout, further = _AXES[axis]
    spec, called = layout.format(degree=placement.degree, size=placement.size), _OF_ALL_AXES + further
    if mode != "eager" and axis.startswith(("tp", "cp_ulysses")):
        called = with_compiled_forms(called)
    if axis.startswith("dp") or placement.size > placement.degree:
        called.append("all_to_all")  # Data ranks trade rows.
    steps = training.PACKED_STEPS if mode == "compiled" else training.STEPS
    job = partial(training.train, placement, folder, spec, bf16=precision == "bf16", steps=steps)
    stock = training.reference(precision, moe=axis == "ep")
    needs = [f"one_process/{stock}", *(f"collective/{name}" for name in called)]
    return Case(f"train/{axis}/{precision}/{mode}", job, needs, is_compiled=mode != "eager")


def chosen(everything: Sequence[Case], patterns: Sequence[str]) -> list[Case]:
    """Those that a pattern names, as a whole or by their first parts, and those that they need."""
    wanted = {START}
    for pattern in patterns or ["*"]:
        if not (found := {each.name for each in everything if fnmatch(f"{each.name}/", f"{pattern.rstrip('/')}/*")}):
            groups = ", ".join(dict.fromkeys(each.name.partition("/")[0] for each in everything))
            raise ValueError(f"No case matches {pattern!r}. Names start with {groups}, as in {everything[-1].name}.")
        wanted |= found
    for case in reversed(everything):
        wanted.update(case.needs if case.name in wanted else ())
    return [case for case in everything if case.name in wanted]


def run_cases(
    placement: Placement, supervisors: Supervisors, patterns: Sequence[str], timeout: float, time_limit: float
) -> Generator[tuple[Result, list[dict[str, Any]]], None, None]:
    """Yields each case's result, and the facts that each rank found. All supervisors decide and get the same."""
    deadline = time.monotonic() + time_limit
    results: dict[str, Result] = {}
    has_compiler = bool(shutil.which(os.environ.get("CXX", "g++")))
    inductor_seconds = _INDUCTOR_ON_GPUS if placement.gpus else _INDUCTOR_ON_CPUS * has_compiler
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        one, several = (Ranks(placement, supervisors, folder, alone=alone) for alone in (True, False))
        for ranks in (one, several):
            stack.callback(ranks.stop)
        for case in chosen(list(cases(placement, folder)), patterns):
            ranks, idle = (one, several) if case.is_alone else (several, one)
            idle.stop()
            left, inductor_seconds = supervisors.share((deadline - time.monotonic(), inductor_seconds))[0]
            if case.is_compiled:
                case = replace(case, job=partial(case.job, backend="inductor" if inductor_seconds > 0 else "aot_eager"))
            missing = [results[name] for name in case.needs if results[name].status != "ok"]
            facts: list[dict[str, Any]] = []
            if left <= 0:
                result = Result(case.name, "out of time")
            elif missing:
                result = Result(case.name, "skipped", f"It needs {missing[0].name}.")
            else:
                result, facts = _run(case, ranks, min(timeout, case.most_seconds), left)
            inductor_seconds -= result.seconds * case.is_compiled
            results[case.name] = result
            yield result, facts


def _run(case: Case, ranks: Ranks, timeout: float, left: float) -> tuple[Result, list[dict[str, Any]]]:
    start = time.monotonic()
    try:
        everyone: list[Findings] = ranks.run(case.job, min(timeout, left))
    except RankFailure as failure:
        everyone, result = [], Result(case.name, failure.status, failure.text, log=failure.log)
        if failure.status == "hung":
            after = f"{failure.text} after {min(timeout, left):.0f} s"
            result = replace(result, status="hung" if timeout <= left else "out of time", note=after)
    else:
        measurements = worst_of_each(each for findings in everyone for each in findings.measurements)
        result = Result(case.name, "ok", "; ".join(dict.fromkeys(each.note for each in everyone)), measurements)
        if wrong := [rank for rank, each in enumerate(everyone) if not all(one.holds for one in each.measurements)]:
            where = f"on rank {', '.join(map(str, wrong))}" if len(wrong) < len(everyone) else ""
            result = replace(result, status="failed", note="; ".join(filter(None, [where, result.note])))
        elif all(each.is_skipped for each in everyone):
            result = replace(result, status="skipped")
    if case.may_be_lacking and result.is_bad and result.status != "out of time":
        result = replace(result, status="skipped", note=f"Gloo lacks it on a GPU. {result.note or 'Values are wrong.'}")
    return replace(result, seconds=time.monotonic() - start), [each.facts for each in everyone]
