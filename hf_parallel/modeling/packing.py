"""Packed documents: the arguments that mark their boundaries, and how flash attention reads a batch.

SDPA, eager and flex attention get a mask, in which each row stands alone. Flash attention gets none, and looks at the
whole batch. The first of these that applies decides:

1. If any row has padding, each row is one document, without its padding.
2. `cu_seq_lens_*` and `max_length_*` give the documents, counting through all rows.
3. If there is only one row, a document starts wherever `position_ids` is at its least.
4. Each row is one document.
"""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from hf_parallel.modeling.kernels import uses_flash

Inputs = Mapping[str, Any]
_LONGEST_OF = {"cu_seq_lens_q": "max_length_q", "cu_seq_lens_k": "max_length_k"}
FLASH_ARGUMENTS = (*_LONGEST_OF, *_LONGEST_OF.values())
_TRL_MULTIPLE = 16  # It fills `cu_seq_lens` up with empty documents, so that a compiled model sees few shapes.


def boundaries_in(inputs: Inputs) -> dict[str, Tensor]:
    """The `cu_seq_lens_*` that count through the rows."""
    return {name: edges for name in _LONGEST_OF if isinstance(edges := inputs.get(name), Tensor) and edges.ndim == 1}


def has_flash_arguments(inputs: Inputs) -> bool:
    return all(inputs.get(name) is not None for name in FLASH_ARGUMENTS)


def has_padding(inputs: Inputs) -> bool:
    mask = inputs.get("attention_mask")
    return isinstance(mask, Tensor) and mask.ndim == 2 and not mask.all()


def has_restarts(inputs: Inputs) -> bool:
    """Whether the positions of a row without padding do anything but count up."""
    positions, mask = inputs.get("position_ids"), inputs.get("attention_mask")
    if not isinstance(positions, Tensor) or positions.ndim < 2:
        return False
    restarts = (positions.diff(dim=-1) != 1).any(-1)
    return bool((restarts & mask.bool().all(1) if isinstance(mask, Tensor) and mask.ndim == 2 else restarts).any())


def is_packed(inputs: Inputs) -> bool:
    """For some kernel."""
    return bool(boundaries_in(inputs)) or has_restarts(inputs)


def most_microbatches(inputs: Inputs, rows: int, *, flash: bool) -> int:
    """Into how many parts of whole rows a batch can be split, so that each token attends as it did."""
    tokens = next((inputs[name] for name in ("input_ids", "inputs_embeds") if inputs.get(name) is not None), None)
    for edges in boundaries_in(inputs).values():
        row_edges = {*range(0, rows * tokens.shape[1] + 1, tokens.shape[1])} if tokens is not None else {-1}
        if not row_edges <= {*edges.tolist()} or edges[-1] != max(row_edges):
            return 1
    if flash and has_flash_arguments(inputs):
        return 1 if has_padding(inputs) else rows  # A part without padding would begin to read the boundaries.
    return max(rows // 2, 1) if flash and has_restarts(inputs) else rows  # So would a part of one row, its positions.


def must_stay_whole(module: Any, arguments: Inputs) -> bool:
    """The same question for a layer's keyword arguments, answered without waiting for their values."""
    positions = arguments.get("position_ids")
    may_restart = isinstance(positions, Tensor) and len(positions) > 1 and uses_flash(module)
    return may_restart or bool(boundaries_in(arguments)) or any(isinstance(x, BlockMask) for x in arguments.values())


def boundaries_of_rows(inputs: Inputs, rows: int, part: slice) -> dict[str, Any]:
    """The arguments that a collator would have made for only a `part` of the rows."""
    taken: dict[str, Any] = {}
    for name, given in boundaries_in(inputs).items() if part.stop - part.start < rows else ():
        every = given.tolist()
        start, stop = (row * every[-1] // rows for row in (part.start, part.stop))
        edges = sorted({edge - start for edge in every if start <= edge <= stop})
        filling = -len(edges) % _TRL_MULTIPLE if len(every) % _TRL_MULTIPLE == 0 else 0
        taken[name] = given.new_tensor(edges + edges[-1:] * filling)
        if (longest := inputs.get(_LONGEST_OF[name])) is not None:
            length = max(after - before for before, after in pairwise(edges))
            taken[_LONGEST_OF[name]] = torch.full_like(longest, length) if isinstance(longest, Tensor) else length
    if taken and isinstance(inputs.get("seq_idx"), Tensor) and len(inputs["seq_idx"]) == rows:
        numbers = inputs["seq_idx"][part]
        taken["seq_idx"] = _renumbered(numbers, -numbers[:1, :1].clamp(min=0))
    return taken


def joined_boundaries(first: Inputs, second: Inputs) -> dict[str, Any]:
    """The arguments for the rows of `first`, followed by those of `second`."""
    joined: dict[str, Any] = {}
    for name, edges in boundaries_in(first).items():
        joined[name] = torch.cat([edges.unique_consecutive(), edges[-1] + second[name][1:]])
        if first.get(longest := _LONGEST_OF[name]) is not None:
            joined[longest] = max(first[longest], second[longest])
    if joined and isinstance(numbers := first.get("seq_idx"), Tensor):
        joined["seq_idx"] = torch.cat([numbers, _renumbered(second["seq_idx"], numbers.max() + 1)])
    return joined


def _renumbered(numbers: Tensor, shift: Tensor) -> Tensor:
    """A negative `seq_idx` marks padding."""
    return numbers.where(numbers < 0, numbers + shift)
