"""What a script has done with a model's parameters before shards took their place, or does with those later."""

import weakref
from collections import OrderedDict
from typing import Any

from torch import nn

from hf_parallel.utils.parameter_attributes import attributes_of
from hf_parallel.weights.lazy_tensor import LazyTensor
from hf_parallel.weights.sharded import ShardedWeights

HOOK_KINDS = ("_backward_hooks", "_post_accumulate_grad_hooks")


class Originals:
    """It does not keep them alive, as each is freed when it has been sharded."""

    def __init__(self, model: nn.Module) -> None:
        self._parameters = {name: weakref.ref(parameter) for name, parameter in model.named_parameters()}
        self._hooks = {name: _hooks_of(parameter) for name, parameter in model.named_parameters()}
        self._attributes = {name: _attributes_of(parameter) for name, parameter in model.named_parameters()}

    def hand_over(self, weights: ShardedWeights) -> None:
        """A shard shares the original's tables of hooks, so that handles and later hooks on the original work too."""
        for name, reference in self._parameters.items():
            original, current = reference(), weights.attribute(name)
            if original is current:
                continue
            if original is not None:
                weights.replaced[original] = weights.names[name]
            if isinstance(current, nn.Parameter):
                vars(current).update(self._attributes[name])
            for kind, hooks in self._hooks[name].items():
                if hooks is None and original is not None and original.requires_grad:
                    setattr(original, kind, hooks := OrderedDict())
                if hooks is not None and isinstance(current, nn.Parameter):
                    setattr(current, kind, hooks)


def _attributes_of(parameter: nn.Parameter) -> dict[str, Any]:
    """Those of a quantized or a lazy tensor hold its values, and must go with it."""
    if isinstance(parameter, LazyTensor) and parameter.is_floating_point():
        return {name: value for name, value in attributes_of(parameter).items() if name not in ("read", "seed")}
    return attributes_of(parameter) if type(parameter) is nn.Parameter else {}


def _hooks_of(parameter: nn.Parameter) -> dict[str, Any]:
    return {kind: getattr(parameter, kind) for kind in HOOK_KINDS}
