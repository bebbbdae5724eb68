"""Running jobs on ranks that may crash or hang.

The command's own process touches no device and joins no process group, so it outlives whatever a rank does. It starts
the ranks as its children, and starts them anew after a failure. Under a launcher each launched process supervises one
rank, and the supervisors tell each other through the launcher's store what they saw.
"""

import faulthandler
import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from hf_parallel.check.placement import Placement
from hf_parallel.check.results import Status
from hf_parallel.distributed.attempts import restart_count

PATIENCE = timedelta(days=1)  # of a process group or a store. It is the supervisor that ends a wait.
_POLL_SECONDS = 0.2
_LOG_CHARACTERS = 20_000  # enough for the 100 frames that a dump of a stack has


class RankFailure(Exception):
    def __init__(self, status: Status, text: str, log: str) -> None:
        super().__init__(status, text, log)
        self.status, self.text, self.log = status, text, log


class Supervisors:
    """This process and, under a launcher, its peers. All make the same calls in the same order."""

    def __init__(self, placement: Placement) -> None:
        self.rank, self._size, self._round = 0, 1, 0
        store: dist.Store = dist.HashStore()
        if placement.launched_as is not None:
            store, self.rank, self._size = next(dist.rendezvous("env://", timeout=timedelta(minutes=5)))
            store.set_timeout(PATIENCE)
        self._prefix = f"check/{restart_count()}"
        self._store = dist.PrefixStore(self._prefix, store)

    @property
    def unused_prefix(self) -> str:
        return f"{self._prefix}/ranks/{self._round}"

    def share(self, value: Any) -> list[Any]:
        """Ends a round."""
        self._store.set(f"{self._round}/{self.rank}", pickle.dumps(value).hex())
        values = [self._read(f"{self._round}/{rank}") for rank in range(self._size)]
        self._round += 1
        return values

    def announce(self, failure: RankFailure) -> None:
        """The first of a round counts, as the others may only follow from it."""
        self._store.compare_set(f"{self._round}/failure", "", pickle.dumps(failure).hex())

    def announced(self) -> RankFailure | None:
        return self._read(key) if self._store.check([key := f"{self._round}/failure"]) else None

    def leave(self) -> None:
        """A launcher ends all processes when one exits with an error, and the store may live in the first."""
        self.share(None)
        self._store.set(f"left/{self.rank}", "")
        if self.rank == 0:
            self._store.wait([f"left/{rank}" for rank in range(self._size)])

    def _read(self, key: str) -> Any:
        return pickle.loads(bytes.fromhex(self._store.get(key).decode()))


