"""A thread on each rank that finds out who is missing before a timeout fires, and hears of another rank's failure.

NCCL's watchdog aborts a process with no exception, so nothing can be left until then. In a healthy run each thread
reads one key of the store a second. The first rank that has waited for most of the timeout posts a question there, all
threads answer, and it posts what it has found.
"""

import atexit
import json
import math
import os
import socket
import threading
import time
import uuid
import weakref
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from hf_parallel.distributed import last_word, whereabouts
from hf_parallel.distributed.last_word import Cause
from hf_parallel.distributed.whereabouts import Answer

_SECONDS = 1.0  # between two looks, unless the timeout is short
_LOOKS_TO_ANSWER = 3
_LOOKS_TO_BE_ENDED = 15
_LAUNCHERS_STORE = "TORCHELASTIC_USE_AGENT_STORE"
_current: list["_Watch"] = []


def start() -> None:
    """It takes no collective. A process group that is watched already keeps its thread."""
    if _live():
        _current[0].wake()  # Its pause may be that of a longer timeout.
    elif dist.is_initialized() and dist.get_world_size() > 1 and dist.get_backend() != "fake":
        stop()
        with suppress(RuntimeError):  # A script's own kind of store may have no `clone`.
            _current.append(_Watch())


def stop() -> None:
    while _current:
        _current.pop().stop()


def announce(cause: Cause) -> None:
    """Of a rank that has failed. Its launcher may hold the store, so it stays until other nodes have had a look."""
    if _current:
        watch = _current[0]
        watch.end(cause, None)
        if int(os.environ.get("LOCAL_WORLD_SIZE", watch.size)) < watch.size:
            time.sleep(max(watch.failed_at + _LOOKS_TO_ANSWER * watch.pause - time.monotonic(), 0))


def has_heard_of_a_failure() -> bool:
    return _live() and _current[0].failure is not None


def cause_of_silence(place: str) -> Cause | str | None:
    """For a rank whose call has failed at `place`: another rank's failure, or else who is missing, if that is known."""
    if not _current:
        return None
    watch = _current[0]
    watch.end(None, Answer(place, is_blocked=True))
    return watch.failure or watch.stall


def timed_out(origin: str, stall: str) -> Cause:
    summary = "Ranks have waited for others that did not come. If those are only slow, raise ddp_timeout."
    return Cause(origin, f"hf_parallel: {summary}\n{stall}")


def _live() -> bool:
    return bool(_current) and _current[0].is_live()


def _own_connection(store: Any) -> Any:
    """On the shared one, the main thread's wait for a key would block this thread too."""
    return dist.PrefixStore("hf_parallel watch", store.clone())


