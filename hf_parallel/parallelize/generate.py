"""`generate`, and plain calls of the model, outside a step. All ranks that hold a part of the model make them."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any
from weakref import WeakSet

import torch

from hf_parallel.modeling.introspection import without_adapters
from hf_parallel.parallelize import running
from hf_parallel.parallelize.model import ParallelModel
from hf_parallel.pipeline_parallel.lockstep import NeedsLockstep
from hf_parallel.utils.patching import around_forward
from hf_parallel.utils.pytree import checksum
from hf_parallel.utils.rng import default_generators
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
    mesh = model.mesh
    # Ranks that compute one sequence must sample the same tokens.
    for generator in default_generators(mesh.device):
        generator.set_state(mesh.model_parallel.broadcast_object(generator.get_state()))
    # Ranks meet for each token, to gather weights or to reach experts, so a rank that is done must go on until all are.
    kwargs["synced_gpus"] = model.data_ranks_meet
    return running.run_in_lockstep(model, partial(generate, *args, **kwargs))


def _check_call(model: ParallelModel, what: str, groups: tuple[str, ...]) -> None:
    for other in _models if model.stages and not model.is_running else ():
        if other.is_running and other.mesh is model.mesh:
            other.refuse(
                "Under pp_size the loss cannot call a copy of the sharded model, as stages run it at different times. "
                "Copy or load the teacher before the Trainer is built, or use dp_shard_size or tp_size."
            )
    model.mesh.check_all_call(what, groups)


def _check_same_inputs(model: ParallelModel, what: str, inputs: Any) -> None:
    sums = model.mesh.model_parallel.all_gather_object(checksum(inputs))
    if len(set(sums)) > 1:
        raise ValueError(
            f"{what} was given different inputs on ranks that hold parts of one model. Give them the same, and split "
            "prompts by `trainer.accelerator.process_index`, which counts only data-parallel ranks."
        )
