"""A ranking of layouts, as tables for people and as JSON for programs."""

import json
import math
import re
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import yaml

from hf_parallel.estimator.formatting import options_of, shortage, size_of, spec_of
from hf_parallel.estimator.job import Job
from hf_parallel.estimator.memory import Memory
from hf_parallel.estimator.planner import Estimate, Planner
from hf_parallel.estimator.search import Ranking

_UNITS = {"MiB": 2**20, "GiB": 2**30}
_SAME_SPEED, _SAME_PEAK = 0.01, 0.05  # Rows that differ by less are folded into the first.


def as_data(planner: Planner, ranking: Ranking) -> dict[str, Any]:
    """Sizes are in bytes, and times in seconds."""
    cluster = planner.cluster
    return {
        "note": _caveat(planner),
        "assumptions": planner.assumptions(),
        "parameters": sum(parameter.numel() for parameter in planner.model.parameters()),
        "devices": cluster.size,
        "devices_per_node": cluster.per_node,
        "device": vars(cluster.device),
        "usable_memory": round(cluster.usable),
        "seq_len": planner.job.seq_len,
        "layouts": [_entry(estimate) for estimate in ranking.fitting],
        "too_large": [_entry(e) | {"short_by": round(e.fullest.peak - cluster.usable)} for e in ranking.too_large],
        "refused": [{"spec": spec_of(config), "reason": reason} for config, reason in ranking.refused],
        "shortage": None if ranking.fitting else shortage(ranking),
    }


def as_text(planner: Planner, ranking: Ranking, top: int) -> str:
    cluster, parameters = planner.cluster, sum(parameter.numel() for parameter in planner.model.parameters())
    heading = (
        f"{parameters:,} parameters on {cluster.size:,} x {cluster.device.name}, {cluster.per_node} to a node, with "
        f"{size_of(cluster.usable)} of {size_of(cluster.device.memory)} usable.\n{_caveat(planner)}"
    )
    heading = "\n".join([heading, *planner.assumptions()])
    fitting = [_ranked(ranking.fitting, top), _by_rank(ranking.fitting[0])] if ranking.fitting else []
    return "\n\n".join(filter(None, [heading, *fitting, _failures(ranking)]))


def write_layout(estimate: Estimate, path: Path) -> None:
    options = options_of(estimate.config)
    if path.suffix.lower() == ".json":
        path.write_text(json.dumps(options, indent=2) + "\n")
    else:
        use = f"# For {estimate.setting.cluster.size} devices, with {flags_of(estimate)}"
        path.write_text(f"{use}\n{yaml.safe_dump(options, sort_keys=False)}")


def flags_of(estimate: Estimate, *, changes_only: bool = False) -> str:
    """The training arguments that go with a layout. TRL turns two of them on by default, and takes neither bare.

    With `changes_only`, they are those that a search may choose.
    """
    batching, job = estimate.setting.batching, estimate.setting.job
    flags = {
        f"--per_device_train_batch_size {batching.per_device}": True,
        f"--gradient_accumulation_steps {batching.accumulation}": True,
        f"--bf16 {json.dumps(job.autocast == torch.bfloat16)}": True,
        "--fp16": job.autocast == torch.float16,
        f"--activation_checkpointing {json.dumps(job.recomputes)}": True,
        f"--activation_checkpointing_kwargs '{json.dumps(_checkpointing_kwargs(job))}'": _checkpointing_kwargs(job),
        f"--optim {job.optimizer}": job.optimizer in ("adamw_8bit", "adafactor"),  # The Trainer has no Muon.
        "--torch_compile": job.is_compiled,
    }
    chosen = ("--per_device", "--gradient", "--activation") if changes_only else ""
    return " ".join(flag for flag, applies in flags.items() if applies and flag.startswith(chosen))


def _checkpointing_kwargs(job: Job) -> dict[str, object]:
    given = {"every_n_layers": job.every_n_layers > 1 and job.every_n_layers, "offload": job.offloads}
    return {name: value for name, value in given.items() if value and job.recomputes}


def _checkpointed(job: Job) -> str:
    return "none" if not job.recomputes else "all" if job.every_n_layers == 1 else f"1 in {job.every_n_layers}"


def _caveat(planner: Planner) -> str:
    if measured := planner.cluster.device.measured:
        return f"All figures are estimates, from a report in which these were measured: {', '.join(measured)}."
    source = "" if planner.cluster.device.is_cpu else ", from the data sheet: none was measured on a GPU"
    return f"All figures are estimates{source}."


