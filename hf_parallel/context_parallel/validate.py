"""Checking that tokens meet only in known token mixers, and that our attention is the model's.

In a dry run, each kind of block runs twice: on a whole sequence with the model's own attention, masked so that two
shards do not see each other; and on one of these shards with ours. Other mixers see all tokens both
times. Only if nothing else mixes tokens do both runs agree.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionMaskInterface

from hf_parallel.context_parallel import attention
from hf_parallel.context_parallel.apply import key_ranges_of, take_tokens, takes_a_mask
from hf_parallel.context_parallel.attention import SplitMask
from hf_parallel.context_parallel.key_ranges import KeyRanges
from hf_parallel.context_parallel.load_balance import Split
from hf_parallel.context_parallel.position_scales import without_position_scales
from hf_parallel.distributed.mesh import Axis
from hf_parallel.modeling.dry_run import FakeWeights, dry_run, example_inputs
from hf_parallel.modeling.introspection import is_stock, patchers_of
from hf_parallel.modeling.kernels import without_kernels
from hf_parallel.modeling.replay import Replay
from hf_parallel.modeling.structure import ModelStructure, kind_of
from hf_parallel.modeling.token_mixers import CausalConvolution, MixerLayer, Scan, TokenMixer, WholeSequence
from hf_parallel.utils.patching import temporarily
from hf_parallel.utils.pytree import (
    Arguments,
    instances_in,
    map_input,
    map_instances,
    map_output,
    map_tensors,
    tensors_in,
)
from hf_parallel.utils.torch_function import function_name

_LENGTH = 12
_STOCK_LAYERS = (nn.Linear, nn.Embedding, nn.LayerNorm, nn.Dropout, nn.Identity, nn.ModuleList, nn.ModuleDict)


class _Obstacle(Exception):
    pass


class _CountWatcher(FakeWeights):
    """Notes the lengths of counts that become numbers: a scale by position may be 1 for all of a short trial."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.counted: set[int] = set()

    def call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result, given = super().call(func, args, kwargs), tensors_in(args)
        is_count = function_name(func) == "arange" or (given and all("_is_count" in vars(tensor) for tensor in given))
        if is_count and isinstance(result, Tensor):
            vars(result)["_is_count"] = True
            self.counted |= {result.numel()} if result.is_floating_point() else set()
        return result


