"""`generate`, and plain calls of the model, outside a step. All ranks that hold a part of the model make them."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

import torch

from hf_parallel.modeling.introspection import without_adapters
from hf_parallel.parallelize.model import ParallelModel
from hf_parallel.utils.patching import around_forward
from hf_parallel.utils.pytree import checksum
from hf_parallel.utils.rng import default_generators


def allow_direct_calls(model: ParallelModel) -> None:
    inner = without_adapters(model.module)
    if model.stages:
        around_forward(inner, partial(_forward, model))
    if model.config.shards_weights and hasattr(inner, "generate"):
        inner.generate = update_wrapper(partial(_generate, model, inner.generate), inner.generate)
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
    if not model.is_running:
        if model.module.training and torch.is_grad_enabled():
            raise ValueError(
                "This model is partitioned into pipeline stages, which only the Trainer or `loop.backward` can train. "
                "To look at its outputs, call it under torch.no_grad() or after model.eval(), on all ranks."
            )
        _check_same_inputs(model, "The model", (args, kwargs))
    return model.run_in_lockstep(partial(forward, *args, **kwargs))


def _generate(model: ParallelModel, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("cache_implementation") == "paged":
        raise ValueError("Continuous batching needs a whole model. Remove cache_implementation='paged'.")
    settings = kwargs.get("generation_config") or (args[1:2] or [getattr(model.module, "generation_config", None)])[0]
    if kwargs.get("max_time") or getattr(settings, "max_time", None):
        raise ValueError("With max_time, ranks would stop at different tokens. Use max_new_tokens.")
    _check_same_inputs(model, "generate", (args, kwargs))
    mesh = model.mesh
    # Ranks that compute one sequence must sample the same tokens.
    for generator in default_generators(mesh.device):
        generator.set_state(mesh.model_parallel.broadcast_object(generator.get_state()))
    # Sharded weights are gathered for each token, so a rank that is done must go on until all are.
    kwargs["synced_gpus"] = model.fsdp is not None
    return model.run_in_lockstep(partial(generate, *args, **kwargs))


def _check_same_inputs(model: ParallelModel, what: str, inputs: Any) -> None:
    mesh = model.mesh
    with mesh.all_ranks_call(what):
        sums = mesh.model_parallel.all_gather_object(checksum(inputs))
    if len(set(sums)) > 1:
        raise ValueError(
            f"{what} was given different inputs on ranks that hold parts of one model. Give them the same, and split "
            "prompts by `trainer.accelerator.process_index`, which counts only data-parallel ranks."
        )
