"""From measurements to verdicts, tables and a plot."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from contests import CPU_TUNINGS, Contest, Entrant, Settings, Work

Results = dict[str, dict[str, Any]]  # by the entrant's key
_EARLIER = "†"


def summarise(entrant: Entrant, settings: Settings, ranks: list[Any], flops: dict[str, int], limit: float) -> Any:
    """Where all steps do the same work the fastest counts, since a disturbance can only slow one. Else all count."""
    seconds, steps = ranks[0]["seconds"], settings.steps
    step = sum(seconds) / steps if entrant.work.is_chat else min(seconds)
    rows = [row for batch in entrant.work.batches(settings)[settings.warm_up :] for row in batch]
    needed = sum(
        flops["token"] * length + flops["label"] * (length - prompt) + flops["pair"] * length * (length + 1) / 2
        for length, prompt in rows
    )
    return {
        **ranks[0],
        "peak_bytes": max(rank["peak_bytes"] for rank in ranks),
        "step_seconds": step,
        "tokens_per_second": sum(length for length, _ in rows) / steps / step,
        "share_of_limit": needed / steps / step / limit,
    }


def over_rounds(rounds: list[dict[str, Any]]) -> dict[str, Any]:
    """The fastest round, with the highest peak of any, and the time, losses and norm of each."""
    fastest = min(rounds, key=lambda result: result["step_seconds"])
    peak = max(result["peak_bytes"] for result in rounds)
    each = [{field: result[field] for field in ("step_seconds", "losses", "first_norm")} for result in rounds]
    return {**fastest, "peak_bytes": peak, "rounds": each}


def disagreements(contests: list[Contest], results: Results, settings: Settings) -> Iterator[str]:
    """Every round is held to the first of the same work. One that regroups the data can be only in the warm-up."""
    firsts: dict[Work, Entrant] = {}
    for entrant in sorted(entrants_in(contests, results), key=lambda entrant: entrant.option == "group_by_length"):
        first, tolerance = firsts.setdefault(entrant.work, entrant), 2e-2 if entrant.work.is_bf16(settings) else 1e-4
        theirs = results[first.key]["rounds"][0]
        has_other_batches = entrant.option == "group_by_length" and first.option != "group_by_length"
        steps = settings.warm_up if has_other_batches else None
        for number, mine in enumerate(results[entrant.key]["rounds"], 1):
            who = f"In round {number}, `{entrant.key}`"
            pairs = zip(mine["losses"][:steps], theirs["losses"][:steps], strict=True)
            if not all(math.isclose(*pair, rel_tol=tolerance) for pair in pairs):
                yield f"{who} has the losses {mine['losses']}, but `{first.key}` began with {theirs['losses']}."
            # Adam hides a constant factor from the losses. Stock norms are long fp32 sums, which lose a digit or two.
            if not math.isclose(mine["first_norm"], theirs["first_norm"], rel_tol=max(tolerance, 1e-2)):
                yield f"{who} has the norm {mine['first_norm']}, but `{first.key}` began with {theirs['first_norm']}."


def entrants_in(contests: list[Contest], results: Results | None = None) -> list[Entrant]:
    """Each once, by work; with `results`, only those that have one."""
    entrants = dict.fromkeys(entrant for contest in contests for entrant in contest.entrants)
    works = [entrant.work for entrant in entrants]
    kept = [entrant for entrant in entrants if results is None or entrant.key in results]
    return sorted(kept, key=lambda entrant: works.index(entrant.work))


def verdicts(contests: list[Contest], results: Results) -> Iterator[dict[str, Any]]:
    for contest in contests:
        present = entrants_in([contest], results)
        present.sort(key=lambda entrant: -results[entrant.key]["tokens_per_second"])
        ours, peers = ([entrant for entrant in present if entrant.is_ours == side] for side in (True, False))
        if not ours or not peers:
            continue
        rival = peers[0] if contest.one_gpu else min(peers, key=lambda entrant: results[entrant.key]["peak_bytes"])
        speed = results[ours[0].key]["tokens_per_second"] / results[peers[0].key]["tokens_per_second"]
        memory = results[ours[0].key]["peak_bytes"] / results[rival.key]["peak_bytes"]
        yield {
            "contest": contest.name,
            "ours": _marked(ours[0], results),
            "absent": [entrant.name for entrant in contest.entrants if entrant not in present],
            "speed": _ratio(speed, contest.least_speed, _marked(peers[0], results), at_least=True),
            "memory": _ratio(memory, contest.most_memory, _marked(rival, results), at_least=False),
        }


def markdown(contests: list[Contest], record: dict[str, Any]) -> str:
    results, settings = record["results"], Settings(**record["settings"])
    ratios = [
        [verdict["contest"], verdict["ours"], *_cells(verdict["speed"], "≥"), *_cells(verdict["memory"], "≤")]
        for verdict in record["verdicts"]
    ]
    figures = [
        [
            str(entrant.work),
            _marked(entrant, results),
            " / ".join(f"{seconds:.3g}" for seconds in result["seconds"][:4]),
            f"{result['tokens_per_second']:,.0f}",
            f"{result['share_of_limit']:.0%}",
            f"{result['peak_bytes'] / 2**20:,.0f}",
            f"{result['losses'][0]:.5f}",
        ]
        for entrant in entrants_in(contests, results)
        for result in [results[entrant.key]]
    ]
    earlier = sorted({f"{r['date']} at commit {r['commit']}" for r in results.values() if r.get("is_earlier")})
    models = dict.fromkeys(Path(entrant.work.model).name for entrant in entrants_in(contests))
    late = [f"`{key}`" for key, result in results.items() if result["late_graphs"]]
    parts = [
        f"{', '.join(models)} on {record['hardware']}, at commit {record['commit']}. "
        f"The matmul limit of {settings.ranks} rank{'s' * (settings.ranks > 1)} is "
        f"{record['matmul_limit'] / 1e9:,.0f} GFLOP/s.",
        *([] if settings.on_gpus else [CPU_TUNINGS[settings.cpu_tuning]]),
        table(["contest", "entrant", "speed", "target", "fastest peer", "memory", "target", "against"], ratios),
        table(["work", "entrant", "seconds", "tokens a second", "of the limit", "peak MiB", "first loss"], figures),
        *([f"{_EARLIER} Not from this run, but from {' and '.join(earlier)}."] if earlier else []),
        *(f"`{v['contest']}` is without: {'; '.join(v['absent'])}." for v in record["verdicts"] if v["absent"]),
        *([f"These compiled again in their timed steps: {'; '.join(late)}."] if late else []),
        *record["notes"],
        *(contest.published for contest in contests if contest.published),
        *(record["faults"] or ["All losses agree." if ratios else "No contest has both sides."]),
    ]
    return "\n\n".join(parts) + "\n"


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def plot(contests: list[Contest], results: Results, path: Path) -> None:
    from matplotlib.figure import Figure  # Slow to import, and optional.

    entrants = entrants_in(contests, results)
    groups = [[e for e in entrants if e.work == work] for work in dict.fromkeys(e.work for e in entrants)]
    figure = Figure(figsize=(11, 0.27 * len(entrants) + 0.7 * len(groups) + 0.3), layout="constrained")
    grid = figure.subplots(len(groups), 2, squeeze=False, sharey="row", height_ratios=[len(g) for g in groups])
    columns = [("{}: tokens a second", "tokens_per_second", 1), ("peak MiB of a rank", "peak_bytes", 2**20)]
    for row, group in zip(grid, groups, strict=True):
        names, colours = [_marked(e, results) for e in group], ["#0b6fb8" if e.is_ours else "#b5b5b5" for e in group]
        for axes, (title, field, unit) in zip(row, columns, strict=True):
            bars = axes.barh(names, [results[entrant.key][field] / unit for entrant in group], color=colours)
            axes.bar_label(bars, fmt="{:,.0f}", padding=3)
            axes.set_title(title.format(group[0].work), loc="left", fontsize=10, fontweight="bold")
            axes.set(xticks=[], xmargin=0.12, ylim=(len(group) - 0.5, -0.5))
            axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)


def _marked(entrant: Entrant, results: Results) -> str:
    return f"{entrant.name} {_EARLIER}" if results[entrant.key].get("is_earlier") else entrant.name


def _ratio(ratio: float, target: float | None, peer: str, *, at_least: bool) -> dict[str, Any]:
    met = None if target is None else ratio >= target if at_least else ratio <= target
    return {"ratio": ratio, "target": target, "met": met, "peer": peer}


def _cells(ratio: dict[str, Any], sign: str) -> list[str]:
    target = "" if ratio["target"] is None else f"{sign} {ratio['target']:.2f}, {'met' if ratio['met'] else 'missed'}"
    return [f"{ratio['ratio']:.2f} x", target, ratio["peer"]]
