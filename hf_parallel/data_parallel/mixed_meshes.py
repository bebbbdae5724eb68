"""Updating experts, which FSDP shards over other ranks or not at all, with one optimizer beside all other weights."""

from collections import defaultdict
from typing import Any
from weakref import WeakSet

from torch.optim import Optimizer

_prepared = WeakSet[Optimizer]()


def step_mesh_by_mesh(optimizer: Optimizer) -> None:
    """A fused update takes only tensors of one mesh. Groups are split just for it, so a checkpoint's stay the same."""
    split: list[tuple[dict[str, Any], list[dict[str, Any]]]] = []

    def before(*_: object) -> None:
        split[:] = [(group, _parts(group)) for group in optimizer.param_groups]
        optimizer.param_groups[:] = [part for _, parts in split for part in parts]

    def after(*_: object) -> None:
        for group, parts in split:
            for part in parts[:1]:  # Some optimizers count their steps there.
                group.update(part, params=group["params"])
        optimizer.param_groups[:] = [group for group, _ in split]

    if optimizer not in _prepared:  # The Trainer prepares it again for each run.
        _prepared.add(optimizer)
        optimizer.register_step_pre_hook(before)
        optimizer.register_step_post_hook(after)


def _parts(group: dict[str, Any]) -> list[dict[str, Any]]:
    by_mesh = defaultdict(list)
    for parameter in group["params"]:
        by_mesh[getattr(parameter, "device_mesh", None)].append(parameter)
    return [{**group, "params": parameters} for parameters in by_mesh.values()]
