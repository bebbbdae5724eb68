"""Activations that the backward pass computes again, from tensors that autograd keeps anyway.

They are the output of a norm, the product in a gated MLP, and a factor of each: about half of a block's activations.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hf_parallel.ops.factors import Recipe, cheap_factors, drop_factors, saved_tensors_hooks
from hf_parallel.utils.patching import around_forward


class _Remade(NamedTuple):
    tensor: Tensor
    version: int
    recipe: Recipe
    sources: tuple[Tensor, ...]


class Recomputation:
    """Remembers only within a block, as FSDP frees the weights of the others."""

    def __init__(self, least_bytes: int = 0) -> None:
        self.on_dropped: Callable[[int], None] = lambda size: None  # also where hooks keep a factor from being dropped
        self._least_bytes = least_bytes
        self._latest: tuple[_Remade, ...] = ()  # Three, as the norms of queries and keys run before the values' layer.
        self._factors: tuple[Tensor, ...] = ()  # the last two outputs in an MLP
        self._checkpoint: object = None  # the one inside which all of those were made

    def watch(self, blocks: Iterable[nn.Module]) -> None:
        for block in blocks:
            around_forward(block, self._run_block)
            for layer in block.modules():
                name, children = type(layer).__name__, list(layer.children())
                if name.endswith(("RMSNorm", "LayerNorm")) and _is_stock_fp32(layer):
                    around_forward(layer, partial(self._run_norm, layer))
                for child in children if name.endswith("MLP") and len(children) > 3 else ():
                    around_forward(child, partial(self._run_in_mlp, children))

    def recipe_for(self, inputs: Tensor) -> tuple[Recipe | None, tuple[Tensor, ...]]:
        """For a linear layer. Also returns what to keep for the backward pass."""
        self._forget_across_checkpoints()
        for remade in self._latest:
            if remade.tensor is inputs and remade.version == inputs._version:
                return remade.recipe, remade.sources
        return None, (inputs,)

    def forget(self) -> None:
        self._latest, self._factors, self._checkpoint = (), (), None

    def _forget_across_checkpoints(self) -> None:
        """One inside a block is computed again without what preceded it, and must then keep the same tensors."""
        if (checkpoint := saved_tensors_hooks()) != self._checkpoint:
            self._latest, self._factors, self._checkpoint = (), (), checkpoint

    def _run_block(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return forward(*args, **kwargs)
        finally:
            self.forget()

    def _run_norm(self, norm: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        # A norm keeps its input only if that is fp32. Else it keeps a copy.
        if self._is_worth_it(output, [norm]) and len(args) == 1 and not kwargs and args[0].dtype == torch.float32:
            self._remember(output, Recipe(forward), args)
        return output

    def _run_in_mlp(
        self, layers: Sequence[nn.Module], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if args and self._is_worth_it(args[0], layers) and (factors := self._factors_of(args[0])):
            self._remember(args[0], Recipe(torch.mul), factors)
        if self._is_worth_it(output := forward(*args, **kwargs), layers):
            self._forget_across_checkpoints()
            self._factors = *self._factors[-1:], output
        return output

    def _is_worth_it(self, tensor: Any, layers: Sequence[nn.Module]) -> bool:
        if torch.compiler.is_compiling() or type(tensor) is not Tensor or tensor.nbytes < self._least_bytes:
            return False
        # A hook may write to `data`, which leaves no trace. But a checkpoint must keep the same if the hook is gone.
        is_hooked = any(layer._forward_hooks or layer._forward_pre_hooks for layer in layers)
        return not (tensor.is_leaf or (is_hooked and saved_tensors_hooks() is None))

    def _factors_of(self, product: Tensor) -> tuple[Tensor, ...]:
        self._forget_across_checkpoints()
        node: Any = product.grad_fn
        edges = node.next_functions if node.name() == "MulBackward0" and product._version == 0 else ()
        by_edge = {(factor.grad_fn, factor.output_nr): factor for factor in self._factors}
        factors = tuple(by_edge[edge] for edge in edges if edge in by_edge)
        return factors if len(factors) == 2 else ()

    def _remember(self, tensor: Tensor, recipe: Recipe, sources: tuple[Tensor, ...]) -> None:
        self._forget_across_checkpoints()
        if places := cheap_factors(tensor):
            self.on_dropped(len(places) * tensor.nbytes)
            if self._checkpoint is None:
                recipe, sources = drop_factors(tensor, places), ()
        self._latest, self._factors = (*self._latest[-2:], _Remade(tensor, tensor._version, recipe, sources)), ()


def _is_stock_fp32(norm: nn.Module) -> bool:
    is_stock = type(norm).__module__.startswith(("torch.", "transformers.")) and "forward" not in vars(norm)
    return is_stock and all(weight.dtype == torch.float32 for weight in norm.parameters())
