"""The names and shapes under which Transformers stores a model's tensors: it undoes the conversions of loading."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, revert_weight_conversion

from hf_parallel.weights.sharded import ShardedWeights

StateDict = dict[str, Tensor]


class OriginalFormat:
    """It does not look at the model again, so a thread may use it while training goes on."""

    def __init__(self, weights: ShardedWeights) -> None:
        skeleton = _without_ties(weights)
        self.parameter_count = sum(weights.specs[name].shape.numel() for name in weights.parameter_names)
        self._names: dict[str, list[str]] = {}
        for name in skeleton:
            self._names.setdefault(weights.names[name], []).append(name)
        self._revert: Callable[[StateDict], StateDict] = dict
        # By a tensor's first name: what is stored for it, on the meta device.
        self.stored = {first: {name: skeleton[name] for name in names} for first, names in self._names.items()}
        if isinstance(weights.model, PreTrainedModel):
            self._try_reverting(_reverter(weights), skeleton)

    def convert(self, first: str, whole: Tensor) -> StateDict:
        return self._revert(dict.fromkeys(self._names[first], whole))

    def _try_reverting(self, revert: Callable[[StateDict], StateDict], skeleton: StateDict) -> None:
        """Tensors come one at a time, so a conversion that joins several is left out. Transformers reads both."""
        try:
            at_once = revert(dict(skeleton))
            if all(tensor is skeleton.get(name) for name, tensor in at_once.items()):
                return
            singly = {first: revert(dict(tensors)) for first, tensors in self.stored.items()}
        except (RuntimeError, ValueError, KeyError):
            return
        if _shapes(at_once) == _shapes({name: tensor for each in singly.values() for name, tensor in each.items()}):
            self._revert, self.stored = revert, singly


def _reverter(weights: ShardedWeights) -> Callable[[StateDict], StateDict]:
    """Given the model itself, Transformers would walk all its modules for each tensor, and see shards in them."""
    model: Any = weights.model
    with weights.all_modules():
        if (conversions := getattr(model, "_weight_conversions", None)) is None:  # It was not loaded from files.
            known = get_model_conversion_mapping(model, add_legacy=False)
            conversions = [conversion for conversion in known if not isinstance(conversion, PrefixChange)]
        if not conversions:
            return dict
        whole = _with_parameters(model, weights.skeleton())
    vars(whole)["_weight_conversions"] = conversions
    return partial(revert_weight_conversion, whole)


def _with_parameters(module: nn.Module, parameters: StateDict, prefix: str = "") -> Any:
    """A shallow copy of each module, for a conversion that goes by the shape of the model's parameter."""
    own = {
        name: nn.Parameter(parameters[prefix + name], False)
        for name in module._parameters
        if prefix + name in parameters
    }
    children = {
        name: _with_parameters(each, parameters, f"{prefix}{name}.")
        for name, each in module._modules.items()
        if each is not None
    }
    copied = object.__new__(type(module))
    vars(copied).update(vars(module), _parameters=module._parameters | own, _modules=children)
    return copied


def _without_ties(weights: ShardedWeights) -> StateDict:
    """Of a tied weight, Transformers stores the name that it ties the others to."""
    model = weights.model
    derived = {*getattr(model, "all_tied_weights_keys", ())}
    ignored = getattr(model, "_keys_to_ignore_on_save", None) or ()
    kept = {weights.names[name] for name in weights.names if name not in derived}
    return {
        name: tensor
        for name, tensor in weights.skeleton().items()
        if name not in ignored and (name not in derived or (weights.names[name] == name and name not in kept))
    }


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}
