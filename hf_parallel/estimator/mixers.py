"""Counting the token mixers of a hollow model, and noting the shapes that context ranks would exchange for each.

A scan is not run on the short rows, which it would pad to whole chunks. A stand-in adds its cost for each token.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_parallel.distributed.head_sharding import Heads
from hf_parallel.estimator.op_counter import OpCounter, storage_of
from hf_parallel.estimator.scan_kernels import CHUNK, CHUNKED, KERNELS
from hf_parallel.modeling.structure import ModelStructure
from hf_parallel.modeling.token_mixers import AttentionCall, CausalConvolution, MixerLayer, Scan, TokenMixer
from hf_parallel.utils.patching import around_forward, temporarily
from hf_parallel.utils.pytree import map_output, tensors_in

_FUSED_CONVOLUTION = "causal_conv1d_fn"
_SAMPLE_HEADS = 8
_SAMPLE_TOKENS = 4  # in place of a chunk, for a scan that has none
_KERNEL_OPERATIONS = 6  # launches in a scan's forward pass
_OF_TOKENS = ("forward", "to_inputs", "touched", "kept", "widest")


class Attending(NamedTuple):
    heads: Heads
    window: int | None


class Scanning(NamedTuple):
    """Bytes and flops are for one token."""

    heads: Heads  # with its groups as keys
    of_head: int  # bytes of inputs and result
    of_group: int  # of inputs
    of_all: int  # of inputs that all heads read
    forward: int
    to_inputs: int
    kept: int


class Convolving(NamedTuple):
    halo: int  # bytes of the earlier tokens that one token reads


Mixing = Attending | Scanning | Convolving


class _Cost(NamedTuple):
    counts: Counter[str]  # for one token, but for the operations
    kept_inputs: Sequence[str]
    keeps_output: bool = False


class MixerCounter:
    """The caller sets `counter` for each run, and reads and swaps `found`."""

    counter: OpCounter

    def __init__(self, structure: ModelStructure, seq_len: int, on_cpu: bool) -> None:
        self.found: list[Mixing] = []
        self._seq_len, self._on_cpu = seq_len, on_cpu
        self._samples: dict[object, tuple[_Cost, Any]] = {}
        for layer, kind in structure.mixers.items():
            # Read now, as short rows are run with a shorter one.
            window = getattr(vars(layer).get("config"), "__dict__", {}).get("sliding_window")
            around_forward(layer, partial(self._run_layer, kind, window))

    def _run_layer(
        self, kind: MixerLayer, window: int | None, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        names = {id(call.mixer): call.name for call in kind.calls}

        def handler(mixer: TokenMixer, function: Callable[..., Any], /, *given: Any, **options: Any) -> Any:
            if isinstance(mixer, Scan):
                return self._scan(names.get(id(mixer)), mixer, function, given, options)
            if isinstance(mixer, CausalConvolution):
                return self._convolve(names.get(id(mixer)), mixer, function, given, options)
            return function(*given, **options)

        with ExitStack() as stack:
            for call in (call for call in kind.calls if isinstance(call.mixer, AttentionCall)):
                stack.callback(call.file.__setitem__, call.name, interface := call.file[call.name])
                call.file[call.name] = _Watched(interface, partial(self._attend, window))
            return kind.run(handler, forward, *args, **kwargs)

    def _attend(self, window: int | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        query, key, value = tensors_in((args, kwargs))[:3]
        heads = Heads(query.shape[1], key.shape[1], max(key.shape[-1], value.shape[-1]))
        self.found.append(Attending(heads, window if kwargs.get("sliding_window") else None))
        return function(*args, **kwargs)

    def _convolve(self, name: str | None, mixer: CausalConvolution, function: Any, args: Any, kwargs: Any) -> Any:
        inputs = tensors_in((args, kwargs))[0]
        reach = mixer.reach(args, kwargs)
        self.found.append(Convolving(reach * inputs.nbytes // inputs.shape[mixer.dims.index("t")]))
        if self._on_cpu or name != _FUSED_CONVOLUTION:
            return function(*args, **kwargs)
        self.counter.counts.update(touched=2 * inputs.nbytes, operations=1)
        return _StandIn.apply(inputs.shape, inputs.dtype, [inputs], False, *tensors_in((args, kwargs)))

    def _scan(self, name: str | None, scan: Scan, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        given, dims, sizes = scan.bind(args, kwargs)
        tokens, heads = sizes["t"], Heads(sizes["h"], sizes.get("g", sizes["h"]), 1)
        inputs = {name: given[name] for name, letters in dims.items() if "t" in letters}

        key = function, heads, *((x.numel() // tokens, x.dtype, x.requires_grad) for x in inputs.values())
        if key not in self._samples:
            self._samples[key] = self._sampled(scan, function, args, kwargs, heads, pads=name in CHUNKED)
        cost, sample = self._samples[key]
        like = tensors_in(sample)[0]
        shape = [
            sizes[letter] if letter in "th" else size for letter, size in zip(scan.output, like.shape, strict=True)
        ]
        if not self._on_cpu and name in KERNELS:
            cost, like = _of_kernel(name, given, inputs, tokens)

        kept = [inputs[name] for name in cost.kept_inputs]
        output = _StandIn.apply(shape, like.dtype, kept, cost.keeps_output, *tensors_in((args, kwargs)))
        counts = {name: cost.counts[name] * tokens for name in _OF_TOKENS}
        self.counter.counts["widest"] = max(self.counter.counts["widest"], counts.pop("widest"))
        self.counter.counts.update(counts, operations=cost.counts["operations"])

        sent = Counter({"h": output.nbytes})
        for name, tensor in inputs.items():
            sent[next((letter for letter in "hg" if letter in dims[name]), "")] += tensor.nbytes
        each = (sent[letter] // tokens // count for letter, count in (("h", heads.queries), ("g", heads.keys), ("", 1)))
        held = cost.counts["kept"] + sum(x.nbytes for x in (*kept, *[output] * cost.keeps_output)) // tokens
        of_head, of_group, of_all = each
        flops = cost.counts["forward"], cost.counts["to_inputs"]
        self.found.append(Scanning(heads, of_head, of_group, of_all, *flops, held))
        return map_output(lambda _: output, sample)

    def _sampled(
        self, scan: Scan, function: Any, args: Any, kwargs: Any, heads: Heads, *, pads: bool
    ) -> tuple[_Cost, Any]:
        """The cost of the torch code, on the line through two chunks and three of a few heads; and a result of it."""
        few = {"h": heads.queries, "g": heads.keys} if heads.queries <= _SAMPLE_HEADS else {"h": _SAMPLE_HEADS, "g": 1}
        chunk, counter, found = (kwargs.get("chunk_size") or CHUNK) if pads else _SAMPLE_TOKENS, self.counter, []
        given = dict(zip(scan.arguments, args, strict=False), **kwargs)
        for chunks in (2, 3):  # Of a single one it would make views, and not copies.
            small = {
                name: _resized(given[name], letters, few | {"t": chunks * chunk})
                for name, letters in scan.arguments.items()
                if given.get(name) is not None
            }
            first = [small.get(name, value) for name, value in zip(scan.arguments, args, strict=False)]
            with (
                temporarily(counter, "counts", Counter()),
                temporarily(counter, "not_owned", set(map(storage_of, small.values()))),
            ):
                output = function(*first, *args[len(first) :], **{k: small.get(k, v) for k, v in kwargs.items()})
                found.append(counter.counts)
        more = -(-self._seq_len // chunk) - 2
        whole = {name: max(found[0][name] + more * (found[1][name] - found[0][name]), 0) for name in found[1]}
        counts = Counter({name: whole.get(name, 0) * heads.queries // few["h"] // self._seq_len for name in _OF_TOKENS})
        counts["operations"] = whole.get("operations", 0)
        kept = [name for name, tensor in small.items() if "t" in scan.arguments[name] and counter.has_saved(tensor)]
        return _Cost(counts, kept), output


def _of_kernel(name: str, given: Mapping[str, Any], inputs: Mapping[str, Tensor], tokens: int) -> tuple[_Cost, Tensor]:
    """Also gives a tensor that is like its result."""
    kernel = KERNELS[name](given)
    read, like = sum(tensor.nbytes for tensor in inputs.values()) // tokens, given[kernel.like]
    counts = Counter(
        forward=kernel.flops,
        to_inputs=3 * kernel.flops * any(tensor.requires_grad for tensor in inputs.values()),
        touched=2 * (read + kernel.extra + kernel.states) + like.nbytes // tokens,
        kept=kernel.extra + read * kernel.copies_inputs,
        widest=kernel.states,
        operations=_KERNEL_OPERATIONS,
    )
    return _Cost(counts, [] if kernel.copies_inputs else list(inputs), kernel.keeps_output), like


def _resized(tensor: Tensor, letters: str, sizes: Mapping[str, int]) -> Tensor:
    shape = [sizes.get(letter, size) for letter, size in zip(letters, tensor.shape, strict=False)]
    return torch.zeros(*shape, *tensor.shape[len(letters) :], dtype=tensor.dtype, requires_grad=tensor.requires_grad)


class _StandIn(torch.autograd.Function):
    """Gives zeros that depend on `inputs`, and keeps what a kernel would."""

    @staticmethod
    def forward(
        ctx: Any, shape: Sequence[int], dtype: torch.dtype, kept: list[Tensor], keeps_output: bool, *inputs: Tensor
    ) -> Tensor:
        output = torch.zeros(tuple(shape), dtype=dtype)
        ctx.save_for_backward(*kept, *[output] * keeps_output)
        return output


class _Watched:
    """An `AttentionInterface` whose functions are called through `watcher`."""

    def __init__(self, interface: Any, watcher: Callable[..., Any]) -> None:
        self._interface: Any = interface._interface if isinstance(interface, _Watched) else interface
        self._watcher = watcher

    def __getitem__(self, name: str) -> Callable[..., Any]:
        return partial(self._watcher, self._interface[name])

    def get_interface(self, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        return partial(self._watcher, self._interface.get_interface(*args, **kwargs))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._interface, name)
