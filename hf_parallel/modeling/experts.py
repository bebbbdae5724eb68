"""Finding a model's MoE layers: those on Transformers' experts interface, and Llama 4's."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

from torch import nn

from hf_parallel.modeling.introspection import is_library_layer
from hf_parallel.modeling.structure import ModelStructure

_SHARED = ("shared_experts", "shared_expert", "shared_mlp")


@dataclass(frozen=True)
class MoeLayer:
    owner: Any  # which routes the tokens, and calls the experts
    adapters: tuple[Any, ...]  # PEFT's wrappers around the experts, the outermost first
    experts: Any  # whose own parameters are stacks, with one entry for each expert
    count: int  # of experts, on all ranks together

    @property
    def outermost(self) -> nn.Module:
        return (*self.adapters, self.experts)[0]

    @property
    def shared_experts(self) -> nn.Module | None:
        """An MLP that every token goes through, if the owner has one that takes nothing but the tokens."""
        for shared in (getattr(self.owner, name, None) for name in _SHARED):
            if isinstance(shared, nn.Module) and is_library_layer(shared) and is_library_layer(self.owner):
                return shared if len(inspect.signature(type(shared).forward).parameters) == 2 else None
        return None


def is_on_interface(module: nn.Module) -> bool:
    """Whether it takes tokens, the experts that each has chosen, and their weights."""
    return hasattr(module, "is_concatenated")


def takes_every_token(module: nn.Module) -> bool:
    """Llama 4's experts are each given all tokens, scaled by a score that is zero for those routed elsewhere."""
    return any(kind.__name__ == "Llama4TextExperts" for kind in type(module).__mro__)


def moe_layers(structure: ModelStructure) -> list[MoeLayer]:
    """Those that every batch runs, and so not those for images alone."""
    optional = structure.optional_modules()
    return [
        layer
        for owner, name in structure.names.items()
        if owner not in optional and "vision" not in name and not _is_adapter(owner)
        for layer in _layers_in(owner)
    ]


def _layers_in(owner: nn.Module) -> Iterator[MoeLayer]:
    for child in owner.children():
        adapters = []
        while _is_adapter(child):
            adapters.append(child)
            child = child.get_submodule("base_layer")
        if is_on_interface(child) or takes_every_token(child):
            yield MoeLayer(owner, tuple(adapters), child, cast(int, child.num_experts))


def _is_adapter(module: nn.Module) -> bool:
    return type(module).__name__ == "ParamWrapper"
