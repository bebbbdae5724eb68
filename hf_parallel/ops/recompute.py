"""Inputs of linear layers that the backward pass computes again, from tensors that autograd keeps anyway.

They are the output of a norm, and the product in a gated MLP: about a quarter of a block's activations.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hf_parallel.utils.patching import around_forward


@dataclass
class Recipe:
    """Layers that share an input compute it once."""

    function: Callable[..., Tensor]
    users: int = 0
    _value: Tensor | None = None

    def compute(self, *sources: Tensor) -> Tensor:
        value, self.users = self.function(*sources) if self._value is None else self._value, self.users - 1
        self._value = value if self.users > 0 else None
        return value


class Recomputation:
    """Remembers only within a block, as FSDP frees the weights of the others."""

    def __init__(self) -> None:
        self._norm: tuple[Tensor, int, Recipe, Tensor] | None = None  # the latest output, its version, and its input
        self._factors: tuple[Tensor, ...] = ()  # the last two outputs in an MLP
        self._checkpoint: object = None  # the one inside which all of those were made

    def watch(self, blocks: Iterable[nn.Module]) -> None:
        for block in blocks:
            around_forward(block, self._run_block)
            for layer in block.modules():
                name, children = type(layer).__name__, list(layer.children())
                if name.endswith(("RMSNorm", "LayerNorm")) and _is_stock_fp32(layer):
                    around_forward(layer, self._run_norm)
                for child in children if name.endswith("MLP") and len(children) > 3 else ():
                    around_forward(child, self._run_factor)

    def recipe_for(self, inputs: Tensor) -> tuple[Recipe | None, tuple[Tensor, ...]]:
        """Also returns what to keep for the backward pass."""
        self._forget_across_checkpoints()
        if self._norm and self._norm[0] is inputs and self._norm[1] == inputs._version:
            return self._norm[2], (self._norm[3],)
        node = inputs.grad_fn
        edges = node.next_functions if node and node.name() == "MulBackward0" and inputs._version == 0 else ()
        by_edge = {(factor.grad_fn, factor.output_nr): factor for factor in self._factors}
        factors = tuple(by_edge[edge] for edge in edges if edge in by_edge)
        return (Recipe(torch.mul), factors) if len(factors) == 2 else (None, (inputs,))

    def forget(self) -> None:
        self._norm, self._factors, self._checkpoint = None, (), None

    def _forget_across_checkpoints(self) -> None:
        """One inside a block is computed again without what preceded it, and must then keep the same tensors."""
        checkpoint = torch._C._autograd._top_saved_tensors_default_hooks(False)
        if checkpoint != self._checkpoint:
            self._norm, self._factors, self._checkpoint = None, (), checkpoint

    def _run_block(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return forward(*args, **kwargs)
        finally:
            self.forget()

    def _run_norm(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        # A norm keeps its input only if that is fp32. Else it keeps a copy.
        if _is_recorded(output) and len(args) == 1 and not kwargs and args[0].dtype == torch.float32:
            self._forget_across_checkpoints()
            self._norm = output, output._version, Recipe(forward), args[0]
        return output

    def _run_factor(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if _is_recorded(output := forward(*args, **kwargs)):
            self._forget_across_checkpoints()
            self._factors = *self._factors[-1:], output
        return output


def _is_stock_fp32(norm: nn.Module) -> bool:
    is_stock = type(norm).__module__.startswith(("torch.", "transformers.")) and "forward" not in vars(norm)
    return is_stock and all(weight.dtype == torch.float32 for weight in norm.parameters())


def _is_recorded(output: Any) -> bool:
    return not torch.compiler.is_compiling() and type(output) is Tensor and not output.is_leaf
