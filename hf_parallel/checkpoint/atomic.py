"""Putting a folder in place in one step: a crash at any moment leaves the old one or the new one, whole."""

import os
import shutil
from pathlib import Path

STAGING = "_saving"  # The Trainer pushes nothing that begins with an underscore to the Hub.


def make_empty(folder: Path) -> None:
    """What an earlier crash left there is removed."""
    discard(folder)
    folder.mkdir(parents=True)


def discard(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def flush(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def move_folder(source: Path, target: Path) -> None:
    """A folder that is in the way steps aside first; `recover` brings it back if the move never happened."""
    flush(*source.rglob("*"), source)
    aside = target.with_name(f".replaced-{target.name}")
    if target.exists():
        remove_folder(aside)
        target.rename(aside)
    source.rename(target)
    flush(target.parent)  # before anything older is removed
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
        discard(doomed)
        shutil.rmtree(folder.rename(doomed))
