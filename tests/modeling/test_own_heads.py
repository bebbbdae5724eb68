"""Heads that a script puts around a model train as in one process, on every axis."""

from functools import partial

import pytest

from tests.data_parallel.test_unused_parameters import CASES
from tests.modeling.test_wrappers import ValueHead
from tests.support.losses import AXES
from tests.support.parity import Case, assert_parity

HEADS = {"a value head": Case(prepare=partial(ValueHead, layers=[-1])), "one for each task": CASES["a dict"]}


@pytest.mark.parametrize("layout", AXES)
@pytest.mark.parametrize("name", HEADS)
@pytest.mark.sampled("name", every_axis=False)
def test_heads(pool, name, layout):
    assert_parity(pool, HEADS[name], layout)