class _Watch:
    """Only the thread uses the store, so a store that hangs holds up nothing else."""

    def __init__(self) -> None:
        assert dist.group.WORLD is not None
        self._world, self._rank, self.size = weakref.ref(dist.group.WORLD), dist.get_rank(), dist.get_world_size()
        self._shared: Any = dist.group.WORLD.get_group_store()
        self._store = _own_connection(self._shared)
        self._store.multi_set([f"host/{self._rank}", f"answer/{self._rank}"], [socket.gethostname(), "[]"])
        # A store may outlive a job that is restarted, so what it holds now is old news.
        self._news = self._store.compare_set("news", "", "{}").decode()
        self._begun, self._since, self._asked = whereabouts.begun(), time.monotonic(), -math.inf
        self.failure: Cause | None = None
        self.failed_at = -math.inf
        self.stall: str | None = None
        self._own: Cause | None = None
        self._last_answer: Answer | None = None
        self._looks_since_failure, self._is_ending, self._is_stopped = 0, False, False
        self._was_waiting = self._is_closing = False
        self._woken = threading.Event()
        self._thread = threading.Thread(target=self._run, name="hf_parallel watch", daemon=True)
        self._thread.start()
        atexit.register(self._leave)

    @property
    def timeout(self) -> float:
        return self._shared.timeout.total_seconds()

    @property
    def pause(self) -> float:
        return min(_SECONDS, max(self.timeout / 20, 0.1))

    def is_live(self) -> bool:
        return dist.is_initialized() and self._world() is dist.group.WORLD

    def wake(self) -> None:
        self._woken.set()

    def stop(self) -> None:
        """A thread that is inside torch when the interpreter finalizes would abort the process."""
        atexit.unregister(self._leave)
        self._is_stopped = True
        self.wake()
        self._thread.join(5 * _SECONDS)

    def end(self, own: Cause | None, answer: Answer | None) -> None:
        """Wait until the thread has posted this rank's `own` failure, or else has found another cause."""
        self._own, self._last_answer, self._is_ending = own, answer or self._last_answer, True
        deadline = time.monotonic() + (2 * _LOOKS_TO_ANSWER + 3) * _SECONDS
        self.wake()
        while self._thread.is_alive() and time.monotonic() < deadline:
            if self.failure or (self.stall and not own):
                return
            time.sleep(0.01)

    def _run(self) -> None:
        with suppress(RuntimeError):  # The store is gone, with the first node's launcher.
            while True:
                self._woken.wait(self.pause)
                self._woken.clear()
                if self._is_stopped or not (self._is_ending or self.is_live()):
                    return
                self._look()

    def _look(self) -> None:
        if not self._is_ending and self._has_moved_on():
            self._since, self._was_waiting = time.monotonic(), False
            if self.stall and not self.failure:
                self.stall = None
                last_word.take_back()
        if not self.failure:  # After one, the store will go soon, and torch would print a C++ stack for that.
            self._read()
        if self.failure:
            self._keep_failure(self.failure)
        elif self._is_closing:
            return
        elif self._own:
            if self._post(failure=self._own):
                self.failed_at, self.failure = time.monotonic(), self._own
        elif self.stall:
            self._keep_stall(self.stall)
        elif self._should_ask():
            self._ask()

    def _has_moved_on(self) -> bool:
        before, self._begun = self._begun, whereabouts.begun()
        return before != self._begun or (self._was_waiting and not whereabouts.answer().waits)

    def _read(self) -> None:
        if (text := self._store.get("news").decode()) == self._news:
            return
        self._news, news = text, json.loads(text)
        if "failure" in news:
            self.failed_at, self.failure = time.monotonic(), Cause(*news["failure"])
        elif "closing" in news:
            self.stall, self._is_closing, self._is_stopped = news["closing"], True, True
        elif "stall" in news:
            self.stall = news["stall"]
        else:
            self._asked = time.monotonic()
            self._answer(news["id"], self._last_answer or whereabouts.answer())

    def _post(self, **news: object) -> str | None:
        """Only if no other rank has posted since this one last read. Returns the id of the news."""
        text = json.dumps({"id": (name := uuid.uuid4().hex), **news})
        if self._store.compare_set("news", self._news, text).decode() != text:
            self.wake()
            return None
        self._news = text
        return name

    def _should_ask(self) -> bool:
        if time.monotonic() - self._asked < (_LOOKS_TO_ANSWER + 2) * self.pause:  # Another rank is collecting answers.
            return False
        margin = max(self.timeout / 10, min(self.timeout / 2, 10 * _SECONDS))
        is_late = time.monotonic() - self._since > self.timeout - margin
        return self._is_ending or (is_late and whereabouts.answer().waits)

    def _ask(self) -> None:
        if (question := self._post()) is None:
            return
        self._answer(question, self._last_answer or whereabouts.answer())
        known = list(range(self.size))
        if not self._store.check([f"host/{rank}" for rank in known]):  # Reading a missing key would wait for it.
            known = [rank for rank in known if self._store.check([f"host/{rank}"])]
        hosts = dict(zip(known, self._get("host", known), strict=True))
        deadline = time.monotonic() + _LOOKS_TO_ANSWER * self.pause
        answers: dict[int, Answer | None] = dict.fromkeys(range(self.size))
        while (silent := [rank for rank in known if answers[rank] is None]) and time.monotonic() < deadline:
            time.sleep(self.pause / 4)
            for rank, reply in zip(silent, map(json.loads, self._get("answer", silent)), strict=True):
                if reply and reply[0] in (question, None):
                    answers[rank] = Answer(*reply[1:])
        if self._post(stall=(stall := whereabouts.diagnosis(answers, hosts))):
            if not self._is_ending:
                waited = f"Rank {self._rank} has waited for {time.monotonic() - self._since:.0f} s"
                last_word.show(f"hf_parallel: {waited}, and the timeout is {self.timeout:g} s.\n{stall}")
                self._keep_stall(stall)
            self.stall = stall

    def _answer(self, question: str | None, answer: Answer) -> None:
        self._was_waiting = answer.waits
        self._store.set(f"answer/{self._rank}", json.dumps([question, *answer]))

    def _get(self, kind: str, ranks: list[int]) -> list[str]:
        return [value.decode() for value in self._store.multi_get([f"{kind}/{rank}" for rank in ranks])]

    def _keep_stall(self, stall: str) -> None:
        if not self._is_ending:
            last_word.leave(timed_out(f"The ranks had stalled, with a timeout of {self.timeout:g} s.", stall))

    def _keep_failure(self, failure: Cause) -> None:
        """Under NCCL this rank may not notice the loss of the other until the timeout."""
        if not self._is_ending:
            last_word.leave(failure)
            self._looks_since_failure += 1
            if self._looks_since_failure == _LOOKS_TO_BE_ENDED and os.environ.get("LOCAL_RANK", "0") == "0":
                last_word.show(failure)

    def _leave(self) -> None:
        self.stop()
        if not self._is_ending:
            last_word.take_back()
            with suppress(RuntimeError):
                if not (self._thread.is_alive() or self.failure or self._is_closing):
                    self._answer(None, Answer(has_exited=True))
                    self._close_own_store()

    def _close_own_store(self) -> None:
        """Without torchrun it goes with rank 0, and torch prints a C++ stack on each rank that reads it afterwards."""
        store = self._shared
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        if self._rank == 0 and isinstance(store, dist.TCPStore) and os.environ.get(_LAUNCHERS_STORE) != "True":
            stall = whereabouts.diagnosis({0: Answer(has_exited=True)}, {0: socket.gethostname()})
            self._store.set("news", json.dumps({"closing": stall}))
            time.sleep(1.5 * self.pause)
