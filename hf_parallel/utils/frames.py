"""Saying in one line where a stack is."""

import sysconfig
import traceback
from pathlib import Path
from types import FrameType

Stack = list[tuple[FrameType, int]]  # frames with their lines, outermost first

_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    f"{Path(__file__).parents[1]}/",
    "<",  # frozen or generated
)


def stack_of(error: BaseException) -> Stack:
    return list(traceback.walk_tb(error.__traceback__))


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def in_script(stack: Stack) -> str:
    """The innermost line that is the user's own, or else the innermost of all."""
    own = [(frame, line) for frame, line in stack if not _is_library(frame)]
    return _line(*(own or stack)[-1]) if stack else "an unknown line"


def place_of(stack: Stack) -> str:
    """That line, and where it has led. Torch's own frames would be the same for most places."""
    beyond = [(frame, line) for frame, line in stack if module_of(frame).partition(".")[0] != "torch"]
    lines = [in_script(stack), *(_line(*innermost) for innermost in beyond[-1:])]
    return " > ".join(dict.fromkeys(lines))


def _is_library(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return file.startswith(_LIBRARIES) or "site-packages" in file


def _line(frame: FrameType, line: int) -> str:
    return f"{Path(frame.f_code.co_filename).name}:{line} in {frame.f_code.co_name}"
