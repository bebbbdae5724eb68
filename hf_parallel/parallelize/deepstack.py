"""Image features that a text model adds between its blocks, at places in the whole sequence, as Qwen3-VL does.

There, and only there, its loop gets whole hidden states. Stand-ins in its list of blocks all-gather and split them, so
a block, its hooks and its activation checkpoint still see a shard.
"""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from torch import nn

from hf_parallel.modeling.introspection import arguments_of
from hf_parallel.parallelize.hidden_states import HiddenStates
from hf_parallel.pipeline_parallel.layer_proxy import LayerProxy, Lists, holding
from hf_parallel.utils.patching import around_forward
from hf_parallel.utils.pytree import map_input, map_output


class Deepstack:
    def __init__(self, blocks: nn.ModuleList, states: HiddenStates) -> None:
        self._blocks, self._states = blocks, states

    def attach(self, text_model: nn.Module) -> None:
        names = list(arguments_of(text_model))
        if features := next((name for name in names if "deepstack" in name), None):
            around_forward(text_model, partial(self._run_text_model, names, features))

    def _run_text_model(
        self, names: list[str], features: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        given = dict(zip(names, args, strict=False), **kwargs).get(features)
        # The first block's input and the last one's output are whole anyway.
        places = {*_places_of(given)} & {*range(1, len(self._blocks))}
        listed = dict(self._blocks._modules)  # A running pipeline has its own stand-ins there.
        stand_ins = {
            key: LayerProxy(block, partial(self._run_block, {self._blocks: listed}, block, place, places), holds=True)
            for place, (key, block) in enumerate(zip(listed, self._blocks, strict=True))
            if places & {place, place + 1}
        }
        with holding({self._blocks: stand_ins}):
            return forward(*args, **kwargs)

    def _run_block(
        self, listed: Lists, block: nn.Module, place: int, places: Collection[int], /, *args: Any, **kwargs: Any
    ) -> Any:
        if place in places:
            args, kwargs = map_input(self._states.shard, args, kwargs)
        with holding(listed):  # A hook may look for its block in the list.
            output = block(*args, **kwargs)
        return map_output(self._states.whole, output) if place + 1 in places else output


def _places_of(features: Any) -> Collection[int]:
    """The blocks before which they are added. A mapping names those, and a list's entries follow the first blocks."""
    if features is None:
        return ()
    return features.keys() if isinstance(features, Mapping) else range(1, len(features) + 1)
