"""The registry of token mixers: the calls in which the tokens of a sequence meet, and how each can be split.

A mixer is a function that a layer calls by a global name, or else a whole layer. Transformers puts its fast kernels
behind those names. So a family that uses known ones needs no code, and its kernels still do the work.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from types import FunctionType
from typing import Any

from torch import nn

# Of packed documents. These count through whole sequences, and so are never split.
BOUNDARIES = ("seq_idx", "cu_seqlens")


class TokenMixer:
    """An entry of the registry."""


@dataclass(frozen=True)
class Scan(TokenMixer):
    """A recurrence in which heads, or channels, do not meet. Each context rank runs all tokens of some heads.

    `arguments` gives the dimensions of each one that has tokens or heads, the positional ones first and in order.
    `output` gives those of the result, or of the first of several. Letters: b, t, h, g and a dot, as in `"bth."`, for
    rows, tokens, heads, groups of heads, and any other.
    """

    arguments: Mapping[str, str]
    output: str

    def __post_init__(self) -> None:
        for dims in (*self.arguments.values(), self.output):
            _check_letters(dims, "bth" if dims is self.output else "")
        if not any("h" in dims and "t" in dims for dims in self.arguments.values()):
            raise ValueError(f"A scan needs an argument with tokens and heads, such as 'bth.', not {self.arguments}.")

    def bind(self, args: Any, kwargs: Any) -> tuple[dict[str, Any], dict[str, str], dict[str, int]]:
        """The arguments of a call by name; the dimensions of those that are declared; and the size of each letter."""
        given = dict(zip(self.arguments, args, strict=False), **kwargs)
        dims = {name: letters for name, letters in self.arguments.items() if given.get(name) is not None}
        sizes = {letter: given[name].shape[at] for name, letters in dims.items() for at, letter in enumerate(letters)}
        return given, dims, sizes


@dataclass(frozen=True)
class CausalConvolution(TokenMixer):
    """Each token reads itself and the `width - 1` before it, which context ranks send each other.

    `dims` are those of the first argument and of the result. By default the width is the last size of the second.
    """

    dims: str = "bht"
    width: int | None = None

    def __post_init__(self) -> None:
        _check_letters(self.dims, "bt")

    def reach(self, args: Any, kwargs: Any) -> int:
        """How far back a token reads in a call."""
        return ((self.width or args[1].shape[-1]) - 1) * kwargs.get("dilation", 1)


@dataclass(frozen=True)
class WholeSequence(TokenMixer):
    """Every context rank computes it for all tokens: always right, but it saves neither time nor memory.

    Its arguments, and its first `outputs` results, have rows first and tokens second.
    """

    outputs: int = 1


class AttentionCall(TokenMixer):
    """Through `AttentionInterface`, where context parallelism has registered ring and Ulysses attention."""


class TopKMask(TokenMixer):
    """Makes the mask of sparse attention from the keys that an indexer chose for each query."""


class FusedLayer(TokenMixer):
    """A kernel for all of a layer, which would pass by the split. Its caller does without if it returns None."""


@dataclass(frozen=True)
class Dispatcher(TokenMixer):
    """Only prepares the arguments of the mixer that it `calls`. A Hub kernel in its place would pass by the split."""

    calls: str


def _check_letters(dims: str, needed: str) -> None:
    letters = dims.replace(".", "") if isinstance(dims, str) else "?"
    is_valid = {*needed} <= {*letters} <= {*"bthg"} and len({*letters}) == len(letters) and not {*"gh"} <= {*letters}
    if not is_valid or ("t" in letters and dims[0] != "b"):
        raise ValueError(
            f"{dims!r} does not give a mixer's dimensions. Write b for rows, which come first, t for tokens, h for "
            "heads or g for groups of heads, each at most once, and a dot for any other, as in 'bth.'."
        )


_DELTA_RULE = Scan({"query": "btg.", "key": "btg.", "value": "bth.", "g": "bth", "beta": "bth"}, "bth.")
_MAMBA2 = {"hidden_states": "bth.", "dt": "bth", "A": "h", "B": "btg.", "C": "btg."}
_MAMBA = {"hidden_states": "bht", "dt": "bht", "A": "h.", "B": "b.t", "C": "b.t"}
_mixers: dict[str, TokenMixer] = {
    "ALL_ATTENTION_FUNCTIONS": AttentionCall(),
    "causal_conv1d_fn": CausalConvolution(),
    "torch_chunk_gated_delta_rule": _DELTA_RULE,
    "chunk_kimi_delta_attention": Scan({**_DELTA_RULE.arguments, "g": "bth."}, "bth."),
    "mamba2_chunk_scan": Scan(_MAMBA2 | {"D": "h", "dt_bias": "h", "z": "bth."}, "bth."),
    "mamba_selective_scan": Scan(_MAMBA | {"D": "h", "z": "bht", "delta_bias": "h"}, "bht"),
    "causal_conv1d_forward": Dispatcher("causal_conv1d_fn"),
    "mamba2_scan_forward": Dispatcher("mamba2_chunk_scan"),
    "mamba_scan_forward": Dispatcher("mamba_selective_scan"),
    "mamba2_split_conv1d_scan_combined": FusedLayer(),
    "mamba_inner_fn": FusedLayer(),
    "build_attention_mask_from_topk": TopKMask(),
    "*Indexer": WholeSequence(),
    "*NGramEmbedding": WholeSequence(),
    "MiniMaxLightningAttention": WholeSequence(),
    "RecurrentGemmaRecurrentBlock": WholeSequence(),
    "ZayaCCAProjection": WholeSequence(outputs=3),
}


def register_token_mixer(name: str, mixer: Scan | CausalConvolution | WholeSequence) -> None:
    """Say how context parallelism can split a call in which tokens meet. Do so before the Trainer is built.

    `name` is that of a layer's class, or of a global function that a layer's own methods call.
    """
    if not isinstance(name, str) or not name.isidentifier():
        raise ValueError(f"name must be that of a function or a class, such as 'MyScan', not {name!r}.")
    if not isinstance(mixer, Scan | CausalConvolution | WholeSequence):
        raise ValueError(f"mixer must be a Scan, a CausalConvolution or a WholeSequence, not {mixer!r}.")
    _mixers[name] = mixer


# Called in place of a mixer, with its entry, the function itself, and the arguments.
Handler = Callable[..., Any]


@dataclass(frozen=True, eq=False)
class _Call:
    file: dict[str, Any]  # the globals that hold the function
    name: str
    mixer: TokenMixer


@dataclass(frozen=True)
class MixerLayer:
    """What is known of a class of layers: it is a mixer as a `whole`, or `calls` some."""

    whole: TokenMixer | None
    calls: tuple[_Call, ...]

    @classmethod
    def of(cls, kind: type[nn.Module]) -> "MixerLayer":
        whole = next((mixer for name, mixer in reversed(_mixers.items()) if fnmatchcase(kind.__name__, name)), None)
        calls = {(id(call.file), call.name): call for call in _calls_in(kind)}
        return cls(whole, () if whole else tuple(calls.values()))

    @property
    def mixers(self) -> list[TokenMixer]:
        return [self.whole] if self.whole else [call.mixer for call in self.calls]

    @property
    def only_attends(self) -> bool:
        return all(isinstance(mixer, AttentionCall) for mixer in self.mixers)

    def has(self, kind: type[TokenMixer]) -> bool:
        return any(isinstance(mixer, kind) for mixer in self.mixers)

    def run(self, handler: Handler | None, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run the layer's `forward` with no fused call, and with each mixer but attention going through `handler`."""
        if self.whole and handler:
            return handler(self.whole, forward, *args, **kwargs)
        with ExitStack() as stack:
            for call in self.calls:
                stack.callback(call.file.__setitem__, call.name, function := call.file[call.name])
                call.file[call.name] = _replacement(call.mixer, function, handler)
            return forward(*args, **kwargs)


def _replacement(mixer: TokenMixer, function: Any, handler: Handler | None) -> Any:
    if isinstance(mixer, FusedLayer):
        return lambda *args, **kwargs: None
    if handler is None or isinstance(mixer, AttentionCall) or isinstance(function, _Handled):
        return function
    if isinstance(mixer, Dispatcher):  # `kernels` has made a module of it. A new one knows of no kernel.
        return type(function)() if isinstance(function, nn.Module) else function
    return _Handled(handler, mixer, function)


class _Handled(partial[Any]):
    """A layer inside another may call the same function."""


def _calls_in(kind: type) -> Iterator[_Call]:
    for base in (base for base in kind.__mro__ if not base.__module__.startswith("torch.")):
        for method in (inspect.unwrap(value) for value in vars(base).values() if isinstance(value, FunctionType)):
            file, names = getattr(method, "__globals__", {}), getattr(method, "__code__", None)
            for name in (name for name in getattr(names, "co_names", ()) if name in _mixers and name in file):
                if not inspect.isclass(file[name]):
                    yield _Call(file, name, mixer := _mixers[name])
                    if isinstance(mixer, Dispatcher):
                        yield _Call(file, mixer.calls, _mixers[mixer.calls])
