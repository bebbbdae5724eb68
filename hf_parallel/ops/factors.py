"""Factors of an elementwise product that autograd need not keep, as it also keeps what they were computed from.

In a gated MLP that is the activation's output, and in an RMSNorm the normalized input. Nothing here knows those layers:
it reads the operations from the graph that their own `forward` has built.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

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


def factor_edges(product: Tensor) -> tuple[tuple[Any, int], ...]:
    """Where the two factors come from in autograd's graph. Empty unless it is a product that keeps both."""
    node: Any = product.grad_fn
    return node.next_functions if _keeps_its_inputs(node) and node.name() == _PRODUCT and product._version == 0 else ()


def cheap_factors(product: Tensor) -> list[int]:
    """Their places in the product: 0, 1, both or none."""
    return [place for place, (origin, _) in enumerate(factor_edges(product)) if _keeps_its_inputs(origin)]


def drop_factors(product: Tensor, places: list[int]) -> Recipe | None:
    """Returns how to compute the product itself, which then shares their recomputation. None if nothing was dropped."""
    node: Any = product.grad_fn
    origins = {place: node.next_functions[place][0] for place in places}
    if any(slot.unpack_hook for each in (node, *origins.values()) for slot in _slots(each)):
        return None  # A checkpoint gives each tensor back only once, and offloading would copy it twice.
    if any((node._saved_other if place else node._saved_self)._version for place in places):
        return None  # It may have been changed where autograd did not look.
    for place, origin in origins.items():
        recipe = Recipe(partial(_RESULTS[origin.name()], origin), users=2)
        _slots(node)[place].register_hooks(_nothing, partial(_recomputed, recipe))
    return Recipe(partial(_RESULTS[_PRODUCT], node))


def _slots(node: Any) -> list[Any]:
    return [node._raw_saved_self, node._raw_saved_other] if node.name() == _PRODUCT else [node._raw_saved_self]


def _keeps_its_inputs(node: Any) -> bool:
    """A product keeps one factor only for the gradient of the other."""
    return node is not None and node.name() in _RESULTS and all(origin for origin, _ in node.next_functions)


def _nothing(factor: Tensor) -> None:
    return None


def _recomputed(recipe: Recipe, nothing: None) -> Tensor:
    return recipe.compute()
