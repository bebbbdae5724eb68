"""Speed and memory against the stock Trainer, DDP, FSDP2, TRL and others. See docs/reference/performance.md."""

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
from contests import CPU_TUNINGS, Contest, Entrant, Settings, Work, contests
from ranks import RankFailure, on_ranks


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("contests", nargs="*", help="of pp, cp, chat, tp, dp, fsdp, moe and, on one GPU, full and lora; by default all")
    add("--only", nargs="+", default=[], metavar="TEXT", help="run the entrants whose name has one of these, as 'ours'")
    add("--quick", action="store_true", help="leave out the entrants that decide no target on a CPU")
    add("--earlier", type=Path, metavar="JSON", help="take the entrants that do not run from here, and mark them")
    add("--model", help="a Hub name, a folder, or a config file; by default each contest's own")
    add("--ranks", type=int, help="by default 2, or 1 if there is just one GPU")
    add("--steps", type=int, help="that are timed; by default 2 on a CPU and 20 on GPUs")
    add("--rounds", type=int, default=1, help="give every entrant this many turns, if the machine's speed varies")
    add("--rows-times", type=int, default=1, metavar="N", help="multiply the rows of batches, to fill a GPU")
    add("--length-times", type=float, default=1.0, metavar="X", help="multiply the lengths of rows")
    add("--cpu-tuning", choices=CPU_TUNINGS, default="none", help=" ".join(map(" - ".join, CPU_TUNINGS.items())))
    add("--without-onednn", dest="cpu_tuning", action="store_const", const="none", help="as --cpu-tuning none")
    add("--compiler", metavar="BACKEND", help="also run everyone compiled; by default inductor on GPUs, else none")
    add("--output", type=Path, default=Path("outputs/speed"), help="the folder for speed.json, speed.md and speed.png")
    options = parser.parse_args()
    counts = [options.ranks, options.steps, options.rounds, options.rows_times]
    if any(count is not None and count < 1 for count in counts) or not 0 < options.length_times < math.inf:
        parser.error("--ranks, --steps, --rounds, --rows-times and --length-times must be positive.")
    try:
        options.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--output must be a folder: {error}")
    return options


def settle(options: argparse.Namespace, gpus: int) -> Settings:
    ranks = options.ranks or (1 if gpus == 1 else 2)
    if 0 < gpus < ranks:
        sys.exit(f"{ranks} ranks need as many GPUs. To run on the CPU, set CUDA_VISIBLE_DEVICES to nothing.")
    device, steps, compiler = ("cuda", 20, "inductor") if gpus else ("cpu", 2, None)
    return Settings(
        options.model,
        ranks,
        device,
        options.steps or steps,
        options.rows_times,
        options.length_times,
        options.cpu_tuning,
        None if options.compiler == "none" else options.compiler or compiler,
    )


def choose(options: argparse.Namespace, settings: Settings) -> tuple[list[Contest], list[Entrant]]:
    known = {contest.name: contest for contest in contests(settings)}
    if unknown := set(options.contests) - set(known):
        sys.exit(f"There is no contest {', '.join(sorted(unknown))}. Choose from {', '.join(known)}.")
    usual = [name for name in known if (settings.on_gpus if known[name].one_gpu else settings.ranks > 1)]
    usual = [name for name in usual if not (settings.model and known[name].needs_experts)]  # It may have none.
    chosen = [known[name] for name in dict.fromkeys(options.contests or usual or known)]
    for contest in chosen:
        if not contest.one_gpu and settings.ranks < 2:
            sys.exit(f"The contest {contest.name} needs at least 2 ranks, each with a GPU if there are any.")
        if contest.one_gpu and not (settings.on_gpus or settings.model):
            sys.exit(f"The contest {contest.name} needs a GPU. To try it here, add --model benchmarks/tiny_llama.json.")
    wanted = {e for contest in chosen for e in contest.entrants if not (options.quick and e in contest.outsiders)}
    everyone = [entrant for entrant in results.entrants_in(chosen) if entrant in wanted]
    running = [entrant for entrant in everyone if any(text in entrant.key for text in options.only or [""])]
    if not running:
        sys.exit("--only matches none of these:\n" + "\n".join(entrant.key for entrant in everyone))
    return chosen, running


def lacking(entrant: Entrant, settings: Settings) -> str | None:
    """Why an optional peer cannot run here."""
    kernels = {"Liger": "liger_kernel", "FlashAttention": "flash_attn"}.get(entrant.option)
    if kernels and not (settings.on_gpus and find_spec(kernels)):
        return f"{entrant.option} needs a GPU, and `pip install {kernels.replace('_', '-')}`."
    return "TRL needs `pip install trl`." if entrant.kind == "TRL" and not find_spec("trl") else None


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
    settings = settle(options, machine["gpus"])
    chosen, running = choose(options, settings)
    if any(entrant.work.lora for entrant in running) and not find_spec("peft"):
        sys.exit("The contest lora needs `pip install peft`.")
    notes = list(dict.fromkeys(filter(None, (lacking(entrant, settings) for entrant in running))))
    if not (running := [entrant for entrant in running if not lacking(entrant, settings)]):
        sys.exit(" ".join(notes))
    stamp = {"commit": commit(), "date": time.strftime("%Y-%m-%d %H:%M")}
    record = {**machine, **stamp, "settings": asdict(settings)}
    earlier = read_earlier(options.earlier, record) if options.earlier else {}
    found = {key: result for key, result in earlier.items() if key not in [entrant.key for entrant in running]}
    limit = min(on_ranks(settings.ranks, "machine.matmul_limit"))
    record |= {"matmul_limit": limit, "results": found, "notes": notes}

    @cache
    def model_for(work: Work) -> Any:
        return on_ranks(1, "machine.prepare_model", work, settings.ranks, str(scratch / work.name))[0]

    failures = []
    rounds: dict[Entrant, list[dict[str, Any]]] = {entrant: [] for entrant in running}
    for entrant in running * options.rounds:
        model = model_for(entrant.work)
        its_limit = limit / settings.ranks if entrant.work.one_gpu and settings.on_gpus else limit
        try:
            ranks = on_ranks(entrant.processes(settings), "entrants.train", entrant, settings, model["path"])
            rounds[entrant].append(result := results.summarise(entrant, settings, ranks, model, its_limit) | stamp)
            found[entrant.key] = results.over_rounds(rounds[entrant])
            news = f"{result['step_seconds']:.3g} s, {result['peak_bytes'] / 2**20:,.0f} MiB"
        except RankFailure as failure:
            news = str(failure)
            if "OutOfMemoryError" in news and entrant.work.one_gpu:  # Which set-ups fit is a result.
                notes.append(f"`{entrant.key}` ran out of memory.")
            else:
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
