"""Trying a block on a part of its tokens in one process, where the calls that may see all tokens are given them."""

from collections import deque
from typing import Any

from torch import Tensor

from hf_parallel.utils.pytree import map_tensors, tensors_in


class Replay:
    """The block runs first on a whole sequence, and then on the tokens at `places`. Each call comes here both times."""

    def __init__(self, places: Tensor) -> None:
        self.places, self.is_recording = places, True
        self._recorded = deque[Any]()

    def whole(self, arguments: Any, dim: int) -> Any:
        """For tensors with their tokens in `dim`. The second time, other tokens have the values of the first."""
        if self.is_recording:
            self._recorded.append([tensor.clone() for tensor in tensors_in(arguments)])
            return arguments
        recorded = iter(self._recorded.popleft())
        return map_tensors(lambda tensor: self._among(tensor, next(recorded), dim), arguments)

    def part(self, output: Tensor, dim: int) -> Tensor:
        return output if self.is_recording else output.index_select(dim, self.places)

    def _among(self, shard: Tensor, whole: Tensor, dim: int) -> Tensor:
        is_shard = shard.ndim == whole.ndim > 1 and shard.shape[dim] != whole.shape[dim]
        return whole.index_copy(dim, self.places, shard) if is_shard else shard
