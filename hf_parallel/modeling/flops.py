"""The FLOPs that training a model takes by its definition, without recomputation: the numerator of MFU."""

from collections import Counter
from dataclasses import dataclass
from itertools import cycle
from typing import Any, Self

from torch import Tensor, nn

from hf_parallel.modeling.experts import MoeLayer, moe_layers
from hf_parallel.modeling.quantized import matrix_shapes
from hf_parallel.modeling.structure import ModelStructure


@dataclass(frozen=True)
class ModelFlops:
    """Of a forward and a backward pass."""

    of_blocks: float  # for a token, in the weights that it meets
    of_head: float
    of_pair: Counter[int | None]  # for a query and a key that it sees, in all the layers that have each window

    @classmethod
    def of(cls, structure: ModelStructure) -> Self | None:
        """None unless every token goes through one list of blocks, and through a known number of experts."""
        optional, layers = structure.optional_modules(), moe_layers(structure)
        stacks = [stack for stack in structure.stacks if stack not in optional]
        config: Any = getattr(structure.body(stacks[0]), "config", None) if len(stacks) == 1 else None
        if config is None:
            return None
        # Gemma 4's heads differ from block to block, and its config then refuses to give one size.
        configs = list(config.per_layer_config) if getattr(config, "is_heterogeneous", False) else [config]
        if not all(getattr(each, "num_attention_heads", None) and hasattr(each, "hidden_size") for each in configs):
            return None
        has_other_experts = not layers and any("expert" in name for name, _ in stacks[0].named_parameters())
        if has_other_experts or not all(top_ks := [_top_k(layer, configs[0]) for layer in layers]):
            return None
        active = {
            stack: top_k / layer.count
            for layer, top_k in zip(layers, top_ks, strict=True)
            for stack in layer.outermost.parameters()
        }
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(stacks[0])
        return cls(
            _of_weights(stacks[0], active),
            _of_weights(structure.head, {}) if structure.head else 0,
            sum(map(_of_pair, kinds, cycle(configs)), Counter()),
        )

    def of_tokens(self, keys: Tensor) -> Tensor:
        """`keys` has the number that each token would see without a window, and 0 for padding."""
        keys = keys.double()
        attention = sum(flops * (keys.clamp(max=size) if size else keys).sum() for size, flops in self.of_pair.items())
        return (self.of_blocks + self.of_head) * keys.sign().sum() + attention


def _of_weights(module: nn.Module, active: dict[nn.Parameter, float]) -> float:
    """A frozen weight needs no gradient."""
    shapes = matrix_shapes(module)
    counts = {weight: shapes.get(weight, weight.shape).numel() for weight in module.parameters() if weight.ndim > 1}
    return sum((6 if weight.requires_grad else 4) * count * active.get(weight, 1) for weight, count in counts.items())


def _top_k(layer: MoeLayer, config: Any) -> int:
    found = [getattr(config, "num_experts_per_tok", None), *(vars(part).get("top_k") for part in layer.owner.modules())]
    return next((top_k for top_k in found if isinstance(top_k, int)), 0)


def _of_pair(kind: str, config: Any) -> Counter[int | None]:
    """In one block, by its window. Nothing if it has no attention."""
    window, heads = getattr(config, "sliding_window", None), config.num_attention_heads
    # In a chunk, a query sees half of the keys on average.
    chunk = (getattr(config, "attention_chunk_size", None) or 0) // 2 or None
    sizes = {"full_attention": None, "attention": None, "sliding_attention": window, "chunked_attention": chunk}
    keys = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None) or config.hidden_size // heads
    values = getattr(config, "v_head_dim", None) or keys
    return Counter({sizes[kind]: 6 * heads * (keys + values)} if kind in sizes else {})
