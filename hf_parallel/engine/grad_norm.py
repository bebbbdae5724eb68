"""The norm of the whole model's gradient, and refusing torch's own clipping, which would take that of a shard."""

import weakref
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grad

from hf_parallel.distributed.shard_spec import local
from hf_parallel.utils.patching import temporarily
from hf_parallel.weights.sharded import ShardedWeights

_LONGEST_CPU_SUM = 2**14  # A longer one in fp32 loses digits, and by how much would depend on the layout.
_guard = ExitStack()
_awaiting_update: dict[int, set[Tensor]] = {}  # the parameters with gradients, for each guarded model
_used_gradients: set[weakref.ref[Any]] = set()  # for each optimizer that has stepped, the memory of one, while it lasts


def gradients_of(weights: ShardedWeights) -> dict[str, Tensor]:
    return {name: gradient for name, p in weights.parameters().items() if (gradient := p.grad) is not None}


def gradient_norm(weights: ShardedWeights, gradients: Mapping[str, Tensor], scattered: Container[str] = ()) -> Tensor:
    """Each copy of a value adds its share, so that a non-finite one is seen by all.

    Of a `scattered` gradient, one replica has each value, and the others have zeros.
    """
    by_copies, squares = defaultdict(list), [torch.zeros((), device=weights.mesh.device)]
    for name, gradient in gradients.items():
        replicas = weights.mesh[weights.specs[name].replicate].size if name in scattered else 1
        for copies, values in weights.values_by_copies(name, gradient):
            if values.is_cpu and values.numel() > _LONGEST_CPU_SUM:
                values = torch.linalg.vector_norm(values, dim=-1, dtype=torch.float32)
            by_copies[copies // replicas, values.dtype].append(values)
    for (copies, _), tensors in by_copies.items():
        squares.append(torch.stack(torch._foreach_norm(tensors, 2, dtype=torch.float32)).square().sum() / copies)
    return weights.mesh.world.all_reduce_(torch.stack(squares).sum()).sqrt()


def scale_gradients(gradients: Mapping[str, Tensor], factor: Tensor) -> None:
    if gradients:
        torch._foreach_mul_([local(gradient) for gradient in gradients.values()], factor)


def refuse_torch_clipping(weights: ShardedWeights) -> None:
    """Scripts may have imported `clip_grad_norm_` already, so this wraps what it calls, while there are gradients."""
    stock = clip_grad._clip_grads_with_norm_

    def clip(parameters: Sequence[Tensor], *args: Any, **kwargs: Any) -> None:
        if _is_a_share(set(parameters), weights):
            raise ValueError(
                "torch.nn.utils.clip_grad_norm_ would take the norm of one rank's share of the model. "
                "Use accelerator.clip_grad_norm_, or the Trainer's max_grad_norm."
            )
        stock(parameters, *args, **kwargs)

    if weights.mesh.dims.size("tp", "ep", "pp") > 1:  # FSDP's shards torch knows.
        if id(weights) not in _awaiting_update:
            _guard.enter_context(temporarily(clip_grad, "_clip_grads_with_norm_", clip))
        _awaiting_update[id(weights)] = {p for p in weights.parameters().values() if p.grad is not None}


@torch.no_grad()
def allow_torch_clipping(updated: Iterable[Tensor]) -> None:
    """Once these gradients are gone, and every other optimizer has stepped too. Until then a script may read a norm."""
    if _awaiting_update:
        updated = set(updated)
        for parameters in _awaiting_update.values():
            parameters -= updated
        if (gradient := next((p.grad for p in updated if p.grad is not None), None)) is not None:
            _used_gradients.add(weakref.ref(local(gradient).untyped_storage(), _end_guard_if_idle))
        _end_guard_if_idle()


def _end_guard_if_idle(freed: Any = None) -> None:
    _used_gradients.discard(freed)
    if not (_used_gradients or any(_awaiting_update.values())):
        _guard.close()
        _awaiting_update.clear()


def _is_a_share(given: set[Tensor], weights: ShardedWeights) -> bool:
    """A layer that this rank holds whole may be clipped on its own."""
    trained = {parameter: name for name, parameter in weights.parameters().items() if parameter.requires_grad}
    has_a_shard = any(weights.specs[name].shards for parameter, name in trained.items() if parameter in given)
    return has_a_shard or (weights.mesh.pp.size > 1 and len(trained) > 1 and trained.keys() <= given)
