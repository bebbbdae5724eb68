"""Putting something off until code might notice that it has not been done."""

import sys
from collections.abc import Callable, Container
from types import FrameType
from typing import Any

_HARMLESS_MODULES = ("builtins", "math", "time")


def before_any_call(body: Callable[[], Any], action: Callable[[], None], but_for: Container[str]) -> Any:
    """Run `body`, and `action` before it first calls anything that could reach the disk or another thread, if it does.

    That is any function but Python's built-in ones, and those whose names are in `but_for`.
    """

    def watch(frame: FrameType, event: str, function: Any) -> None:
        calls_python = event == "call" and frame.f_code.co_name not in but_for
        calls_c = event == "c_call" and function is not sys.setprofile and _module_of(function) not in _HARMLESS_MODULES
        if calls_python or calls_c:
            sys.setprofile(None)
            action()

    if sys.getprofile() is not None:  # A profiler has the hook.
        action()
        return body()
    sys.setprofile(watch)
    try:
        return body()
    finally:
        sys.setprofile(None)


def _module_of(function: Any) -> str:
    return function.__module__ or type(function.__self__).__module__
