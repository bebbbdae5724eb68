"""Activations that the backward pass computes again, from tensors that autograd keeps anyway.

They are the output of a norm, the product in a gated MLP, and a factor of each: about half of a block's activations.
A write to a tensor's `data` leaves no trace. So blocks with a user's layer or `forward` are left alone, and what a hook
has seen is compared with its recomputation.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from hf_parallel.ops.factors import Recipe, cheap_factors, drop_factors, factor_edges
from hf_parallel.utils.patching import around_forward, packages_behind

_LIBRARIES = {"torch", "transformers", "kernels", "peft", "bitsandbytes", "torchao", "hf_parallel"}


class _Remade(NamedTuple):
    tensor: Tensor
    version: int
    recipe: Recipe
    sources: tuple[Tensor, ...]
    is_exposed: bool  # to code of the user's

    def gives(self, inputs: Tensor) -> bool:
        if self.tensor is not inputs or self.version != inputs._version:
            return False
        if not self.is_exposed:
            return True
        # A hook that only looks must change nothing that is kept, as it may be gone when a checkpoint runs again.
        with torch.no_grad():
            return torch.allclose(self.recipe.function(*self.sources), inputs, rtol=0, atol=0, equal_nan=True)


class _Block:
    """A script may replace a layer or a `forward` at any time."""

    def __init__(self, block: nn.Module) -> None:
        self._block = block
        self._forwards: list[Any] = []
        self._is_stock = False

    def is_stock(self) -> bool:
        if (forwards := [layer.forward for layer in self._block.modules()]) != self._forwards:
            classes = {type(layer).__module__.partition(".")[0] for layer in self._block.modules()}
            self._forwards, self._is_stock = forwards, classes.union(*map(packages_behind, forwards)) <= _LIBRARIES
        return self._is_stock


class _Path(NamedTuple):
    """The layers that a tensor may leave and enter."""

    block: _Block
    makers: Sequence[nn.Module]
    takers: Sequence[nn.Module]

    def is_hooked(self) -> bool:
        return (
            bool(_global_forward_hooks or _global_forward_pre_hooks)
            or any(layer._forward_hooks for layer in self.makers)
            or any(layer._forward_pre_hooks for layer in self.takers)
        )


class Recomputation:
    """Remembers only within a block, as FSDP frees the weights of the others."""

    def __init__(self, least_bytes: int = 0) -> None:
        self.drops_factors = False
        self.on_cheap_factors: Callable[[int], None] = lambda size: None  # with their bytes, dropped or not
        self._least_bytes = least_bytes
        self._latest: tuple[_Remade, ...] = ()  # Three, as the norms of queries and keys run before the values' layer.
        self._factors: tuple[Tensor, ...] = ()  # the last two outputs in an MLP
        self._checkpoint: object = None  # the one inside which all of those were made

    def watch(self, blocks: Iterable[nn.Module]) -> None:
        for block in blocks:
            if not (watched := _Block(block)).is_stock():
                continue
            around_forward(block, self._run_block)
            layers = list(block.modules())[1:]
            takers = [layer for layer in layers if any(isinstance(part, nn.Linear) for part in layer.modules())]
            for layer in layers:
                if _is_fp32_norm(layer):
                    around_forward(layer, partial(self._run_norm, _Path(watched, [layer], takers)))
                elif _is_gated_mlp(layer):
                    inside = list(layer.modules())[1:]
                    for child in layer.children():
                        around_forward(child, partial(self._run_in_mlp, _Path(watched, inside, inside)))

    def recipe_for(self, inputs: Tensor) -> tuple[Recipe | None, tuple[Tensor, ...]]:
        """For a linear layer. Also returns what to keep for the backward pass."""
        self._forget_across_checkpoints()
        for remade in self._latest:
            if remade.gives(inputs):
                return remade.recipe, remade.sources
        return None, (inputs,)

    def forget(self) -> None:
        self._latest, self._factors, self._checkpoint = (), (), None

    def _forget_across_checkpoints(self) -> None:
        """One inside a block is computed again without what preceded it, and must then keep the same tensors."""
        checkpoint = torch._C._autograd._top_saved_tensors_default_hooks(False)
        if checkpoint != self._checkpoint:
            self._latest, self._factors, self._checkpoint = (), (), checkpoint

    def _run_block(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return forward(*args, **kwargs)
        finally:
            self.forget()

    def _run_norm(self, path: _Path, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        # A norm keeps its input only if that is fp32. Else it keeps a copy.
        keeps_input = self._is_large(output) and len(args) == 1 and not kwargs and args[0].dtype == torch.float32
        if keeps_input and packages_behind(forward) <= _LIBRARIES:  # A user's may have state, so it never runs again.
            self._remember(output, path, Recipe(forward), args)
        return output

    def _run_in_mlp(self, path: _Path, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if args and self._is_large(args[0]) and (factors := self._factors_of(args[0])):
            self._remember(args[0], path, Recipe(torch.mul), factors)
        if self._is_large(output := forward(*args, **kwargs)):
            self._forget_across_checkpoints()
            self._factors = *self._factors[-1:], output
        return output

    def _is_large(self, tensor: Any) -> bool:
        is_recorded = not torch.compiler.is_compiling() and type(tensor) is Tensor and not tensor.is_leaf
        return is_recorded and tensor.nbytes >= self._least_bytes

    def _factors_of(self, product: Tensor) -> tuple[Tensor, ...]:
        self._forget_across_checkpoints()
        by_edge = {(factor.grad_fn, factor.output_nr): factor for factor in self._factors}
        factors = tuple(by_edge[edge] for edge in factor_edges(product) if edge in by_edge)
        return factors if len(factors) == 2 else ()

    def _remember(self, tensor: Tensor, path: _Path, recipe: Recipe, sources: tuple[Tensor, ...]) -> None:
        self._forget_across_checkpoints()
        if not (is_stock := path.block.is_stock()):
            if self._checkpoint is None:
                return
            # The user's `forward` may be gone when the checkpoint runs again, so as many tensors must be kept.
            sources = tuple(source.clone() for source in sources)
        if not (is_exposed := not is_stock or path.is_hooked()) and (places := cheap_factors(tensor)):
            self.on_cheap_factors(len(places) * tensor.nbytes)
            if self.drops_factors and (shared := drop_factors(tensor, places)):
                recipe, sources = shared, ()
        self._latest = *self._latest[-2:], _Remade(tensor, tensor._version, recipe, sources, is_exposed)
        self._factors = ()


def _is_fp32_norm(layer: nn.Module) -> bool:
    is_norm = type(layer).__name__.endswith(("RMSNorm", "LayerNorm")) and "forward" not in vars(layer)
    return is_norm and all(weight.dtype == torch.float32 for weight in layer.parameters())


def _is_gated_mlp(layer: nn.Module) -> bool:
    children = list(layer.children())
    is_patched = any("forward" in vars(child) for child in children if not [*child.parameters()])  # its activation
    return type(layer).__name__.endswith("MLP") and len(children) > 3 and not is_patched
