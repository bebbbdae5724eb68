"""Noticing a user's loss that works on weights itself, and so would take a rank's shards for the whole."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hf_parallel.parallelize import ParallelModel


@contextmanager
def watching_the_loss(model: ParallelModel) -> Iterator[None]:
    config, named_parameters = model.config, model.module.named_parameters
    if config.tp_size * config.pp_size * config.dp_shard_size == 1:
        yield
        return

    def watched(*args: Any, **kwargs: Any) -> Iterator[Any]:
        yield from named_parameters(*args, **kwargs)
        # Only a walk to the end counts: `model.device` and `model.dtype` look at the first.
        if kwargs.get("recurse", True):
            model.note_fault(
                "The loss goes over the model's parameters, of which a rank has only some.", "dp_replicate_size"
            )

    head_calls = model.head.calls if model.head else 0
    model.module.named_parameters = watched
    try:
        yield
    finally:
        del model.module.named_parameters
    if model.head and model.head.is_split and model.head.calls == head_calls:
        model.note_fault("The loss does not call the model's head, whose weight is split by tp_size.")
