"""A checkpoint's sharded weights and optimizer state, by parameter name. See docs/reference/checkpoint-format.md."""

import io
import pickle
from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor
from torch.optim import Optimizer

from hf_parallel.checkpoint import dcp, manifest
from hf_parallel.checkpoint.atomic import flush
from hf_parallel.checkpoint.manifest import MANIFEST, STATE
from hf_parallel.checkpoint.optimizer_state import States, StateToSave, group_members, groups_to_save, restore_optimizer
from hf_parallel.checkpoint.writes import Writes
from hf_parallel.data_parallel.sharded_optimizer import placement_of
from hf_parallel.data_parallel.state_placement import Placement
from hf_parallel.distributed.mesh import Axis
from hf_parallel.modeling.introspection import embedding_of, without_adapters
from hf_parallel.utils.optimizer_references import optimizers_in
from hf_parallel.utils.pytree import map_tensors, tensors_in
from hf_parallel.weights.sharded import ShardedWeights


def save_state(weights: ShardedWeights, optimizers: Sequence[Optimizer], folder: Path, writes: Writes) -> None:
    """All ranks call this."""
    weights.refresh()
    world, parts = weights.mesh.world, _parts(weights, optimizers)
    states = {label: StateToSave.of(part, placement, writes.keep) for label, part, placement in parts}
    world.on_first_rank(lambda: (folder / STATE).mkdir(parents=True, exist_ok=True))
    dcp.save(_entries_to_save(weights, states), folder / STATE, writes)

    for label, part, placement in parts:
        contents = {"type": type(part).__name__, "groups": deepcopy(groups_to_save(part, placement))}
        writes.run(partial(_write_other_state, states[label].small, states[label].whole, contents, folder, label))


def bytes_to_save(weights: ShardedWeights, optimizers: Sequence[Optimizer]) -> int:
    """Of the shards that this rank would write. All ranks call this."""
    parts = _parts(weights, optimizers)
    states = {label: StateToSave.of(part, placement, lambda tensor: tensor) for label, part, placement in parts}
    entries = _entries_to_save(weights, states).values()
    return sum(block.values.nbytes for _, blocks in entries for block in blocks if block.primary)


def _entries_to_save(weights: ShardedWeights, states: Mapping[str, StateToSave]) -> dcp.Entries:
    names = _saved_names(weights)
    tensors = {f"model/{name}": (name, tensor) for name, tensor in weights.tensors().items() if name in names}
    moments = {f"{label}/{key}": each for label, state in states.items() for key, each in state.elementwise.items()}
    return {**_entries(weights, tensors), **moments}


def _write_other_state(
    small: States, whole: States, contents: dict[str, Any], folder: Path, label: str, world: Axis
) -> None:
    """Step counts meet on the disk, as those of many ranks are too much for the store. Most ranks have the same."""
    digest = xxhash.xxh3_64_intdigest(repr((map_tensors(Tensor.tolist, small), [*whole])).encode())
    digests = world.all_gather_object(digest if small or whole else None)
    senders = sorted({each: rank for rank, each in enumerate(digests) if each is not None}.values())
    parts = {rank: folder / STATE / f"{label}.part{rank}" for rank in senders}
    with world.failing_together():
        if whole:
            write_plain(map_tensors(_alone_in_its_storage, whole), path := _whole_state(folder, label, world.rank))
            flush(path)
        if world.rank in parts:
            parts[world.rank].write_bytes(pickle.dumps((small, [*whole])))
    world.on_first_rank(_merge_other_state, parts, contents, folder / STATE / f"{label}.pt")


def _merge_other_state(parts: Mapping[int, Path], contents: dict[str, Any], path: Path) -> None:
    state, writers = States(), dict[str, int]()
    for rank, part in parts.items():
        small, written = pickle.loads(part.read_bytes())
        state |= small
        writers |= dict.fromkeys(written, rank)
        part.unlink()
    write_plain({**contents, "state": state, "writers": writers}, path)


def _alone_in_its_storage(tensor: Tensor) -> Tensor:
    """`torch.save` writes all of the storage that a view is of."""
    return tensor.to("cpu", copy=type(tensor) is Tensor and tensor.untyped_storage().nbytes() > tensor.nbytes)


def facts_of(weights: ShardedWeights) -> dict[str, object]:
    """For the manifest."""
    return {"architecture": _architecture(weights), "layout": weights.mesh.dims.degrees}


