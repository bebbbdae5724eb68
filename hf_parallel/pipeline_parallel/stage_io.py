"""The activations that one stage sends to the next: their shapes, and packing them into one flat tensor."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hf_parallel.pipeline_parallel.tracer import EMBEDDED, Dataflow, Result, Shape, extents
from hf_parallel.utils.pytree import tensors_in


@dataclass(frozen=True)
class Shapes:
    """Of the blocks' results for one micro-batch, on this rank."""

    flow: Dataflow
    extents: Mapping[str, int]
    shard_length: Callable[[int], int]  # how many of a sequence's tokens pass between blocks
    heads: Mapping[int, int]  # this rank's share of a bias for each head

    def of(self, result: Result) -> torch.Size:
        if result == EMBEDDED:
            return self.whole(self.flow.blocks[0].takes)
        place, number = result
        shape = list(self.whole(self.flow.blocks[place].results[number]))
        if number == 0 and len(shape) > 1:
            shape[1] = self.shard_length(shape[1])
        elif len(shape) == 4:
            shape[1] = self.heads.get(shape[1], shape[1])
        return torch.Size(shape)

    def whole(self, shape: Shape | None) -> torch.Size:
        return torch.Size(self.extents[size] if isinstance(size, str) else size for size in shape or ())

    def packed_size(self, place: int) -> int:
        return sum(self.of(result).numel() for result in self.flow.crossing(place))

    def pack(self, place: int, results: Mapping[Result, Tensor]) -> Tensor | None:
        """None if the results are not as the dry run foretold."""
        crossing = self.flow.crossing(place)
        if any(result not in results or results[result].shape != self.of(result) for result in crossing):
            return None
        parts = [results[result].flatten() for result in crossing]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def unpack(self, place: int, packed: Tensor) -> dict[Result, Tensor]:
        shapes = {result: self.of(result) for result in self.flow.crossing(place)}
        parts = packed.split([shape.numel() for shape in shapes.values()])
        return {result: part.view(shape) for (result, shape), part in zip(shapes.items(), parts, strict=True)}


def extents_of(batch: Mapping[str, Any]) -> dict[str, int]:
    if (tokens := batch.get("input_ids")) is not None:
        *rows, source = tokens.shape
    elif (embedded := batch.get("inputs_embeds")) is not None:
        *rows, source = embedded.shape[:-1]
    else:
        rows, source = [len(tensor) for tensor in tensors_in(dict(batch)) if tensor.ndim][:1], 0
    # Like the models, take the decoder's input from the labels, or else from the encoder's input.
    given = [batch.get(name) for name in ("decoder_input_ids", "decoder_inputs_embeds", "labels")]
    targets = [tensor.shape[1] for tensor in tensors_in(given) if tensor.ndim > 2 or _is_text(tensor)]
    return extents(math.prod(rows), source, targets[0] if targets else source)


def _is_text(tensor: Tensor) -> bool:
    return tensor.ndim == 2 and not tensor.is_floating_point()
