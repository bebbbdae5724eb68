"""The work, who does it, and what is asked of us."""

import math
import random
from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal

Row = tuple[int, int]  # its length, and how many of its first tokens are a prompt without labels
_CHAT_LOG_LENGTHS = NormalDist(sigma=1.05)
_SHORTEST_CHAT = 1 / 32  # of the longest


@dataclass(frozen=True)
class Settings:
    """Results can be compared only if all of these are equal."""

    model: str
    ranks: int
    device: str
    steps: int
    rows_times: int
    length_times: float

    @property
    def on_gpus(self) -> bool:
        return self.device == "cuda"

    @property
    def warm_up(self) -> int:
        return 3 if self.on_gpus else 1


@dataclass(frozen=True)
class Work:
    name: str
    rows: int
    length: int
    is_chat: bool = False
    even_heads: bool = False  # The model gets heads that the ranks divide.

    def __str__(self) -> str:
        if self.is_chat:
            return f"{self.rows} chats of up to {self.length:,} tokens"
        return f"{self.rows} x {self.length:,} tokens" + ", even heads" * self.even_heads

    def batches(self, settings: Settings) -> list[list[Row]]:
        """The global batch of every step. On a CPU a warm-up only has to make the optimizer's state, and is short."""
        count, dice = self.rows * settings.steps, random.Random(0)
        lengths = self._chat_lengths(count, settings.ranks) if self.is_chat else [self.length] * count
        dice.shuffle(lengths)
        first = [length if settings.on_gpus else max(4, length // 8) for length in lengths[: self.rows]]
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
    kind: Literal["ours", "one process", "DDP", "FSDP2", "stock TP"]
    layout: str = ""
    at_a_time: int = 0  # the rows of a peer's micro-batch
    option: Literal["", "group_by_length", "batch_rebalance", "sync_each_batch"] = ""

    @property
    def is_ours(self) -> bool:
        return self.kind == "ours"

    @property
    def name(self) -> str:
        setting = self.layout or f"{self.at_a_time} row{'s' * (self.at_a_time > 1)} at a time"
        return ", ".join(filter(None, [self.kind, setting, self.option]))

    @property
    def key(self) -> str:
        return f"{self.work.name}: {self.name}"


@dataclass(frozen=True)
class Contest:
    """The fastest of our entrants meets the fastest peer for speed, and the leanest for memory."""

    name: str
    entrants: list[Entrant]
    least_speed: float
    most_memory: float | None = None


def contests(settings: Settings) -> list[Contest]:
    ranks, times = settings.ranks, settings.rows_times

    def work(name: str, rows: int, length: int, **options: bool) -> Work:
        return Work(name, rows, max(8, round(length * settings.length_times)), **options)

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
    return [
        Contest("pp", [*ours(short, "pp"), *ddp, *alone, *fsdp], 1.10, 0.60),
        Contest("cp", [*ours(long, "cp"), Entrant(long, "one process", at_a_time=1)], 1.15, 0.50),
        Contest("chat", [*ours(chat, "pp", "dp_replicate"), *chat_peers], 1.25),
        Contest("tp", [*ours(even, "tp"), *stock_tp], 1.15),
        Contest("dp", [*ours(short, "dp_replicate"), *ddp], 1.0),
        Contest("fsdp", [*ours(short, "dp_shard"), *fsdp], 1.0),
    ]
