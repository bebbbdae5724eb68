"""Speed and memory against the stock Trainer, DDP, FSDP2 and tensor parallelism. See docs/reference/performance.md."""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import results
from contests import Contest, Entrant, Settings, contests
from ranks import RankFailure, on_ranks


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("contests", nargs="*", help="of pp, cp, chat, tp, dp and fsdp; by default all")
    add("--only", nargs="+", default=[], metavar="TEXT", help="run the entrants whose name has one of these, as 'ours'")
    add("--earlier", type=Path, metavar="JSON", help="take the entrants that do not run from here, and mark them")
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="a Hub name, a folder, or a config file")
    add("--ranks", type=int, default=2)
    add("--steps", type=int, help="that are timed; by default 2 on a CPU and 20 on GPUs")
    add("--rounds", type=int, default=1, help="give every entrant this many turns, if the machine's speed varies")
    add("--rows-times", type=int, default=1, metavar="N", help="multiply the rows of batches, to fill a GPU")
    add("--length-times", type=float, default=1.0, metavar="X", help="multiply the lengths of rows")
    add("--without-onednn", action="store_true", help="keep our CPU products on the library that the peers use")
    add("--output", type=Path, default=Path("outputs/speed"), help="the folder for speed.json, speed.md and speed.png")
    options = parser.parse_args()
    if (
        options.ranks < 2
        or min(options.rounds, options.rows_times) < 1
        or not 0 < options.length_times < math.inf
        or (options.steps is not None and options.steps < 1)
    ):
        parser.error("--ranks must be at least 2, and --steps, --rounds, --rows-times and --length-times positive.")
    try:
        options.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--output must be a folder: {error}")
    return options


def choose(options: argparse.Namespace, settings: Settings) -> tuple[list[Contest], list[Entrant]]:
    known = {contest.name: contest for contest in contests(settings)}
    if unknown := set(options.contests) - set(known):
        sys.exit(f"There is no contest {', '.join(sorted(unknown))}. Choose from {', '.join(known)}.")
    chosen = [known[name] for name in dict.fromkeys(options.contests or known)]
    everyone = results.entrants_in(chosen)
    running = [entrant for entrant in everyone if any(text in entrant.key for text in options.only or [""])]
    if not running:
        sys.exit("--only matches none of these:\n" + "\n".join(entrant.key for entrant in everyone))
    return chosen, running


def read_earlier(path: Path, record: dict[str, Any]) -> results.Results:
    try:
        earlier = json.loads(path.read_text())
        for field in ("settings", "hardware", "versions"):
            if earlier[field] != record[field]:
                sys.exit(f"{path} cannot be compared: it has the {field} {earlier[field]}, not {record[field]}.")
        return {key: {**result, "is_earlier": True} for key, result in earlier["results"].items()}
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"Cannot read {path} as the results of an earlier run: {error!r}")


def commit() -> str:
    command = ["git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty", "--exclude=*"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or "unknown"


def main(options: argparse.Namespace, scratch: Path) -> None:
    (machine,) = on_ranks(1, "machine.describe")
    if 0 < machine["gpus"] < options.ranks:
        sys.exit(f"{options.ranks} ranks need as many GPUs. To run on the CPU, set CUDA_VISIBLE_DEVICES to nothing.")
    device, steps = ("cuda", options.steps or 20) if machine["gpus"] else ("cpu", options.steps or 2)
    settings = Settings(options.model, options.ranks, device, steps, options.rows_times, options.length_times)
    chosen, running = choose(options, settings)
    stamp = {"commit": commit(), "date": time.strftime("%Y-%m-%d %H:%M"), "without_onednn": options.without_onednn}
    record = {**machine, **stamp, "settings": asdict(settings)}
    earlier = read_earlier(options.earlier, record) if options.earlier else {}
    found = {key: result for key, result in earlier.items() if key not in [entrant.key for entrant in running]}
    limit = min(on_ranks(settings.ranks, "machine.matmul_limit"))
    record |= {"matmul_limit": limit, "results": found}

    @cache
    def model_for(divisor: int) -> Any:
        return on_ranks(1, "machine.prepare_model", settings.model, divisor, str(scratch / str(divisor)))[0]

    failures = []
    rounds: dict[Entrant, list[dict[str, Any]]] = {entrant: [] for entrant in running}
    for entrant in running * options.rounds:
        model = model_for(settings.ranks if entrant.work.even_heads else 1)
        processes = 1 if entrant.kind == "one process" else settings.ranks
        try:
            ranks = on_ranks(processes, "entrants.train", entrant, settings, model["path"], not options.without_onednn)
            rounds[entrant].append(result := results.summarise(entrant, settings, ranks, model, limit) | stamp)
            found[entrant.key] = results.over_rounds(rounds[entrant])
            news = f"{result['step_seconds']:.3g} s, {result['peak_bytes'] / 2**20:,.0f} MiB"
        except RankFailure as failure:
            news = str(failure)
            failures.append(f"`{entrant.key}` failed: {news.strip().splitlines()[-1]}")
        print(f"{entrant.key}: {news}", file=sys.stderr, flush=True)
        # After each entrant, so that a run that is stopped can go on with --earlier.
        record["faults"] = [*failures, *results.disagreements(chosen, found, settings)]
        record["verdicts"] = list(results.verdicts(chosen, found))
        (options.output / "speed.json").write_text(json.dumps(record, indent=1) + "\n")

    (options.output / "speed.md").write_text(text := results.markdown(chosen, record))
    print(text)
    if not find_spec("matplotlib"):
        print("There is no plot, as matplotlib is not installed.", file=sys.stderr)
    elif results.entrants_in(chosen, found):
        results.plot(chosen, found, options.output / "speed.png")
    sys.exit(bool(record["faults"]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        try:
            main(parse(), Path(folder))
        except RankFailure as failure:
            sys.exit(str(failure))
