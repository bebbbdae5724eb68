"""Checking that a model's blocks can run with their tokens split between their layers.

In a dry run, each kind of block runs on a whole sequence, and then on half of it. There its layers get what they would
under sequence parallelism: a shard of the tokens, or all of them in their first argument. Both must agree.
"""

from collections.abc import Callable, Collection, Mapping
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
from hf_parallel.utils.torch_function import METADATA, function_name

_LENGTH = 12
_MINE = torch.arange(_LENGTH // 2, _LENGTH)


class Unsplittable(Exception):
    """Says why."""


class _Weights(FakeWeights):
    """A layer that gets all tokens has the whole gradient of its weights, so nothing may use one on a shard."""

    reserved: Collection[Tensor] = ()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function_name(func) not in METADATA and any(each in self.reserved for each in tensors_in((args, kwargs))):
            raise ValueError("A weight is used outside its layer.")
        return super().__torch_function__(func, types, args, kwargs)


def blocks_with_other_inputs(structure: ModelStructure, regions: Mapping[nn.Module, ColumnRow]) -> set[nn.Module]:
    """Those that combine their hidden states with another input for each token, which must then be split too."""
    model, names, (blocks,) = structure.model, structure.names, structure.main_stacks
    kinds = {block: block if patchers_of(block) else kind_of(block) for block in blocks}
    weights, verdicts = _Weights(model), dict[object, bool]()
    outputs: list[Tensor] = []

    def watcher(block: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        hidden = tensors_in((args, kwargs))[0]
        if hidden.ndim != 3 or hidden.shape[:2] != (1, _LENGTH):
            raise Unsplittable(f"{names[block]} does not take its hidden states as [rows, tokens, features]")
        if block is not blocks[len(outputs) % len(blocks)] or (outputs and not torch.equal(hidden, outputs[-1])):
            raise Unsplittable(f"{names[block]} is not given just what the block before it returned")
        if kinds[block] not in verdicts:
            ways = (way for way in (False, True) if _agrees(block, forward, (args, kwargs), regions, weights, way))
            if (way := next(ways, None)) is None:
                raise Unsplittable(f"{names[block]} does not work on a part of the tokens between its layers")
            verdicts[kinds[block]] = way
        output = forward(*args, **kwargs)
        outputs.append(tensors_in(output)[0].clone())
        return output

    try:
        dry_run(model, example_inputs(model, 1, _LENGTH, _LENGTH), weights, [*{*blocks}], watcher)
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
    weights: _Weights,
    splits_other_inputs: bool,
) -> bool:
    replay, handled = Replay(_MINE), layers_of_regions(regions)
    args, kwargs = map_input(lambda hidden: 3 * torch.randn_like(hidden), *arguments)

    def run(args: Any, kwargs: Any) -> Tensor:
        args, kwargs = map_input(torch.clone, args, kwargs)
        return tensors_in(forward(*args, **kwargs))[0]

    def taking_all(layer_forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = map_input(partial(replay.whole, dim=-2), args, kwargs)
        with temporarily(weights, "reserved", ()):
            return layer_forward(*args, **kwargs)

    with ExitStack() as stack, suppress(RuntimeError, IndexError, ValueError):
        reserved = set[Tensor]()
        for layer in block.children():
            region = regions.get(layer)
            if region.mixes_tokens if region else layer not in handled and not treats_tokens_alone(layer):
                last = layer.get_submodule(region.row) if region else layer
                stack.enter_context(temporarily(layer, "forward", partial(taking_all, layer.forward)))
                stack.enter_context(temporarily(last, "forward", partial(_giving_mine, replay, last.forward)))
                reserved.update(layer.parameters())
        stack.enter_context(temporarily(weights, "reserved", reserved))
        expected, replay.is_recording = run(args, kwargs)[:, _MINE], False
        if splits_other_inputs:
            args, kwargs = split_other_inputs(lambda tensor: tensor[:, _MINE], _LENGTH, args, kwargs)
        shard = run(*map_input(lambda hidden: hidden[:, _MINE], args, kwargs))
        return shard.shape == expected.shape and bool((shard - expected).abs().max() <= 1e-3 * expected.abs().max())
    return False


def _giving_mine(replay: Replay, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Tokens may have been flattened, and there is one row."""
    return map_output(partial(replay.part, dim=-2), forward(*args, **kwargs))
