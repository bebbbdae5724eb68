"""Mixtures of experts under tensor parallelism."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from hf_parallel.distributed.collectives import all_reduce, all_reduce_grad
from hf_parallel.distributed.shard_spec import Shards, balanced
from hf_parallel.tensor_parallel.column_row import side_by_side
from hf_parallel.tensor_parallel.linear import too_few
from hf_parallel.tensor_parallel.style import Sharding, Style
from hf_parallel.utils.padding import pad
from hf_parallel.utils.patching import around_forward, temporarily
from hf_parallel.utils.precision import narrowed
from hf_parallel.utils.pytree import map_tensors

_WORD = 16  # Grouped matrix products want rows of whole words of so many bytes.


class Experts(Style):
    """Transformers' stacked experts, each split by its features. The router stays whole."""

    label = "experts split by features"

    def obstacle(self, module: Any, tp_size: int) -> str | None:
        usual = {"is_concatenated": True, "is_transposed": False, "has_post_expert_norm": False}
        if (
            {name for name, _ in module.named_parameters()} != {"gate_up_proj", "down_proj"}
            or any(getattr(module, name, None) != value for name, value in usual.items())
            or module._apply_gate.__name__ != "_default_apply_gate"
        ):
            return "they are not plain stacked gate_up_proj and down_proj weights"
        return too_few(module.down_proj.shape[2], "features", tp_size)

    def shard(self, module: Any, sharding: Sharding) -> None:
        axis, features = sharding.axis, module.down_proj.shape[2]
        unit = next(unit for unit in (8, 4, 1) if features % unit == 0 and features // unit >= axis.size)
        spans = tuple((range(part.start * unit, part.stop * unit),) for part in balanced(features // unit, axis.size))
        sharding.shard(module.gate_up_proj, Shards(1, side_by_side(spans, 2 * features)))
        sharding.shard(module.down_proj, Shards(2, spans))

        if unit < 8:
            around_forward(module, partial(_in_whole_words, module))
        enter = partial(all_reduce_grad, axis=axis)

        def on_my_features(forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
            # Only the hidden states go in 16 bits: the routing weights are few, and may be meant to stay in fp32.
            hidden, *routing = args or [kwargs.pop("hidden_states")]
            routing, kwargs = map_tensors(enter, (routing, kwargs))
            output = forward(enter(narrowed(hidden)).to(hidden.dtype), *routing, **kwargs)
            return all_reduce(narrowed(output), axis).to(output.dtype)

        around_forward(module, on_my_features)


def _in_whole_words(experts: Any, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    """Features whose weights are zero add nothing. How many are needed depends on the dtype in which FSDP gathers."""
    down = experts.down_proj
    if not (missing := -down.shape[2] % (_WORD // down.element_size())):
        return forward(*args, **kwargs)
    width, halves = down.shape[2] + missing, experts.gate_up_proj.unflatten(1, (2, -1))
    padded = {"gate_up_proj": pad(halves, 2, width).flatten(1, 2), "down_proj": pad(down, 2, width)}
    with temporarily(experts, "_parameters", padded):
        return forward(*args, **kwargs)
