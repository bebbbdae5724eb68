"""Finding a model's MLPs by what they do: modules of a block, made of linear layers, that treat each token alone."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from hf_parallel.modeling.dry_run import FakeWeights, dry_run
from hf_parallel.modeling.experts import moe_layers, takes_every_token
from hf_parallel.modeling.introspection import is_library_layer
from hf_parallel.modeling.structure import ModelStructure, kind_of
from hf_parallel.utils.rng import mix

_ROWS, _TOKENS = 2, 7  # of the dry run
_MOST_INPUTS = 2  # Bloom's MLP also takes the residual.


def dense_mlps(structure: ModelStructure) -> list[nn.Module]:
    """The outermost ones, with the shared experts of a mixture. They take and give tensors as [..., tokens, width]."""
    verdicts: dict[object, bool] = {}

    def within(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            if _is_linear(child) or child in structure.mixers:
                continue
            if (kind := kind_of(child)) not in verdicts:
                verdicts[kind] = _has_only_linears(child) and _treats_tokens_alone(child)
            yield from [child] if verdicts[kind] else within(child)

    return list(dict.fromkeys(mlp for stack in structure.main_stacks for block in stack for mlp in within(block)))


def routed_experts(structure: ModelStructure) -> list[nn.Module]:
    """Those whose interface says that they take a row, its choices and their weights for each token."""
    layers = (layer for layer in moe_layers(structure) if layer.owner not in structure.blocks)
    return [layer.outermost for layer in layers if not takes_every_token(layer.experts)]


def _is_linear(module: nn.Module) -> bool:
    """Also a quantized one, or one inside an adapter."""
    return isinstance(getattr(module, "base_layer", module), nn.Linear | Conv1D) and is_library_layer(module)


def _linears_in(module: nn.Module) -> list[nn.Module]:
    return [module] if _is_linear(module) else [layer for child in module.children() for layer in _linears_in(child)]


def _has_only_linears(module: nn.Module) -> bool:
    """A router's logits are recorded as it runs, so a module that holds experts is left out."""
    linears = _linears_in(module)
    others = {*module.parameters()} - {weight for layer in linears for weight in layer.parameters()}
    has_list = any(isinstance(part, nn.ModuleList) for part in module.modules())
    return len(linears) > 1 and not has_list and all(weight.ndim <= 1 for weight in others)


def _treats_tokens_alone(module: nn.Module) -> bool:
    """Run it as in training, on all tokens and then on two runs of them. No weight is read."""
    _, *names = inspect.signature(type(module).forward).parameters
    if not 0 < len(names) <= _MOST_INPUTS:
        return False
    linears, generator = _linears_in(module), torch.Generator().manual_seed(0)
    inputs = torch.randn(len(names), _ROWS, _TOKENS, _sides(linears[0])[0], generator=generator, device="cpu")

    def run(inputs: Tensor) -> Tensor:
        given, watcher = dict(zip(names, inputs.clone(), strict=True)), partial(_stand_in, linears)
        return dry_run(module, given, _WithoutDropout(module), linears, watcher, training=True)

    try:
        return torch.allclose(run(inputs), torch.cat([run(part) for part in inputs.chunk(2, -2)], -2), 1e-4, 1e-5)
    except Exception:  # It takes other arguments, or gives more than a tensor.
        return False


def _sides(linear: Any) -> tuple[int, int]:
    base = getattr(linear, "base_layer", linear)
    return (base.nx, base.nf) if isinstance(base, Conv1D) else (base.in_features, base.out_features)


def _stand_in(linears: list[nn.Module], linear: nn.Module, forward: Callable[..., Any], args: Any, _: Any) -> Tensor:
    """Each output is one of the inputs, which costs no product."""
    (inputs, outputs), generator = _sides(linear), torch.Generator().manual_seed(mix(linears.index(linear)))
    return args[0][..., torch.randint(inputs, (outputs,), generator=generator, device="cpu")]


class _WithoutDropout(FakeWeights):
    def call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return args[0] if func is functional.dropout else super().call(func, args, kwargs)
