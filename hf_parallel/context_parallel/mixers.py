"""Running each kind of token mixer but dense attention on a shard of the sequence."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

from torch import Tensor
from transformers import Cache

from hf_parallel.context_parallel import scans
from hf_parallel.context_parallel.halo import Halo
from hf_parallel.context_parallel.load_balance import Split
from hf_parallel.distributed.collectives import all_gather_scatter_grad
from hf_parallel.distributed.mesh import Axis
from hf_parallel.modeling.token_mixers import (
    BOUNDARIES,
    CausalConvolution,
    MixerLayer,
    Scan,
    TokenMixer,
    TopKMask,
    WholeSequence,
)
from hf_parallel.utils.pytree import Arguments, map_input, map_instances, map_output, map_tensors, tensors_in


@dataclass(frozen=True)
class SequenceShard:
    """This rank's tokens in one forward pass."""

    axis: Axis
    split: Split
    _halos: dict[int, Halo] = field(default_factory=dict)  # made once for all layers

    def take(self, whole: Tensor) -> Tensor:
        return self.split.take(whole, self.axis.rank)

    def all_gather(self, shard: Tensor) -> Tensor:
        return self.split.in_order(all_gather_scatter_grad(shard, self.axis, 1))

    def run_layer(
        self, name: str, kind: MixerLayer, refuse: Callable[[str], NoReturn], forward: Any, arguments: Arguments
    ) -> Any:
        """Run a layer with its mixers split, and make sure that it has called them."""
        waiting = {type(mixer) for mixer in kind.mixers} & {Scan, CausalConvolution}

        def on_my_tokens(mixer: TokenMixer, /, *args: Any, **kwargs: Any) -> Any:
            waiting.discard(type(mixer))
            return self._mix(mixer, *args, **kwargs)

        if len(self.split.places[0]) not in (1, len(tensors_in(arguments)[0])):
            refuse(f"Under cp_size, {name} must be given all rows of a packed batch. Make it 'non_parallel'.")
        # A text model inside another makes a cache unasked, which would hold a state of this rank's tokens.
        args, kwargs = map_instances(Cache, lambda _: None, arguments)
        output = kind.run(on_my_tokens, forward, *args, **kwargs)
        if waiting:
            refuse(
                f"{name} has mixed tokens without the call that cp_size splits: a kernel or a patch has replaced its "
                "whole `forward`. Load the model without that one, or use dp_shard_size."
            )
        return output

    def _mix(self, mixer: TokenMixer, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """This rank's part of what `function` gives for whole sequences."""
        match mixer:
            case Scan():
                return scans.run_by_heads(self.axis, self.split, mixer, function, args, kwargs)
            case CausalConvolution():
                return self._convolve(mixer, function, args, kwargs)
            case WholeSequence():
                return self._repeat(mixer, function, args, kwargs)
            case TopKMask():
                given = inspect.signature(function).bind(*args, **kwargs).arguments
                return SparseMask(self, partial(function, **given | {"kv_length": self.split.length}))
        raise NotImplementedError(mixer)

    def _convolve(self, mixer: CausalConvolution, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        reach, tokens = mixer.reach(args, kwargs), mixer.dims.index("t")
        if reach not in self._halos:
            self._halos[reach] = Halo.of(self.split, self.axis, reach)
        halo = self._halos[reach]
        if kwargs.get("seq_idx") is not None:
            kwargs = kwargs | {"seq_idx": halo.take(kwargs["seq_idx"])}
        args, kwargs = map_input(lambda x: halo.extend(x.movedim(tokens, 1)).movedim(1, tokens), args, kwargs)
        return map_output(lambda x: halo.trim(x.movedim(tokens, 1)).movedim(1, tokens), function(*args, **kwargs))

    def _repeat(self, mixer: WholeSequence, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        def whole(tensor: Tensor) -> Tensor:
            return self.all_gather(tensor) if tensor.shape[1:2] == self.split.places.shape[2:] else tensor

        kwargs = {name: value if name in BOUNDARIES else map_tensors(whole, value) for name, value in kwargs.items()}
        output = function(*map_tensors(whole, args), **kwargs)
        if not isinstance(output, tuple):
            return self.take(output)
        return *map(self.take, output[: mixer.outputs]), *output[mixer.outputs :]


@dataclass(frozen=True)
class SparseMask:
    """Stands for a mask between this rank's queries and all keys, which its attention then all-gathers."""

    shard: SequenceShard
    build: Callable[[], Tensor]