def obstacle(structure: ModelStructure) -> str | None:
    """Why the model's blocks cannot work on a shard of the sequence, if they cannot."""
    model, names, (blocks,) = structure.model, structure.names, structure.main_stacks
    weights = _CountWatcher(model)
    for mixer in structure.unknown_mixers:
        return f"{names[mixer]}, a {type(mixer).__name__}, mixes tokens in a way that is not registered"
    for layer, kind in structure.mixers.items():
        if isinstance(kind.whole, Scan) and next(layer.parameters(), None) is not None:
            return f"{names[layer]} has weights, which cannot be split by head; register the function that it calls"
    body = structure.body(blocks)
    if body is None:
        return "it is not a Transformers model, and so does not use AttentionInterface"
    if (implementation := body.config._attn_implementation) not in AttentionMaskInterface():
        return f"its attention, {implementation!r}, has no entry in AttentionMaskInterface that says what a token sees"
    kinds = {block: block if patchers_of(block) else kind_of(block) for block in blocks}
    tried: set[object] = set()
    calls: list[nn.Module] = []

    def watcher(block: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        masks = instances_in(SplitMask, (args, kwargs))
        if not masks and takes_a_mask(block, structure):
            raise _Obstacle(f"{names[block]} does not attend through AttentionInterface")
        try:
            if kinds[block] not in tried:
                tried.add(kinds[block])
                weights.counted, length = set(), tensors_in((args, kwargs))[0].shape[1]
                length = masks[0].split.length if masks else length
                if culprit := _first_to_differ(block, forward, (args, kwargs), length, structure.mixers):
                    cause = f"{names[culprit]} mixes tokens, or counts them, outside AttentionInterface"
                    is_own = body.config._attn_implementation not in map(attention.register, ("sdpa", "eager"))
                    raise _Obstacle(cause + f", or {implementation!r} is not plain attention" * is_own)
                if length in weights.counted and weights.counted & {length // 2, length // 2 + 1}:
                    raise _Obstacle(f"{names[block]} counts positions itself, and would start again on each shard")
            output = forward(*args, **kwargs)
        except (TypeError, AttributeError, RuntimeError, IndexError) as error:
            raise _Obstacle(f"{names[block]} fails on a shard, or bypasses AttentionInterface ({error})") from None
        calls.append(block)
        return output

    def make_mask(batch_size: int, q_length: int, **asked: Any) -> SplitMask:
        return _on_one_rank(key_ranges_of(batch_size, q_length, asked), q_length)

    token = attention.mask_maker.set(make_mask)
    try:
        with (
            without_kernels(model),
            without_position_scales(model),
            attention.using(body.config, attention.register(body.config._attn_implementation)),
        ):
            dry_run(model, example_inputs(model, 1, _LENGTH, _LENGTH), weights, [*{*blocks}], watcher)
    except _Obstacle as error:
        return str(error)
    except Exception as error:  # The model's own code may raise anything. Its head may, for want of labels.
        if len(calls) < len(blocks):
            return f"a trial with our attention in place of its own failed ({type(error).__name__}: {error})"
    finally:
        attention.mask_maker.reset(token)
    # The sequence is split before the first block and joined after the last, which may be one block that is repeated.
    is_in_order = calls == list(dict.fromkeys(blocks)) or (len(blocks) == 1 and bool(calls))
    return None if is_in_order else f"the blocks in {names[blocks]} do not each run once, in order"


def has_stock_ends(structure: ModelStructure) -> bool:
    """Whether all outside the blocks is as Transformers or PEFT made it, and so known to treat each token alone."""
    inside = set(structure.main_stacks[0].modules())
    return all(
        is_stock(module) and (type(module) in _STOCK_LAYERS or not type(module).__module__.startswith("torch."))
        for module in structure.names
        if module not in inside
    )


def _on_one_rank(key_ranges: KeyRanges, length: int) -> SplitMask:
    split = Split(length, torch.arange(length).view(1, 1, -1))
    return SplitMask(Axis(), "ring", split, key_ranges, torch.zeros(1, 1, 1, 1, dtype=torch.long))


def _first_to_differ(
    block: nn.Module,
    forward: Callable[..., Any],
    arguments: Arguments,
    length: int,
    mixers: Mapping[nn.Module, MixerLayer],
) -> nn.Module | None:
    split = Split.of(length, 2, None)
    mine = split.places[0, 0][split.places[0, 0] < length]
    split, is_mine = Split(length, mine.view(1, 1, -1)), torch.isin(torch.arange(length), mine)
    arguments = map_input(lambda hidden: 3 * torch.randn_like(hidden), *arguments)

    apart = torch.zeros(1, 1, length, length).masked_fill(~(is_mine == is_mine[:, None]).tril(), -1e9)
    causal, replay = _on_one_rank(KeyRanges.causal({"input_ids": mine[None]}, None), len(mine)), Replay(mine)

    def outputs_with(mask: Any, given: Arguments) -> dict[nn.Module, Tensor]:
        with ExitStack() as stack:
            for layer in filter(mixers.__contains__, list(block.modules())[1:]):
                run = partial(mixers[layer].run, partial(_replayed, replay, mask), layer.forward)
                stack.enter_context(temporarily(layer, "forward", run))
            return _outputs(block, forward, map_instances(SplitMask, lambda _: mask, given))

    whole, replay.is_recording = outputs_with(apart, arguments), False
    args, kwargs = take_tokens(arguments, split, 0, 1, hidden_too=True)
    shard = outputs_with(causal, (args, {name: _my_shared_keys(value, mine, length) for name, value in kwargs.items()}))
    for module, expected in whole.items():
        comparable = expected.ndim >= 3 and expected.shape[1] == length and module in shard
        if comparable and not (expected[:, mine] - shard[module]).abs().max() <= 1e-3 * expected.abs().max():
            return module
    return None


def _my_shared_keys(argument: Any, mine: Tensor, length: int) -> Any:
    """An earlier block may have left its keys and values in a dict. In a run, it has then seen only a shard too."""
    if not isinstance(argument, Mapping) or not any(x.ndim == 4 for x in tensors_in(dict(argument))):
        return argument
    return map_tensors(lambda x: x[:, :, mine] if x.shape[2:3] == (length,) else x, dict(argument))


def _replayed(
    replay: Replay, mask: Any, mixer: TokenMixer, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """A mixer gets all tokens in just those arguments in which it would in a run."""
    match mixer:
        case Scan():
            dims = {name: letters.index("t") for name, letters in mixer.arguments.items() if "t" in letters}
            named = [*zip_longest(list(mixer.arguments)[: len(args)], args), *kwargs.items()]
            values = [replay.whole(value, dims[name]) if name in dims else value for name, value in named]
            output = function(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))
            return map_output(partial(replay.part, dim=mixer.output.index("t")), output)
        case CausalConvolution():
            args, kwargs = map_input(partial(replay.whole, dim=mixer.dims.index("t")), args, kwargs)
            return map_output(partial(replay.part, dim=mixer.dims.index("t")), function(*args, **kwargs))
        case WholeSequence():
            unmasked = map_instances(type(mask), lambda each: None if each is mask else each, (args, kwargs))
            args, kwargs = replay.whole(unmasked, 1)
            output = function(*args, **kwargs)
            if not isinstance(output, tuple):
                return replay.part(output, 1)
            return *(replay.part(each, 1) for each in output[: mixer.outputs]), *output[mixer.outputs :]
    return mask  # in place of that of sparse attention


def _outputs(block: nn.Module, forward: Callable[..., Any], arguments: Arguments) -> dict[nn.Module, Tensor]:
    """Of each layer of the block as it ends, and last of the block itself."""
    outputs: dict[nn.Module, Tensor] = {}

    def note(module: nn.Module, args: object, output: Any) -> None:
        if tensors := tensors_in(output):
            outputs[module] = tensors[0].clone()

    with ExitStack() as hooks:
        for layer in block.children():
            hooks.enter_context(layer.register_forward_hook(note))
        args, kwargs = map_input(torch.clone, *arguments)
        note(block, args, forward(*args, **kwargs))
    return outputs
