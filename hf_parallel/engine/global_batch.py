"""Joining batches into the one that a single process would have loaded."""

import pickle
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_parallel.context_parallel.collator import IGNORED_LABEL, WHOLE
from hf_parallel.engine.dataloader import DummyBatch, LoadedBatch
from hf_parallel.engine.loss_weights import Inputs, rows_of
from hf_parallel.engine.rounds import Join
from hf_parallel.modeling.packing import joined_boundaries
from hf_parallel.parallelize.model import ParallelModel
from hf_parallel.pipeline_parallel.microbatch import is_media
from hf_parallel.utils.pytree import checksum, map_tensors, tensors_in
from hf_parallel.utils.rng import seeded, seeded_everywhere

_TYPES = ("token_type_ids", "mm_token_type_ids")  # A batch without images may lack them.


class Part(NamedTuple):
    """A batch on the host, for other ranks."""

    batch: dict[str, Any]
    samples: bytes | None  # pickled, of all the loaded batch that it is or comes from


def part_of(batch: Inputs) -> Part:
    on_host = map_tensors(lambda tensor: tensor.to("cpu", copy=True), dict(batch.get(WHOLE, batch)))
    return Part(on_host, batch.samples if isinstance(batch, LoadedBatch) else None)


def parts_of_all_ranks(batches: Sequence[Inputs], model: ParallelModel) -> list[Part]:
    """In the order in which one process would have read them."""
    mine = [None if isinstance(batch, DummyBatch) else part_of(batch) for batch in batches]
    return [part for turn in zip(*model.mesh.dp.all_gather_object(mine), strict=True) for part in turn if part]


def collator_mixes_rows(batch: Inputs) -> bool:
    """As one does that normalizes weights. Parts of batches cannot be collated again, so a trial would not show it."""
    if not (isinstance(batch, LoadedBatch) and batch.is_part and batch.collator and batch.samples):
        return False
    with seeded_everywhere(0, torch.device("cpu")):
        once, again, twice = (
            batch.collator([sample for _ in range(times) for sample in pickle.loads(batch.samples)])
            for times in (1, 1, 2)
        )
    columns = [name for name, x in once.items() if isinstance(x, Tensor) and x.is_floating_point() and x.ndim]
    steady = [name for name in columns if torch.equal(once[name], again[name])]
    return any(not torch.allclose(2 * once[name].double().nansum(), twice[name].double().nansum()) for name in steady)


def joined(
    parts: Sequence[Part], mine: Sequence[Inputs], model: ParallelModel, join: Join | None = None
) -> list[tuple[dict[str, Any], int]]:
    """One batch, the same on all ranks, with the number of its parts. Batches of different datasets stay apart.

    This rank's own batches, `mine`, know the collator. If that cannot make the batch, `join` may.
    """
    by_dataset, collator = defaultdict(list), getattr(mine[0], "collator", None)
    for part in parts:
        columns = {name: value for name, value in part.batch.items() if not (is_media(name) or name in _TYPES)}
        by_dataset[frozenset((name, v if isinstance(v, str) else None) for name, v in columns.items())].append(part)
    world = model.mesh.world
    with world.failing_together(), seeded(0, torch.device("cpu")):
        batches = [(_joined(group, collator, join, model), len(group)) for group in by_dataset.values()]
    return batches if len(set(world.all_gather_object(checksum(batches)))) == 1 else world.broadcast_object(batches)


def _joined(
    parts: Sequence[Part], collator: Callable[[Any], Any] | None, join: Join | None, model: ParallelModel
) -> dict[str, Any]:
    """By the collator. If that is random, or a batch has been changed or split since, it shows only how to pad."""
    batches, template = [part.batch for part in parts], {}
    if len(parts) == 1:
        return batches[0]
    if collator and all(part.samples for part in parts):

        def collated(*chosen: Any) -> dict[str, Any]:
            batch = collator([sample for part in chosen for sample in pickle.loads(part.samples)])
            return dict(batch.get(WHOLE, batch))

        template = collated(*parts)
        if all(is_same(collated(part), part.batch) for part in parts):
            return template
    if join:
        return join(batches)
    padding = getattr(getattr(model.structure.model, "config", None), "pad_token_id", None) or 0
    types = [name for name in _TYPES if any(name in batch for batch in batches)]
    batches = [each | {name: 0 * each["input_ids"] for name in types if name not in each} for each in batches]
    whole = _concatenated(batches, template, {"input_ids": padding})
    return whole | reduce(joined_boundaries, batches)


def is_same(one: Any, other: Any) -> bool:
    """Of two batches. Tensors are compared by their bytes, as a NaN equals nothing."""
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(is_same(one[name], other[name]) for name in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(is_same, one, other))
    if tensors_in(one) or tensors_in(other):
        return checksum(one) == checksum(other)
    return one is other or pickle.dumps(one) == pickle.dumps(other)


def _concatenated(batches: Sequence[Inputs], template: Inputs, paddings: Mapping[str, int]) -> dict[str, Any]:
    whole: dict[str, Any] = {}
    masks = [value for batch in (template, *batches) for name, value in batch.items() if name == "attention_mask"]
    pads_left = any(mask.ndim == 2 and not mask[:, 0].all() for mask in masks)
    for name in dict.fromkeys(name for batch in batches for name in batch):
        holders = [batch for batch in batches if name in batch]
        values = [batch[name] for batch in holders]
        if isinstance(values[0], Mapping):
            whole[name] = _concatenated(values, template.get(name, {}), paddings)
        elif not (is_media(name) or all(_is_by_row(batch[name], batch) for batch in holders)):
            whole[name] = values[0]
        elif isinstance(values[0], list):
            whole[name] = [entry for value in values for entry in value]
        elif len({value.shape[1:] for value in values}) == 1:
            whole[name] = torch.cat(values)
        else:
            shape = (sum(map(len, values)), *map(max, zip(*(value.shape[1:] for value in values), strict=True)))
            if getattr(template.get(name), "shape", None) == shape:
                padded = template[name].to(values[0].dtype, copy=True)
            else:
                padded = values[0].new_full(shape, _padding_of(name, [*holders, template], paddings))
            for rows, value in zip(padded.split(list(map(len, values))), values, strict=True):
                rows[:, *(slice(-size, None) if pads_left else slice(size) for size in value.shape[1:])] = value
            whole[name] = padded
    return whole


def _is_by_row(value: Any, batch: Inputs) -> bool:
    return (isinstance(value, list) or (isinstance(value, Tensor) and value.ndim > 0)) and len(value) == rows_of(batch)


def _padding_of(name: str, batches: Sequence[Inputs], paddings: Mapping[str, int]) -> float:
    for batch in batches:
        mask = batch.get("attention_mask")
        if mask is not None and name in batch and mask.shape == batch[name].shape[:2] and not mask.all():
            return batch[name][mask == 0].flatten()[-1].item()
    if name in paddings or name.endswith(("labels", "mask", "_ids", "_embeds")):
        return paddings.get(name, IGNORED_LABEL if name.endswith("labels") else 0)
    raise ValueError(
        f"A loss of your own needs batches joined into one, but they differ in length and do not show how {name!r} is "
        "padded. Pad them to a fixed length, or make that column in the collator."
    )
