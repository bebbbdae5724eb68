"""The work, who does it, and what is asked of us."""

import math
import random
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import NormalDist
from typing import Literal

Row = tuple[int, int]  # its length, and how many of its first tokens are a prompt without labels
Option = Literal[
    "", "group_by_length", "batch_rebalance", "sync_each_batch", "Liger", "FlashAttention", "checkpointing", "by block"
]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
_MODELS = Path(__file__).parent / "models"
_CHAT_LOG_LENGTHS = NormalDist(sigma=1.05)
_SHORTEST_CHAT = 1 / 32  # of the longest
# Who gets the two savings that do nothing for a GPU.
CPU_TUNINGS = {
    "none": "Like for like: no one has oneDNN or kept memory.",
    "shared": "Like for like: everyone keeps freed memory, as on a GPU, and no one has oneDNN.",
    "ours": "Not like for like: only we keep freed memory, and use oneDNN on processors where it is faster.",
}


@dataclass(frozen=True)
class Settings:
    """Results can be compared only if all of these are equal."""

    model: str | None  # None leaves each contest its own.
    ranks: int
    device: str
    steps: int
    rows_times: int
    length_times: float
    cpu_tuning: str = "none"  # one of CPU_TUNINGS
    compiler: str | None = None  # With a backend of torch.compile, every entrant also runs compiled.

    @property
    def on_gpus(self) -> bool:
        return self.device == "cuda"

    @property
    def warms_up_fully(self) -> bool:
        """Else a warm-up only has to make the optimizer's state, and is one step on short rows."""
        return self.on_gpus or self.compiler is not None

    @property
    def warm_up(self) -> int:
        return 3 if self.warms_up_fully else 1


