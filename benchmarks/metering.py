"""What `log_throughput` costs with a log in every step, and what a range for the profiler costs when none runs.

Two runs differ by more than 1% on a shared machine. So this adds up the CPU time of the metering itself.
"""

import argparse
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch
import transformers
from entrants import arguments
from ranks import on_ranks
from results import table

import hf_parallel
from hf_parallel.expert_parallel import load
from hf_parallel.integrations.trainer.throughput import Throughput
from hf_parallel.parallelize.meters import Meters
from hf_parallel.utils.profiling import phase
from hf_parallel.utils.stopwatch import Stopwatch

LAYOUTS = ["dp_replicate=2", "dp_shard=2", "tp=2", "cp=2", "pp=2", "ep=2"]
ROWS, LENGTH, STEPS = 8, 256, 6
SHAPE = {"vocab_size": 2048, "hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 4}
FUNCTIONS = {
    Throughput: ["on_step_begin", "on_pre_optimizer_step", "on_optimizer_step", "take_figures"],
    Meters: ["bookmark"],
    Stopwatch: ["start", "stop"],
    load.ExpertLoad: ["_count"],
    load._Router: ["_from_arguments"],
}
CONTEXTS = {Meters: ["measuring"], Stopwatch: ["running", "on_host"]}


class Account(transformers.TrainerCallback):
    """For each step, the CPU seconds of the metering and of all. Those of gloo's threads count too."""

    def __init__(self) -> None:
        self.steps: list[tuple[float, float]] = []
        self._spent, self._started, self._is_inside = 0.0, time.process_time(), False

    def on_log(self, *args: Any, logs: dict[str, float], **kwargs: Any) -> None:
        if "tokens_per_second" in logs:
            self.steps.append((self._spent, time.process_time() - self._started))
            self._spent, self._started = 0.0, time.process_time()

    def function(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(stock)
        def counted(*args: Any, **kwargs: Any) -> Any:
            if self._is_inside:
                return stock(*args, **kwargs)
            self._is_inside, start = True, time.process_time()
            result = stock(*args, **kwargs)
            self._is_inside, self._spent = False, self._spent + time.process_time() - start
            return result

        return counted

    def context(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        """Entering and leaving count, and not the body."""

        @contextmanager
        def counted(*args: Any) -> Iterator[None]:
            with ExitStack() as stack:
                self.function(lambda: stack.enter_context(stock(*args)))()
                try:
                    yield
                finally:
                    self.function(stack.close)()

        return counted


def train(layout: str) -> list[float]:
    """The medians of the steps after the first."""
    account, plugin = Account(), hf_parallel.ParallelPlugin.from_spec(f"{layout},log_throughput=true")
    for methods, counted in ((FUNCTIONS, account.function), (CONTEXTS, account.context)):
        for owner, name in ((owner, name) for owner, names in methods.items() for name in names):
            setattr(owner, name, counted(getattr(owner, name)))
    torch.manual_seed(0)
    if plugin.ep_size > 1:
        config = transformers.MixtralConfig(**SHAPE, intermediate_size=352, num_hidden_layers=8)
    else:
        config = transformers.LlamaConfig(**SHAPE, intermediate_size=704, num_hidden_layers=8)
    model = transformers.AutoModelForCausalLM.from_config(config)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(2048, (ROWS * STEPS, LENGTH))]
    rows = ROWS // (2 if layout.startswith(("dp", "ep")) else 1)
    with tempfile.TemporaryDirectory() as folder:
        args = arguments(folder, per_device_train_batch_size=rows, log_level="error")
        trainer = hf_parallel.Trainer(model, args, train_dataset=data, callbacks=[account], parallel_plugin=plugin)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return [statistics.median(seconds) for seconds in zip(*account.steps[1:], strict=True)]


def seconds_of_a_range(make: Callable[[str], Any]) -> float:
    def enter() -> None:
        with make("name"):
            pass

    return min(timeit.repeat(enter, timer=time.process_time, number=10_000)) / 10_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layouts", nargs="*", default=LAYOUTS)
    print(table(["layout", "metering, ms", "step, ms", "share"], []))
    for layout in parser.parse_args().layouts:
        spent, step = max(on_ranks(2, "metering.train", layout, time_limit=300), key=lambda each: each[0] / each[1])
        print(f"| `{layout}` | {1e3 * spent:.1f} | {1e3 * step:.0f} | {spent / step:.2%} |", flush=True)
    ours, torchs = (1e6 * seconds_of_a_range(make) for make in (phase, torch.profiler.record_function))
    print(f"\nWithout a profiler, a range takes {ours:.2f} microseconds, and torch's record_function {torchs:.1f}.")


if __name__ == "__main__":
    main()
