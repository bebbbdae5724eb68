"""A checkpoint's sharded weights and optimizer state, by parameter name. See docs/reference/checkpoint-format.md."""

import io
import json
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hf_parallel.checkpoint import dcp
from hf_parallel.checkpoint.hf_export import adapter_names
from hf_parallel.modeling.introspection import without_adapters
from hf_parallel.utils.pytree import map_tensors
from hf_parallel.weights.sharded import ShardedWeights

FORMAT_VERSION = 1
MANIFEST = "parallel_checkpoint.json"
_STATE, _OPTIMIZER = "parallel_state", "optimizer.pt"
_MEMBERS = ("params", "param_names")


def save_state(weights: ShardedWeights, optimizer: Optimizer, folder: Path) -> None:
    """All ranks call this."""
    weights.refresh()
    world, parameters, names = weights.mesh.world, weights.parameters(), _saved_names(weights)
    tensors = {f"model/{name}": (name, tensor) for name, tensor in weights.tensors().items() if name in names}
    small: dict[str, dict[str, Any]] = {}
    for name, parameter in parameters.items():
        for key, value in optimizer.state.get(parameter, {}).items():
            if isinstance(value, Tensor) and value.ndim and value.shape == parameter.shape:
                tensors[f"optimizer/{name}/{key}"] = name, value
            else:
                small.setdefault(name, {})[key] = map_tensors(Tensor.cpu, value)
    dcp.save(_entries(weights, tensors), folder / _STATE, world)

    state = {name: values for stage in weights.mesh.pp.all_gather_object(small) for name, values in stage.items()}
    groups = [
        {**{key: value for key, value in group.items() if key not in _MEMBERS}, "params": members}
        for group, members in zip(optimizer.param_groups, group_members(weights, optimizer), strict=True)
    ]
    contents = {"type": type(optimizer).__name__, "groups": groups, "state": state}
    world.on_first_rank(write_plain, contents, folder / _STATE / _OPTIMIZER)


def write_manifest(weights: ShardedWeights, folder: Path, **facts: object) -> None:
    """One rank calls this, when all else is written."""
    sizes = {str(path.relative_to(folder)): path.stat().st_size for path in sorted(folder.rglob("*")) if path.is_file()}
    # The Trainer rewrites its JSON files, and so may a person.
    files = {name: sizes[name] for name in sizes if name.startswith(_STATE) or name.endswith((".safetensors", ".pt"))}
    manifest = {"format_version": FORMAT_VERSION, "architecture": _architecture(weights), **facts}
    manifest |= {"layout": weights.mesh.dims.degrees, "files": files}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")


class Checkpoint:
    """Building one checks that the folder is whole and is of this model, before anything is loaded."""

    def __init__(self, folder: Path, weights: ShardedWeights) -> None:
        self._folder, self._weights = folder, weights
        self.facts = _read_manifest(folder)
        if (theirs := self.facts["architecture"]) != _architecture(weights):
            raise ValueError(f"{folder / MANIFEST} is a checkpoint of {theirs}, not of {_architecture(weights)}.")
        self._reader = dcp.Reader(folder / _STATE) if f"{_STATE}/.metadata" in self.facts["files"] else None

    @property
    def has_state(self) -> bool:
        """False for one that was saved with `save_only_model`."""
        return self._reader is not None

    def load_weights(self) -> None:
        assert self._reader is not None
        weights, shapes = self._weights, {key: shape for key, (shape, _) in self._reader.tensors.items()}
        stored = {key.removeprefix("model/"): shapes[key] for key in shapes if key.startswith("model/")}
        check_shapes(stored, weights, _saved_names(weights), self._folder / _STATE / ".metadata")
        held = {f"model/{name}": (name, tensor) for name, tensor in weights.tensors().items() if name in stored}
        self._reader.load(_entries(weights, held))

    def load_optimizer(self, optimizer: Optimizer) -> None:
        assert self._reader is not None
        weights, path = self._weights, self._folder / _STATE / _OPTIMIZER
        members, saved, parameters = group_members(weights, optimizer), read_plain(path), weights.parameters()
        if saved["type"] != (ours := type(optimizer).__name__):
            raise ValueError(f"{path} holds the state of {saved['type']}, but this run uses {ours}.")
        if [group["params"] for group in saved["groups"]] != members:
            raise ValueError(f"{path} trains other parameters, or groups them otherwise, than this run's optimizer.")
        states, tensors = saved["state"], {}
        for key, (_, dtype) in self._reader.tensors.items():
            kind, name, *field = key.split("/")
            if kind == "optimizer" and name in parameters:
                states.setdefault(name, {})[field[0]] = value = torch.empty_like(parameters[name], dtype=dtype)
                tensors[key] = name, value
        self._reader.load(_entries(weights, tensors))
        restore_optimizer(optimizer, weights, saved["groups"], states)


