"""Telling a call that some ranks skip from one for which they are only late.

Before such a call, ranks sign in at the store. One that is kept waiting posts how many collectives it has begun in each
group. A rank that has begun more has passed the call by. It may be blocked by then, so a thread answers for it.
"""

import atexit
import json
import threading
import time
import uuid
import weakref
from collections import Counter
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, distributed_c10d

from hf_parallel.distributed import watch

_SECONDS = 1.0  # between two looks of the thread, and between two questions
_begun: weakref.WeakKeyDictionary[ProcessGroup, Counter[str]] = weakref.WeakKeyDictionary()
_current: list["_RollCall"] = []


def start() -> None:
    """All ranks call this. The keys are new each time, as a store may outlive a job that is restarted."""
    if dist.is_initialized() and dist.get_world_size() > 1:
        prefix = [uuid.uuid4().hex]
        dist.broadcast_object_list(prefix, src=0)
        if _current:
            _current.pop().stop()
        _begun.clear()
        _current.append(_RollCall(prefix[0]))


def count(group: ProcessGroup | None, what: str = "collective") -> None:
    """Gloo's own count of a group's calls would not do, as it includes transfers between two of its ranks."""
    if group is not None and not torch.compiler.is_compiling():
        _begun.setdefault(group, Counter())[what] += 1


def absence(group: ProcessGroup | None, what: str, timeout: timedelta) -> str | None:
    """Wait until all ranks of `group` have come to `what`, or return why they will not."""
    if group is None or not (_current and _current[0].is_live()):
        return None
    try:
        return _current[0].wait(group, what, timeout)
    except dist.DistError:
        return "the rank that held the store has exited"


class _RollCall:
    def __init__(self, prefix: str) -> None:
        assert dist.group.WORLD is not None
        self._world, self._rank = weakref.ref(dist.group.WORLD), dist.get_rank()
        self._store: Any = dist.PrefixStore(prefix, dist.group.WORLD.get_group_store())
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._answer, name="hf_parallel roll call", daemon=True)
        self._thread.start()
        atexit.register(self._leave)

    def is_live(self) -> bool:
        return dist.is_initialized() and self._world() is dist.group.WORLD

    def stop(self) -> None:
        """A thread that is inside torch when the interpreter finalizes would abort the process."""
        atexit.unregister(self._leave)
        self._stopped.set()
        self._thread.join(5 * _SECONDS)

    def wait(self, group: ProcessGroup, what: str, timeout: timedelta) -> str | None:
        count(group, what)
        store, key, everyone = self._store, f"{group.group_name}/{what}", _begun[group][what] * group.size()
        arrived, began, asked, reply = store.add(key, 1), time.monotonic(), 0.0, uuid.uuid4().hex
        while arrived < everyone:
            waited, reason = time.monotonic() - began, None
            time.sleep(min(waited, _SECONDS) / 10)
            if waited > asked + _SECONDS:
                asked, reason = waited, self._ask(group, reply)
            if waited > timeout.total_seconds():
                reason = f"the others did not come within the timeout of {timeout}"
            # Read last, as a rank that has just come has also gone on.
            if (arrived := int(store.get(key))) < everyone and reason:
                store.add(key, -1)
                _begun[group][what] -= 1
                return reason
        return None

    def _ask(self, group: ProcessGroup, reply: str) -> str | None:
        members = dist.get_process_group_ranks(group)
        self._store.set("question", json.dumps([reply, members, _progress()]))
        if exited := {*map(int, self._read("exited").split())}.intersection(members):
            return f"rank {min(exited)} has exited"
        return self._read(reply) or None

    def _answer(self) -> None:
        with suppress(dist.DistError):
            while not self._stopped.wait(_SECONDS) and self.is_live() and not watch.has_heard_of_a_failure():
                reply, members, theirs = json.loads(self._read("question") or '["", [], {}]')
                mine = _progress() if self._rank in members else {}
                if any(Counter(mine[group]) - Counter(theirs[group]) for group in mine.keys() & theirs.keys()):
                    self._store.set(reply, f"rank {self._rank} has gone on to another collective")

    def _read(self, key: str) -> str:
        return self._store.get(key).decode() if self._store.check([key]) else ""

    def _leave(self) -> None:
        self.stop()
        with suppress(dist.DistError):
            self._store.append("exited", f"{self._rank} ")


def _progress() -> dict[Any, dict[str, int]]:
    """The default group is the script's, so there only torch can count."""
    begun = {group.group_name: dict(_begun.get(group, {})) for group in list(distributed_c10d._world.pg_map)}
    with suppress(RuntimeError, AttributeError, KeyError):  # Some backends do not count, and the group may be gone.
        world = dist.group.WORLD
        begun[world.group_name]["all"] = world._get_sequence_number_for_group()  # type: ignore[union-attr]
    return begun
