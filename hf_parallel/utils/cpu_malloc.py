"""Keeping the memory that a CPU rank frees, as torch's allocator does on a GPU."""

import ctypes
import os
import platform
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_FROM_THE_HEAP = 2**25  # the most that glibc allows


@cache
def keep_freed_memory() -> None:
    """glibc would return it after each pass, and fault every page in again. Its own variables have the last word."""
    is_tuned = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_FROM_THE_HEAP)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
