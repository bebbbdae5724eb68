"""What a rank says when it ends with an error: one message for a refusal, and one traceback for a bug.

Only what nobody has caught comes here, so exceptions keep their types. Torch is not imported before it is needed.
"""

import argparse
import dis
import io
import os
import re
import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stderr
from functools import cache
from types import TracebackType
from typing import Any, NoReturn

from hf_parallel.distributed import last_word
from hf_parallel.distributed.last_word import Cause
from hf_parallel.utils.frames import in_script, module_of, place_of, stack_of

VARIABLE = "HF_PARALLEL_TRACEBACK"
_HINT = f"{VARIABLE}=1 shows the traceback."
_REFUSALS = (ValueError, TypeError, OSError, RuntimeError, IndexError)
# Where other libraries check flags, and look for the checkpoint that one names.
_CHECKS_OF_FLAGS = re.compile(
    r"transformers\.(hf_argparser:.*|training_args\w*:.*|utils\.generic:_missing_|trainer:(train|_load_from_checkpoint))"
    r"|trl\.(scripts\.(.hf_argparser|utils):.*|.*_config:__post_init__)"
)
# Of gloo, and then of NCCL. Their other errors have causes of their own, which must be shown.
_LOST_PEER = re.compile(
    r"Timed out waiting \d+ms|timeout caused pair closure|gloo/transport.*(Connection (closed|reset)|Broken pipe)"
    r"|remote process exit|collective operation timeout|communicator was aborted|store->get.*[Tt]imeout"
)
# Of the store. A port that is taken, or an unknown host, has the same types.
_LOST_STORE = re.compile(r"(?i)(wait|socket) timeout|timed out after|failed to (recv|send)|reset by peer|broken pipe")


def install() -> None:
    _hook_exceptions()
    if last_word.is_one_of_several():
        _hook_parsers()


def exit_with(message: str, code: int = 1) -> NoReturn:
    """Like `sys.exit(message)`, but once for all ranks."""
    show_traceback_if_wanted()
    if not (last_word.is_one_of_several() or last_word.has_report()):
        sys.exit(message)
    _end(Cause(f"From {last_word.this_rank()}.", message.strip()))
    sys.exit(code)


def show_traceback_if_wanted() -> None:
    """That of the exception which is being handled."""
    if _wants_tracebacks() and sys.exception():
        last_word.show(traceback.format_exc())


def is_out_of_memory(error: BaseException) -> bool:
    is_of_torch = isinstance(error, RuntimeError) and re.search("out of memory|can't allocate memory", str(error))
    return bool(is_of_torch) or isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"


def cause_of(error: BaseException) -> Cause:
    """With the exception's type and notes."""
    origin = f"On {last_word.this_rank()}, at {place_of(stack_of(error))}."
    return Cause(origin, "".join(traceback.format_exception_only(error)).strip())


@cache
def _hook_exceptions() -> None:
    earlier = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> Any:
        if not isinstance(error, Exception) or sys.flags.inspect or hasattr(sys, "ps1"):
            return earlier(kind, error, frames)
        _report(error, lambda: earlier(kind, error, frames))

    sys.excepthook = hook


@cache
def _hook_parsers() -> None:
    """Each rank would print the usage, which is hundreds of lines for `TrainingArguments`."""
    stock_error, stock_exit = argparse.ArgumentParser.error, argparse.ArgumentParser.exit

    def error(parser: argparse.ArgumentParser, message: str) -> None:
        if not last_word.is_one_of_several():
            stock_error(parser, message)
        parser.exit(2, f"{parser.prog}: error: {message}{' (see --help)' * parser.add_help}\n")

    def exit(parser: argparse.ArgumentParser, status: int = 0, message: str | None = None) -> None:
        if status and message and last_word.is_one_of_several():
            show_traceback_if_wanted()
            last_word.say_unless_caught(Cause(f"From {last_word.this_rank()}.", message.strip()))
            message = None
        stock_exit(parser, status, message)

    argparse.ArgumentParser.error, argparse.ArgumentParser.exit = error, exit  # type: ignore[method-assign, assignment]


def _report(error: Exception, print_traceback: Callable[[], object]) -> None:
    cause = _of_lost_peer(error) or _of_refusal(error)
    if cause is None and not last_word.is_one_of_several():
        print_traceback()
        return
    with redirect_stderr(io.StringIO()) as printed:  # The earlier hook may also tell a tracker, such as W&B.
        print_traceback()
    if _wants_tracebacks():
        last_word.show(printed.getvalue())
    elif cause is None:
        lines = [(frame.f_code.co_filename, line) for frame, line in stack_of(error)]
        last_word.show_once(printed.getvalue(), likeness=f"{lines} {last_word.gist(cause_of(error).message)}")
    if cause:
        _end(cause)
        return
    origin, message = cause_of(error)
    cause = Cause(f"{origin} The traceback is in that node's output.", message)
    if last_word.has_report():
        last_word.say(cause)
    _announce(cause)


def _of_refusal(error: Exception) -> Cause | None:
    if is_out_of_memory(error) and getattr(error, "__notes__", None):
        origin, message = cause_of(error)
        return Cause(f"{origin} {_HINT}", message)
    if not _is_refusal(error):
        return None
    rank = f" on {last_word.this_rank()}," * last_word.is_one_of_several()
    origin = f"{type(error).__name__}{rank} at {in_script(stack_of(error))}. {_HINT}"
    return Cause(origin, "\n".join([f"hf_parallel: {error}", *getattr(error, "__notes__", ())]))


def _is_refusal(error: Exception) -> bool:
    """It comes from a `raise` of ours. What merely happens in our code, such as a failed unpacking, is a bug."""
    frames = error.__traceback__
    while frames and frames.tb_next:
        frames = frames.tb_next
    if frames is None or not isinstance(error, _REFUSALS) or not str(error):
        return False
    code, module = frames.tb_frame.f_code, module_of(frames.tb_frame)
    if dis.opname[code.co_code[frames.tb_lasti]] != "RAISE_VARARGS":
        return False
    is_of_flag = isinstance(error, ValueError) and _CHECKS_OF_FLAGS.fullmatch(f"{module}:{code.co_name}")
    return module.startswith("hf_parallel.") or bool(is_of_flag)


def _of_lost_peer(error: Exception) -> Cause | None:
    if not (last_word.is_one_of_several() and isinstance(error, RuntimeError) and "torch" in sys.modules):
        return None
    from torch.distributed import DistNetworkError, DistStoreError

    from hf_parallel.distributed import watch

    if not (_LOST_STORE if isinstance(error, DistNetworkError | DistStoreError) else _LOST_PEER).search(str(error)):
        return None
    found = watch.cause_of_silence(place_of(stack_of(error)))
    if not isinstance(found, str):
        return found
    text = re.sub(r"(?s)^\[.*?\] |\nException raised from .*", "", str(error)).rstrip(". \n")  # without C++ frames
    origin = [f"{type(error).__name__} on {last_word.this_rank()}: {text}. {_HINT}", *getattr(error, "__notes__", ())]
    return watch.timed_out("\n".join(origin), found)


def _end(cause: Cause) -> None:
    """Without a report a rank may wait for its turn to print, and the others must not be kept in the dark so long."""
    if last_word.has_report():
        last_word.say(cause)
        _announce(cause)
    else:
        _announce(cause)
        last_word.say(cause)


def _announce(cause: Cause) -> None:
    if watch := sys.modules.get("hf_parallel.distributed.watch"):
        watch.announce(cause)


def _wants_tracebacks() -> bool:
    return os.environ.get(VARIABLE, "").lower() not in ("", "0", "false", "no", "off")
