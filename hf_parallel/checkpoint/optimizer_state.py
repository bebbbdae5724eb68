"""An optimizer's state by parameter name, in terms that no layout changes, and the way back into an optimizer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, Self

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from hf_parallel.checkpoint import dcp
from hf_parallel.data_parallel.state_placement import Placement
from hf_parallel.utils.optimizer_references import optimizers_in, state_table
from hf_parallel.utils.pytree import map_tensors, tensors_in
from hf_parallel.weights.sharded import ShardedWeights

States = dict[str, dict[str, Any]]  # by the parameter's name, and then by field
_MEMBERS = ("params", "param_names")
# How the update is computed is this run's choice: a fused kernel may not exist here.
_KEPT = ("param_names", "fused", "foreach", "capturable")


@dataclass(frozen=True)
class StateToSave:
    """What this rank is the one to write."""

    elementwise: dcp.Entries  # an entry for each value, under "name/field"
    whole: States  # any other tensors, such as factors or the scales of blocks
    small: States  # step counts and the like

    @classmethod
    def of(cls, optimizer: Optimizer, placement: Placement, keep: Callable[[Tensor], Tensor]) -> Self:
        table, elementwise, whole, small = state_table(optimizer), {}, States(), States()
        for name, parameter in placement.parameters.items():
            for key, value in table.get(parameter, {}).items() if placement.is_primary(name) else ():
                if type(value) in (Tensor, DTensor) and value.ndim and value.shape == placement.shape(name):
                    elementwise[f"{name}/{key}"] = placement.weights.specs[name].shape, placement.blocks(name, value)
                else:
                    kind = whole if any(tensor.numel() > 1 for tensor in tensors_in(value)) else small
                    kind.setdefault(name, {})[key] = map_tensors(keep if kind is whole else _copy_of_scalar, value)
        return cls(elementwise, whole, small)


def _copy_of_scalar(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", copy=True)


def groups_to_save(optimizer: Optimizer, placement: Placement) -> list[dict[str, Any]]:
    """All ranks call this. A group may count steps, so its options are those of a rank that updates some of it."""
    weights = placement.weights
    updated = {p for name, p in placement.parameters.items() if p.requires_grad and placement.shape(name) is not None}
    mine = [
        (not updated.isdisjoint(group["params"]), {key: group[key] for key in group if key not in _MEMBERS})
        for group in optimizer.param_groups
    ]
    of_ranks = zip(*weights.mesh.world.all_gather_object(map_tensors(Tensor.cpu, mine)), strict=True)
    return [
        {**max(offers, key=itemgetter(0))[1], "params": members}
        for offers, members in zip(of_ranks, group_members(weights, optimizer), strict=True)
    ]


def group_members(weights: ShardedWeights, optimizer: Optimizer) -> list[list[str]]:
    """The names in each parameter group, over all stages, in the model's order."""
    names = {parameter: name for name, parameter in weights.parameters().items()}
    mine = [{names[parameter] for parameter in group["params"]} for group in optimizer.param_groups]
    members = [set().union(*stages) for stages in zip(*weights.mesh.pp.all_gather_object(mine), strict=True)]
    return [[name for name in weights.parameter_names if name in group] for group in members]


def restore_optimizer(
    optimizer: Optimizer, weights: ShardedWeights, groups: list[dict[str, Any]], states: Mapping[str, Any]
) -> None:
    """`states` holds this rank's share of each parameter's state, by name."""
    parameters, ours = weights.parameters(), optimizer.param_groups
    names = {parameter: name for name, parameter in parameters.items()}
    restored = [
        {**saved, **{key: group[key] for key in _KEPT if key in group}, "params": [names[p] for p in group["params"]]}
        for saved, group in zip(groups, ours, strict=True)
    ]
    held = {name: states[name] for group in restored for name in group["params"] if states.get(name)}
    if len(optimizers_in(optimizer)) == 1:
        optimizer.load_state_dict({"state": held, "param_groups": restored})
        restored, optimizer.param_groups = optimizer.param_groups, ours  # A wrapper may share these very groups.
    else:  # Its `load_state_dict` has a format of its own, with the state of the optimizers in it.
        on_device = map_tensors(lambda tensor: tensor.to(weights.mesh.device) if tensor.ndim else tensor, held)
        state_table(optimizer).update({parameters[name]: state for name, state in on_device.items()})
    for group, options in zip(ours, restored, strict=True):
        group.update(options, params=group["params"])
