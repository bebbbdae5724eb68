"""Making any optimizer give one process's update on sharded weights, and sharding its state over replicas (ZeRO-1).

The optimizer stays the script's own object, and its groups hold the model's parameters, as schedulers, scalers and
`zero_grad` expect. Only inside `step` do stand-ins take their place, which hold the values that this rank updates.
"""

import logging
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial, wraps
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.data_parallel.mixed_meshes import step_mesh_by_mesh
from hf_parallel.data_parallel.optimizer_trial import Behaviour, Reach, is_elementwise_state, is_figure, try_optimizer
from hf_parallel.data_parallel.owners import Owned
from hf_parallel.data_parallel.portions import all_gather_
from hf_parallel.data_parallel.scattered_grads import ScatteredGradients
from hf_parallel.data_parallel.state_placement import Placement, Sliced
from hf_parallel.distributed.shard_spec import local
from hf_parallel.utils.optimizer_references import (
    HOOK_TABLES,
    optimizers_in,
    parameters_of,
    rebound,
    scratch_copy,
    state_tables,
)
from hf_parallel.utils.parameter_attributes import attributes_of
from hf_parallel.utils.patching import temporarily
from hf_parallel.utils.profiling import phase
from hf_parallel.utils.pytree import map_tensors, tensors_in
from hf_parallel.weights.sharded import ShardedWeights

logger = logging.getLogger("hf_parallel")
_NEED_NO_TRIAL = (SGD, Adam, AdamW)  # but not their subclasses. They take FSDP's DTensors too.
_SHARDED = "_hf_parallel"  # the attribute under which an optimizer keeps its `ShardedOptimizer`


def shard_optimizer(
    optimizer: Optimizer, weights: ShardedWeights, config: ParallelConfig, gradients: ScatteredGradients
) -> None:
    """All ranks call this. An optimizer that is right as it is stays untouched."""
    for table in HOOK_TABLES:  # A wrapper may not have called the constructor of its base class.
        vars(optimizer).setdefault(table, OrderedDict())
    mesh = weights.mesh
    shards_state = config.shard_optimizer and mesh.replicate.size > 1
    if hasattr(optimizer, _SHARDED) or not (config.shards_weights or shards_state):
        return
    needs_no_trial = type(optimizer) in _NEED_NO_TRIAL
    behaviour = _behaviour_of(optimizer, weights)
    behaviour = behaviour if needs_no_trial else _agreed(mesh.world.all_gather_object(behaviour))
    _check(type(optimizer).__name__, behaviour, config, shards_state=shards_state, warns=mesh.world.rank == 0)
    if shards_state or (config.shards_matrices and not (needs_no_trial or behaviour.keeps_copies)):
        placement = _placement(behaviour, weights, shards_state=shards_state)
        sharded = ShardedOptimizer(optimizer, behaviour, placement, gradients, scatters=config.shard_optimizer)
        setattr(optimizer, _SHARDED, sharded)
    elif config.uses_fsdp and config.ep_size > 1:
        step_mesh_by_mesh(optimizer)
    if behaviour.draws and config.pp_size > 1:
        optimizer.register_step_post_hook(partial(_keep_tied, weights))


def placement_of(optimizer: Optimizer, weights: ShardedWeights) -> Placement:
    return sharded.placement if (sharded := getattr(optimizer, _SHARDED, None)) else Placement(weights)