class Checkpoint:
    """Building one checks that the files are there and are of this model. `manifest.verify` checks what is in them."""

    def __init__(self, folder: Path, weights: ShardedWeights) -> None:
        self._folder, self._weights = folder, weights
        self.facts = manifest.read(folder)
        if (theirs := self.facts["architecture"]) != _architecture(weights):
            raise ValueError(f"{folder / MANIFEST} is a checkpoint of {theirs}, not of {_architecture(weights)}.")
        self._reader = dcp.Reader(folder / STATE) if f"{STATE}/.metadata" in self.facts["files"] else None

    @property
    def has_state(self) -> bool:
        """False for one that was saved with `save_only_model`."""
        return self._reader is not None

    def load_weights(self) -> None:
        assert self._reader is not None
        weights, shapes = self._weights, {key: shape for key, (shape, _) in self._reader.tensors.items()}
        stored = {key.removeprefix("model/"): shapes[key] for key in shapes if key.startswith("model/")}
        check_shapes(stored, weights, _saved_names(weights), self._folder / STATE / ".metadata")
        held = {f"model/{name}": (name, tensor) for name, tensor in weights.tensors().items() if name in stored}
        self._reader.load(_entries(weights, held))

    def load_optimizers(self, optimizers: Sequence[Optimizer]) -> None:
        parts = _parts(self._weights, optimizers)
        # The collectives come first, as a rank may meet a bad file alone.
        members_of = {label: group_members(self._weights, part) for label, part, _ in parts}
        if f"{STATE}/{_label(len(parts))}.pt" in self.facts["files"]:
            raise ValueError(f"{self._folder} holds the state of more optimizers than this run has.")
        for label, part, placement in parts:
            saved = read_plain(path := self._folder / STATE / f"{label}.pt")
            if saved["type"] != (ours := type(part).__name__):
                raise ValueError(f"{path} holds the state of {saved['type']}, but this run uses {ours}.")
            if [group["params"] for group in saved["groups"]] != members_of[label]:
                raise ValueError(
                    f"{path} trains other parameters, or groups them otherwise, than this run's optimizer."
                )
            self._check_whole(saved["state"], path)
            restore_optimizer(part, self._weights, saved["groups"], self._read_states(label, saved, placement))

    def _check_whole(self, small: States, path: Path) -> None:
        """The first release kept here all state that is not shaped like its weight, and only that of rank 0."""
        if self.facts.get("layout", {}).get("tp", 1) > 1 and any(tensor.numel() > 1 for tensor in tensors_in(small)):
            raise ValueError(
                f"{path} has only one tensor-parallel rank's share of some state, such as the scales of 8-bit Adam. "
                "Load the folder as a model, and train on with a new optimizer."
            )

    def _read_states(self, label: str, saved: dict[str, Any], placement: Placement) -> States:
        """This rank's share of each parameter's."""
        assert self._reader is not None
        states: States = {name: dict(saved["state"].get(name, {})) for name in placement.parameters}
        held = {name for name in states if placement.shape(name) is not None}
        writers = {name: rank for name, rank in saved.get("writers", {}).items() if name in held}
        files = {rank: read_plain(_whole_state(self._folder, label, rank), mmap=True) for rank in {*writers.values()}}
        for name, state in states.items():
            states[name] = placement.share_of(name, state | (files[writers[name]][name] if name in writers else {}))
        entries = {}
        for key, (shape, dtype) in self._reader.tensors.items():
            kind, name, *field = key.split("/")
            if kind == label and name in held:
                states[name][field[0]] = value = placement.empty(name, dtype)
                entries[key] = shape, placement.blocks(name, value)
        self._reader.load(entries)
        return states


def adapter_names(weights: ShardedWeights, *, with_embeddings: bool) -> set[str]:
    """If the model has PEFT adapters: their weights and all that is trained. PEFT may also save the embeddings."""
    model: Any = weights.model
    adapters = set(getattr(model, "peft_config", ()))
    if not adapters:
        return set()
    ends = [embedding_of(model, "input"), embedding_of(model, "output")] if with_embeddings else []
    prefixes = tuple(f"{name}." for name, module in model.named_modules() if any(module is end for end in ends))
    trained = {name for name, parameter in weights.parameters().items() if parameter.requires_grad}
    named = (name for name in weights.names if adapters & {*name.split(".")} or name.startswith(prefixes))
    return {weights.names[name] for name in named}.union(*weights.mesh.pp.all_gather_object(trained))


def check_shapes(stored: Mapping[str, torch.Size], weights: ShardedWeights, needed: set[str], source: Path) -> None:
    for name in sorted({*stored, *needed}):
        ours = tuple(weights.specs[name].shape) if name in weights.specs else "absent"
        theirs = tuple(stored[name]) if name in stored else "absent"
        if ours != theirs:
            raise ValueError(f"{source} is of another model: {name} is {theirs} there, and {ours} in this one.")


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


def _saved_names(weights: ShardedWeights) -> set[str]:
    """A frozen base model under adapters is loaded from where it came from."""
    return adapter_names(weights, with_embeddings=False) or set(weights.specs)


def _parts(weights: ShardedWeights, optimizers: Sequence[Optimizer]) -> list[tuple[str, Optimizer, Placement]]:
    """Each optimizer and those that it wraps, under the label of their keys and files."""
    parts = [(part, placement_of(each, weights)) for each in optimizers for part in optimizers_in(each)]
    return [(_label(number), part, placement) for number, (part, placement) in enumerate(parts)]


def _label(number: int) -> str:
    return f"optimizer.{number}" if number else "optimizer"


def _whole_state(folder: Path, label: str, rank: int) -> Path:
    return folder / STATE / f"{label}.rank{rank:d}.pt"


def _architecture(weights: ShardedWeights) -> str:
    return type(without_adapters(weights.model)).__name__


def _entries(weights: ShardedWeights, tensors: Mapping[str, tuple[str, Tensor]]) -> dcp.Entries:
    return {key: (weights.specs[name].shape, [*weights.blocks(name, t)]) for key, (name, t) in tensors.items()}
