"""The embedding and the head, split by rows of the vocabulary."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from hf_parallel.distributed.collectives import all_gather, all_reduce, all_reduce_grad
from hf_parallel.distributed.mesh import Axis
from hf_parallel.distributed.shard_spec import Shards, balanced
from hf_parallel.ops.cross_entropy import Logits
from hf_parallel.ops.lazy_logits import LazyLogits
from hf_parallel.ops.linear import GradAccumulator
from hf_parallel.tensor_parallel.linear import even_spans, too_few
from hf_parallel.tensor_parallel.style import Sharding, Style
from hf_parallel.utils.patching import around_forward, on_output
from hf_parallel.utils.precision import autocast_dtype, narrowed


class Vocabulary(Style):
    """For an embedding, or for a head that `Head` then runs. Shards may be uneven, so no row is padding."""

    label = "split by vocabulary"

    def obstacle(self, module: Any, tp_size: int) -> str | None:
        is_lookup = type(module) is nn.Embedding or type(module).__name__.endswith("ScaledWordEmbedding")
        if not (type(module) is nn.Linear or is_lookup) or not isinstance(module.weight, nn.Parameter):
            return f"{type(module).__name__} is not a plain embedding or head"
        if is_lookup and (module.max_norm is not None or module.scale_grad_by_freq):
            return "it uses max_norm or scale_grad_by_freq"
        return too_few(len(module.weight), "rows", tp_size)

    def shard(self, module: Any, sharding: Sharding) -> None:
        axis, size = sharding.axis, len(module.weight)
        shards = Shards(0, even_spans(size, axis.size))
        sharding.shard(module.weight, shards)
        if isinstance(module, nn.Linear):
            sharding.shard(module.bias, shards)
            return
        (mine,) = shards.spans[axis.rank]
        module.padding_idx = module.padding_idx - mine.start if module.padding_idx in mine else None

        def look_up(forward: Callable[..., Tensor], ids: Tensor) -> Tensor:
            here = (ids >= mine.start) & (ids < mine.stop)
            # An id that no rank has becomes -1, so that every rank fails as one process would.
            rows = torch.where(here, ids - mine.start, -((ids < 0) | (ids >= size)).to(ids.dtype))
            return all_reduce(forward(rows).masked_fill(~here[..., None], 0), axis)

        around_forward(module, look_up)


class EmbeddingFeatures(Style):
    """An embedding shard by its features, which are gathered."""

    label = "colwise, gathered"

    def obstacle(self, module: Any, tp_size: int) -> str | None:
        return Vocabulary().obstacle(module, 1) or too_few(module.embedding_dim, "features", tp_size)

    def shard(self, module: Any, sharding: Sharding) -> None:
        spans = even_spans(module.embedding_dim, sharding.axis.size)
        sharding.shard(module.weight, Shards(1, spans))
        on_output(module, lambda output: all_gather(output, sharding.axis, -1, [len(span) for (span,) in spans]))


class Head:
    """Runs a language-model head whose vocabulary is split over `axis`, which may be one rank."""

    def __init__(self, layer: nn.Linear, axis: Axis) -> None:
        self._layer, self._axis = layer, axis
        self._spans = balanced(layer.out_features, axis.size)
        self.is_lazy = False  # whether logits are computed only if someone looks at them
        self.most_targets: int | None = None  # that the loss will not ignore, if the host knows
        self.repeaters = Axis()  # the context ranks, while each has whole sequences
        self.accumulator: GradAccumulator | None = None
        self.is_split = axis.size > 1
        around_forward(layer, self._logits)

    def _logits(self, forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        layer = self._layer
        dtype = autocast_dtype(hidden) or layer.weight.dtype
        hidden = all_reduce_grad(narrowed(hidden), self._axis) if self.is_split else hidden
        logits = Logits(
            hidden,
            layer.weight,
            layer.bias,
            dtype,
            self._axis,
            self._spans,
            self.most_targets,
            repeaters=self.repeaters,
        )
        if self.accumulator and self.accumulator.takes(layer.weight):
            logits = replace(logits, accumulation=(self.accumulator, layer.weight))
        return LazyLogits.of(logits) if self.is_lazy else logits.compute()