def _entry(estimate: Estimate) -> dict[str, Any]:
    setting, speed = estimate.setting, estimate.speed
    return {
        "spec": spec_of(estimate.config),
        "config": options_of(estimate.config),
        "sizes": estimate.config.sizes(setting.cluster.size),
        "per_device_train_batch_size": setting.batching.per_device,
        "gradient_accumulation_steps": setting.batching.accumulation,
        "activation_checkpointing": setting.job.recomputes,
        "activation_checkpointing_kwargs": _checkpointing_kwargs(setting.job),
        "global_batch": estimate.global_batch,
        "blocks_by_stage": [stage.count for stage in setting.stages],
        "memory": estimate.fullest._asdict(),
        "memory_by_pipeline_rank": [memory._asdict() for memory in estimate.memory],
        "idle_share": speed.bubble,
        "traffic": {axis: round(sent) for axis, sent in speed.traffic._asdict().items()},
        "step_seconds": speed.seconds,
        "tokens_per_second": estimate.tokens_per_second,
        "mfu": estimate.mfu,
    }


def _folded(fitting: Sequence[Estimate]) -> list[list[Estimate]]:
    """Groups of those that a reader could not tell apart by speed or memory."""
    groups: list[list[Estimate]] = []
    for estimate in fitting:
        if group := next((group for group in groups if _are_alike(group[0], estimate)), None):
            group.append(estimate)
        else:
            groups.append([estimate])
    return groups


def _are_alike(first: Estimate, second: Estimate) -> bool:
    is_as_fast = math.isclose(first.tokens_per_second, second.tokens_per_second, rel_tol=_SAME_SPEED)
    return is_as_fast and math.isclose(first.fullest.peak, second.fullest.peak, rel_tol=_SAME_PEAK)


def _ranked(fitting: Sequence[Estimate], top: int) -> str:
    unit, groups = _unit_for(fitting[0]), _folded(fitting)[:top]
    header = [
        "step, s",
        "tokens/s",
        "MFU",
        "bubble",
        "traffic",
        *Memory._fields,
        "batch x acc",
        "checkpoints",
        "layout",
    ]
    rows = [
        [
            f"{estimate.speed.seconds:,.3f}",
            f"{estimate.tokens_per_second:,.0f}",
            "-" if estimate.mfu is None else f"{estimate.mfu:.0%}",
            f"{estimate.speed.bubble:.0%}",
            *_in(unit, [sum(estimate.speed.traffic), *estimate.fullest]),
            f"{estimate.setting.batching.per_device} x {estimate.setting.batching.accumulation}",
            _checkpointed(estimate.setting.job),
            spec_of(estimate.config) + f" (and {len(alike)} alike)" * bool(alike),
        ]
        for estimate, *alike in groups
    ]
    shown = sum(map(len, groups))
    title = f"The fastest {shown} of {len(fitting)} that fit. Traffic and memory are the fullest rank's, in {unit}."
    return f"{title}\n{_table([header, *rows])}"


def _by_rank(best: Estimate) -> str:
    usage = f"To run the first:\n  --parallel_config {spec_of(best.config)} \\\n  {flags_of(best)}"
    if best.config.pp_size == 1:
        return usage
    rows = [["pipeline rank", *Memory._fields, "blocks"]]
    for rank, memory in enumerate(best.memory):
        blocks = " + ".join(str(stage.count) for stage in best.setting.stages if stage.rank == rank)
        rows.append([str(rank), *_in(_unit_for(best), memory), blocks])
    return f"Each rank of the first:\n{_table(rows)}\n\n{usage}"


def _unit_for(best: Estimate) -> str:
    return "GiB" if best.fullest.peak >= 4 * _UNITS["GiB"] else "MiB"


def _in(unit: str, sizes: Sequence[float]) -> list[str]:
    return [f"{size / _UNITS[unit]:,.1f}" for size in sizes]


def _failures(ranking: Ranking) -> str:
    alike: dict[str, list[str]] = defaultdict(list)  # Their reasons differ only in numbers.
    for config, reason in ranking.refused:
        alike[re.sub(r"\d+", "", reason)].append(f"{spec_of(config)}: {reason}")
    lines = [f"{len(group)} like {group[0]}" for group in alike.values()]
    if ranking.too_large:
        nearest = ranking.too_large[0]
        needs = f"The nearest, {spec_of(nearest.config)}, needs {size_of(nearest.fullest.peak)}."
        lines.insert(0, f"{len(ranking.too_large)} do not fit in memory. {needs}")
    wrapped = [textwrap.fill(line, 120, initial_indent="  ", subsequent_indent="      ") for line in lines]
    return "\n".join(["Why the others fail:", *wrapped]) if lines else ""


def _table(rows: Sequence[Sequence[str]]) -> str:
    """The last column is text of any length."""
    *widths, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join(["", *map(str.rjust, row, widths), row[-1]]) for row in rows)
