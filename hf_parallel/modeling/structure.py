"""The parts of a model that parallelism cares about, found once."""

import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from hf_parallel.modeling.introspection import embedding_of, without_adapters
from hf_parallel.modeling.token_mixers import MixerLayer

_OTHER_MIXERS = nn.Conv1d | nn.RNNBase | nn.MultiheadAttention
_PARTS_OF_A_BLOCK = re.compile("attention|attn|mixer", re.IGNORECASE), re.compile("norm", re.IGNORECASE)


class ModelStructure:
    """Of a model that is not sharded yet."""

    def __init__(self, model: Any) -> None:
        self.model = inner = without_adapters(model)
        self.names: dict[nn.Module, str] = {module: name for name, module in inner.named_modules()}
        self.embedding, self.head = embedding_of(inner, "input"), embedding_of(inner, "output")
        self._branches = _branches_of(inner)
        self.stacks = [stack for stack in _stacks_of(inner) if stack not in self._branches]
        self.blocks = {block: stack for stack in self.stacks for block in stack}  # each with its list
        self._in_towers = in_towers = self._tower_modules()
        self.towers = [stack for stack in self.stacks if stack in in_towers]  # for images or audio, beside text
        self.main_stacks = [stack for stack in self.stacks if stack not in in_towers]
        # The layers of those that mix tokens in a known way, and those that seem to in another.
        self.mixers = dict(entry for stack in self.main_stacks for entry in _mixers_in(stack, cache(MixerLayer.of)))
        known = {part for layer, kind in self.mixers.items() if not kind.only_attends for part in layer.modules()}
        layers = (layer for stack in self.main_stacks for layer in stack.modules() if layer not in known)
        self.unknown_mixers = [layer for layer in layers if isinstance(layer, _OTHER_MIXERS)]

    def body(self, stack: nn.ModuleList) -> Any:
        """The innermost Transformers model that holds a list of blocks, if there is one."""
        bodies = [part for part in self.names if isinstance(part, PreTrainedModel) and stack in part.modules()]
        return bodies[-1] if bodies else None

    def around(self, body: Any) -> list[Any]:
        """The multimodal models that hold a text model, the innermost first."""
        parts = (part for part in reversed(self.names) if isinstance(part, PreTrainedModel))
        return [part for part in parts if part.config is not body.config and body in part.modules()]

    def optional_modules(self) -> set[nn.Module]:
        """Those that one batch may run and another skip: a user's heads, or a tower where there is only text."""
        return {module for branches in self._branches for module in branches.modules()} | self._in_towers

    def _tower_modules(self) -> set[nn.Module]:
        modules: set[nn.Module] = set()
        parts = [part for part in self.names if isinstance(part, PreTrainedModel)]
        for part in parts:
            towers = [
                config for kind in ("vision", "audio") if (config := getattr(part.config, f"{kind}_config", None))
            ]
            if towers and hasattr(part.config, "text_config"):
                modules |= set(part.modules()) - set(part.get_decoder().modules())
            elif towers and part.can_generate():  # Phi-4 keeps the settings of its text at the top.
                inside = (each for each in parts if any(each.config is config for config in towers))
                modules |= {module for tower in inside for module in tower.modules()}
        return modules


def kind_of(block: nn.Module) -> tuple[Any, ...]:
    """Equal for blocks that differ only in the values of their weights, and in their number."""
    return tuple(
        (
            type(layer),
            "forward" in vars(layer),
            *((weight.shape, weight.dtype, weight.requires_grad) for weight in layer.parameters(recurse=False)),
            *((k, v) for k, v in vars(layer).items() if isinstance(v, int | str) and not k.endswith(("idx", "_id"))),
        )
        for layer in block.modules()
    )


def _mixers_in(
    module: nn.Module, kind_of_layer: Callable[[type], MixerLayer]
) -> Iterator[tuple[nn.Module, MixerLayer]]:
    if (kind := kind_of_layer(type(module))).mixers:
        yield module, kind
    for child in () if kind.whole else module.children():
        yield from _mixers_in(child, kind_of_layer)


def _branches_of(model: nn.Module) -> set[nn.ModuleList]:
    """A user's lists of heads or experts: those that are unlike blocks, beside one that surely holds blocks."""
    unsure = {layers for layers in _own_lists(model) if not any(map(is_like_a_transformer_block, layers.children()))}
    has_blocks = not unsure.issuperset(_stacks_of(model))
    return {layers for layers in unsure if has_blocks or not any(map(_is_block, layers.children()))}


def _own_lists(module: nn.Module, is_own: bool = True) -> Iterator[nn.ModuleList]:
    """Those that Transformers' code does not go through."""
    if not type(module).__module__.startswith("torch."):
        is_own = not type(module).__module__.startswith("transformers.")
    if is_own and isinstance(module, nn.ModuleList):
        yield module
    for child in module.children():
        yield from _own_lists(child, is_own)


def is_like_a_transformer_block(module: nn.Module) -> bool:
    words = " ".join(f"{name} {type(layer).__name__}" for name, layer in module.named_modules())
    return all(part.search(words) for part in _PARTS_OF_A_BLOCK)


def _stacks_of(module: nn.Module) -> list[nn.ModuleList]:
    """The outermost lists of blocks: of modules that have layers with weights."""
    if isinstance(module, nn.ModuleList) and len(module) and all(map(_is_block, module)):
        return [module]
    return list(dict.fromkeys(stack for child in module.children() for stack in _stacks_of(child)))


def _is_block(module: nn.Module) -> bool:
    has_weights = any(next(layer.parameters(), None) is not None for layer in module.children())
    return has_weights and not isinstance(module, nn.ModuleList | nn.ModuleDict)
