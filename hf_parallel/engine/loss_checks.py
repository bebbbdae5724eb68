"""Noticing a user's loss that reads weights, activations or gradients, and takes a rank's shards for the whole."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor

from hf_parallel.distributed.mesh import Axis
from hf_parallel.parallelize.model import ParallelModel
from hf_parallel.utils.pytree import instances_in, map_instances
from hf_parallel.utils.torch_function import METADATA, function_name

_NEEDS_NO_VALUES = {*METADATA, "requires_grad_", "element_size", "nelement", "is_meta"}


class FirstInnerBackward(ValueError):
    """The loss takes a gradient through the model. Its rows may have been shared out, so the step starts again."""


class SealedParameter(Tensor):
    """May be counted or frozen, as PEFT does to switch adapters, but not read."""

    parameter: Tensor
    refuse: Callable[[ValueError], NoReturn]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function_name(func) not in _NEEDS_NO_VALUES:
            cause = "The loss goes over the model's parameters, of which a rank has only some. Use dp_replicate_size."
            instances_in(cls, (args, kwargs))[0].refuse(ValueError(cause))
        return func(*map_instances(cls, lambda sealed: sealed.parameter, args), **kwargs or {})


@contextmanager
def sealing_parameters(model: ParallelModel) -> Iterator[None]:
    named_parameters = model.module.named_parameters
    if not model.config.shards_weights:
        yield
        return

    def sealed(*args: Any, **kwargs: Any) -> Iterator[Any]:
        for number, (name, parameter) in enumerate(named_parameters(*args, **kwargs)):
            if number and kwargs.get("recurse", True):  # Scripts make tensors like the first.
                stand_in = torch.empty(0).as_subclass(SealedParameter)
                vars(stand_in).update(parameter=parameter, refuse=model.refuse)
                parameter = stand_in
            yield name, parameter

    model.module.named_parameters = sealed
    try:
        yield
    finally:
        del model.module.named_parameters


def check_inner_backward(model: ParallelModel) -> None:
    """In a backward pass through the model that a loss runs itself, as adversarial training does."""
    mesh, adds_to_weights = model.mesh, torch.autograd._is_checkpoint_valid()
    if model.context or model.fsdp:
        model.refuse(
            "The loss takes a gradient through the model, of which cp_size and dp_shard_size give a rank only a part. "
            "Use dp_replicate_size, tp_size or pp_size."
        )
    if adds_to_weights and mesh.dims.size("dp", "pp") > 1:
        model.refuse("The loss calls `backward`, whose gradients would not be weighted. Use `torch.autograd.grad`.")
    if not model.backbones.are_differentiated:
        model.refuse(FirstInnerBackward())


def disagreement(loss: Tensor, axes: Sequence[Axis], tolerance: float) -> ValueError | None:
    """For a loss that each rank of `axes` has computed whole, so that it must be the same on all."""
    for axis in axes:
        loss = axis.all_gather(loss)
    if loss.isfinite().all() and loss.max() - loss.min() > tolerance * loss.abs().max():
        return ValueError(
            "The loss differs between ranks that share a batch, so it reads a shard: of a weight, or of an activation "
            "that a hook has kept. Compute it from the model's outputs, or use dp_replicate_size."
        )
    return None
