"""Making the blocks of a model work on a shard of the sequence."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from hf_parallel.context_parallel import attention
from hf_parallel.context_parallel.attention import SplitMask
from hf_parallel.context_parallel.collator import READY_MADE_MASK, tokens_of
from hf_parallel.context_parallel.flash_rules import FlashCall, FlashCalls
from hf_parallel.context_parallel.key_ranges import KeyRanges
from hf_parallel.context_parallel.load_balance import Split
from hf_parallel.distributed.collectives import all_gather_scatter_grad
from hf_parallel.distributed.mesh import Axis
from hf_parallel.modeling.kernels import has_flash_rules
from hf_parallel.modeling.router_logits import recorded_router_logits
from hf_parallel.modeling.structure import ModelStructure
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
        self._refuse, (blocks,) = refuse, structure.stacks
        self._axis, self._method, self._ends = axis, method, (blocks[0], blocks[-1])
        self._in_step = False
        self._whole: Mapping[str, Any] | None = None
        self.split: Split | None = None  # of the running pass, if its first block has split a whole batch
        body = structure.body(blocks)
        self._config, self._flash_calls = body.config, flash_calls
        self._stock: str | None = None  # the model's own attention, while ours has its place
        self._has_sinks = any(hasattr(module, "sinks") for module in blocks.modules())
        self._argument_names = list(inspect.signature(body.forward).parameters)
        around_forward(body, self._run_body)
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
            temporarily(self._config, "_attn_implementation", self.implementation),
        ):
            yield

    @contextmanager
    def active(self, whole: Mapping[str, Any] | None) -> Iterator[None]:
        """`whole` is the batch before the collator split it, or None if it did not."""
        self._in_step, self._whole = True, whole
        try:
            with self.attending():
                yield
        finally:
            self._in_step, self._whole = False, None

    def all_gather(self, shard: Tensor) -> Tensor:
        assert self.split is not None
        return self.split.in_order(all_gather_scatter_grad(shard, self._axis, 1))

    def take(self, whole: Tensor) -> Tensor:
        assert self.split is not None
        return self.split.take(whole, self._axis.rank)

    def _run_body(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.split = None
        if not self._in_step:
            return forward(*args, **kwargs)
        if kwargs.get("use_cache"):
            self._refuse("Under cp_size a cache would hold only one rank's keys. Remove use_cache, or use tp_size.")
        whole = self._whole
        inputs = whole or dict(zip(self._argument_names, args, strict=False), **kwargs)
        split_of = cache(lambda rows, length: Split.of_batch(inputs, rows, length, self._axis.size))
        blind_see_all = self._stock == "eager" and not self._has_sinks
        if (flash := has_flash_rules(self._stock)) and self._flash_calls is None:
            self._refuse("Under cp_size, flash attention must be chosen before the Trainer is built.")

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
            self.split = None if whole else split_of(batch_size, length)
            rows = torch.arange(batch_size, device="cpu").view(-1, 1, 1, 1)
            return SplitMask(self._axis, self._method, split_of(batch_size, length), key_ranges, rows)

        token = attention.mask_maker.set(make_mask)
        try:
            return forward(*args, **kwargs)
        finally:
            attention.mask_maker.reset(token)

    def _run_block(self, block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._whole and SplitMask in map(type, (*args, *kwargs.values())):  # the usual case, without a walk
            return forward(*args, **kwargs)
        masks = instances_in(SplitMask, (args, kwargs))
        if not masks and attention.mask_maker.get():
            self._refuse(f"cp_size cannot split this batch: {READY_MADE_MASK}. Or use tp_size or dp_shard_size.")
        if not masks or self._whole:
            return forward(*args, **kwargs)
        split, axis, rows = masks[0].split, self._axis, len(masks[0].rows)
        args, kwargs = take_tokens((args, kwargs), split, axis.rank, rows, hidden_too=block is self._ends[0])
        router_logits = recorded_router_logits()
        known = len(router_logits)
        with seeded(mix(draw(), axis.rank), tensors_in((args, kwargs))[0].device):
            output = forward(*args, **kwargs)
        if getattr(block, "gradient_checkpointing", False) and (hidden := tensors_in(output)[0]).requires_grad:
            hidden.register_hook(lambda _: setattr(self, "split", split))  # for a user's hooks, when they run again
        router_logits[known:] = [
            self.all_gather(logits.reshape(rows, -1, logits.shape[-1])).flatten(0, 3 - logits.ndim)
            for logits in router_logits[known:]
        ]
        return map_output(self.all_gather, output) if block is self._ends[1] else output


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

    def is_whole(tensor: Tensor) -> bool:
        per_token = 1 < tensor.ndim < 4 and len(tensor) in (1, rows) and tensor.shape[1] == split.length
        return per_token and (hidden_too or tensor is not hidden)

    def take(argument: Any) -> Any:
        if not any(map(is_whole, tensors_in(argument))):
            return argument  # not a copy: blocks may leave each other notes in it
        return map_tensors(lambda tensor: split.take(tensor, rank) if is_whole(tensor) else tensor, argument)

    return tuple(map(take, args)), {name: take(value) for name, value in kwargs.items()}
