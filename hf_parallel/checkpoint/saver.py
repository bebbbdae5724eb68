"""One save of a checkpoint, from an empty staging folder to its name: at once, or in the background."""

import atexit
import os
import sys
import threading
import traceback
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch.distributed as dist

from hf_parallel.checkpoint import atomic, manifest
from hf_parallel.checkpoint.host_buffers import HostBuffers
from hf_parallel.checkpoint.shared_disk import ranks_sharing
from hf_parallel.checkpoint.writes import LaterWrites, Step, Writes
from hf_parallel.distributed.mesh import Axis, Mesh
from hf_parallel.distributed.store_axis import StoreAxis
from hf_parallel.utils.patching import temporarily
from hf_parallel.utils.profiling import phase


class Saver:
    """A run's checkpoints, one at a time."""

    def __init__(self) -> None:
        self.writes: Writes | None = None  # of the checkpoint that the main thread is saving
        self._buffers: HostBuffers | None = None
        self._background: _Background | None = None

    @contextmanager
    def saving(
        self,
        folder: Path,
        mesh: Mesh,
        facts: Mapping[str, object],
        *,
        background_timeout: timedelta | None = None,
        tidy_up: Callable[[], None] = lambda: None,
        then: Callable[[], None] = lambda: None,
    ) -> Iterator[Path]:
        """All ranks write into the folder that this yields, by way of `writes`. It then becomes `folder` in one step.

        With a `background_timeout`, that is after this has returned. The first rank calls `tidy_up` right afterwards,
        and the main thread of every rank calls `then` once it knows.
        """
        self.wait()
        world, staged = mesh.world, folder.parent / atomic.STAGING / folder.name
        world.on_first_rank(_make_staging, staged)
        later = LaterWrites(self._reused_buffers(mesh)) if background_timeout else None
        writes = later or Writes(world)
        with phase("checkpoint"), _discarded_on_error(staged.parent, world), temporarily(self, "writes", writes):
            yield staged
            writes.commit(partial(_commit, staged, folder, facts, tidy_up))
        if later and background_timeout:
            self._background = _Background(folder, later.ready_steps(), world, background_timeout, then)
        else:
            then()

    def reserve(self, size: int, mesh: Mesh) -> None:
        """Then a host without room for the copy shows at the start, and the first save is as quick as any."""
        self._reused_buffers(mesh).reserve(size)

    @property
    def is_writing(self) -> bool:
        return self._background is not None

    def poll(self) -> None:
        """All ranks call this between steps, so that a failure in the background stops them together."""
        if self._background and all(self._background.world.all_gather_object(not self._background.is_alive())):
            self.wait()

    def wait(self) -> None:
        """Until the last checkpoint is in place, or raise why it is not. All ranks call this."""
        if background := self._background:
            background.finish()
            self._background = None
            if background.failure:
                raise background.failure
            background.then()

    def wait_alone(self) -> None:
        """Like `wait`, for a rank that may be the only one to ask. The others still expect it at the next `poll`."""
        if background := self._background:
            background.finish()
            if background.failure:
                raise background.failure

    def close(self) -> None:
        self.wait()
        self._buffers = None

    def close_after(self, error: BaseException) -> None:
        """Training has failed. The checkpoint is still wanted, but a rank that has died will not write its part."""
        if (background := self._background) and background.failure is not error:
            background.finish(may_have_died=True)
            if background.failure:
                error.add_note(f"{background.folder} was not saved: {background.failure}")
        self._background = self._buffers = None

    def _reused_buffers(self, mesh: Mesh) -> HostBuffers:
        self._buffers = self._buffers or HostBuffers(mesh.device)
        self._buffers.reuse()
        return self._buffers


class _Background(threading.Thread):
    def __init__(
        self, folder: Path, steps: list[Step], world: Axis, timeout: timedelta, then: Callable[[], None]
    ) -> None:
        super().__init__(name="hf_parallel save", daemon=True)
        self.folder, self.world, self.then, self._steps = folder, world, then, steps
        self.failure: Exception | None = None
        self._ranks = StoreAxis(world.group, name=world.broadcast_object(uuid.uuid4().hex), timeout=timeout)
        self._heart = threading.Thread(target=self._beat, name="hf_parallel save's heartbeat", daemon=True)
        self.start()
        self._heart.start()
        atexit.register(self._finish_before_exit)

    def finish(self, *, may_have_died: bool = False) -> None:
        if may_have_died and self.is_alive():
            with suppress(dist.DistError):
                self._ranks.suspect_a_death()
        with phase("checkpoint_wait"):
            self.join()
        self._heart.join()
        atexit.unregister(self._finish_before_exit)

    def run(self) -> None:
        try:
            with _discarded_on_error(self.folder.parent / atomic.STAGING, self.world):
                for step in self._steps:
                    step(self._ranks)
        except Exception as error:
            with suppress(dist.DistError):
                if not isinstance(error, ValueError | OSError):  # Those reach all ranks as they are.
                    self._ranks.give_up(error)
            error.add_note(f"This happened while {self.folder} was being written in the background.")
            self.failure = error

    def _beat(self) -> None:
        with suppress(dist.DistError):
            while self.is_alive():
                self._ranks.beat()
                self.join(1)

    def _finish_before_exit(self) -> None:
        """For a loop that never waited. Python would ignore an exception here, and exit with 0."""
        self.finish(may_have_died=hasattr(sys, "last_value"))
        if self.failure:
            traceback.print_exception(self.failure)
            os._exit(1)


def _make_staging(staged: Path) -> None:
    atomic.make_empty(staged.parent)
    staged.mkdir()


def _commit(staged: Path, folder: Path, facts: Mapping[str, object], tidy_up: Callable[[], None], world: Axis) -> None:
    manifest.write(staged, facts, world, readers=ranks_sharing(staged, world))
    with world.failing_together():
        if world.rank == 0:
            atomic.move_folder(staged, folder)
            atomic.discard(staged.parent)
            tidy_up()


@contextmanager
def _discarded_on_error(staging: Path, world: Axis) -> Iterator[None]:
    try:
        yield
    except BaseException:
        if world.rank == 0:
            atomic.discard(staging)
        raise
