"""Getting one message to the end of a node's output.

`torchrun` and `accelerate launch` print a report after their ranks have ended. It ends with the error file that has the
earliest time. So the first rank of a node that knows the cause writes it there, and no rank prints it.
"""

import hashlib
import json
import os
import socket
import sys
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil

_ERROR_FILE = "TORCHELASTIC_ERROR_FILE"
_FIRST = "hf_parallel_cause"  # a link to the error file of the rank that has the word
_SECONDS_TO_WRITE, _SECONDS_TO_BE_ENDED, _SECONDS_TO_EXIT = 2, 5, 20


class Cause(NamedTuple):
    origin: str  # It differs between ranks that fail alike.
    message: str

    def __str__(self) -> str:
        return f"{self.origin}\n{self.message}".strip()


def this_rank() -> str:
    return f"rank {os.environ.get('RANK', 0)} on {socket.gethostname()}"


def is_one_of_several() -> bool:
    return os.environ.get("WORLD_SIZE", "1") not in ("", "1")


def has_report() -> bool:
    return _error_file() is not None


def say(cause: Cause) -> None:
    """Of a rank that is about to exit with an error."""
    file = _error_file()
    if file is None:
        _print_if_first(cause)
    elif _is_first(file):
        _write(file, cause, is_root=True)
        if int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)) < int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)):
            show(cause)  # The launcher will start again, with no report.
        else:
            timer = threading.Timer(_SECONDS_TO_EXIT, show, [cause])  # The script's threads may keep it from exiting.
            timer.daemon = True
            timer.start()
    else:
        is_said = _wait_for(first := _shared(file, _FIRST)) and _message_in(first) == cause.message
        _write(file, Cause("", "See the root cause.") if is_said else cause, is_root=False)


def leave(cause: Cause) -> None:
    """For the case that this process is ended with no chance to speak, as by NCCL's watchdog or the launcher."""
    if (file := _error_file()) and _is_first(file):
        _write(file, cause, is_root=True)


def take_back() -> None:
    """What `leave` has left. The report would not show the file of a rank that succeeds."""
    if file := _error_file():
        with suppress(OSError):
            if (first := _shared(file, _FIRST)).readlink() == file:
                file.unlink(missing_ok=True)
                first.unlink()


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


def _is_first(file: Path) -> bool:
    try:
        _shared(file, _FIRST).symlink_to(file)
    except FileExistsError:
        with suppress(OSError):
            return _shared(file, _FIRST).readlink() == file
    except OSError:  # Without links, each rank speaks.
        pass
    else:
        return True
    return not _shared(file, _FIRST).is_symlink()


def _write(file: Path, cause: Cause, *, is_root: bool) -> None:
    """The launcher compares whole seconds, and fails on a file that is half written."""
    text = f"{cause.origin}\n\n{cause.message}" if is_root else str(cause)
    details = {"py_callstack": text, "timestamp": str(int(time.time()) - is_root)}
    try:
        draft = file.with_suffix(f".{threading.get_ident()}")
        draft.write_text(json.dumps({"message": {"message": cause.message, "extraInfo": details}}))
        draft.replace(file)
    except OSError:
        show(cause)


def _message_in(file: Path) -> str | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return json.loads(file.read_bytes())["message"]["message"]
    return None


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
