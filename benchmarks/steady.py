"""Checks that neither step time nor memory grows over 200 steps, on each axis. See docs/reference/benchmarks.md."""

import argparse
import os
import statistics
import sys
from pathlib import Path

from ranks import RankFailure, on_ranks
from results import table

LAYOUTS = ["pp=2", "cp=2", "tp=2", "dp_shard=2", "dp_replicate=2"]
# How much the last quarter of a run may exceed the second. In the first, caches and the allocator fill.
MOST_TIME, MOST_BYTES, MOST_OBJECTS_A_STEP = 1.15, 2**20, 0.5
MOST_RESERVED = 1.03  # A heap's high-water mark creeps up for long, although what is in it does not.


def judge(ranks: list[dict[str, list[float]]]) -> tuple[list[str], bool]:
    """The cells of a layout's row, and whether it is steady."""
    steps = len(ranks[0]["seconds"])
    quarters = slice(steps // 4, steps // 2), slice(steps - steps // 4, steps)
    # Other work on the machine only ever slows a step, so the fast ones are compared.
    early, late = (statistics.quantiles(ranks[0]["seconds"][quarter], n=10)[0] for quarter in quarters)

    def most_grown(field: str) -> list[float]:
        held = [[statistics.median(rank[field][quarter]) for quarter in quarters] for rank in ranks]
        return max(held, key=lambda pair: pair[1] - pair[0])

    used, reserved = most_grown("bytes"), most_grown("reserved")
    objects = max(rank["objects"][-1] - rank["objects"][-2] for rank in ranks) / (steps - steps // 2)
    memory_is_steady = used[1] - used[0] <= MOST_BYTES and reserved[1] <= MOST_RESERVED * reserved[0]
    is_steady = late <= MOST_TIME * early and memory_is_steady and objects <= MOST_OBJECTS_A_STEP
    sizes = [f"{before / 2**20:.1f}, {after / 2**20:.1f}" for before, after in (used, reserved)]
    cells = [f"{early * 1e3:.1f}, {late * 1e3:.1f}", *sizes, f"{objects:.2f}"]
    return [*cells, "steady" if is_steady else "GROWS"], is_steady


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layouts", nargs="*", default=LAYOUTS)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--config", default=str(Path(__file__).with_name("tiny_llama.json")), help="of the model")
    options = parser.parse_args()
    if options.steps < 8 or options.ranks < 2:
        parser.error("--steps must be at least 8, and --ranks at least 2.")
    # Torch keeps a record of its latest collectives. That is bounded, but takes hundreds of steps to fill.
    os.environ["TORCH_FR_BUFFER_SIZE"] = "0"
    print(table(["layout", "ms for a step: early, late", "MiB in use", "MiB reserved", "new objects a step", ""], []))
    verdicts = []
    for layout in options.layouts:
        try:
            cells, is_steady = judge(on_ranks(options.ranks, "long_run.train", layout, options.config, options.steps))
        except RankFailure as failure:
            sys.exit(str(failure))
        print(f"| `{layout}` | {' | '.join(cells)} |", flush=True)
        verdicts.append(is_steady)
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
