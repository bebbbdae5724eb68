"""The atomic save: a crash at any moment leaves the old files or the new ones, whole."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from hf_parallel.distributed.mesh import Axis

STAGING = ".saving"


@contextmanager
def saving(folder: Path, world: Axis) -> Iterator[Path]:
    """All ranks write into the folder that this yields, which then becomes `folder` in one step."""
    staged = folder.parent / STAGING / folder.name
    with ExitStack() as cleanup:
        world.on_first_rank(cleanup.enter_context, staging(folder.parent))
        world.on_first_rank(staged.mkdir)
        yield staged
        world.on_first_rank(move_folder, staged, folder)


@contextmanager
def staging(parent: Path) -> Iterator[Path]:
    """An empty folder on the same file system, to write in first. What an earlier crash left there is removed."""
    folder = parent / STAGING
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def flush(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def move_files(source: Path, target: Path) -> None:
    """Move each file into place, index files last, as they point to the others."""
    flush(source)
    for path in sorted(source.rglob("*"), key=lambda path: path.name.endswith(".index.json")):
        if path.is_file():
            destination = target / path.relative_to(source)
            destination.parent.mkdir(parents=True, exist_ok=True)
            path.replace(destination)


def move_folder(source: Path, target: Path) -> None:
    """A folder that is in the way steps aside first; `recover` brings it back if the move never happened."""
    flush(source)
    aside = target.with_name(f".replaced-{target.name}")
    if target.exists():
        remove_folder(aside)
        target.rename(aside)
    source.rename(target)
    remove_folder(aside)


def recover(parent: Path) -> None:
    for aside in parent.glob(".replaced-*"):
        target = aside.with_name(aside.name.removeprefix(".replaced-"))
        if not target.exists():
            aside.rename(target)


def remove_folder(folder: Path) -> None:
    """Rename first, so that a half-removed folder never has its old name."""
    if folder.exists():
        doomed = folder.with_name(".removing")
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(folder.rename(doomed))