class Ranks:
    """Those of `placement`, or if `alone` one process that belongs to no group. They start with their first job."""

    def __init__(self, placement: Placement, supervisors: Supervisors, folder: Path, *, alone: bool = False) -> None:
        self._placement, self._supervisors, self._folder, self._alone = placement, supervisors, folder, alone
        self._mine = [rank for rank in placement.my_ranks if rank == 0 or not alone]
        self._children: dict[int, tuple[Any, Connection]] = {}
        self._are_started = False

    def run(self, job: Callable[[], Any], seconds: float) -> list[Any]:
        """What `job` returns on each rank. If any raises, dies or takes longer, all are ended."""
        deadline = time.monotonic() + seconds
        if not self._are_started:
            self._start()
            join = partial(_join, self._placement, self._folder, self._supervisors.unused_prefix)
            self._call(int if self._alone else join, deadline)
        return self._call(job, deadline)

    def stop(self) -> None:
        for process, _ in self._children.values():
            process.kill()
        for process, pipe in self._children.values():
            process.join(10)  # One that is stuck in a GPU's driver may never go.
            pipe.close()
        self._children, self._are_started = {}, False

    def _start(self) -> None:
        # A fork spares each rank the imports. CUDA does not survive one, nor do other systems' libraries.
        context: Any = multiprocessing.get_context(
            "fork" if sys.platform == "linux" and not self._placement.gpus else "spawn"
        )
        for rank in self._mine:
            ours, theirs = context.Pipe()
            self._log(rank).write_text("")
            arguments = theirs, self._log(rank), self._environment(rank)
            (process := context.Process(target=_serve, args=arguments)).start()
            theirs.close()
            self._children[rank] = process, ours
        self._are_started = True

    def _environment(self, rank: int) -> dict[str, str]:
        """A launcher's choice of precision, compiler or layout must not reach the cases."""
        placement = self._placement
        dropped = ("ACCELERATE_", "HF_PARALLEL_CONFIG", "TORCH_ALLOW_TF32", "RANK", "LOCAL_RANK", "WORLD_SIZE")
        variables = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
        variables["OMP_NUM_THREADS"] = "1"
        if self._alone:
            return variables
        if placement.launched_as is None:
            loopback = "lo" if sys.platform == "linux" else "lo0"
            variables = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback} | variables
        place = rank if placement.launched_as is None else int(os.environ.get("LOCAL_RANK", rank % placement.per_node))
        # Accelerate's barrier takes the local rank for the number of a GPU, so ranks that share one share that too.
        place = place % placement.gpus if placement.gpus else place
        ours = {"RANK": rank, "LOCAL_RANK": place, "WORLD_SIZE": placement.size, "LOCAL_WORLD_SIZE": placement.per_node}
        return variables | {name: str(value) for name, value in ours.items()}

    def _call(self, job: Callable[[], Any], deadline: float) -> list[Any]:
        answers = {}
        try:
            answers = self._answers(job, deadline)
        except RankFailure as failure:
            self._supervisors.announce(failure)
        everyone = self._supervisors.share((self._supervisors.announced(), answers))
        if first := next((failure for failure, _ in everyone if failure), None):
            self.stop()
            raise first
        return [answer for _, theirs in everyone for _, answer in sorted(theirs.items())]

    def _answers(self, job: Callable[[], Any], deadline: float) -> dict[int, Any]:
        for rank, (_, pipe) in self._children.items():
            self._log(rank).write_text("")
            try:
                pipe.send((job, deadline - time.monotonic()))
            except OSError:
                raise self._crash(rank) from None
        answers: dict[int, Any] = {}
        while waiting := {pipe: rank for rank, (_, pipe) in self._children.items() if rank not in answers}:
            if earlier := self._supervisors.announced():
                raise earlier
            if time.monotonic() > deadline:
                ranks = f"rank{'s' * (len(waiting) > 1)} {', '.join(map(str, waiting.values()))}"
                raise RankFailure("hung", f"No answer from {ranks}", "\n".join(map(self._tail, waiting.values())))
            ready = wait(list(waiting), _POLL_SECONDS)
            for pipe, rank in waiting.items():
                try:
                    if pipe in ready:
                        answers[rank] = pipe.recv()
                except (EOFError, OSError):
                    raise self._crash(rank) from None
            for rank, answer in answers.items():  # only now, as a rank's death makes its peers raise
                if isinstance(answer, RankFailure):
                    raise RankFailure("error", f"Rank {rank} raised {answer.text}", answer.log)
        return answers

    def _crash(self, rank: int) -> RankFailure:
        (process := self._children[rank][0]).join(10)
        code = process.exitcode or 0
        cause = f"was ended by a signal: {signal.strsignal(-code)}" if code < 0 else f"exited with code {code}"
        return RankFailure("crashed", f"Rank {rank} {cause}", self._tail(rank))

    def _log(self, rank: int) -> Path:
        return self._folder / f"{'alone' if self._alone else rank}.log"

    def _tail(self, rank: int) -> str:
        return f"Rank {rank}:\n{self._log(rank).read_text(errors='replace')[-_LOG_CHARACTERS:]}"


def _serve(pipe: Connection, log: Path, environment: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(environment)
    sys.stdout = sys.stderr = output = log.open("a", buffering=1)
    for descriptor in (1, 2):
        os.dup2(output.fileno(), descriptor)
    faulthandler.enable(output)
    threading.Thread(target=_end_with_supervisor, daemon=True).start()
    torch.set_num_threads(1)
    gc.freeze()  # Every Trainer collects garbage, and would visit all that is imported.
    while True:
        job, seconds = pipe.recv()
        faulthandler.dump_traceback_later(max(seconds - 1, seconds / 2, 0.1), file=output)
        try:
            answer = job()
        except Exception as error:
            summary = " ".join([*getattr(error, "__notes__", ()), str(error).strip().partition("\n")[0]])
            answer = RankFailure("error", f"{type(error).__name__}: {summary}", traceback.format_exc())
        faulthandler.cancel_dump_traceback_later()
        pipe.send(answer)


def _end_with_supervisor() -> None:
    """A rank that waits in a collective would otherwise hold its GPU for good."""
    if supervisor := multiprocessing.parent_process():
        supervisor.join()
        os._exit(1)


def _join(placement: Placement, folder: Path, prefix: str) -> None:
    if placement.gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    store: dist.Store
    if placement.launched_as is None:
        store = dist.FileStore(str(folder / prefix.replace("/", "-")), placement.size)
    else:
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=PATIENCE)
    dist.init_process_group(
        placement.backend,
        store=dist.PrefixStore(prefix, store),
        rank=int(os.environ["RANK"]),
        world_size=placement.size,
        timeout=PATIENCE,
    )
