"""Copying a transformed model without what the transformation has added, which is bound to the original's objects."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from hf_parallel.utils.patching import packages_behind
from hf_parallel.weights.lazy_tensor import LazyTensor
from hf_parallel.weights.sharded import ShardedWeights

State = dict[str, Any]
_ADDED_LATER = ("_hf_parallel", "_original_forward", "_is_accelerate_prepared", "__deepcopy__")
_TABLES = (
    "_modules",
    "_forward_pre_hooks",
    "_forward_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)


class Unprepared:
    """Made before a model is transformed. It keeps no weights, and undoes only our changes, and not the script's."""

    def __init__(self, model: nn.Module) -> None:
        self._classes = {module: type(module) for module in model.modules()}
        self._before = {module: _state_of(module) for module in self._classes}
        self._after: dict[nn.Module, State] = {}
        self._is_trained = {name: parameter.requires_grad for name, parameter in model.named_parameters()}

    def note_changes(self, weights: ShardedWeights) -> None:
        with weights.all_modules():
            self._after = {module: _state_of(module) for module in self._classes}

    def copy(self, weights: ShardedWeights, memo: dict[int, Any]) -> Any:
        """Where weights are sharded, those of the copy are whole in shape, and have no values yet."""
        with weights.all_modules():
            modules = [part for part in weights.model.modules() if part in self._classes and id(part) not in memo]
            states = {module: self._state_without_changes(module) for module in modules}
            owners = dict(weights.model.named_modules(remove_duplicate=False))
        memo.update({id(module): object.__new__(self._classes[module]) for module in modules})
        if weights.is_spread:
            empty = {name: _empty(weights, name, trained) for name, trained in self._is_trained.items()}
            for alias, name in weights.names.items():
                if name in empty:
                    path, _, slot = alias.rpartition(".")
                    states[owners[path]]["_parameters"][slot] = memo[id(empty[name])] = empty[name]
        for module, state in states.items():
            vars(memo[id(module)]).update(deepcopy(state, memo))
        memo.setdefault(id(memo), []).append(states)  # as `deepcopy` keeps alive what it has numbered
        return memo[id(weights.model)]

    def _state_without_changes(self, module: nn.Module) -> State:
        before, after, now = self._before[module], self._after[module], _state_of(module)
        state = _undone(now, before, after)
        for table in _TABLES:
            state[table] = _undone(now[table], before[table], after[table])
        state["_parameters"] = before["_parameters"] | module._parameters  # in their first order
        for slot in state["_parameters"]:  # a pipeline's placeholders
            state.pop(slot, None)
        if "forward" in state and "hf_parallel" in packages_behind(state["forward"]):
            del state["forward"]
            state |= {"forward": before["forward"]} if "forward" in before else {}
        return {name: value for name, value in state.items() if not name.startswith(_ADDED_LATER)}


def _state_of(module: nn.Module) -> State:
    tables = {name: vars(module)[name].copy() for name in _TABLES}
    return vars(module) | tables | {"_parameters": dict.fromkeys(module._parameters)}


def _undone(now: Any, before: Any, after: Any) -> Any:
    """`now`, but for what differs between `before` and `after`."""
    undone = now.copy()
    for key in (key for key in after if key not in before or after[key] is not before[key]):
        if key in before:
            undone[key] = before[key]
        else:
            undone.pop(key, None)
    return undone


def _empty(weights: ShardedWeights, name: str, is_trained: bool) -> Tensor:
    spec = weights.specs[name]
    lazy = LazyTensor.of(spec.shape, spec.dtype, lambda box: torch.zeros((), dtype=spec.dtype).expand([*map(len, box)]))
    vars(lazy)["_is_param"] = True  # as `nn.Parameter` would mark it, after a `detach` that would read it
    return lazy.requires_grad_(is_trained)
