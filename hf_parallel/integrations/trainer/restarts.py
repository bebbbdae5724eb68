"""Telling the checkpoints that this very call of `train` wrote before the launcher restarted it."""

import os
import sys
from itertools import count
from pathlib import Path

import xxhash

from hf_parallel.distributed.mesh import Axis

_calls = count()


def names_of_this_run(world: Axis) -> list[str]:
    """One for each launcher that has `--max_restarts`. All ranks call this, once in each `train`.

    A launcher makes a folder with a random name for its workers' errors, and keeps it when it restarts them.
    """
    call, errors = next(_calls), os.environ.get("TORCHELASTIC_ERROR_FILE")
    name = None
    if errors and int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)):
        launcher = Path(errors).parent.parent.parent
        name = xxhash.xxh3_64_hexdigest(ascii((launcher, sys.argv, call)).encode())
    return sorted({*filter(None, world.all_gather_object(name))})
