"""Finding the newest of a run's checkpoints that is whole."""

import json
import logging
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from hf_parallel.checkpoint import manifest
from hf_parallel.checkpoint.manifest import DamagedCheckpoint
from hf_parallel.distributed.mesh import Axis

logger = logging.getLogger("hf_parallel")
_NAME = re.compile(rf"{PREFIX_CHECKPOINT_DIR}-(\d+)")


def checkpoints_in(run: Path) -> list[Path]:
    """The newest first."""
    steps = {path: int(step[1]) for path in run.glob("*/") if (step := _NAME.fullmatch(path.name))}
    return sorted(steps, key=steps.__getitem__, reverse=True)


def written_by(run_names: Collection[str], checkpoints: list[Path]) -> list[Path]:
    """Those of that run from which it can go on exactly, which takes the optimizer's state."""
    own = []
    for folder in checkpoints:
        with suppress(OSError, ValueError, AttributeError):
            if {*_facts(folder).get("run", ())} & {*run_names} and (folder / manifest.STATE).exists():
                own.append(folder)
    return own


def is_last_of(run_names: Collection[str], folder: Path) -> bool:
    """Whether that run had come to its end when it saved this."""
    return bool(written_by(run_names, [folder]) and _facts(folder).get("is_last"))


def whole_checkpoint(checkpoints: list[Path], world: Axis) -> Path:
    """The first that is. The others are named, and left as they are. All ranks call this."""
    damages = []
    for folder in checkpoints:
        try:
            verify(folder, world)
        except DamagedCheckpoint as damage:
            damages.append(world.broadcast_object(str(damage)))
            continue
        if damages and world.rank == 0:
            logger.warning("Resuming from %s, as what is newer is damaged:\n  %s", folder, "\n  ".join(damages))
        return folder
    raise DamagedCheckpoint("\n  ".join([f"No checkpoint in {checkpoints[0].parent} is whole:", *damages]))


def verify(folder: Path, world: Axis) -> None:
    """One of ours or of the stock Trainer's, which has no checksums. All ranks call this."""
    with world.failing_together():
        if not folder.is_dir():
            raise ValueError(f"There is no checkpoint at {folder}.")
        _check_trainer_state(folder / TRAINER_STATE_NAME)
    if any(world.all_gather_object(manifest.is_checkpoint(folder))):
        manifest.verify(folder, world)


def _facts(folder: Path) -> Any:
    return json.loads((folder / manifest.MANIFEST).read_bytes())


def _check_trainer_state(path: Path) -> None:
    try:
        json.loads(path.read_text(encoding="utf-8"))
    except FileNotFoundError:
        raise DamagedCheckpoint(
            f"{path} is missing, and with it the step to go on from. Restore it, or resume from an earlier checkpoint. "
            "To start anew from these weights, load the folder as a model."
        ) from None
    except ValueError as error:
        raise DamagedCheckpoint(f"{path} is cut short or damaged: {error}") from None
