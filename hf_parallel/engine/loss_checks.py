"""Noticing a user's loss that reads weights or activations itself, and so takes a rank's shards for the whole."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from hf_parallel.distributed.mesh import Mesh
from hf_parallel.parallelize.model import ParallelModel


@contextmanager
def watching_the_loss(model: ParallelModel) -> Iterator[None]:
    named_parameters = model.module.named_parameters
    if not model.config.shards_weights:
        yield
        return

    def watched(*args: Any, **kwargs: Any) -> Iterator[Any]:
        # Only a walk past the first counts: `model.device` and `model.dtype` look at that.
        for number, entry in enumerate(named_parameters(*args, **kwargs)):
            if number == 1 and kwargs.get("recurse", True):
                model.refuse(
                    "The loss goes over the model's parameters, of which a rank has only some. Use dp_replicate_size."
                )
            yield entry

    head_uses = _head_uses(model)
    model.module.named_parameters = watched
    try:
        yield
    finally:
        del model.module.named_parameters
    if model.head and model.head.is_split and _head_uses(model) == head_uses:
        model.refuse("The loss does not call the model's head, whose weight is split by tp_size. Use dp_shard_size.")


def _head_uses(model: ParallelModel) -> int:
    return (model.head.calls if model.head else 0) + (model.whole_head.reads if model.whole_head else 0)


def disagreement(loss: Tensor, mesh: Mesh, tolerance: float) -> str | None:
    """Tensor and context ranks each compute a user's loss whole, so it must be the same on all."""
    losses = mesh.cp.all_gather(mesh.tp.all_gather(loss))
    if losses.isfinite().all() and losses.max() - losses.min() > tolerance * losses.abs().max():
        return (
            "The loss differs between ranks that share a batch, so it reads a shard: of a weight, or of an activation "
            "that a hook has kept. Compute it from the model's outputs, or use dp_replicate_size."
        )
    return None
