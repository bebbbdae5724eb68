"""`generate`, and plain calls of the model, outside a step. All ranks that hold a part of the model make them."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial, update_wrapper
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from transformers import Cache
from transformers.generation import GenerationMode

from hf_parallel.modeling.introspection import without_adapters
from hf_parallel.parallelize import running
from hf_parallel.parallelize.model import ParallelModel
from hf_parallel.parallelize.row_groups import RowGroups, can_be_grouped
from hf_parallel.pipeline_parallel.lockstep import NeedsLockstep
from hf_parallel.utils.free_memory import free_bytes
from hf_parallel.utils.patching import around_forward, temporarily
from hf_parallel.utils.pytree import checksum, instances_in
from hf_parallel.utils.rng import default_generators, own_stream
from hf_parallel.weights.as_whole import as_shards

_models: WeakSet[ParallelModel] = WeakSet()  # A copy has the mesh of its original.


def allow_direct_calls(model: ParallelModel) -> None:
    _models.add(model)
    inner = without_adapters(model.module)
    # PEFT runs a prompt's encoder and the embedding before it calls the model.
    parts = [inner, model.module] if hasattr(model.module, "prompt_encoder") else [inner]
    for part in parts if model.config.shards_weights else ():
        around_forward(part, partial(_forward, model))
        if hasattr(part, "generate"):
            part.generate = update_wrapper(partial(_generate, model, part.generate), part.generate)
    if model.config.tp_size > 1 and hasattr(model.module, "merge_and_unload"):
        tuner = model.module.base_model
        tuner.merge_and_unload = tuner.unload = _refuse_to_unload
    model.wrappers.note()


def _refuse_to_unload(*args: object, **kwargs: object) -> None:
    raise ValueError(
        "Under tp_size the sums between ranks are attached to the adapters' layers, and would go with them. "
        "Save the adapter, and merge it in one process."
    )


def _forward(model: ParallelModel, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if model.is_running:
        return forward(*args, **kwargs)
    if model.stages and model.module.training and torch.is_grad_enabled():
        raise ValueError(
            "This model is partitioned into pipeline stages, which only the Trainer or `loop.backward` can train. "
            "To look at its outputs, call it under torch.no_grad() or after model.eval(), on all ranks."
        )
    with as_shards():
        _check_call(model, "the model", ("model_parallel" if model.stages else "tp", "ep", "fsdp"))
        if model.stages:
            _check_same_inputs(model, "The model", (args, kwargs))
        return running.run_in_lockstep(model, partial(forward, *args, **kwargs))


@as_shards()
def _generate(model: ParallelModel, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("cache_implementation") == "paged":
        raise ValueError("Continuous batching needs a whole model. Remove cache_implementation='paged'.")
    settings = kwargs.get("generation_config") or (args[1:2] or [getattr(model.module, "generation_config", None)])[0]
    if kwargs.get("max_time") or getattr(settings, "max_time", None):
        raise ValueError("With max_time, ranks would stop at different tokens. Use max_new_tokens.")
    if model.stages and model.is_running and not model.stages.is_in_lockstep:
        model.refuse(NeedsLockstep("The loss generates.", "Use dp_shard_size or tp_size."))
    _check_call(model, "generate", ("model_parallel", "ep", "fsdp"))
    _check_same_inputs(model, "generate", (args, kwargs))
    mesh, fsdp = model.mesh, model.fsdp
    # Ranks that compute one sequence must sample the same tokens.
    for generator in default_generators(mesh.device):
        generator.set_state(mesh.model_parallel.broadcast_object(generator.get_state()))
    gathers_once = fsdp is not None and not model.is_running and _has_room_to_gather(model)
    # Where ranks meet for each token, to gather weights or to reach experts, one that is done goes on until all are.
    kwargs["synced_gpus"] = bool(model.experts or (fsdp and (fsdp.towers or not gathers_once)))
    if model.is_running:
        return generate(*args, **kwargs)
    with (
        fsdp.gathering_once() if fsdp and gathers_once else nullcontext(),
        _inferring(model, in_groups=bool(model.stages) and _only_extends_its_cache(model, args, kwargs)),
    ):
        return running.run_in_lockstep(model, partial(generate, *args, **kwargs))


def score(model: ParallelModel, function: Callable[[], Any]) -> Any:
    """Run `function`, which calls the model without a cache, on all ranks. Here they share the work."""
    if model.is_running:
        return function()
    with as_shards(), ExitStack() as stack:
        _check_call(model, "the model", ("model_parallel", "ep", "fsdp"))
        if not torch.is_grad_enabled():
            stack.enter_context(_inferring(model, in_groups=True))
            stack.enter_context(model.context.active(None) if model.context else nullcontext())
        return running.run_in_lockstep(model, function)


def _inferring(model: ParallelModel, *, in_groups: bool) -> AbstractContextManager[None]:
    """Axes draw seeds for dropout even if there is none. That must not change what `generate` samples."""
    groups = RowGroups(model) if in_groups and can_be_grouped(model) else None
    calls = itertools.count(checksum(torch.get_rng_state()))

    def around(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with own_stream(model.mesh.device, next(calls), model.mesh.dp.rank, advances=False):
            return groups(module, forward, *args, **kwargs) if groups else forward(*args, **kwargs)

    return temporarily(model.backbones, "wrapper", around)


def _only_extends_its_cache(model: ParallelModel, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether this call of `generate` neither reorders nor crops it, and no script sees it."""
    if args[1:] or instances_in(Cache, kwargs) or kwargs.get("custom_generate"):
        return False
    options = {name: value for name, value in kwargs.items() if name != "generation_config"}
    settings, _ = model.structure.model._prepare_generation_config(kwargs.get("generation_config"), **options)
    mode = settings.get_generation_mode(kwargs.get("assistant_model"))
    return mode in (GenerationMode.SAMPLE, GenerationMode.GREEDY_SEARCH) and not settings.return_dict_in_generate


def _has_room_to_gather(model: ParallelModel) -> bool:
    """Half of the free memory is left to the cache. All ranks agree."""
    fsdp, mesh = model.fsdp, model.mesh
    assert fsdp is not None
    return all(
        mesh.world.all_gather_object(fsdp.may_gather_once and 2 * fsdp.gathered_bytes() < free_bytes(mesh.device))
    )


def _check_call(model: ParallelModel, what: str, groups: tuple[str, ...]) -> None:
    for other in _models if model.stages and not model.is_running else ():
        if other.is_running and other.mesh is model.mesh and other.stages and not other.stages.is_in_lockstep:
            other.refuse(NeedsLockstep("The loss calls a second model that is partitioned into stages.", ""))
    model.mesh.check_all_call(what, groups)


def _check_same_inputs(model: ParallelModel, what: str, inputs: Any) -> None:
    sums = model.mesh.model_parallel.all_gather_object(checksum(inputs))
    if len(set(sums)) > 1:
        raise ValueError(
            f"{what} was given different inputs on ranks that hold parts of one model. Give them the same, and split "
            "prompts by `trainer.accelerator.process_index`, which counts only data-parallel ranks."
        )
