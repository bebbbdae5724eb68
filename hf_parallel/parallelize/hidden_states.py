"""Making whole the hidden states that pass between blocks, for a user who asks to see them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from hf_parallel.context_parallel.apply import ContextParallel
from hf_parallel.modeling.introspection import arguments_of
from hf_parallel.pipeline_parallel.stage import Stages
from hf_parallel.tensor_parallel.sequence import SequenceParallel
from hf_parallel.utils.patching import around_forward


@dataclass(frozen=True)
class HiddenStates:
    """Of the running forward pass. Context parallelism has split their tokens, and sequence parallelism once more."""

    context: ContextParallel | None
    sequence: SequenceParallel | None
    stages: Stages | None

    @property
    def are_split(self) -> bool:
        return bool(self.sequence or (self.context and self.context.split))

    def is_shard(self, tensor: Tensor) -> bool:
        length = self.sequence.shard_length(self.sequence.length) if self.sequence else self._context_shard_length()
        return tensor.ndim == 3 and tensor.is_floating_point() and tensor.shape[1] == length

    def is_whole(self, tensor: Tensor) -> bool:
        split = self.context and self.context.split
        length = split.length if split else self.sequence and self.sequence.length
        return tensor.ndim == 3 and tensor.is_floating_point() and tensor.shape[1] == length

    def whole(self, shard: Tensor) -> Tensor:
        shard = self.sequence.all_gather(shard) if self.sequence else shard
        return self.context.all_gather(shard) if self.context and self.context.split else shard

    def shard(self, whole: Tensor) -> Tensor:
        whole = self.context.take(whole) if self.context and self.context.split else whole
        return self.sequence.split(whole) if self.sequence else whole

    def attach(self, backbone: Any) -> None:
        around_forward(backbone, partial(self._returned_by, backbone))
        if (self.context or self.sequence) and "logits_to_keep" in arguments_of(backbone):
            around_forward(backbone, _keeping_all_tokens)

    def _returned_by(self, backbone: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Around a backbone, for `output_hidden_states`."""
        asked = kwargs.get("output_hidden_states")
        if not (getattr(backbone.config, "output_hidden_states", False) if asked is None else asked):
            return forward(*args, **kwargs)
        if self.stages:
            self.stages.record_hidden_states()
        output = forward(*args, **kwargs)
        if not self.are_split:
            return output
        if isinstance(output, tuple):
            return tuple(self._all_whole(entry) if isinstance(entry, tuple) else entry for entry in output)
        output["hidden_states"] = self._all_whole(output["hidden_states"])
        return output

    def _all_whole(self, states: tuple[Any, ...]) -> tuple[Any, ...]:
        """The first block's input and the last one's output are whole, though a short one may look like a shard."""

        def is_shard(place: int, state: Any) -> bool:
            is_end = place in (0, len(states) - 1)
            return isinstance(state, Tensor) and self.is_shard(state) and not (is_end and self.is_whole(state))

        return tuple(self.whole(state) if is_shard(place, state) else state for place, state in enumerate(states))

    def _context_shard_length(self) -> int | None:
        return self.context.split.places.shape[-1] if self.context and self.context.split else None


def _keeping_all_tokens(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Gemma 4 would drop those whose logits are not wanted between two blocks, where it has only a shard."""
    return forward(*args, **kwargs | {"logits_to_keep": 0})
