"""Drawing a layout's pipeline schedule. It needs matplotlib."""

from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from hf_parallel.estimator.formatting import spec_of
from hf_parallel.estimator.planner import Estimate, Planner
from hf_parallel.pipeline_parallel.schedules import SCHEDULES
from hf_parallel.pipeline_parallel.simulator import passes

# For each kind of pass: its name, and its colours on a rank's first and second stage.
_KINDS = {
    "F": ("forward", "#9ecae1", "#4292c6"),
    "B": ("backward", "#fdae6b", "#e6702d"),
    "I": ("backward, to inputs", "#fdae6b", "#e6702d"),
    "W": ("backward, to weights", "#a1d99b", "#41ab5d"),
}
_NUMBERED = 1 / 100  # the part of the width that a pass needs to show its micro-batch


def draw_timeline(planner: Planner, estimate: Estimate, path: Path) -> None:
    """Without a pipeline, it is one rank's passes."""
    config, count = estimate.config, estimate.setting.count
    recomputes = estimate.setting.job.recomputes or config.mlp_tiles > 1
    orders = SCHEDULES[config.pp_schedule if config.pp_size > 1 else "1f1b"].orders(config.pp_size, count)
    timed = [entry for entry in passes(orders, planner.costs(config), recomputes=recomputes) if entry[3] > entry[2]]
    end = max((stop for *_, stop in timed), default=1)

    figure = Figure(figsize=(11, min(1.4 + 0.35 * config.pp_size, 12)), layout="constrained")
    axes, bars = figure.subplots(), defaultdict(list)
    for rank, (stage, kind, number), start, stop in timed:
        left, width = 100 * start / end, 100 * (stop - start) / end
        bars[rank, "B" if kind == "I" and recomputes else kind, stage >= config.pp_size].append((left, width))
        if width >= 100 * _NUMBERED:
            axes.text(left + width / 2, rank, str(number), ha="center", va="center", fontsize=7)
    for (rank, kind, is_second), spans in bars.items():
        colour = _KINDS[kind][1 + is_second]
        axes.broken_barh(spans, (rank - 0.4, 0.8), facecolors=colour, edgecolors="white", linewidths=min(8 / count, 1))

    axes.set(xlim=(0, 100), ylim=(config.pp_size - 0.5, -0.5), yticks=range(config.pp_size), ylabel="pipeline rank")
    axes.set_xlabel("% of the step, estimated" + "; darker is a rank's second stage" * any(key[2] for key in bars))
    axes.set_title(f"{spec_of(config)}: {count} micro-batches, {estimate.speed.bubble:.0%} bubble", fontsize=10)
    legend = [Patch(color=_KINDS[kind][1], label=_KINDS[kind][0]) for kind in _KINDS if any(kind in k for k in bars)]
    figure.legend(handles=legend, loc="outside right center", frameon=False, fontsize=8)
    figure.savefig(path, dpi=100)
