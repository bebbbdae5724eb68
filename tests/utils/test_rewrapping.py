"""Our wrappers run exactly once, whatever is done to a `forward`."""

from functools import partial
from types import MethodType

import pytest
from torch import nn

from hf_parallel.utils.patching import around_forward
from hf_parallel.utils.rewrapping import WrapperKeeper


def _replace(layer):
    layer.forward = MethodType(lambda self, trace: [*trace, "theirs"], layer)


def _call_from_a_closure(layer):
    earlier = layer.forward
    layer.forward = MethodType(lambda self, trace: earlier([*trace, "theirs"]), layer)


def _call_from_an_attribute(layer):
    layer.earlier = layer.forward
    layer.forward = MethodType(lambda self, trace: self.earlier([*trace, "theirs"]), layer)


def _patch_the_class(layer):
    type(layer).forward = lambda self, trace: [*trace, "theirs"]


@pytest.mark.parametrize(
    ("patch", "expected"),
    [
        (lambda layer: vars(layer).pop("forward"), ["outer", "inner", "own"]),
        (_replace, ["outer", "inner", "theirs"]),
        (_patch_the_class, ["outer", "inner", "theirs"]),
        (_call_from_a_closure, ["theirs", "outer", "inner", "own"]),
        (_call_from_an_attribute, ["theirs", "outer", "inner", "own"]),
    ],
)
def test_wrappers_survive_a_patch(patch, expected):
    layer = type("Layer", (nn.Module,), {"forward": lambda self, trace: [*trace, "own"]})()
    around_forward(layer, partial(lambda name, forward, trace: forward([*trace, name]), "inner"))
    around_forward(layer, lambda forward, trace: forward([*trace, "outer"]))
    keeper = WrapperKeeper([layer])
    patch(layer)
    for _ in range(2):
        keeper.restore()
        assert layer([]) == expected