@dataclass(frozen=True)
class Work:
    name: str
    rows: int
    length: int
    model: str
    is_chat: bool = False
    even_heads: bool = False  # The model gets heads that the ranks divide.
    one_gpu: bool = False  # One process draws random weights on its device, and trains in bf16 even on a CPU.
    lora: bool = False
    has_experts: bool = False

    def is_bf16(self, settings: Settings) -> bool:
        return settings.on_gpus or self.one_gpu

    def __str__(self) -> str:
        if self.is_chat:
            return f"{self.rows} chats of up to {self.length:,} tokens"
        detail = f", {Path(self.model).stem} {'with LoRA' if self.lora else 'in full'}" * self.one_gpu
        detail += f", {Path(self.model).stem}" * self.has_experts
        return f"{self.rows} x {self.length:,} tokens" + ", even heads" * self.even_heads + detail

    def batches(self, settings: Settings) -> list[list[Row]]:
        """The global batch of every step, those of the warm-up first."""
        count, dice = self.rows * settings.steps, random.Random(0)
        lengths = self._chat_lengths(count, settings.ranks) if self.is_chat else [self.length] * count
        dice.shuffle(lengths)
        first = [length if settings.warms_up_fully else max(4, length // 8) for length in lengths[: self.rows]]
        rows = [
            (length, int(length * dice.uniform(0.2, 0.7)) if self.is_chat else 0)
            for length in first * settings.warm_up + lengths
        ]
        return [rows[start : start + self.rows] for start in range(0, len(rows), self.rows)]

    def _chat_lengths(self, count: int, ranks: int) -> list[int]:
        """Quantiles of a log-normal. Each comes once for each rank, as grouping finds equals in a large data set."""
        kinds = -(-count // ranks)
        lengths = [math.exp(_CHAT_LOG_LENGTHS.inv_cdf((place // ranks + 0.5) / kinds)) for place in range(count)]
        longest = max(lengths)
        return [max(4, round(self.length * max(length / longest, _SHORTEST_CHAT))) for length in lengths]


@dataclass(frozen=True)
class Entrant:
    work: Work
    kind: Literal["ours", "one process", "DDP", "FSDP2", "stock TP", "stock EP", "TRL"]
    layout: str = ""
    at_a_time: int = 0  # the rows of a micro-batch; if 0, a data rank's rows come as one batch
    option: Option = ""
    compiled: bool = False

    @property
    def is_ours(self) -> bool:
        return self.kind == "ours"

    @property
    def name(self) -> str:
        rows = f"{self.at_a_time} row{'s' * (self.at_a_time > 1)} at a time" * (self.at_a_time > 0)
        return ", ".join(filter(None, [self.kind, self.layout, rows, self.option, "compiled" * self.compiled]))

    def processes(self, settings: Settings) -> int:
        return 1 if self.kind == "one process" or self.work.one_gpu else settings.ranks

    @property
    def key(self) -> str:
        return f"{self.work.name}: {self.name}"


@dataclass(frozen=True)
class Contest:
    """The fastest of our entrants meets the fastest peer for speed, and the leanest for memory.

    On one GPU it meets the fastest peer for both, since any peer can give up speed to be lean.
    """

    name: str
    entrants: list[Entrant]
    least_speed: float
    most_memory: float | None = None
    outsiders: list[Entrant] = field(default_factory=list)  # those of the entrants that decide no target on a CPU
    published: str = ""

    @property
    def one_gpu(self) -> bool:
        return self.entrants[0].work.one_gpu

    @property
    def needs_experts(self) -> bool:
        return self.entrants[0].work.has_experts


def contests(settings: Settings) -> list[Contest]:
    def also_compiled(entrants: list[Entrant]) -> list[Entrant]:
        return entrants + [replace(e, compiled=True) for e in entrants if settings.compiler and not e.compiled]

    return [
        replace(contest, entrants=also_compiled(contest.entrants), outsiders=also_compiled(contest.outsiders))
        for contest in _on_several_ranks(settings) + _on_one_gpu(settings)
    ]


def _work(settings: Settings, name: str, rows: int, length: int, model: str = SMOLLM2, **options: bool) -> Work:
    return Work(name, rows, max(8, round(length * settings.length_times)), settings.model or model, **options)


def _on_several_ranks(settings: Settings) -> list[Contest]:
    ranks, times, work = settings.ranks, settings.rows_times, partial(_work, settings)

    def ours(work: Work, *axes: str) -> list[Entrant]:
        return [Entrant(work, "ours", f"{axis}={ranks}") for axis in axes]

    many = 4 * times  # the rows of a data rank
    short, long = work("short", many * ranks, 256), work("long", 1, 4096)
    chat, even = work("chat", 2 * many * ranks, 1024, is_chat=True), work("even", short.rows, 256, even_heads=True)
    # Many rows at a time are the fastest, and one is the leanest.
    alone = [Entrant(short, "one process", at_a_time=rows) for rows in (many, 1)]
    ddp = [Entrant(short, "DDP", at_a_time=rows) for rows in (many, 1)]
    fsdp = [Entrant(short, "FSDP2", at_a_time=many), Entrant(short, "FSDP2", at_a_time=1, option="sync_each_batch")]
    chat_peers = [
        Entrant(chat, "DDP", at_a_time=times, option="group_by_length"),
        Entrant(chat, "DDP", at_a_time=2 * times, option="batch_rebalance"),
    ]
    stock_tp = [Entrant(even, "stock TP", at_a_time=rows) for rows in (even.rows, 2 * times)]
    moe = work("moe", many * ranks, 512, str(_MODELS / "qwen3-moe-small.json"), has_experts=True)
    with_experts = [Entrant(moe, "ours", f"dp_shard={ranks},ep={ranks}"), *ours(moe, "ep")]
    return [
        Contest("pp", [*ours(short, "pp"), *ddp, *alone, *fsdp], 1.10, 0.60, [ddp[1], alone[0], *fsdp]),
        Contest("cp", [*ours(long, "cp"), Entrant(long, "one process", at_a_time=1)], 1.15, 0.50),
        Contest("chat", [*ours(chat, "pp", "dp_replicate"), *chat_peers], 1.25, outsiders=ours(chat, "pp")),
        Contest("tp", [*ours(even, "tp"), *stock_tp], 1.15, outsiders=stock_tp[:1]),
        Contest("dp", [*ours(short, "dp_replicate"), *ddp], 1.0, outsiders=ddp[1:]),
        Contest("fsdp", [*ours(short, "dp_shard"), *fsdp], 1.0, outsiders=fsdp[1:]),
        Contest("moe", [*with_experts, Entrant(moe, "stock EP", at_a_time=many)], 1.15, 1.0),
    ]


def _on_one_gpu(settings: Settings) -> list[Contest]:
    few, many = settings.rows_times, 2 * settings.rows_times

    def entrants(name: str, model: str) -> list[Entrant]:
        work = _work(settings, name, 4 * many, 4096, str(_MODELS / model), one_gpu=True, lora=name == "lora")
        return [
            *(Entrant(work, "ours", at_a_time=rows) for rows in (few, many)),
            *(Entrant(work, "one process", at_a_time=rows) for rows in (few, many)),
            *(Entrant(work, "one process", at_a_time=rows, option="Liger") for rows in (few, many)),
            *(Entrant(work, "TRL", at_a_time=rows) for rows in (few, many)),
            Entrant(work, "one process", at_a_time=many, option="checkpointing"),
            Entrant(work, "one process", at_a_time=many, option="FlashAttention"),
            *[Entrant(work, "one process", at_a_time=many, option="by block", compiled=True)] * bool(settings.compiler),
        ]

    nemo = "NeMo publishes 12,473 tokens a second for Llama 8B with LoRA, at 4,096 tokens on one H100."
    return [
        Contest("full", entrants("full", "llama-1b.json"), 1.15, 0.70),
        Contest("lora", entrants("lora", "llama-8b.json"), 1.15, 0.70, published=nemo),
    ]