class ShardedOptimizer:
    def __init__(
        self,
        optimizer: Optimizer,
        behaviour: Behaviour,
        placement: Placement,
        gradients: ScatteredGradients,
        *,
        scatters: bool,
    ) -> None:
        self._optimizer, self._behaviour, self.placement, self._gradients = optimizer, behaviour, placement, gradients
        self._names = {parameter: name for name, parameter in placement.parameters.items()}
        self._groups, self._scatters, self._is_inside = len(optimizer.param_groups), scatters, False
        self._mode: str | None = None
        self._place_state(self._all_gather_if_shard)  # That which the constructor has made, or earlier steps.
        self._scatter_gradients()
        self._wrap("step", self._step)
        self._wrap("load_state_dict", self._load)
        for inner in optimizers_in(optimizer)[1:]:
            if hasattr(inner, HOOK_TABLES[0]):
                inner.register_step_pre_hook(self._check_inside)
        for mode in ("train", "eval"):  # A schedule-free optimizer moves the weights in these.
            if callable(getattr(optimizer, mode, None)):
                self._wrap(mode, partial(self._switch, mode))

    def _wrap(self, name: str, wrapper: Callable[..., Any]) -> None:
        """As a bound method, which is what a scheduler expects to wrap in its turn."""
        stock = getattr(self._optimizer, name)

        @wraps(getattr(stock, "__func__", stock))
        def method(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
            return stock(*args, **kwargs) if self._is_inside else wrapper(stock, *args, **kwargs)

        setattr(self._optimizer, name, MethodType(method, self._optimizer))

    def _step(self, stock: Callable[..., Any], closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        """The closure and the script's hooks run outside, where they see the model as it is."""
        optimizer = self._optimizer
        before, after = (list(getattr(optimizer, table).values()) for table in HOOK_TABLES)
        for hook in before:
            hook(optimizer, (optimizer,), kwargs)
        with torch.enable_grad():
            loss = closure() if closure else None
        if len(optimizer.param_groups) != self._groups:
            self._admit_new_groups()
        self._scatter_gradients()  # Another optimizer of the same parameters may have dealt them out otherwise.
        due = [p for p in parameters_of(optimizer) if p.grad is not None or self._behaviour.needs_gradients]
        with self._gradients.bare(), self._standing_in(due) as has_work, ExitStack() as stack:
            for table in HOOK_TABLES:
                stack.enter_context(temporarily(optimizer, table, OrderedDict()))
            if has_work or self._behaviour.reach <= Reach.PARAMETER:  # It may count steps in its groups.
                stock(**kwargs)
        if isinstance(self.placement, Owned) and self._behaviour.keeps_figures:
            self._share_figures_of_first_parameters()
        for hook in after:
            hook(optimizer, (optimizer,), kwargs)
        return loss

    def _share_figures_of_first_parameters(self) -> None:
        """A scheduler may read the step or a norm from the state of each group's first, as Adafactor's does."""
        placement, state = self.placement, self._optimizer.state
        firsts = {self._names[p]: p for group in self._optimizer.param_groups for p in group["params"][:1]}
        mine = {
            name: {key: map_tensors(Tensor.cpu, x) for key, x in state[first].items() if is_figure(x)}
            for name, first in firsts.items()
            if placement.shape(name) is not None and first in state
        }
        for theirs in placement.weights.mesh.world.all_gather_object(mine):
            for name in (name for name in theirs.keys() & firsts.keys() if placement.shape(name) is None):
                state[firsts[name]].update(theirs[name])

    def _load(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """The state may be this rank's, or one process's."""
        stock(*args, **kwargs)
        self._mode = None
        self._place_state(lambda _, tensor: tensor)

    def _check_inside(self, inner: Optimizer, *_: object) -> None:
        if not self._is_inside:
            raise ValueError(
                f"The {type(inner).__name__} in {type(self._optimizer).__name__} was stepped on its own, and would "
                "update only this rank's values. Call the outer `step`, or use dp_replicate_size alone."
            )

    def _switch(self, mode: str, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if (mode, args, kwargs) != (self._mode, (), {}):  # The Trainer calls `train` in every step.
            self._mode = None if args or kwargs else mode
            with self._gradients.bare(), self._standing_in(parameters_of(self._optimizer)):
                return stock(*args, **kwargs)
        return self._optimizer

    @contextmanager
    def _standing_in(self, due: list[nn.Parameter]) -> Iterator[bool]:
        """Gives whether this rank updates anything. At the end, all ranks have the new weights."""
        placement, due_here = self.placement, set(due)
        shards = {name: parameter for name, parameter in placement.parameters.items() if parameter in due_here}
        with phase("optimizer_collect"), torch.no_grad():
            values = placement.collect(shards)
            gradients = placement.collect({name: p.grad for name, p in shards.items() if p.grad is not None})
        stand_ins = {shards[name]: _stand_in(shards[name], values[name], gradients.get(name)) for name in values}
        self._map_state(lambda _, tensor: tensor.to_local() if isinstance(tensor, DTensor) else tensor)
        with (
            temporarily(self, "_is_inside", True),
            self._passing_over(due_here - stand_ins.keys()),
            rebound(self._optimizer, stand_ins),
        ):
            yield bool(stand_ins)
        self._check_state(stand_ins)
        self._map_state(placement.as_stored)
        with phase("optimizer_all_gather"), torch.no_grad():
            placement.deliver(shards, {name: stand_ins[shards[name]].detach() for name in values})
            all_gather_([(local(shards[name]), each) for name, each in placement.portions.items() if name in shards])

    @contextmanager
    def _passing_over(self, others: set[nn.Parameter]) -> Iterator[None]:
        """Other ranks' parameters keep their places in the groups if they can, as an optimizer may go by those."""
        with ExitStack() as stack:
            for parameter in others:
                stack.enter_context(temporarily(parameter, "grad", None))
            for each in optimizers_in(self._optimizer) if self._behaviour.needs_gradients else ():
                for group in each.param_groups:
                    kept = [parameter not in others for parameter in group["params"]]
                    for key in group.keys() & {"params", "param_names"}:
                        stack.callback(group.__setitem__, key, group[key])
                        group[key] = [entry for entry, is_kept in zip(group[key], kept, strict=True) if is_kept]
            yield

    def _map_state(self, function: Callable[[str, Tensor], Tensor]) -> None:
        if type(self.placement) is Placement:  # The others keep plain tensors.
            for table in state_tables(self._optimizer):
                for parameter in table.keys() & self._names.keys():
                    table[parameter] = map_tensors(partial(function, self._names[parameter]), table[parameter])

    def _check_state(self, stand_ins: Mapping[nn.Parameter, Tensor]) -> None:
        for table in state_tables(self._optimizer) if self._behaviour.reach == Reach.VALUE else ():
            for parameter, stand_in in stand_ins.items():
                if not is_elementwise_state(table.get(parameter), stand_in.shape):
                    raise self._surprise(f"for {self._names[parameter]}")

    def _admit_new_groups(self) -> None:
        self._groups, unstepped = len(self._optimizer.param_groups), scratch_copy(self._optimizer)
        for table in state_tables(unstepped):
            for parameter in [parameter for parameter, state in table.items() if tensors_in(state)]:
                del table[parameter]
        if self._behaviour.reach < _behaviour_of(unstepped, self.placement.weights).reach != Reach.UNKNOWN:
            raise self._surprise("in a group that was added later")

    def _surprise(self, where: str) -> ValueError:
        return ValueError(
            f"{type(self._optimizer).__name__} looks at more values {where} than it did in its trial, and a rank holds "
            "only some. Give such parameters an optimizer of their own, or use dp_replicate_size alone."
        )

    def _place_state(self, as_whole: Callable[[str, Tensor], Tensor]) -> None:
        for table in state_tables(self._optimizer):
            for parameter, name in self._names.items():
                state = map_tensors(partial(as_whole, name), table.pop(parameter, {}))
                if share := self.placement.share_of(name, state):
                    table[parameter] = share

    def _all_gather_if_shard(self, name: str, state: Tensor) -> Tensor:
        weights, parameter = self.placement.weights, self.placement.parameters[name]
        is_shard = state.ndim and state.shape == parameter.shape
        return weights.specs[name].all_gather(state, weights.mesh) if is_shard else state

    def _scatter_gradients(self) -> None:
        portions = self.placement.portions
        if self._scatters and portions:
            self._gradients.scatter({p: portions[self._names[p]] for p in parameters_of(self._optimizer)})


def _placement(behaviour: Behaviour, weights: ShardedWeights, *, shards_state: bool) -> Placement:
    if behaviour.reach == Reach.VALUE:
        return Sliced(weights) if shards_state else Placement(weights)
    # A parameter with next to no state, as under Adafactor, is still work.
    costs = {name: weights.specs[name].shape.numel() * max(size, 1) for name, size in behaviour.state_bytes.items()}
    return Owned(weights, costs, one_owner=behaviour.reach > Reach.PARAMETER and weights.mesh.pp.size == 1)


@torch.no_grad()
def _keep_tied(weights: ShardedWeights, optimizer: Optimizer, *_: object) -> None:
    """Stages draw different numbers for their copies of a tied weight, so all take the first one's update."""
    parameters, updated = weights.parameters(), set(parameters_of(optimizer))
    for name in weights.parameter_names:
        if len(stages := weights.specs[name].pp_ranks) > 1:
            holders = weights.mesh.among(stages)
            if parameters.get(name) in updated:
                dist.broadcast(local(parameters[name]).detach(), group=holders.group, group_src=0)


def _stand_in(parameter: nn.Parameter, values: Tensor, gradient: Tensor | None) -> nn.Parameter:
    stand_in = nn.Parameter(values, parameter.requires_grad)
    stand_in.grad = gradient
    vars(stand_in).update(attributes_of(parameter))
    return stand_in


def _behaviour_of(optimizer: Optimizer, weights: ShardedWeights) -> Behaviour:
    if type(optimizer) in _NEED_NO_TRIAL:
        return Behaviour(Reach.VALUE)
    names = {parameter: name for name, parameter in weights.parameters().items()}
    shapes = {name: spec.shape for name, spec in weights.specs.items()}
    return try_optimizer(optimizer, names, shapes, weights.mesh.device)


def _agreed(behaviours: list[Behaviour]) -> Behaviour:
    """Each stage has tried its own parameters."""
    return replace(
        max(behaviours, key=lambda each: each.reach),
        needs_gradients=any(each.needs_gradients for each in behaviours),
        keeps_copies=any(each.keeps_copies for each in behaviours),
        draws=any(each.draws for each in behaviours),
        keeps_figures=any(each.keeps_figures for each in behaviours),
        state_bytes={name: size for each in behaviours for name, size in each.state_bytes.items()},
    )


def _check(kind: str, behaviour: Behaviour, config: ParallelConfig, *, shards_state: bool, warns: bool) -> None:
    if behaviour.reach == Reach.OTHER_RANKS:
        raise ValueError(
            f"{kind} runs collectives of its own, which take every rank to hold the same weights. Use its version for "
            "one device: hf_parallel spreads the work."
        )
    if behaviour.reach == Reach.MODEL and config.pp_size > 1:
        raise ValueError(
            f"{kind} updates each parameter by what it sees of the others, and a pipeline stage holds only some. "
            "Use axes other than pp_size. If it clips by the global norm, leave that to max_grad_norm."
        )
    if behaviour.keeps_copies and (shards_state or (config.shards_matrices and behaviour.reach > Reach.VALUE)):
        raise ValueError(
            f"{kind} keeps a tensor for each parameter outside its `state`, where it cannot follow the parameter to "
            "the rank that updates it. Keep it in `self.state[parameter]`."
        )
    if behaviour.reach == Reach.MODEL:
        cause = "updates each parameter by what it sees of the others"
    else:
        cause = f"could not be tried on small parameters ({behaviour.failure})"
    if behaviour.reach > Reach.PARAMETER and warns:
        outcome = "Rank 0 updates the whole model, and holds all optimizer state."
        logger.warning("%s %s. %s", kind, cause, outcome if config.pp_size == 1 else "Each stage steps on its own.")
