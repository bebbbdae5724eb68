"""Moving a model's files over an older model's, in a folder that holds other things too. It never loads as a mix.

A loader starts from one file, the entry: the weights, or their index. So all else is moved first, and the entry last.
"""

import filecmp
import json
import re
from contextlib import suppress
from pathlib import Path

from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from hf_parallel.checkpoint.atomic import flush

_ENTRIES = (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, ADAPTER_SAFE_WEIGHTS_NAME)
_SHARD = re.compile(r"model(-new)*-\d{5}-of-\d{5}\.safetensors")
_NOT_THE_MODEL = ("training_args.bin", "README.md")


def replace_model(staged: Path, folder: Path) -> None:
    flush(*staged.rglob("*"))
    files = sorted(path.relative_to(staged) for path in staged.rglob("*") if path.is_file())
    entries = [file for file in files if file.name in _ENTRIES]
    shards = [file for file in files if _SHARD.fullmatch(str(file))]
    others = [file for file in files if file not in {*entries, *shards}]
    old_entries = [path for file in entries for path in _rivals(folder / file) if path.exists()]

    if len(entries) > 1 or any(_differs(staged / file, folder / file) for file in others):
        # Such as a new config: no one step changes both, so for a moment the folder does not load at all.
        for path in old_entries:
            path.replace(_aside(path))
    renamed = _avoid_names_in_use(staged, folder, shards)
    for file in (*others, *(renamed.get(shard, shard) for shard in shards), *entries):
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (staged / file).replace(folder / file)
    flush(folder)

    for file in entries:
        for path in _rivals(folder / file):
            _aside(path).unlink(missing_ok=True)
            if path != folder / file:
                path.unlink(missing_ok=True)
    if {SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME} & {*map(str, entries)}:
        _remove_shards(folder, but_for=[renamed.get(shard, shard) for shard in shards])
    if renamed:
        with suppress(OSError):  # Without hard links, the other names stay. They load as well.
            _restore_names(staged, folder, renamed)


def _rivals(entry: Path) -> list[Path]:
    """The entries that this one takes the place of. Loaders prefer a single file to an index, so that goes last."""
    if entry.name == ADAPTER_SAFE_WEIGHTS_NAME:
        return [entry]
    return [entry.with_name(SAFE_WEIGHTS_INDEX_NAME), entry.with_name(SAFE_WEIGHTS_NAME)]


def _aside(entry: Path) -> Path:
    return entry.with_name(f"{entry.name}.replaced")


def _differs(new: Path, old: Path) -> bool:
    return new.name not in _NOT_THE_MODEL and old.exists() and not filecmp.cmp(new, old, shallow=False)


def _avoid_names_in_use(staged: Path, folder: Path, shards: list[Path]) -> dict[Path, Path]:
    """The old index must keep finding the old shards. Returns the names that the new ones have meanwhile."""
    names = shards
    while any((folder / name).exists() for name in names):
        names = [Path(name.name.replace("model", "model-new")) for name in names]
    if names == shards:
        return {}
    renamed = dict(zip(shards, names, strict=True))
    for shard, name in renamed.items():
        (staged / shard).rename(staged / name)
    _write_index(staged / SAFE_WEIGHTS_INDEX_NAME, staged / SAFE_WEIGHTS_INDEX_NAME, renamed)
    return renamed


def _restore_names(staged: Path, folder: Path, renamed: dict[Path, Path]) -> None:
    for shard, name in renamed.items():
        (folder / shard).hardlink_to(folder / name)
    index = folder / SAFE_WEIGHTS_INDEX_NAME
    _write_index(index, staged / index.name, {name: shard for shard, name in renamed.items()})
    (staged / index.name).replace(index)
    flush(folder)
    _remove_shards(folder, but_for=[*renamed])


def _write_index(source: Path, target: Path, renamed: dict[Path, Path]) -> None:
    index = json.loads(source.read_bytes())
    index["weight_map"] = {key: str(renamed[Path(file)]) for key, file in index["weight_map"].items()}
    target.write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
    flush(target)


def _remove_shards(folder: Path, but_for: list[Path]) -> None:
    for path in folder.iterdir():
        if _SHARD.fullmatch(path.name) and Path(path.name) not in but_for:
            path.unlink()
