"""Ranks that meet at the store, for a thread that must keep out of the collectives of training."""

import math
import pickle
import time
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import count
from typing import Any

from hf_parallel.distributed.mesh import Axis

_LONGEST_NAP, _SECONDS_OF_SILENCE = 0.1, 10


@dataclass(frozen=True, kw_only=True)
class StoreAxis(Axis):
    """Only for small objects: `all_gather_object`, and what is built on it. `name` must be new to the store."""

    name: str
    timeout: timedelta
    _rounds: "count[int]" = field(default_factory=count)

    def all_gather_object(self, value: Any) -> list[Any]:
        if self.group is None:
            return [value]
        store, key = self.group.get_group_store(), f"{self.name}/{next(self._rounds)}"
        if self.rank > 0:
            store.set(f"{key}/{self.rank}", pickle.dumps(value).hex())
            return self._read({0: key})[0]
        keys = {rank: f"{key}/{rank}" for rank in range(1, self.size)}
        values = [value, *self._read(keys)]
        store.set(key, pickle.dumps(values).hex())
        for each in keys.values():
            store.delete_key(each)
        return values

    def beat(self) -> None:
        """A sign of life, which another thread gives every second."""
        if self.group is not None:
            self.group.get_group_store().add(f"{self.name}/beats/{self.rank}", 1)

    def suspect_a_death(self) -> None:
        """From now on, no rank waits for one that gives no sign of life. Before, a busy one must not seem dead."""
        self._post("suspicion", "")

    def give_up(self, cause: Exception) -> None:
        """The others then stop waiting for this rank."""
        self._post("failure", f"Rank {self.rank} failed: {cause!r}")

    def _post(self, key: str, text: str) -> None:
        if self.group is not None:
            self.group.get_group_store().set(f"{self.name}/{key}", text)

    def _read(self, keys: dict[int, str]) -> list[Any]:
        """By polling, as a call that blocks would keep this process's other threads from the store."""
        assert self.group is not None
        store, began = self.group.get_group_store(), time.monotonic()
        beats: dict[int, int] = {}
        looked = -math.inf
        while not store.check([*keys.values()]):
            waited = time.monotonic() - began
            if store.check([f"{self.name}/failure"]):
                raise RuntimeError(store.get(f"{self.name}/failure").decode())
            if waited > looked + _SECONDS_OF_SILENCE and store.check([f"{self.name}/suspicion"]):
                looked, before = waited, beats
                beats = {rank: store.add(f"{self.name}/beats/{rank}", 0) for rank in _late(store, keys)}
                if dead := [rank for rank in beats if beats[rank] == before.get(rank)]:
                    raise RuntimeError(f"Rank {dead[0]} died before it had written its part.")
            if waited > self.timeout.total_seconds() * (1 if self.rank == 0 else 1.1):  # That one knows who is late.
                raise RuntimeError(f"Ranks {_late(store, keys)} did not finish writing within {self.timeout}.")
            time.sleep(min(waited / 10, _LONGEST_NAP))
        return [pickle.loads(bytes.fromhex(store.get(key).decode())) for key in keys.values()]


def _late(store: Any, keys: dict[int, str]) -> list[int]:
    return [rank for rank, key in keys.items() if not store.check([key])]
