"""Ranks that meet at the store, for a thread that must keep out of the collectives of training."""

import pickle
import time
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import count
from typing import Any

from hf_parallel.distributed.mesh import Axis

_LONGEST_NAP = 0.1


@dataclass
class Patience:
    """How long a rank waits for the others. Another thread may shorten it."""

    timeout: timedelta


@dataclass(frozen=True, kw_only=True)
class StoreAxis(Axis):
    """Only for small objects: `all_gather_object`, and what is built on it. `name` must be new to the store."""

    name: str
    patience: Patience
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

    def give_up(self, cause: Exception) -> None:
        """The others then stop waiting for this rank."""
        if self.group is not None:
            self.group.get_group_store().set(f"{self.name}/failure", f"Rank {self.rank} failed: {cause!r}")

    def _read(self, keys: dict[int, str]) -> list[Any]:
        """By polling, as a call that blocks would keep this process's other threads from the store."""
        assert self.group is not None
        store, failure, began = self.group.get_group_store(), f"{self.name}/failure", time.monotonic()
        while not store.check([*keys.values()]):
            waited = time.monotonic() - began
            if store.check([failure]):
                raise RuntimeError(store.get(failure).decode())
            if waited > self.patience.timeout.total_seconds() * (1 if self.rank == 0 else 1.1):  # It knows who is late.
                late = ", ".join(str(rank) for rank, key in keys.items() if not store.check([key]))
                raise RuntimeError(f"Rank {late} did not finish writing within {self.patience.timeout}.")
            time.sleep(min(waited / 10, _LONGEST_NAP))
        return [pickle.loads(bytes.fromhex(store.get(key).decode())) for key in keys.values()]
