"""Saving sharded weights as an ordinary Hugging Face folder. No rank holds more than one whole tensor at a time."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from accelerate.utils import convert_file_size_to_int
from torch import nn
from transformers import PreTrainedModel

from hf_parallel.checkpoint import atomic, dcp
from hf_parallel.checkpoint.gather import whole_tensors
from hf_parallel.checkpoint.manifest import STATE
from hf_parallel.checkpoint.model_files import FILE_BYTES, ModelFiles
from hf_parallel.checkpoint.original_format import OriginalFormat, StateDict
from hf_parallel.checkpoint.replace_model import replace_model
from hf_parallel.checkpoint.sharded_state import adapter_names
from hf_parallel.checkpoint.shared_disk import host, ranks_sharing
from hf_parallel.checkpoint.writes import LaterWrites
from hf_parallel.distributed.mesh import Axis
from hf_parallel.modeling.introspection import modules_by_prefix
from hf_parallel.modeling.quantized import check_has_adapters, is_packed
from hf_parallel.utils.patching import temporarily
from hf_parallel.weights.sharded import ShardedWeights

_STAGING = f"{atomic.STAGING}_model"  # A checkpoint may be on its way beside it.


class _Gathered(StateDict):
    """A state dict that is known to hold no shards."""


def export(
    weights: ShardedWeights,
    folder: Path,
    write_rest: Callable[[Path, StateDict], None],
    *,
    is_writer: bool,
    file_bytes: int = FILE_BYTES,
    later: LaterWrites | None = None,
) -> None:
    """All ranks call this. One that `is_writer` runs `write_rest`, the usual way to save with a given state dict.

    It is given the adapters if the model has some, and else no weights: all ranks that see the folder write those. With
    `later` they do so in the background, from the sharded state, which must then be saved in the same folder.
    """
    weights.refresh()
    world, adapters = weights.mesh.world, adapter_names(weights, with_embeddings=True)
    with _staging(folder, world, is_writer=is_writer) as (staged, teams):
        is_leader = world.rank in teams
        wanted = [[name for name in weights.specs if name in adapters and rank in teams] for rank in range(world.size)]
        gathered = dict(whole_tensors(weights, wanted)) if adapters else {}
        with world.failing_together():
            if is_leader:
                _write_rest(weights, partial(write_rest, staged), gathered)
        if later and not adapters:
            later.from_state.append(partial(_write_from_state, OriginalFormat(weights), folder, file_bytes))
        elif not adapters:
            _write_weights(weights, staged, teams, file_bytes)
        with world.failing_together():
            if is_leader:
                replace_model(staged, folder)


@contextmanager
def _staging(folder: Path, world: Axis, *, is_writer: bool) -> Iterator[tuple[Path, dict[int, list[int]]]]:
    """An empty folder on each disk that a writer has. By the first such rank, all that see each one."""
    staged, teams = folder / _STAGING, dict[int, list[int]]()
    try:
        for leader, it_writes in enumerate(world.all_gather_object(is_writer)):
            if it_writes and not any(leader in team for team in teams.values()):
                teams[leader] = []
                with world.failing_together():
                    if world.rank == leader:
                        atomic.make_empty(staged)
                teams[leader] = ranks_sharing(staged, world, leader)
        yield staged, teams
    finally:
        if world.rank in teams:
            atomic.discard(staged)


def _write_rest(weights: ShardedWeights, write: Callable[[StateDict], None], adapters: StateDict) -> None:
    with weights.all_modules():
        if any(map(is_packed, weights.model.modules())):
            check_has_adapters(weights.model)
        if not adapters:
            return write(_Gathered())
        whole = {name: adapters.get(weights.names[name], tensor) for name, tensor in weights.skeleton().items()}
        # PEFT saves a prompt by running its encoder, and passes over the state dict that it is given.
        encoder = {name: t.to(weights.mesh.device) for name, t in whole.items() if name.startswith("prompt_enc")}
        with _holding_whole(weights, encoder):
            write(_Gathered(whole))


def _write_weights(weights: ShardedWeights, staged: Path, teams: dict[int, list[int]], file_bytes: int) -> None:
    world, stored = weights.mesh.world, OriginalFormat(weights)
    hosts = world.all_gather_object(host())
    copies = [(team, ModelFiles(stored, {rank: hosts[rank] for rank in team}, file_bytes)) for team in teams.values()]
    files_of = {rank: files for team, files in copies for rank in team}
    tensors = whole_tensors(weights, [files_of[r].wanted_by(r) if r in files_of else [] for r in range(world.size)])
    with world.failing_together():
        try:
            if world.rank in files_of:
                files_of[world.rank].write(staged, world.rank, tensors)
        finally:
            # The others keep sending, whatever happened here.
            for _ in tensors:
                pass


def _write_from_state(stored: OriginalFormat, folder: Path, file_bytes: int, world: Axis) -> None:
    """So training waits for no transfer between ranks, and the host holds no second copy of the weights."""
    hosts, team = world.all_gather_object(host()), ranks_sharing(folder, world)
    files = ModelFiles(stored, {rank: hosts[rank] for rank in team}, file_bytes)
    with world.failing_together():
        if world.rank in team:
            state, wanted = dcp.Reader(folder / STATE), files.wanted_by(world.rank)
            files.write(folder, world.rank, ((name, state.whole(f"model/{name}")) for name in wanted))


def save_pretrained_collectively(weights: ShardedWeights) -> None:
    """Make the model's own `save_pretrained` write the whole model, not this rank's shards. All ranks must call it."""
    model: Any = weights.model
    if not weights.is_spread:
        return
    stock = getattr(model, "save_pretrained", None)

    def save_pretrained(save_directory: str | Path, *, state_dict: StateDict | None = None, **options: Any) -> None:
        assert stock is not None
        if isinstance(state_dict, _Gathered):
            return stock(save_directory, state_dict=state_dict, **options)
        if state_dict is not None:
            raise ValueError("This state_dict holds one rank's shards. Call save_pretrained without it, on all ranks.")
        if options.pop("push_to_hub", False):
            raise ValueError("A sharded model cannot push itself. Use trainer.push_to_hub.")
        if options.get("variant"):
            raise ValueError("A sharded model cannot be saved as a variant. Save it without, and rename the file.")
        if not _takes_state_dict(stock):
            return _save_whole_model(weights, Path(save_directory), partial(stock, **options))
        options.pop("is_main_process", None)
        weights.mesh.check_all_call("save_pretrained")
        export(
            weights,
            Path(save_directory),
            lambda folder, tensors: stock(folder, state_dict=tensors, **options),
            is_writer=weights.mesh.world.rank == 0,
            file_bytes=convert_file_size_to_int(options.get("max_shard_size", FILE_BYTES)),
        )

    for part in model.modules():
        if isinstance(part, PreTrainedModel):
            part.save_pretrained = _refuse_to_save_a_part
    if stock:
        model.save_pretrained = save_pretrained


def _refuse_to_save_a_part(*args: object, **kwargs: object) -> None:
    raise ValueError(
        "This is a part of a sharded model, and would save one rank's shards. Call trainer.save_model; then load "
        "the result to take it apart, or to merge its adapters."
    )


def _takes_state_dict(save: Callable[..., None]) -> bool:
    return any(p.name == "state_dict" or p.kind is p.VAR_KEYWORD for p in inspect.signature(save).parameters.values())


def _save_whole_model(weights: ShardedWeights, folder: Path, save: Callable[[str], None]) -> None:
    """For a wrapper that saves its parts in its own way, as a SentenceTransformer does. One host holds all weights."""
    weights.refresh()
    world, gathered = weights.mesh.world, dict(whole_tensors(weights, [[*weights.specs]]))
    with (
        _staging(folder, world, is_writer=world.rank == 0) as (staged, _),
        world.failing_together(),
        ExitStack() as stack,
    ):
        if world.rank == 0:
            stack.enter_context(weights.all_modules())
            stack.enter_context(
                _holding_whole(weights, {name: gathered[first] for name, first in weights.names.items()})
            )
            for part in (part for part in weights.model.modules() if isinstance(part, PreTrainedModel)):
                stack.enter_context(temporarily(part, "save_pretrained", type(part).save_pretrained.__get__(part)))
            # It may try the model out for its card, while the other ranks wait.
            stack.enter_context(mock.patch.object(weights.mesh, "check_all_call", _refuse_to_run))
            save(str(staged))
            replace_model(staged, folder)


def _refuse_to_run(*args: object, **kwargs: object) -> None:
    raise ValueError("A sharded model cannot be called while one rank saves it.")


@contextmanager
def _holding_whole(weights: ShardedWeights, whole: StateDict) -> Iterator[None]:
    """In the body, the parameters that `whole` names are those tensors."""
    with ExitStack() as swaps:
        for prefix, layer in modules_by_prefix(weights.model).items():
            names = (name for name in layer._parameters if prefix + name in whole)
            mine = {name: nn.Parameter(whole[prefix + name], requires_grad=False) for name in names}
            swaps.enter_context(temporarily(layer, "_parameters", layer._parameters | mine))
        yield
