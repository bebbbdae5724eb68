"""Adding up stretches of a device's time, without waiting for the device."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class Stopwatch:
    """A GPU runs behind its host, so it is timed by events, which are read once it has passed them."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._seconds = device, 0.0
        self._started: float | torch.Event = 0.0
        self._unread: deque[tuple[torch.Event, torch.Event]] = deque()

    def start(self) -> None:
        self._started = time.perf_counter() if self._device.type == "cpu" else self._event()

    def stop(self) -> None:
        if isinstance(self._started, float):
            self._seconds += time.perf_counter() - self._started
        else:
            self._unread.append((self._started, self._event()))

    @contextmanager
    def running(self) -> Iterator[None]:
        self.start()
        yield
        self.stop()

    @contextmanager
    def on_host(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._seconds += time.perf_counter() - start

    def catch_up(self) -> None:
        while self._unread and self._unread[0][1].query():
            start, stop = self._unread.popleft()
            self._seconds += start.elapsed_time(stop) / 1000

    def take_seconds(self) -> float:
        """Of the stretches that have ended since the last call."""
        self.catch_up()
        seconds, self._seconds = self._seconds, 0.0
        return seconds

    def _event(self) -> torch.Event:
        event = torch.Event(self._device, enable_timing=True)
        event.record()
        return event
