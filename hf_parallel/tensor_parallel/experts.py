"""Mixtures of experts under tensor parallelism."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hf_parallel.distributed.collectives import all_reduce, all_reduce_grad
from hf_parallel.distributed.shard_spec import Shards, Spans, balanced
from hf_parallel.ops.grouped_linear import WORD
from hf_parallel.tensor_parallel.column_row import side_by_side
from hf_parallel.tensor_parallel.linear import too_few
from hf_parallel.tensor_parallel.style import Sharding, Style
from hf_parallel.utils.padding import pad
from hf_parallel.utils.patching import around_forward, temporarily
from hf_parallel.utils.precision import narrowed
from hf_parallel.utils.pytree import map_tensors


class Experts(Style):
    """Transformers' stacked experts, each split by its features. The router stays whole."""

    label = "experts split by features"

    def obstacle(self, module: Any, tp_size: int) -> str | None:
        names = {name for name, _ in module.named_parameters()}
        if module.has_post_expert_norm or names - {"down_proj_bias"} != _feature_dims(module).keys():
            return "they are not plain stacked projections up and down"
        if module.has_gate and not _gates_each_feature_alone(module):
            return "their gate mixes features"
        return too_few(_features(module), "features", tp_size)

    def shard(self, module: Any, sharding: Sharding) -> None:
        axis, features = sharding.axis, _features(module)
        unit = next(unit for unit in (8, 4, 1) if features % unit == 0 and features // unit >= axis.size)
        spans = tuple((range(part.start * unit, part.stop * unit),) for part in balanced(features // unit, axis.size))
        for name, dim in _feature_dims(module).items():
            is_gated = name.startswith("gate_up")
            sharding.shard(getattr(module, name), Shards(dim, _gated(module, spans, features) if is_gated else spans))
        if module.has_bias:
            sharding.all_reduce_gradients([module.down_proj_bias])
            around_forward(module, partial(_with_bias_once, module, axis.rank == 0))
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


def _feature_dims(experts: Any) -> dict[str, int]:
    up, (of_up, of_down) = (
        "gate_up_proj" if experts.has_gate else "up_proj",
        (2, 1) if experts.is_transposed else (1, 2),
    )
    return {up: of_up, "down_proj": of_down} | ({f"{up}_bias": 1} if experts.has_bias else {})


def _features(experts: Any) -> int:
    return experts.down_proj.shape[_feature_dims(experts)["down_proj"]]


def _gated(experts: Any, spans: Spans, features: int) -> Spans:
    """Gates and values lie side by side, or take turns."""
    if experts.is_concatenated:
        return side_by_side(spans, 2 * features)
    return tuple(tuple(range(2 * span.start, 2 * span.stop) for span in ranges) for ranges in spans)


def _gates_each_feature_alone(experts: Any) -> bool:
    features, generator = _features(experts), torch.Generator().manual_seed(0)
    rows, some = torch.randn(3, 2 * features, generator=generator, device="cpu"), range(features // 2, features)
    (spans,) = _gated(experts, ((some,),), features)
    with suppress(RuntimeError):  # It counts on the whole width.
        part = experts._apply_gate(torch.cat([rows[:, span.start : span.stop] for span in spans], 1))
        return torch.allclose(part, experts._apply_gate(rows)[:, some.start :], atol=1e-6)
    return False


def _with_bias_once(experts: Any, adds: bool, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    bias = {"down_proj_bias": experts.down_proj_bias * float(adds)}
    with temporarily(experts, "_parameters", experts._parameters | bias):
        return forward(*args, **kwargs)


def _in_whole_words(experts: Any, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    """Features whose weights are zero add nothing. How many are needed depends on the dtype in which FSDP gathers."""
    features = _features(experts)
    if not (missing := -features % (WORD // experts.down_proj.element_size())):
        return forward(*args, **kwargs)
    padded = {}
    for name, dim in _feature_dims(experts).items():
        stack = getattr(experts, name)
        runs = stack.unflatten(dim, (2 if name.startswith("gate_up") and experts.is_concatenated else 1, -1))
        length = runs.shape[dim + 1] // features * (features + missing)
        padded[name] = pad(runs, dim + 1, length).flatten(dim, dim + 1)
    with temporarily(experts, "_parameters", experts._parameters | padded):
        return forward(*args, **kwargs)
