"""What decides a step's speed on GPUs and can be counted on CPU ranks, for one more block of a tiny Llama.

It exits with 1 if a count misses its target. Only the host's time needs a machine on which nothing else runs.
"""

import argparse
import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import product
from typing import Any
from unittest import mock

import bare_calls
import torch
import torch.distributed as dist
import transformers
from ranks import on_ranks
from torch.utils._python_dispatch import TorchDispatchMode

import hf_parallel
from hf_parallel.engine import rebalance
from hf_parallel.ops import linear
from hf_parallel.utils.pytree import tensors_in

ROWS, LENGTH, WIDTH, FEATURES = 2, 32, 64, 176
DEPTHS = 2, 10  # blocks
NARROW = 16  # a width at which the arithmetic costs almost nothing
SEQUENCE = "tp={},sequence_parallel=true".format
BARE_CALLS = {
    "dp_replicate=2": {},
    "tp=2": bare_calls.TENSOR,
    SEQUENCE(2): bare_calls.SEQUENCE,
    "cp=2": bare_calls.RING_OF_TWO,
}
Row = tuple[str, str, float, float]  # what is counted, the layout, the count, and the most that it may be


def build(layout: str, blocks: int, steps: int = 2, width: int = WIDTH, data: Any = None, **options: Any) -> Any:
    """With no layout, the stock Trainer."""
    sizes = {"hidden_size": width, "intermediate_size": FEATURES * width // WIDTH, "num_hidden_layers": blocks}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, num_attention_heads=4, **sizes))
    data = data or [{"input_ids": row, "labels": row} for row in torch.randint(64, (4 * ROWS * steps, LENGTH))]
    options = {"per_device_train_batch_size": ROWS, "max_steps": steps, "save_strategy": "no", **options}
    args = transformers.TrainingArguments(tempfile.gettempdir(), use_cpu=True, disable_tqdm=True, **options)
    plugin = {"parallel_plugin": hf_parallel.ParallelPlugin.from_spec(layout)} if layout else {}
    trainer = (hf_parallel if layout else transformers).Trainer(model=model, args=args, train_dataset=data, **plugin)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


class AroundSteps(transformers.TrainerCallback):
    def __init__(self, watch: Callable[[], AbstractContextManager[Any]], first: int) -> None:
        self._watch, self._first = watch, first

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._watching = self._watch() if state.global_step >= self._first else None
        if self._watching:
            self._watching.__enter__()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if self._watching:
            self._watching.__exit__(None, None, None)


class Traffic(TorchDispatchMode):
    """Of each collective, the bytes of its larger side."""

    sent = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "c10d":
            self.sent += max((tensor.nbytes for tensor in tensors_in(args) if tensor.is_floating_point()), default=0)
        return func(*args, **kwargs or {})


def bytes_sent(layout: str) -> int:
    def sent(blocks: int) -> int:
        trainer, traffic = build(layout, blocks, bf16=True), Traffic()
        trainer.add_callback(AroundSteps(lambda: traffic, first=1))
        trainer.train()
        return traffic.sent

    return sent(3) - sent(2)


def bytes_kept(layout: str) -> int:
    def kept(blocks: int) -> int:
        trainer, saved = build(layout, blocks, bf16=True), {}

        def note(tensor: torch.Tensor) -> torch.Tensor:
            if not isinstance(tensor, torch.nn.Parameter):
                saved[tensor.untyped_storage().data_ptr()] = tensor.detach()
            return tensor

        trainer.add_callback(AroundSteps(partial(torch.autograd.graph.saved_tensors_hooks, note, lambda x: x), 1))
        trainer.train()
        return sum(tensor.untyped_storage().nbytes() for tensor in saved.values())

    return kept(3) - kept(2)


def graphs(layout: str, blocks: int = 4) -> tuple[float, int, int]:
    """Those run in a block's forward pass, those compiled for all blocks, and the matrix products in them."""
    counts = Counter[str]()

    def backend(graph: torch.fx.GraphModule, inputs: Any) -> Any:
        forwards = [part for name, part in graph.named_modules() if "bwd" not in name]
        nodes = [node for part in forwards for node in getattr(getattr(part, "graph", None), "nodes", ())]
        counts.update(compiled=1, products=sum(node.target is torch.nn.functional.linear for node in nodes))
        return lambda *args: (counts.update(run=1), graph(*args))[1]

    torch.compiler.reset()
    stock = torch.compile
    with mock.patch.object(torch, "compile", lambda function, **_: stock(function, backend=backend)):
        trainer = build(layout, blocks, bf16=True, torch_compile=True)
        trainer.train()
    return counts["run"] / (trainer.state.global_step * blocks), counts["compiled"], counts["products"]


def host_seconds(layout: str, variant: str) -> list[float]:
    """The main thread's CPU time in its best step, at each of `DEPTHS`."""
    if variant == "large":
        linear.LEAST_BYTES["cpu"] = 0
    if variant == "bare":  # Each rank trains alone, without DDP.
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
            del os.environ[name]

    def best(blocks: int) -> float:
        times = []

        @contextmanager
        def timed() -> Iterator[None]:
            start = time.thread_time()
            yield
            times.append(time.thread_time() - start)

        trainer = build("" if variant == "bare" else layout, blocks, steps=30, width=NARROW)
        if variant == "bare":
            bare_calls.add_bare_calls(trainer.model.model.layers, BARE_CALLS[layout], ROWS * LENGTH * NARROW)
        trainer.add_callback(AroundSteps(timed, first=3))
        trainer.train()
        return min(times)

    return [best(blocks) for blocks in DEPTHS]


def shapes_on_an_accelerator() -> set[tuple[int, ...]]:
    """That 25 batches of 8 x 512 on each rank become, when rows end anywhere and are rebalanced as for a GPU."""
    torch.manual_seed(0)
    rows = torch.randint(64, (25 * 8 * dist.get_world_size(), 512))
    data = [
        {"input_ids": row, "labels": row.where(torch.arange(512) < torch.randint(8, 513, ()), -100)} for row in rows
    ]
    trainer, shapes = (
        build("dp_replicate=2", 1, steps=25, width=NARROW, data=data, per_device_train_batch_size=8),
        set(),
    )
    forward = trainer.model.model.embed_tokens.forward  # A hook would turn the rebalancing off.
    trainer.model.model.embed_tokens.forward = lambda ids: (shapes.add(tuple(ids.shape)), forward(ids))[1]  # type: ignore[func-returns-value]
    with mock.patch.dict(rebalance.COSTS, cpu=rebalance.COSTS["accelerator"]):
        trainer.train()
    return shapes


def on_four_ranks() -> list[Row]:
    linear.LEAST_BYTES["cpu"] = 0  # The tiny model stands for a large one.
    activations, weights = 2 * ROWS * LENGTH * WIDTH, 4 * WIDTH**2 + 3 * WIDTH * FEATURES + 2 * WIDTH
    # Four bf16 all-reduces; six all-gathers and four reduce-scatters; two bf16 all-gathers and an fp32 reduce-scatter.
    theirs = {"tp=4": 4 * activations, SEQUENCE(4): 10 * activations, "dp_shard=4": (2 * 2 + 4) * weights}
    rows = [
        ("bytes sent, over Megatron's and torchtitan's", x, bytes_sent(x) / sent, 1.05) for x, sent in theirs.items()
    ]
    kept = 4 * bytes_kept(SEQUENCE(4)) / bytes_kept("dp_replicate=4")
    return [*rows, ("activations kept x 4, over unsplit", SEQUENCE(4), kept, 1.15)]


def on_two_ranks() -> list[Row]:
    rows: list[Row] = []
    for layout in ("dp_replicate=2", "dp_shard=2", "tp=2", SEQUENCE(2), "cp=2", "cp=2,cp_method=ulysses"):
        run, compiled, products = graphs(layout)
        rows += [("graphs run in a block", layout, run, 1), ("graphs compiled for 4 blocks", layout, compiled, 1)]
        rows += [("linear layers outside the graph", layout, 7 - products, 0)]
    shapes = {shape for mine in _from_all(shapes_on_an_accelerator()) for shape in mine}
    odd = sum(length % 128 != 0 for _, length in shapes)
    return [*rows, (f"of {len(shapes)} shapes, lengths not a multiple of 128", "dp_replicate=2", odd, 0)]


def _from_all(value: Any) -> list[Any]:
    dist.all_gather_object(values := [None] * dist.get_world_size(), value)
    return values


def host_times(rounds: int) -> list[Row]:
    targets = {"dp_replicate=2": 1.3, "tp=2": 1.8, SEQUENCE(2): 2.3, "cp=2": 2.3}
    keys = [("", "plain"), *product(targets, ("plain", "large", "bare"))]
    found: dict[tuple[str, str], list[list[float]]] = {key: [] for key in keys}
    for layout, variant in keys * rounds:
        found[layout, variant] += on_ranks(2 if layout else 1, "counts.host_seconds", layout, variant)[:1]
    block = {key: min(deep for _, deep in runs) - min(shallow for shallow, _ in runs) for key, runs in found.items()}
    over = {key: seconds / block["", "plain"] for key, seconds in block.items()}
    what = "host time over stock (with the products of a large model: {:.2f}; stock with bare collectives: {:.2f})"
    return [(what.format(over[x, "large"], over[x, "bare"]), x, over[x, "plain"], most) for x, most in targets.items()]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["bytes", "graphs", "host"], help="bytes, graphs and host")
    parser.add_argument("--rounds", type=int, default=3, help="of the host's time, of which the best counts")
    options = parser.parse_args()
    parts = {
        "bytes": lambda: on_ranks(4, "counts.on_four_ranks")[0],
        "graphs": lambda: on_ranks(2, "counts.on_two_ranks")[0],
        "host": lambda: host_times(options.rounds),
    }
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
    rows: list[Row] = [row for part in options.parts for row in parts[part]()]
    print("| count | layout | measured | at most |\n| --- | --- | --- | --- |")
    for what, layout, count, most in rows:
        print(f"| {what} | `{layout}` | {count:.3g}{'' if count <= most else ' MISSED'} | {most} |")
    return int(any(count > most for *_, count, most in rows))


if __name__ == "__main__":
    sys.exit(main())
