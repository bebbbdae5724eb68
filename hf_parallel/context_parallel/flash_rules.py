"""Which keys a query sees in a model that was loaded with flash attention. modeling/packing.py gives the rules.

Flash attention has no mask to read them from. It goes by the arguments that each attention layer hands it, and models
differ in what they hand on, so a dry run shows what this one does.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from hf_parallel.context_parallel.attention import using
from hf_parallel.context_parallel.key_ranges import KeyRanges
from hf_parallel.context_parallel.load_balance import boundary_starts
from hf_parallel.modeling.dry_run import FakeWeights, dry_run, example_inputs
from hf_parallel.modeling.packing import FLASH_ARGUMENTS, has_flash_arguments, has_padding
from hf_parallel.modeling.token_mixers import BOUNDARIES, MixerLayer, TokenMixer
from hf_parallel.utils.host_copy import to_host

_PROBE = "hf_parallel_flash_probe"  # Models take their branches for flash attention if the name has that word.
_LENGTH = 2


@dataclass(frozen=True)
class FlashCall:
    """What attention layers hand to flash attention. The defaults are those of a usual decoder."""

    window: int | tuple[int, int] | None
    causal: bool = True
    reads_positions: bool = True
    reads_boundaries: bool = True

    def key_ranges(self, inputs: Mapping[str, Any], rows: int, length: int) -> KeyRanges:
        causal = self.causal if inputs.get("is_causal") is None else inputs["is_causal"]
        inputs = to_host({name: inputs.get(name) for name in ("attention_mask", "position_ids", *FLASH_ARGUMENTS)})
        places = torch.arange(length, device="cpu").expand(rows, -1)
        real = inputs["attention_mask"] != 0 if has_padding(inputs) else torch.ones_like(places, dtype=torch.bool)
        starts = self._document_starts(inputs, rows, length)
        first = (starts * places).cummax(1).values
        stop = (places + 1).where(starts.roll(-1, 1), length).flip(1).cummin(1).values.flip(1)

        # A window counts real tokens, since padding is taken out before the kernel runs.
        count, (left, right) = real.cumsum(1), self._reach()
        if left >= 0:
            first = first.maximum(torch.searchsorted(count, count - left))
        if causal:
            stop = places + 1
        elif right >= 0:
            stop = stop.minimum(torch.searchsorted(count, count + right, right=True))
        return KeyRanges(first, stop.where(real, first), real)  # Padding gets zeros.

    def _reach(self) -> tuple[int, int]:
        """The keys that a query sees to its left and right, or -1 for all."""
        return self.window if isinstance(self.window, tuple) else ((self.window or 0) - 1,) * 2

    def _document_starts(self, inputs: Mapping[str, Any], rows: int, length: int) -> Tensor:
        starts, positions = torch.zeros(rows, length, dtype=torch.bool, device="cpu"), inputs["position_ids"]
        if has_padding(inputs):
            return starts
        if self.reads_boundaries and has_flash_arguments(inputs):
            if reason := flash_obstacle(inputs, rows, length):
                raise ValueError(f"cp_size cannot split this batch: {reason}. Or use tp_size or dp_shard_size.")
            return boundary_starts(inputs, rows, length)
        if self.reads_positions and rows == 1 and positions is not None and positions.numel() == length:
            return (positions == positions.min()).view(1, length)
        return starts


# By the `local_size` with which the model asks for the mask that it gives to those layers.
FlashCalls = Mapping[int | None, FlashCall]


def flash_obstacle(inputs: Mapping[str, Any], rows: int, length: int) -> str | None:
    """Why we cannot follow the boundaries in a batch, which is on the host, if we cannot."""
    if not has_flash_arguments(inputs) or has_padding(inputs):
        return None
    edges = inputs["cu_seq_lens_q"].tolist()
    if edges != inputs["cu_seq_lens_k"].tolist():
        return "its cu_seq_lens_q and cu_seq_lens_k differ; give the same to both"
    if max(edges) > rows * length:
        return f"its cu_seq_lens_q ends at {max(edges)}, and it has {rows * length} tokens; count only those"
    if not {*range(0, rows * length, length)} <= {*edges}:
        return "in its cu_seq_lens_q a row does not start a document; end each document in its own row"
    return None


def learn_flash_calls(body: Any, mixers: Mapping[nn.Module, MixerLayer]) -> FlashCalls:
    calls: dict[int | None, FlashCall] = {}

    def note(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **given: Any) -> Any:
        causal = module.is_causal if given.get("is_causal") is None else given["is_causal"]
        reads = given.get("position_ids") is not None, has_flash_arguments(given)
        call = FlashCall(given.get("sliding_window"), bool(causal), *reads)
        if calls.setdefault(attention_mask.local_size, call) != call:
            raise ValueError("layers that share a mask give flash attention different windows or arguments")
        return query.new_zeros(*query.shape[:3], value.shape[3]).transpose(1, 2).contiguous(), None

    accepted, edges = inspect.signature(body.forward).parameters, torch.tensor([0, _LENGTH], dtype=torch.int32)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
    packed = dict(zip(FLASH_ARGUMENTS, (edges, edges, _LENGTH, _LENGTH), strict=True))
    packed["position_ids"] = torch.arange(_LENGTH)[None]
    inputs = example_inputs(body, 1, _LENGTH, _LENGTH) | {n: v for n, v in packed.items() if takes_any or n in accepted}
    AttentionInterface.register(_PROBE, note)
    AttentionMaskInterface.register(_PROBE, lambda local_size=None, **_: _Asked(local_size))

    def watcher(layer: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return mixers[layer].run(_without_boundaries, forward, *args, **kwargs)

    with using(body.config, _PROBE):
        dry_run(body, inputs, FakeWeights(body), list(mixers), watcher)
    return calls


def _without_boundaries(mixer: TokenMixer, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Only the kernels of scans take them, and those do not run on the CPU."""
    return function(*args, **{name: value for name, value in kwargs.items() if name not in BOUNDARIES})


@dataclass(frozen=True)
class _Asked:
    local_size: int | None
