"""Telling the checkpoints that this very call of `train` wrote before the launcher restarted it."""

import logging
import os
import sys
import traceback
from collections import Counter
from pathlib import Path
from typing import Any

import xxhash
from transformers.trainer_utils import has_length

from hf_parallel.distributed.attempts import max_restarts
from hf_parallel.distributed.mesh import Axis

logger = logging.getLogger("hf_parallel")
# Not all arguments, as a run's name may hold the time.
_SCHEDULE = ("max_steps", "num_train_epochs", "learning_rate", "train_batch_size", "gradient_accumulation_steps")
_calls: Counter[str] = Counter()
_folders: set[Path] = set()


def names_of_this_run(trainer: Any, world: Axis) -> list[str]:
    """One for each launcher that has `--max_restarts`. All ranks call this, once in each `train`.

    A launcher makes a folder with a random name for its workers' errors, and keeps it when it restarts them.
    """
    errors, name = os.environ.get("TORCHELASTIC_ERROR_FILE"), None
    if errors and max_restarts():
        folder = Path(trainer.args.output_dir).resolve()
        if folder in _folders and world.rank == 0:
            logger.warning(
                "An earlier `train` has used %s too. Give each its own output_dir, or a restarted job may find the "
                "checkpoints of one replaced by the other's, or take them for its own.",
                folder,
            )
        _folders.add(folder)
        call = ascii((Path(errors).parents[2], sys.argv, folder, _describe_call(trainer)))
        _calls[call] += 1
        name = xxhash.xxh3_64_hexdigest(f"{call} {_calls[call]}".encode())
    return sorted({*filter(None, world.all_gather_object(name))})


def _describe_call(trainer: Any) -> list[object]:
    """Counting calls is not enough, as a restarted script may skip the stages that it has finished."""
    callers = [frame.f_code.co_qualname for frame, _ in traceback.walk_stack(None)]  # Lines move with each edit.
    rows = len(trainer.train_dataset) if has_length(trainer.train_dataset) else None
    return [callers, type(trainer).__name__, rows, *(getattr(trainer.args, name) for name in _SCHEDULE)]
