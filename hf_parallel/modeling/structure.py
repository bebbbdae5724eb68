"""The parts of a model that parallelism cares about, found once."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from hf_parallel.modeling.introspection import embedding_of, without_adapters

_OTHER_MIXERS = nn.Conv1d | nn.RNNBase | nn.MultiheadAttention


class ModelStructure:
    """Of a model that is not sharded yet."""

    def __init__(self, model: Any) -> None:
        self.model = inner = without_adapters(model)
        self.names: dict[nn.Module, str] = {module: name for name, module in inner.named_modules()}
        self.embedding, self.head = embedding_of(inner, "input"), embedding_of(inner, "output")
        self.stacks = _stacks_of(inner)
        self.blocks = {block: stack for stack in self.stacks for block in stack}  # each with its list
        # The layers that mix tokens, other than the model's attention.
        self.mixers = [layer for block in self.blocks for layer in block.modules() if isinstance(layer, _OTHER_MIXERS)]
        config = getattr(inner, "config", None)
        self.has_tower = hasattr(config, "text_config") and any(
            hasattr(config, f"{x}_config") for x in ("vision", "audio")
        )

    def body(self, stack: nn.ModuleList) -> Any:
        """The innermost Transformers model that holds a list of blocks, if there is one."""
        bodies = [part for part in self.names if isinstance(part, PreTrainedModel) and stack in part.modules()]
        return bodies[-1] if bodies else None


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


def _stacks_of(module: nn.Module) -> list[nn.ModuleList]:
    """The outermost lists of blocks: of modules that have layers with weights."""
    if isinstance(module, nn.ModuleList) and len(module) and all(map(_is_block, module)):
        return [module]
    return list(dict.fromkeys(stack for child in module.children() for stack in _stacks_of(child)))


def _is_block(module: nn.Module) -> bool:
    has_weights = any(next(layer.parameters(), None) is not None for layer in module.children())
    return has_weights and not isinstance(module, nn.ModuleList | nn.ModuleDict)
