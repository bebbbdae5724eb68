"""Reading a layout as people write it: a YAML or JSON file, an inline list, or a mapping."""

import difflib
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any

import yaml

_MOST_BYTES = 1_000_000
_FORMS = "Give a YAML or JSON file, or a list like 'tp=2,pp=2'."
_SP_HINT = " Write sequence_parallel=true for Megatron's kind, or cp_size with cp_method=ulysses for DeepSpeed's."
_USUAL_CAUSES: dict[type, str] = {
    json.JSONDecodeError: ". JSON cannot be empty, and takes no comments and no trailing commas.",
    yaml.scanner.ScannerError: ". YAML takes plain spaces, not tabs or no-break spaces, and quotes around a leading *.",
}
_TRUTHS = dict.fromkeys(("true", "yes", "on", "y", "1"), True) | dict.fromkeys(("false", "no", "off", "n", "0"), False)
_ACCELERATE = "parallelismconfig"
# How Accelerate passes data around. None of them changes a result, and `accelerate config` writes them unasked.
_ACCELERATE_TRANSPORT = ("cpbackend", "cpcommstrategy", "spbackend", "spseqlength", "spseqlengthisvariable")

Spec = str | Path | Mapping[str, Any]
Pairs = list[tuple[str, Any]]


def suggest(word: object, choices: Iterable[str]) -> str:
    """A sentence that names the choice nearest to `word`, or nothing if none is near."""
    nearest = difflib.get_close_matches(str(word).lower(), list(choices), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def read_spec(spec: Spec, defaults: Mapping[str, Any], words: Iterable[str]) -> dict[str, Any]:
    """A spec's options, named as in `defaults` and spelled as in `words`. The caller refuses bad values."""
    pairs = list(spec.items()) if isinstance(spec, Mapping) else _read_text(spec := str(spec).strip())
    forms = {form: name for name in defaults for form in (name, name.removesuffix("_size"))}
    names, spellings = {_bare(form): forms[form] for form in forms}, {_bare(word): word for word in words}
    options: dict[str, Any] = {}
    for key, value in _in_our_terms(pairs):
        if (name := names.get(_bare(key))) is None:
            hint = _SP_HINT if _bare(key) in ("sp", "spsize") else suggest(key, forms)
            known = ", ".join(defaults)
            raise ValueError(f"Unknown key {key!r} in the parallel config {spec!r}.{hint} The keys are {known}.")
        if name in options:
            raise ValueError(f"The parallel config {spec!r} gives {name} twice.")
        if isinstance(value, dict):  # A plan's keys are names of modules, and stay as they are.
            options[name] = {str(pattern).strip(): _typed(value[pattern], "", spellings) for pattern in value}
        elif isinstance(value, list | tuple):
            options[name] = [_typed(item, 1, spellings) for item in value]
        else:
            options[name] = _typed(value, defaults[name], spellings)
    return options


def _bare(name: object) -> str:
    """What `tp_size`, `TP-Size` and `tpSize` have in common."""
    return re.sub(r"[\s_-]", "", str(name)).lower()


def _in_our_terms(pairs: Pairs) -> Iterator[tuple[str, Any]]:
    """Accelerate nests its sizes under `parallelism_config`, and counts the ranks of Ulysses apart, as `sp_size`."""
    theirs: Pairs = []
    for key, value in pairs:
        if _bare(key).startswith(_ACCELERATE):
            theirs += value.items() if _bare(key) == _ACCELERATE and isinstance(value, dict) else [(key, value)]
        else:
            yield key, value
    theirs = [(re.sub(r"(?i)parallelism[\s_-]*config[\s_-]*(?=.)", "", str(key)), value) for key, value in theirs]
    split = {_bare(key) for key, size in theirs if _typed(size, 1, {}) != 1}
    if {"spsize", "cpsize"} <= split:
        raise ValueError("Accelerate's cp_size and sp_size are two ways to split a sequence. Set one of them to 1.")
    unused = (*_ACCELERATE_TRANSPORT, "cpsize" if "spsize" in split else "spsize")
    for key, value in theirs:
        if _bare(key) not in unused and (_bare(key), _bare(value)) != ("spattnimplementation", "sdpa"):
            yield from [("cp_size", value), ("cp_method", "ulysses")] if _bare(key) == "spsize" else [(key, value)]


def _typed(value: Any, default: Any, spellings: Mapping[str, str]) -> Any:
    word = str(value).strip().lower()
    if isinstance(default, bool):
        return _TRUTHS.get(word, value)
    if default is None and word in ("", "~", "none", "null", "auto"):
        return None
    if number := re.fullmatch(r"([+-]?\d{1,9})(\.0{1,2})?", word):  # 2.000 may mean two thousand.
        return int(number[1])
    if re.fullmatch(r"\d{1,9}(\s*[+,]\s*\d{1,9})+", word):
        return [int(part) for part in re.split("[+,]", word)]
    return spellings.get(_bare(word), value)


def _read_text(spec: str) -> Pairs:
    if not spec:
        raise ValueError(f"The parallel config is empty. {_FORMS}")
    if spec.lower() == "auto":
        raise ValueError(f"Only --parallel_config and HF_PARALLEL_CONFIG take 'auto', which needs the model. {_FORMS}")
    if "=" not in spec or spec.lower().endswith((".yaml", ".yml", ".json")):
        return _read_file(Path(spec).expanduser())
    entries = list(filter(str.strip, spec.split(",")))
    if bad := [entry for entry in entries if entry.count("=") != 1]:
        raise ValueError(f"Cannot read {bad[0]!r} in the parallel config {spec!r}. Write it like 'tp=2,pp=2'.")
    parts = [part.strip().strip("'\"") for entry in entries for part in entry.split("=")]
    return list(zip(parts[::2], parts[1::2], strict=True))


def _read_file(path: Path) -> Pairs:
    name = f"parallel config file {str(path)!r}"
    if not path.is_file():
        raise ValueError(f"The {name} {'is a folder' if path.is_dir() else 'does not exist'}. {_FORMS}")
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise ValueError("it is too large, at over 1 MB. A layout takes a few lines.")
        with path.open(encoding=json.detect_encoding(path.read_bytes())) as stream:  # YAML 1.2 has the same rule.
            is_json = path.suffix.lower() == ".json"
            content = json.load(stream, object_pairs_hook=_without_repeats) if is_json else yaml.load(stream, _Loader)
        if any(size > _MOST_BYTES for size in accumulate(map(len, json.JSONEncoder().iterencode(content)))):
            raise ValueError("it expands to over 1 MB. A layout takes a few lines, and no aliases of aliases.")
    except (yaml.YAMLError, ValueError, OSError, RecursionError) as error:
        cause = " ".join(str(error).split()) + _USUAL_CAUSES.get(type(error), "")
        raise ValueError(f"Cannot read the {name}: {cause}") from None
    if not isinstance(content, dict):
        raise ValueError(f"The {name} must hold keys and values, like 'tp_size: 2'.")
    if "distributed_type" in content:
        raise ValueError(
            f"{str(path)!r} is an Accelerate file. Give it to `accelerate launch --config_file`, and move its "
            "parallelism_config, if it has one, to a file of its own."
        )
    return list(content.items())


def _without_repeats(pairs: Pairs) -> dict[str, Any]:
    """Both parsers would let a repeated key pass."""
    if not all(isinstance(key, str) for key, _ in pairs):
        raise ValueError("a key must be a name.")
    if twice := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"it gives {twice[0]} twice.")
    return dict(pairs)


class _Loader(yaml.BaseLoader):  # It keeps all scalars as text: to YAML 1.1, 010 is eight.
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        return _without_repeats(self.construct_pairs(node, deep))
