"""Getting one message to the end of a node's output.

`torchrun` and `accelerate launch` print a report after their ranks have ended. It ends with the error file that has the
earliest time. So the first rank of a node that knows the cause writes it there, and no rank prints it.
"""

import hashlib
import json
import os
import re
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil

from hf_parallel.distributed.attempts import max_restarts, restart_count

_ERROR_FILE = "TORCHELASTIC_ERROR_FILE"
_SAID, _LEFT = "hf_parallel_said", "hf_parallel_left"  # links to the error file of the first rank that has done so
_SECONDS_TO_WRITE, _SECONDS_TO_BE_ENDED, _SECONDS_TO_EXIT = 2, 5, 20
_lock, _has_spoken = threading.Lock(), threading.Event()


class Cause(NamedTuple):
    origin: str  # It differs between ranks that fail alike.
    message: str

    def __str__(self) -> str:
        return f"{self.origin}\n{self.message}".strip()


def this_rank() -> str:
    return f"rank {os.environ.get('RANK', 0)} on {socket.gethostname()}"


def is_one_of_several() -> bool:
    return os.environ.get("WORLD_SIZE", "1") not in ("", "1")


def gist(message: str) -> str:
    """What the messages of ranks that fail alike have in common. They may name a device, or its free memory."""
    return re.sub(r"\d[\d.,]*( ?([KMG]iB|bytes))?", "", message.partition("\n")[0])


def has_report() -> bool:
    return _error_file() is not None


def say(cause: Cause) -> None:
    """Of a rank that is about to exit with an error."""
    if (file := _error_file()) is None:
        _print_if_first(cause)
        return
    with _lock:
        _has_spoken.set()
        if not _claim(file, _SAID):
            is_said = _wait_for(_shared(file, f"{_SAID}.written")) and _is_in(_shared(file, _SAID), cause)
            _write(file, Cause("", "See the root cause.") if is_said else cause, is_root=False)
            return
        _write(file, cause, is_root=True)
        with suppress(OSError):
            if (left := _shared(file, _LEFT).readlink()) != file and _is_in(left, cause):
                left.unlink()
        with suppress(OSError):
            _shared(file, f"{_SAID}.written").touch()
    if restart_count() < max_restarts():
        show(cause)  # The launcher will start again, with no report.
    else:
        _later(_SECONDS_TO_EXIT, show, cause)  # The script's threads may keep it from exiting.


def say_unless_caught(cause: Cause) -> None:
    """Of an exit that the script may catch. If the rank lives on, this is not why the job will end."""
    say(cause)
    if file := _error_file():
        with suppress(OSError):
            _later(_SECONDS_TO_BE_ENDED, _unsay, file, file.read_bytes())


def leave(cause: Cause) -> None:
    """For the case that this process is ended with no chance to speak, as by NCCL's watchdog or the launcher."""
    with _lock:
        file = _error_file()
        if file and not _shared(file, _SAID).is_symlink() and _claim(file, _LEFT) and not _is_in(file, cause):
            _write(file, cause, is_root=True)


def take_back() -> None:
    """What `leave` has left. Another rank may then leave it, as the report omits the file of one that succeeds."""
    with _lock, suppress(OSError):
        if (file := _error_file()) and not _has_spoken.is_set() and _shared(file, _LEFT).readlink() == file:
            file.unlink(missing_ok=True)
            _shared(file, _LEFT).unlink()


def show(text: object) -> None:
    sys.stderr.write(f"{str(text).rstrip()}\n")  # in one piece, between those of other ranks
    sys.stderr.flush()


def show_once(text: str, likeness: str) -> None:
    """Only the first of a node's ranks that come with this `likeness` shows its text."""
    if (file := _error_file()) is None:
        return show(text)
    mark = _shared(file, f"hf_parallel_{hashlib.sha256(likeness.encode()).hexdigest()[:16]}")
    try:
        mark.mkdir()
    except OSError:
        if not _wait_for(mark / "shown"):  # The launcher would end the other rank as soon as this one exits.
            show(text)
        return
    show(text)
    with suppress(OSError):
        (mark / "shown").touch()


def _unsay(file: Path, said: bytes) -> None:
    with _lock, suppress(OSError):
        if file.read_bytes() == said:
            file.unlink()
            _has_spoken.clear()
            if _shared(file, _SAID).readlink() == file:
                _shared(file, f"{_SAID}.written").unlink()
                _shared(file, _SAID).unlink()


def _later(seconds: float, function: Callable[..., None], *args: object) -> None:
    timer = threading.Timer(seconds, function, args)
    timer.daemon = True
    timer.start()


def _error_file() -> Path | None:
    return _checked(os.environ.get(_ERROR_FILE, ""), os.getpid())


@cache
def _checked(name: str, pid: int) -> Path | None:
    """A rank's child inherits the variable, and so does a rank under a shell script, which may hide its failure."""
    file = Path(name)
    if file.parent.name != os.environ.get("LOCAL_RANK") or not os.access(file.parents[1], os.W_OK):
        return None
    with suppress(psutil.Error):
        if psutil.Process(os.getppid()).environ().get(_ERROR_FILE) == name:
            return None
    return file.absolute()


def _shared(file: Path, name: str) -> Path:
    """The launcher makes a folder for each attempt, with one for each rank in it."""
    return file.parents[1] / name


def _claim(file: Path, name: str) -> bool:
    """Whether this rank is the first to ask. On a file system without links, each is."""
    with suppress(OSError):
        _shared(file, name).symlink_to(file)
    with suppress(OSError):
        return _shared(file, name).readlink() == file
    return True


def _write(file: Path, cause: Cause, *, is_root: bool) -> None:
    """The launcher compares whole seconds, and fails on a file that is half written."""
    text = f"{cause.origin}\n\n{cause.message}" if is_root else str(cause)
    details = {"py_callstack": text, "timestamp": str(int(time.time()) - is_root)}
    try:
        draft = file.with_suffix(".draft")
        draft.write_text(json.dumps({"message": {"message": cause.message, "extraInfo": details}}))
        draft.replace(file)
    except OSError:
        show(cause)


def _is_in(file: Path, cause: Cause) -> bool:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return gist(json.loads(file.read_bytes())["message"]["message"]) == gist(cause.message)
    return False


def _wait_for(path: Path) -> bool:
    deadline = time.monotonic() + _SECONDS_TO_WRITE
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    return path.exists()


def _print_if_first(cause: Cause) -> None:
    """Most launchers end all ranks when one exits. If the first has not done so by then, it had nothing to say."""
    if is_one_of_several() and os.environ.get("LOCAL_RANK", "0") != "0":
        time.sleep(_SECONDS_TO_BE_ENDED)
    show(cause)
