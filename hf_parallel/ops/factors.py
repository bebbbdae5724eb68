"""Factors of an elementwise product that autograd need not keep, as it also keeps what they were computed from.

In a gated MLP that is the activation's output, and in an RMSNorm the normalized input. Nothing here knows those layers:
it reads the operations from the graph that their own `forward` has built.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_PRODUCT = "MulBackward0"
_RESULTS: dict[str, Callable[[Any], Tensor]] = {
    _PRODUCT: lambda node: node._saved_self * node._saved_other,
    "SiluBackward0": lambda node: functional.silu(node._saved_self),
    "GeluBackward0": lambda node: functional.gelu(node._saved_self, approximate=node._saved_approximate),
}


@dataclass
class Recipe:
    """A value that the backward pass computes once for all its users."""

    function: Callable[..., Tensor]
    users: int = 0
    _value: Tensor | None = None

    def compute(self, *sources: Tensor) -> Tensor:
        value, self.users = self.function(*sources) if self._value is None else self._value, self.users - 1
        self._value = value if self.users > 0 else None
        return value


def saved_tensors_hooks() -> object:
    """Those of the enclosing activation checkpoint, or of offloading. None if autograd keeps tensors itself."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def cheap_factors(product: Tensor) -> list[int]:
    """Their places in the product: 0, 1, both or none."""
    node: Any = product.grad_fn
    if not (_keeps_its_inputs(node) and node.name() == _PRODUCT and product._version == 0):
        return []
    return [place for place, (origin, _) in enumerate(node.next_functions) if _keeps_its_inputs(origin)]


def drop_factors(product: Tensor, places: list[int]) -> Recipe:
    """Returns how to compute the product itself, which then shares their recomputation. Not under other hooks."""
    node: Any = product.grad_fn
    factors, slots = (node._saved_self, node._saved_other), (node._raw_saved_self, node._raw_saved_other)
    for place in places:
        if factors[place]._version == 0:  # Else it may have been changed where autograd did not look.
            origin = node.next_functions[place][0]
            recipe = Recipe(partial(_RESULTS[origin.name()], origin), users=2)
            slots[place].register_hooks(_nothing, partial(_recomputed, recipe))
    return Recipe(partial(_RESULTS[_PRODUCT], node))


def _keeps_its_inputs(node: Any) -> bool:
    """A product keeps one factor only for the gradient of the other."""
    return node is not None and node.name() in _RESULTS and all(origin for origin, _ in node.next_functions)


def _nothing(factor: Tensor) -> None:
    return None


def _recomputed(recipe: Recipe, nothing: None) -> Tensor:
    return recipe.compute()
