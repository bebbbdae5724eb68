"""Keys of their own for the ranks of each attempt under `--max_restarts`.

The launcher's store outlives the ranks that it restarts. A new rank would read the address that a dead one left there,
and fail to connect, or wait for ever.
"""

import time
import uuid
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch.distributed as dist
from torch.distributed.rendezvous import _rendezvous_handlers

from hf_parallel.distributed.attempts import max_restarts


def install() -> None:
    """Before the default process group is started, by whomever."""
    if max_restarts():
        _rendezvous_handlers["env"] = partial(_rendezvous, _rendezvous_handlers["env"])


def _rendezvous(stock: Any, *args: Any, **kwargs: Any) -> Iterator[tuple[dist.Store, int, int]]:
    for store, rank, size in stock(*args, **kwargs):
        yield dist.PrefixStore(_agree_on_prefix(dist.PrefixStore("hf_parallel", store), rank, size), store), rank, size


def _agree_on_prefix(store: Any, rank: int, size: int) -> str:
    """The count of restarts would not do, as each node keeps its own. Only a live rank answers to a new name."""
    name, deadline = uuid.uuid4().hex, time.monotonic() + store.timeout.total_seconds()
    if rank > 0:
        store.set(f"rank {rank}", name)
        prefix = store.get(name).decode()
        store.set(f"{prefix} {rank}", "")
        return prefix
    waiting = [*range(1, size)]
    while waiting := [other for other in waiting if not store.check([f"{name} {other}"])]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"Rank {waiting[0]} did not start within {store.timeout}.")
        for key in (f"rank {other}" for other in waiting):
            if store.check([key]):
                store.set(store.get(key).decode(), name)
        time.sleep(0.05)
    return name
