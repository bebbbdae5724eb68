"""Saving sharded weights as an ordinary Hugging Face folder. No rank holds more than one whole tensor at a time."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from accelerate.utils import convert_file_size_to_int
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from hf_parallel.checkpoint import atomic
from hf_parallel.distributed.mesh import exchange, wait
from hf_parallel.distributed.shard_spec import box_shape, index
from hf_parallel.modeling.introspection import embedding_of, modules_by_prefix
from hf_parallel.modeling.quantized import check_has_adapters, is_packed
from hf_parallel.utils.patching import temporarily
from hf_parallel.weights import safetensors_files
from hf_parallel.weights.sharded import ShardedWeights

FILE_BYTES = 50 * 10**9  # as in Transformers
_WEIGHT_FILE = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
StateDict = dict[str, Tensor]
Stream = Iterator[tuple[str, Tensor]]


class _Gathered(StateDict):
    """A state dict that is known to hold no shards."""


def export(
    weights: ShardedWeights,
    folder: Path,
    write_rest: Callable[[Path, StateDict], None],
    *,
    writes: bool,
    file_bytes: int = FILE_BYTES,
) -> None:
    """All ranks call this. Those that `writes` run `write_rest`, the usual way to save with a given state dict.

    It is given no weights, which are streamed afterwards, or the adapters if the model has some.
    """
    weights.refresh()
    world, adapters = weights.mesh.world, adapter_names(weights, with_embeddings=True)
    writers = [rank for rank, it_writes in enumerate(world.all_gather_object(writes)) if it_writes]
    skeleton = _without_ties(weights)
    names = adapters or {weights.names[name] for name in skeleton}
    tensors = _whole_tensors(weights, weights.tensors(), names, writers)
    with world.failing_together():
        try:
            if writes:
                with atomic.staging(folder) as staged, weights.all_modules():
                    if any(map(is_packed, weights.model.modules())):
                        check_has_adapters(weights.model)
                    if adapters:
                        gathered = dict(tensors)
                        whole = {n: gathered.get(weights.names[n], t) for n, t in weights.skeleton().items()}
                        # PEFT saves a prompt by running its encoder, and passes over the state dict that it is given.
                        encoder = {n: t.to(weights.mesh.device) for n, t in whole.items() if n.startswith("prompt_enc")}
                        with _holding_whole(weights, encoder):
                            write_rest(staged, _Gathered(whole))
                    else:
                        write_rest(staged, _Gathered())
                        _write_weights(weights, staged, skeleton, tensors, file_bytes)
                    _replace_files(staged, folder)
        finally:
            # The others keep sending, whatever happened here.
            for _ in tensors:
                pass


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
            writes=weights.mesh.world.rank == 0,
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


def _takes_state_dict(save: Callable[..., None]) -> bool:
    return any(p.name == "state_dict" or p.kind is p.VAR_KEYWORD for p in inspect.signature(save).parameters.values())


def _save_whole_model(weights: ShardedWeights, folder: Path, save: Callable[[str], None]) -> None:
    """For a wrapper that saves its parts in its own way, as a SentenceTransformer does. One host holds all weights."""
    weights.refresh()
    world, gathered = weights.mesh.world, dict(_whole_tensors(weights, weights.tensors(), {*weights.specs}, [0]))
    with world.failing_together(), ExitStack() as stack:
        if world.rank == 0:
            staged = stack.enter_context(atomic.staging(folder))
            stack.enter_context(weights.all_modules())
            stack.enter_context(
                _holding_whole(weights, {name: gathered[first] for name, first in weights.names.items()})
            )
            for part in (part for part in weights.model.modules() if isinstance(part, PreTrainedModel)):
                stack.enter_context(temporarily(part, "save_pretrained", type(part).save_pretrained.__get__(part)))
            # It may try the model out for its card, while the other ranks wait.
            stack.enter_context(mock.patch.object(weights.mesh, "check_all_call", _refuse_to_run))
            save(str(staged))
            _replace_files(staged, folder)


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


def _without_ties(weights: ShardedWeights) -> StateDict:
    """Of a tied weight, Transformers stores the name that it ties the others to."""
    model = weights.model
    derived = {*getattr(model, "all_tied_weights_keys", ())}
    ignored = getattr(model, "_keys_to_ignore_on_save", None) or ()
    kept = {weights.names[name] for name in weights.names if name not in derived}
    return {
        name: tensor
        for name, tensor in weights.skeleton().items()
        if name not in ignored and (name not in derived or (weights.names[name] == name and name not in kept))
    }


def _write_weights(weights: ShardedWeights, folder: Path, skeleton: StateDict, tensors: Stream, limit: int) -> None:
    def converted() -> Stream:
        for first, tensor in tensors:
            for name in skeleton:
                if weights.names[name] == first:
                    yield from convert({name: tensor}).items()
            del tensor

    with _holding_whole(weights, weights.skeleton()):  # A conversion may go by the shape of the model's parameter.
        convert = _original_format(weights.model, skeleton)
        safetensors_files.write(folder, convert(skeleton), converted(), file_bytes=limit)


def _original_format(model: Any, skeleton: StateDict) -> Callable[[StateDict], StateDict]:
    """Like Transformers, undo the conversions of loading, unless one joins tensors. It reads both formats."""

    def convert(tensors: StateDict) -> StateDict:
        return revert_weight_conversion(model, dict(tensors))

    if not isinstance(model, PreTrainedModel):
        return dict
    try:
        if all(tensor is skeleton.get(name) for name, tensor in convert(skeleton).items()):
            return dict  # Each call would look at the whole model.
        singly = {key: value for name in skeleton for key, value in convert({name: skeleton[name]}).items()}
    except (RuntimeError, ValueError, KeyError):
        return dict
    one_by_one, at_once = ({name: t.shape for name, t in each.items()} for each in (singly, convert(skeleton)))
    return convert if one_by_one == at_once else dict


def _replace_files(staged: Path, folder: Path) -> None:
    new = {path.name for path in staged.iterdir()}
    atomic.move_files(staged, folder)
    if any(map(_WEIGHT_FILE.fullmatch, new)):
        for path in folder.iterdir():
            if _WEIGHT_FILE.fullmatch(path.name) and path.name not in new:
                path.unlink()


def _whole_tensors(weights: ShardedWeights, held: StateDict, names: set[str], writers: list[int]) -> Stream:
    """Send the blocks of each tensor to the writers, which yield it on the CPU. All ranks must exhaust this."""
    mesh, world = weights.mesh, weights.mesh.world
    mine = {name: [block for block in weights.blocks(name, held[name]) if block.primary] for name in names & {*held}}
    everyone = world.all_gather_object({name: [block.box for block in blocks] for name, blocks in mine.items()})
    for name, spec in weights.specs.items():
        if name not in names:
            continue
        whole = torch.empty(spec.shape if world.rank in writers else 0, dtype=spec.dtype, device="cpu")
        for sender, boxes in enumerate(everyone):
            for number, box in enumerate(boxes.get(name, ())):
                if sender == world.rank:
                    values = mine[name][number].values
                    wait(exchange([world.send(values.contiguous(), writer) for writer in writers if writer != sender]))
                    if world.rank in writers:
                        whole[index(box)] = values
                elif world.rank in writers:
                    place = whole[index(box)]
                    direct = mesh.device.type == "cpu" and place.is_contiguous()
                    values = place if direct else torch.empty(box_shape(box), dtype=spec.dtype, device=mesh.device)
                    wait(exchange([world.receive(values, sender)]))
                    place.copy_(values)
        if world.rank in writers:
            yield name, whole
        whole = place = values = torch.empty(0)
