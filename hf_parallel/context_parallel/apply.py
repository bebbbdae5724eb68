"""Making the blocks of a model work on a shard of the sequence."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from hf_parallel.context_parallel import attention
from hf_parallel.context_parallel.attention import SplitMask
from hf_parallel.context_parallel.collator import READY_MADE_MASK, tokens_of
from hf_parallel.context_parallel.flash_rules import FlashCall, FlashCalls
from hf_parallel.context_parallel.key_ranges import KeyRanges
from hf_parallel.context_parallel.load_balance import Split
from hf_parallel.context_parallel.mixers import SequenceShard
from hf_parallel.context_parallel.towers import SharedTowers
from hf_parallel.distributed.mesh import Axis
from hf_parallel.modeling.kernels import has_flash_rules
from hf_parallel.modeling.router_logits import recorded_router_logits
from hf_parallel.modeling.structure import ModelStructure
from hf_parallel.modeling.token_mixers import BOUNDARIES, AttentionCall, MixerLayer, TopKMask
from hf_parallel.utils.patching import around_forward, temporarily
from hf_parallel.utils.pytree import Arguments, instances_in, map_output, map_tensors, tensors_in
from hf_parallel.utils.rng import draw, mix, seeded


class ContextParallel:
    """A batch that the collator split stays split, through to the loss. Outside a step nothing is split.

    A whole batch is split where it enters the first block and joined where it leaves the last. So the model makes its
    own positions and masks, and any pooler, head and loss see whole sequences.
    """

    def __init__(
        self,
        structure: ModelStructure,
        axis: Axis,
        method: str,
        refuse: Callable[[ValueError | str], NoReturn],
        flash_calls: FlashCalls | None,
    ) -> None:
        self._refuse, (blocks,) = refuse, structure.main_stacks
        self._axis, self._method, self._ends = axis, method, (blocks[0], blocks[-1])
        self.is_active = self._in_body = False
        self._whole: Mapping[str, Any] | None = None
        self.split: Split | None = None  # of the running pass, if its first block has split a whole batch
        self._shard: SequenceShard | None = None  # of the running pass
        body = structure.body(blocks)
        self._config, self._flash_calls = body.config, flash_calls
        self._stock: str | None = None  # the model's own attention, while ours has its place
        self._has_sinks = any(hasattr(module, "sinks") for module in blocks.modules())
        self.towers = SharedTowers(structure, axis) if structure.towers else None
        self.mixers = {layer: kind for layer, kind in structure.mixers.items() if not kind.only_attends}
        self._masked = {block for block in blocks if takes_a_mask(block, structure)}
        for layer, kind in self.mixers.items():
            around_forward(layer, partial(self._run_mixer, structure.names[layer], kind))
        for part in [body, *structure.around(body)]:  # Gemma makes its masks where it knows of the images.
            around_forward(part, partial(self._run_body, list(inspect.signature(part.forward).parameters)))
        for block in blocks:
            around_forward(block, lambda *given, _block=block, **kwargs: self._run_block(_block, *given, **kwargs))

    @property
    def implementation(self) -> str:
        """The name under which our attention runs in this model."""
        return attention.register(self._stock or self._config._attn_implementation)

    @contextmanager
    def attending(self) -> Iterator[None]:
        """In the body the model has our attention. So must a backward pass, which may compute a block again."""
        if self._stock is not None:
            yield
            return
        with (
            temporarily(self, "_stock", self._config._attn_implementation),
            temporarily(self, "_shard", None),
            attention.using(self._config, self.implementation),
        ):
            yield

    @contextmanager
    def active(self, whole: Mapping[str, Any] | None) -> Iterator[None]:
        """`whole` is the batch before the collator split it, or None if it did not."""
        self.is_active, self._whole = True, whole
        try:
            with self.attending(), self.towers.sharing() if self.towers else nullcontext():
                yield
        finally:
            self.is_active, self._whole = False, None

    def all_gather(self, shard: Tensor) -> Tensor:
        assert self.split is not None
        return SequenceShard(self._axis, self.split).all_gather(shard)

    def take(self, whole: Tensor) -> Tensor:
        assert self.split is not None
        return SequenceShard(self._axis, self.split).take(whole)

    def _run_body(self, names: list[str], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.split = self._shard = None
        if not self.is_active:
            return forward(*args, **kwargs)
        if kwargs.get("use_cache") and not self._in_body:
            self._refuse("Under cp_size a cache would hold only one rank's keys. Remove use_cache, or use tp_size.")
        whole = self._whole
        inputs = whole or _with_text_positions(dict(zip(names, args, strict=False), **kwargs))
        blind_see_all = self._stock == "eager" and not self._has_sinks
        if (flash := has_flash_rules(self._stock)) and self._flash_calls is None:
            self._refuse("Under cp_size, flash attention must be chosen before the Trainer is built.")

        @cache
        def split_of(rows: int, length: int) -> Split:
            return self._begin(Split.of_batch(inputs, rows, length, self._axis.size))

        def make_mask(batch_size: int, q_length: int, local_size: int | None = None, **asked: Any) -> SplitMask:
            length = tokens_of(whole).shape[1] if whole else q_length
            if flash:
                call = (self._flash_calls or {}).get(local_size, FlashCall(local_size))
                given = whole or {**inputs, "attention_mask": _padding_mask(length, asked)}
                key_ranges = call.key_ranges(given, batch_size, length)
            elif whole:
                key_ranges = KeyRanges.causal(whole, local_size, blind_see_all=blind_see_all)
            else:
                key_ranges = key_ranges_of(batch_size, length, asked, blind_see_all=blind_see_all)
            rows = torch.arange(batch_size, device="cpu").view(-1, 1, 1, 1)
            return SplitMask(self._axis, self._method, split_of(batch_size, length), key_ranges, rows)

        if masks := instances_in(SplitMask, inputs.get("attention_mask")):
            self._begin(masks[0].my_split())
        elif self.mixers and tokens_of(inputs) is not None:  # It may ask for no mask.
            split_of(*tokens_of(inputs).shape[:2])
        token = attention.mask_maker.set(make_mask)
        try:
            with temporarily(self, "_in_body", True):
                return forward(*args, **kwargs)
        finally:
            attention.mask_maker.reset(token)

    def _begin(self, split: Split) -> Split:
        self.split, self._shard = None if self._whole else split, SequenceShard(self._axis, split)
        return split

    def _run_block(self, block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._whole and not self.mixers and SplitMask in map(type, (*args, *kwargs.values())):  # the usual case
            return forward(*args, **kwargs)
        masks = instances_in(SplitMask, (args, kwargs))
        if not (masks or self._in_body):
            return forward(*args, **kwargs)
        if not masks and (block in self._masked or self._shard is None):
            self._refuse(f"cp_size cannot split this batch: {READY_MADE_MASK}. Or use tp_size or dp_shard_size.")
        state = self.split, self._shard
        if self._whole:
            output = forward(*args, **kwargs)
        else:
            split = masks[0].my_split() if masks else self.split
            output = self._run_on_my_tokens(block, forward, (args, kwargs), split)
        if getattr(block, "gradient_checkpointing", False) and (hidden := tensors_in(output)[0]).requires_grad:
            # Mixers and a user's hooks run again, perhaps after other batches have.
            hidden.register_hook(lambda _: vars(self).update(split=state[0], _shard=state[1]))
        return map_output(self.all_gather, output) if block is self._ends[1] and not self._whole else output

    def _run_on_my_tokens(self, block: nn.Module, forward: Callable[..., Any], arguments: Arguments, split: Any) -> Any:
        hidden, is_first = tensors_in(arguments)[0], block is self._ends[0]
        rows, rank = len(hidden), self._axis.rank
        if is_first and hidden.shape[1] != split.length:
            self._refuse("cp_size cannot follow a model that changes the length of its input. Use tp_size or pp_size.")
        args, kwargs = take_tokens(arguments, split, rank, rows, hidden_too=is_first)
        router_logits = recorded_router_logits()
        known = len(router_logits)
        with seeded(mix(draw(), rank), hidden.device):
            output = forward(*args, **kwargs)
        router_logits[known:] = [
            self.all_gather(logits.reshape(rows, -1, logits.shape[-1])).flatten(0, 3 - logits.ndim)
            for logits in router_logits[known:]
        ]
        return output

    def _run_mixer(self, name: str, kind: MixerLayer, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._shard is None:
            return forward(*args, **kwargs)
        return self._shard.run_layer(name, kind, self._refuse, forward, (args, kwargs))


def takes_a_mask(block: nn.Module, structure: ModelStructure) -> bool:
    """Whether it has dense attention. Sparse attention makes a mask of its own."""
    kinds = [structure.mixers[layer] for layer in block.modules() if layer in structure.mixers]
    return any(kind.has(AttentionCall) and not kind.has(TopKMask) for kind in kinds)


def _with_text_positions(inputs: dict[str, Any]) -> dict[str, Any]:
    """Multimodal positions have their three axes first. Those of the text, which mark documents, may precede them."""
    positions = inputs.get("position_ids")
    if isinstance(positions, Tensor) and positions.ndim == 3:
        return inputs | {"position_ids": positions[0] if len(positions) == 4 else None}
    return inputs


def key_ranges_of(rows: int, length: int, asked: Mapping[str, Any], **options: bool) -> KeyRanges:
    """`asked` holds the arguments with which Transformers asks for a mask."""
    mask, device = _padding_mask(length, asked), asked["device"]
    return KeyRanges.of_function(asked["mask_function"], rows, length, mask, device, **options)


def _padding_mask(length: int, asked: Mapping[str, Any]) -> Tensor | None:
    if asked["kv_length"] != length:
        raise ValueError("cp_size cannot attend to a cache or to another sequence. Use tp_size or pp_size.")
    return asked["attention_mask"]


def take_tokens(arguments: Arguments, split: Split, rank: int, rows: int, *, hidden_too: bool) -> Arguments:
    """Split each of a block's arguments that has a value for each token, such as positions and rotary tables."""
    (args, kwargs), hidden = arguments, tensors_in(arguments)[0]

    def dim_of_tokens(tensor: Tensor) -> int | None:
        if tensor.ndim < 2 or len(tensor) not in (1, rows) or (tensor is hidden and not hidden_too):
            return None
        if tensor.shape[1:] == (1, split.length, 1):  # a scale for each query
            return 2
        return 1 if (tensor.ndim < 4 or tensor is hidden) and tensor.shape[1] == split.length else None

    def my_tokens(tensor: Tensor) -> Tensor:
        dim = dim_of_tokens(tensor)
        return split.take(tensor.movedim(dim, 1), rank).movedim(1, dim) if dim else tensor

    def take(argument: Any) -> Any:
        if not any(map(dim_of_tokens, tensors_in(argument))):
            return argument  # not a copy: blocks may leave each other notes in it
        return map_tensors(my_tokens, argument)

    kwargs = {name: value if name in BOUNDARIES else take(value) for name, value in kwargs.items()}
    return tuple(map(take, args)), kwargs
