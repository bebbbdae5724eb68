"""Checking that a model's blocks can run with their tokens split between their layers.

In a dry run, each kind of block runs on a whole sequence, and then on half of it. There its layers get what they would
under sequence parallelism: a shard of the tokens, or all of them in their first argument. Both must agree.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_parallel.modeling.dry_run import FakeWeights, dry_run, example_inputs
from hf_parallel.modeling.introspection import patchers_of
from hf_parallel.modeling.replay import Replay
from hf_parallel.modeling.structure import ModelStructure, kind_of
from hf_parallel.tensor_parallel.column_row import ColumnRow, layers_of_regions
from hf_parallel.tensor_parallel.sequence import split_other_inputs, treats_tokens_alone
from hf_parallel.utils.patching import temporarily
from hf_parallel.utils.pytree import Arguments, map_input, map_output, tensors_in

_LENGTH = 12
_MINE = torch.arange(_LENGTH // 2, _LENGTH)


class Unsplittable(Exception):
    """Says why."""


def blocks_with_other_inputs(structure: ModelStructure, regions: Mapping[nn.Module, ColumnRow]) -> set[nn.Module]:
    """Those that combine their hidden states with another input for each token, which must then be split too."""
    model, names, (blocks,) = structure.model, structure.names, structure.main_stacks
    kinds = {block: block if patchers_of(block) else kind_of(block) for block in blocks}
    verdicts: dict[object, bool] = {}
    outputs: list[Tensor] = []

    def watcher(block: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        hidden = tensors_in((args, kwargs))[0]
        if hidden.ndim != 3 or hidden.shape[:2] != (1, _LENGTH):
            raise Unsplittable(f"{names[block]} does not take its hidden states as [rows, tokens, features]")
        if block is not blocks[len(outputs) % len(blocks)] or (outputs and not torch.equal(hidden, outputs[-1])):
            raise Unsplittable(f"{names[block]} is not given just what the block before it returned")
        if kinds[block] not in verdicts:
            ways = (way for way in (False, True) if _agrees(block, forward, (args, kwargs), regions, way))
            if (way := next(ways, None)) is None:
                raise Unsplittable(f"{names[block]} mixes tokens, or counts them, between its layers")
            verdicts[kinds[block]] = way
        output = forward(*args, **kwargs)
        outputs.append(tensors_in(output)[0].clone())
        return output

    try:
        dry_run(model, example_inputs(model, 1, _LENGTH, _LENGTH), FakeWeights(model), [*{*blocks}], watcher)
    except Unsplittable:
        raise
    except Exception as error:  # The model's own code may raise anything. Its head may, for want of labels.
        if len(outputs) < len(blocks):
            raise Unsplittable(f"a dry run of it failed ({type(error).__name__}: {error})") from None
    if len(outputs) != len({*blocks}):
        raise Unsplittable(f"the blocks in {names[blocks]} do not each run once, in order")
    return {block for block in blocks if verdicts[kinds[block]]}


def _agrees(
    block: nn.Module,
    forward: Callable[..., Any],
    arguments: Arguments,
    regions: Mapping[nn.Module, ColumnRow],
    splits_other_inputs: bool,
) -> bool:
    replay, handled = Replay(_MINE), layers_of_regions(regions)
    args, kwargs = map_input(lambda hidden: 3 * torch.randn_like(hidden), *arguments)

    def run(args: Any, kwargs: Any) -> Tensor:
        args, kwargs = map_input(torch.clone, args, kwargs)
        return tensors_in(forward(*args, **kwargs))[0]

    with ExitStack() as stack, suppress(RuntimeError, IndexError, ValueError):
        for layer in block.children():
            if layer in regions and regions[layer].mixes_tokens:
                row = layer.get_submodule(regions[layer].row)
                stack.enter_context(temporarily(layer, "forward", partial(_taking_all, replay, layer.forward)))
                stack.enter_context(temporarily(row, "forward", partial(_giving_mine, replay, row.forward)))
            elif layer not in handled and not treats_tokens_alone(layer):
                on_all = partial(_giving_mine, replay, partial(_taking_all, replay, layer.forward))
                stack.enter_context(temporarily(layer, "forward", on_all))
        expected, replay.is_recording = run(args, kwargs)[:, _MINE], False
        if splits_other_inputs:
            args, kwargs = split_other_inputs(lambda tensor: tensor[:, _MINE], _LENGTH, args, kwargs)
        shard = run(*map_input(lambda hidden: hidden[:, _MINE], args, kwargs))
        return shard.shape == expected.shape and bool((shard - expected).abs().max() <= 1e-3 * expected.abs().max())
    return False


def _taking_all(replay: Replay, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = map_input(replay.whole, args, kwargs)
    return forward(*args, **kwargs)


def _giving_mine(replay: Replay, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Tokens may have been flattened, and there is one row."""
    return map_output(partial(replay.part, dim=-2), forward(*args, **kwargs))
