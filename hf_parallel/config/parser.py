"""Reading a layout as people write it: a YAML or JSON file, or an inline list."""

import difflib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

_MOST_BYTES = 1_000_000
_BYTES_PER_NODE = 16  # What an alias is charged beside its text, so that empty lists cannot multiply for free.
_SUFFIXES = (".yaml", ".yml", ".json")
_FORMS = "Give a YAML or JSON file, or a list like 'tp=2,pp=2'."
_TRUTHS = dict.fromkeys(("true", "yes", "on", "y", "1"), True) | dict.fromkeys(("false", "no", "off", "n", "0"), False)
_ACCELERATE = "parallelismconfig"
# How Accelerate passes data around. None of them changes a result, and `accelerate config` writes them unasked.
_ACCELERATE_TRANSPORT = ("cpbackend", "cpcommstrategy", "spbackend", "spseqlength", "spseqlengthisvariable")

Pairs = list[tuple[str, Any]]


def suggest(word: object, choices: Iterable[str]) -> str:
    """A sentence that names the choice nearest to `word`, or nothing if none is near."""
    nearest = difflib.get_close_matches(str(word).lower(), list(choices), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def read_spec(text: str | Path, defaults: Mapping[str, Any], words: Iterable[str]) -> dict[str, Any]:
    """The options that a spec gives, under the names that `defaults` has, and with `words` spelled as they are there.

    A value that cannot be understood is passed on as written, for the caller to refuse.
    """
    spec = str(text).strip()
    if not spec:
        raise ValueError(f"The parallel config is empty. {_FORMS}")
    if spec.lower() == "auto":
        raise ValueError(f"Only --parallel_config and HF_PARALLEL_CONFIG take 'auto', which needs the model. {_FORMS}")
    is_inline = "=" in spec and not spec.lower().endswith(_SUFFIXES)
    pairs = _read_inline(spec) if is_inline else _read_file(Path(spec).expanduser())
    names = {_bare(form): name for name in defaults for form in (name, name.removesuffix("_size"))}
    spellings = {_bare(word): word for word in words}
    options: dict[str, Any] = {}
    for key, value in _in_our_terms(pairs):
        if (name := names.get(_bare(key).removeprefix(_ACCELERATE))) is None:
            raise ValueError(
                f"Unknown key {key!r} in the parallel config {spec!r}.{_suggest_key(key, defaults)} "
                f"The keys are {', '.join(defaults)}."
            )
        if name in options:
            raise ValueError(f"The parallel config {spec!r} gives {name} twice.")
        options[name] = _typed(value, defaults[name], spellings)
    return options


def _bare(name: object) -> str:
    """What `tp_size`, `TP-Size` and `tpSize` have in common."""
    return re.sub(r"[\s_-]", "", str(name)).lower()


def _suggest_key(key: str, names: Iterable[str]) -> str:
    if _bare(key) in ("sp", "spsize"):
        return " Write sequence_parallel=true for Megatron's kind, or cp_size with cp_method=ulysses for DeepSpeed's."
    ours = re.sub(r"(?i)parallelism.?config.?", "", str(key))
    return suggest(ours, {form for name in names for form in (name, name.removesuffix("_size"))})


def _in_our_terms(pairs: Pairs) -> Iterator[tuple[str, Any]]:
    """Accelerate nests its sizes under `parallelism_config`, and counts the ranks of Ulysses apart, as `sp_size`."""
    flat: Pairs = []
    for key, value in pairs:
        if _bare(key) == _ACCELERATE and isinstance(value, dict):
            flat += [(name if _bare(name).startswith(_ACCELERATE) else f"{key}_{name}", value[name]) for name in value]
        else:
            flat.append((key, value))
    theirs = [_bare(key).removeprefix(_ACCELERATE) if _bare(key).startswith(_ACCELERATE) else "" for key, _ in flat]
    split = [name for name, (_, size) in zip(theirs, flat, strict=True) if _scalar(size, 1, {}) != 1]
    if "spsize" in split and "cpsize" in split:
        raise ValueError("Accelerate's cp_size and sp_size are two ways to split a sequence. Set one of them to 1.")
    for name, (key, value) in zip(theirs, flat, strict=True):
        if name == "spsize":
            yield from [("cp_size", value), ("cp_method", "ulysses")] if name in split else []
        elif name == "spattnimplementation" and _bare(value) == "sdpa":
            continue
        elif name not in _ACCELERATE_TRANSPORT and not (name == "cpsize" and "spsize" in split):
            yield key, value


def _typed(value: Any, default: Any, spellings: Mapping[str, str]) -> Any:
    if isinstance(value, dict):  # A plan's keys are names of modules, and stay as they are.
        return {str(pattern).strip(): _scalar(style, "", spellings) for pattern, style in value.items()}
    if isinstance(value, list):
        return [_scalar(item, 1, spellings) for item in value]
    return _scalar(value, default, spellings)


def _scalar(value: Any, default: Any, spellings: Mapping[str, str]) -> Any:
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


def _read_inline(spec: str) -> Pairs:
    pairs = []
    for entry in filter(str.strip, spec.split(",")):
        if entry.count("=") != 1:
            raise ValueError(f"Cannot read {entry!r} in the parallel config {spec!r}. Write it like 'tp=2,pp=2'.")
        key, value = (part.strip().strip("'\"") for part in entry.split("="))
        pairs.append((key, value))
    return pairs


def _read_file(path: Path) -> Pairs:
    name = repr(str(path))
    if path.is_dir():
        raise ValueError(f"The parallel config {name} is a folder. {_FORMS}")
    if not path.is_file():
        neighbours = [str(other) for other in path.parent.glob("*") if other.suffix in _SUFFIXES]
        raise ValueError(f"The parallel config file {name} does not exist.{suggest(path, neighbours)} {_FORMS}")
    try:
        content = _parse(path)
    except (yaml.YAMLError, ValueError, OSError, RecursionError) as error:
        raise ValueError(f"Cannot read the parallel config file {name}: {_cause(error)}") from None
    if not isinstance(content, dict):
        raise ValueError(f"The parallel config file {name} must hold keys and values, like 'tp_size: 2'.")
    if "distributed_type" in content:
        raise ValueError(
            f"{name} is an Accelerate file. Give it to `accelerate launch --config_file`, and move its "
            "parallelism_config, if it has one, to a file of its own."
        )
    return list(content.items())


def _cause(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "it nests too deeply, or holds itself."
    if isinstance(error, json.JSONDecodeError):
        return f"{error}. JSON takes no comments and no trailing commas." if error.doc.strip() else "it is empty."
    if isinstance(error, yaml.scanner.ScannerError):  # What causes these is mostly invisible in the quoted line.
        return f"{error}\nYAML takes plain spaces, not tabs or no-break spaces, and quotes around a leading *."
    return str(error)


def _parse(path: Path) -> Any:
    with path.open("rb") as stream:
        data = stream.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        raise ValueError("it is too large, at over 1 MB. A layout takes a few lines.")
    # Both parsers find the encoding in bytes; both would let a repeated key pass.
    if path.suffix.lower() == ".json":
        return json.loads(data, object_pairs_hook=_without_repeats)
    return yaml.load(data, _Loader)


def _without_repeats(pairs: Pairs) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if not isinstance(key, str):
            raise ValueError(f"a key must be a name, not {key!r}.")
        if key in content:
            raise ValueError(f"it gives {key} twice.")
        content[key] = value
    return content


def _room_after(node: yaml.Node, room: int) -> int:
    """The bytes that are left once `node` is written out with no aliases."""
    room -= _BYTES_PER_NODE + (len(node.value) if isinstance(node, yaml.ScalarNode) else 0)
    if room < 0:
        raise ValueError("it expands to over 1 MB. A layout takes a few lines, and no aliases of aliases.")
    if isinstance(node, yaml.CollectionNode):
        for child in node.value:
            for part in child if isinstance(child, tuple) else [child]:
                room = _room_after(part, room)
    return room


class _Loader(yaml.SafeLoader):
    # All scalars stay text: to YAML 1.1, 010 is eight.
    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

    def construct_document(self, node: yaml.Node) -> Any:
        _room_after(node, _MOST_BYTES)
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        return _without_repeats(self.construct_pairs(node, deep))