def is_checkpoint(folder: Path) -> bool:
    """Whether `folder` is one of ours, and not the stock Trainer's."""
    return (folder / MANIFEST).exists() or (folder / _STATE).exists()


def check_shapes(stored: Mapping[str, torch.Size], weights: ShardedWeights, needed: set[str], source: Path) -> None:
    for name in sorted({*stored, *needed}):
        ours = tuple(weights.specs[name].shape) if name in weights.specs else "absent"
        theirs = tuple(stored[name]) if name in stored else "absent"
        if ours != theirs:
            raise ValueError(f"{source} is of another model: {name} is {theirs} there, and {ours} in this one.")


def group_members(weights: ShardedWeights, optimizer: Optimizer) -> list[list[str]]:
    """The names in each parameter group, over all stages, in the model's order."""
    names = {parameter: name for name, parameter in weights.parameters().items()}
    mine = [{names[parameter] for parameter in group["params"]} for group in optimizer.param_groups]
    members = [set().union(*stages) for stages in zip(*weights.mesh.pp.all_gather_object(mine), strict=True)]
    return [[name for name in weights.parameter_names if name in group] for group in members]


def restore_optimizer(
    optimizer: Optimizer, weights: ShardedWeights, groups: list[dict[str, Any]], states: Mapping[str, Any]
) -> None:
    """`states` holds each parameter's state, sharded already, by name."""
    names = {parameter: name for name, parameter in weights.parameters().items()}
    # How the update is computed is this run's choice: a fused kernel may not exist here.
    kept = ("param_names", "fused", "foreach", "capturable")
    restored = [
        {**saved, **{key: ours[key] for key in kept if key in ours}, "params": [names[p] for p in ours["params"]]}
        for saved, ours in zip(groups, optimizer.param_groups, strict=True)
    ]
    held = {name: states[name] for group in restored for name in group["params"] if name in states}
    optimizer.load_state_dict({"state": held, "param_groups": restored})


def write_plain(value: object, path: Path) -> None:
    # Through a Python file, so that a full disk is an OSError.
    buffer = io.BytesIO()
    torch.save(value, buffer)
    path.write_bytes(buffer.getvalue())


def read_plain(path: Path, **options: Any) -> Any:
    """Tensors and plain values only: nothing in the file is run."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True, **options)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError):
        raise ValueError(f"Cannot read {path}: it is missing, cut short, or holds more than data.") from None


def _read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    try:
        facts = json.loads(path.read_bytes())
        if facts["format_version"] > FORMAT_VERSION:
            raise NotImplementedError(
                f"it has format version {facts['format_version']}, and this release reads up to {FORMAT_VERSION}. "
                "Upgrade hf_parallel."
            )
        sizes, _ = dict(facts["files"]), facts["architecture"]
    except (OSError, ValueError, KeyError, TypeError, NotImplementedError) as error:
        raise ValueError(f"Cannot read {path}: {error}") from None
    for name, size in sizes.items():
        if not (folder / name).is_file():
            raise ValueError(f"{folder / name} is missing. Restore it, or resume from an earlier checkpoint.")
        if (found := (folder / name).stat().st_size) != size:
            raise ValueError(
                f"{folder / name} is truncated or was changed: it has {found} bytes, and had {size} when it was saved. "
                "Restore it, or resume from an earlier checkpoint."
            )
    return facts


def _saved_names(weights: ShardedWeights) -> set[str]:
    """A frozen base model under adapters is loaded from where it came from."""
    return adapter_names(weights, with_embeddings=False) or set(weights.specs)


def _architecture(weights: ShardedWeights) -> str:
    return type(without_adapters(weights.model)).__name__


def _entries(weights: ShardedWeights, tensors: Mapping[str, tuple[str, Tensor]]) -> dcp.Entries:
    return {key: (weights.specs[name].shape, [*weights.blocks(name, t)]) for key, (name, t) in tensors.items()}
