"""A checkpoint's manifest: what it is of, and the size and checksum of each data file."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import xxhash
from transformers.trainer import TRAINER_STATE_NAME

from hf_parallel.distributed.mesh import Axis

FORMAT_VERSION = 1
MANIFEST = "parallel_checkpoint.json"
STATE = "parallel_state"
_RESTORE = "Restore it, or resume from an earlier checkpoint."
_WRITER = re.compile(r"(?:__|\.rank)(\d+)")
# People edit these in `trainer_state.json`, and the Trainer warns of one that it does not expect.
_EDITABLE = ("logging_steps", "eval_steps", "save_steps", "best_model_checkpoint")
_READ_BYTES = 2**24  # Each read takes the GIL from training, so they are few.


class DamagedCheckpoint(ValueError):
    """It is not as it was saved, so an earlier one may do."""


def is_checkpoint(folder: Path) -> bool:
    """Whether `folder` is one of ours, and not the stock Trainer's."""
    return (folder / MANIFEST).exists() or (folder / STATE).exists()


def write(folder: Path, facts: Mapping[str, object], world: Axis, readers: Sequence[int]) -> None:
    """All ranks call this, when all else is written. The `readers` share out the checksums."""
    sizes = world.all_gather_object(world.on_first_rank(_sizes, folder))[0]
    with world.failing_together():
        mine = {name: _checksum(folder / name) for name in _files_of(world.rank, readers, sizes)}
    checksums = {name: checksum for each in world.all_gather_object(mine) for name, checksum in each.items()}
    # Text may be saved again with other line ends.
    files = {name: size for name, size in sizes.items() if not name.endswith(".json")}
    manifest = {"format_version": FORMAT_VERSION, **facts, "files": files}
    manifest["checksums"] = {MANIFEST: _checksum_of_json(manifest), **dict(sorted(checksums.items()))}
    world.on_first_rank((folder / MANIFEST).write_text, json.dumps(manifest, indent=2) + "\n")


def read(folder: Path) -> dict[str, Any]:
    """It also checks that each file is there, at its size."""
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
        is_newer, _ = manifest["format_version"] > FORMAT_VERSION, manifest["architecture"]
        sizes, checksums = dict(manifest["files"]), dict(manifest.pop("checksums", {}))
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise DamagedCheckpoint(f"Cannot read {path}: {error}") from None
    if is_newer:
        raise ValueError(
            f"Cannot read {path}: it has format version {manifest['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade hf_parallel."
        )
    if checksums.pop(MANIFEST, found := _checksum_of_json(manifest)) != found:
        raise _changed(path)
    for name in (*sizes, *checksums):
        if not (folder / name).is_file():
            raise DamagedCheckpoint(f"{folder / name} is missing. {_RESTORE}")
    for name, size in sizes.items():
        if (found_size := (folder / name).stat().st_size) != size:
            raise DamagedCheckpoint(
                f"{folder / name} is truncated or was changed: it has {found_size} bytes, and had {size} when it was "
                f"saved. {_RESTORE}"
            )
    return manifest | {"checksums": checksums}


def verify(folder: Path, world: Axis) -> None:
    """All ranks call this, and each reads some of the files."""
    with world.failing_together():
        checksums = read(folder)["checksums"]
        for name in _files_of(world.rank, range(world.size), checksums):
            try:
                found = _checksum(folder / name)
            except ValueError as error:  # A disk that cannot be read now says nothing about the file.
                raise DamagedCheckpoint(f"{folder / name} is cut short or damaged: {error}") from None
            if found != checksums[name]:
                raise _changed(folder / name)


def _changed(path: Path) -> DamagedCheckpoint:
    return DamagedCheckpoint(
        f"{path} is damaged: its checksum has changed since it was saved. {_RESTORE} If you edited it on purpose, "
        f'remove its line under "checksums" in {MANIFEST}.'
    )


def _sizes(folder: Path) -> dict[str, int]:
    """Of the data files. People edit and remove the others, such as a config, and resuming does not read them."""
    names = {str(path.relative_to(folder)): path for path in sorted(folder.rglob("*")) if path.is_file()}
    endings = (".safetensors", ".safetensors.index.json", ".pt", TRAINER_STATE_NAME)
    return {
        name: path.stat().st_size for name, path in names.items() if name.startswith(STATE) or name.endswith(endings)
    }


def _files_of(rank: int, readers: Sequence[int], names: Iterable[str]) -> list[str]:
    """A file that is named for a rank goes to that one, whose host has it in its cache."""
    places = {name: int(writer[1]) if (writer := _WRITER.search(name)) else -n for n, name in enumerate(names, 1)}
    return [name for name, place in places.items() if readers[place % len(readers)] == rank]


def _checksum(path: Path) -> str:
    if path.suffix == ".json":
        return _checksum_of_json(json.loads(path.read_text(encoding="utf-8")))
    checksum, buffer = xxhash.xxh3_64(), memoryview(bytearray(min(path.stat().st_size, _READ_BYTES)))
    with path.open("rb", buffering=0) as stream:
        while size := stream.readinto(buffer):
            checksum.update(buffer[:size])
    return checksum.hexdigest()


def _checksum_of_json(contents: Any) -> str:
    """Of what it says, however it is laid out."""
    if isinstance(contents, dict):
        contents = {key: None if key in _EDITABLE else value for key, value in contents.items()}
    return xxhash.xxh3_64_hexdigest(json.dumps(contents, sort_keys=True).encode())
