"""The whole weight of a head that is split by vocabulary, for a fused loss that multiplies by it itself."""

from collections.abc import Callable
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor

from hf_parallel.distributed.collectives import all_gather
from hf_parallel.distributed.mesh import Axis
from hf_parallel.distributed.shard_spec import balanced
from hf_parallel.modeling.introspection import patchers_of
from hf_parallel.modeling.structure import ModelStructure
from hf_parallel.utils.patching import around_forward, temporarily


class WholeHead:
    """While a user's loss or `forward` runs, reading the head's `weight` or `bias` all-gathers it.

    Every rank then computes the same loss, and keeps its rows of the gradient. Calling the head still uses shards.
    A lazy tensor would not do, as kernels and autograd functions need real memory.
    """

    def __init__(self, structure: ModelStructure, axis: Axis) -> None:
        self._layer = cast(Any, structure.head)
        self._model, self._axis, self._layer._whole_head = structure.model, axis, self
        self.sizes = [len(span) for span in balanced(self._layer.out_features, axis.size)]
        self._gathered: dict[tuple[str, bool], Tensor] | None = None
        around_forward(self._layer, self.with_shards)
        around_forward(self._model, self.run)

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Around the model, whose `forward` may have been patched."""
        return self.lending(function, *args, **kwargs) if patchers_of(self._model) else function(*args, **kwargs)

    def lending(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._gathered is not None:
            return function(*args, **kwargs)
        with (
            temporarily(self, "_gathered", {}),
            temporarily(self._layer, "__class__", _gathering(self._layer.__class__)),
        ):
            return function(*args, **kwargs)

    def read(self, name: str) -> Tensor | None:
        # On the pipeline's other stages it is no parameter, but a placeholder.
        shard = vars(self._layer).get(name, self._layer._parameters.get(name))
        if shard is None or self._gathered is None:
            return shard
        if (key := (name, torch.is_grad_enabled())) not in self._gathered:
            self._gathered[key] = all_gather(shard, self._axis, 0, self.sizes)
            hooks = "register_hook", "register_post_accumulate_grad_hook"  # are meant for the parameter
            vars(self._gathered[key]).update({method: getattr(shard, method) for method in hooks})
        return self._gathered[key]

    def with_shards(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._gathered is None:
            return forward(*args, **kwargs)
        with temporarily(self, "_gathered", None):
            return forward(*args, **kwargs)


@cache
def _gathering(kind: type) -> type:
    def whole(name: str) -> property:
        return property(lambda layer: layer._whole_head.read(name))

    return type(kind.__name__, (kind,), {"weight": whole("weight"), "bias": whole("bias")})
