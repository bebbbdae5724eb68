"""Products by oneDNN equal torch's usual ones. They are chosen here on any processor."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hf_parallel.ops import onednn
from tests.support import models
from tests.support.libraries import two_ranks_multiplying
from tests.support.parity import Case, assert_parity

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="This torch has no oneDNN.")


@pytest.fixture(autouse=True)
def on_a_processor_that_prefers_onednn(monkeypatch):
    monkeypatch.setattr(onednn, "_is_mkl_slow", lambda: True)


class Shapes(TorchDispatchMode):
    """Those of the calls that reach oneDNN."""

    def __init__(self):
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "mkldnn":
            self.seen.add((args[0].shape, args[1].shape))
        return func(*args, **kwargs or {})


def assert_near(ours, exact):
    torch.testing.assert_close(ours.double(), exact, rtol=0, atol=1e-5 * float(exact.abs().max()))


@pytest.mark.parametrize("tokens", [32, 33, 256, 257, 700])
@pytest.mark.parametrize("transposed", [False, True])
@torch.no_grad()
def test_they_equal_exact_products(tokens, transposed):
    narrow, wide, bias = torch.randn(tokens, 80)[:, ::2], torch.randn(tokens, 2100), torch.randn(4200)[::2]
    matrix = torch.randn(2100, 40).T if transposed else torch.randn(40, 2100)
    for left, right, total in [(narrow, wide, matrix.clone()), (wide, narrow, matrix.T.clone())]:
        outer, before = left.double().T @ right.double(), total.double()
        with Shapes() as shapes:
            onednn.add_outer_products(total, left, right)
        assert shapes.seen
        assert_near(total, before + outer)
        assert_near(onednn.outer_products(left, right), outer)
    assert_near(onednn.times(narrow, matrix, bias), narrow.double() @ matrix.double() + bias)
    assert_near(onednn.times(wide, matrix.T), wide.double() @ matrix.double().T)


@torch.no_grad()
def test_any_number_of_tokens_makes_few_shapes():
    matrix = torch.randn(256, 256)
    with Shapes() as shapes:
        for tokens in range(1, 900, 7):
            onednn.times(torch.ones(tokens, 256), matrix)
    assert len(shapes.seen) == 8


def test_what_onednn_cannot_do_stays_with_torch(monkeypatch):
    tokens, matrix = torch.randn(64, 256, requires_grad=True), torch.randn(256, 512)
    with Shapes() as shapes:
        assert onednn.times(tokens, matrix).grad_fn
        with torch.no_grad():
            onednn.times(tokens, matrix[:, :256])
            onednn.times(tokens.bfloat16(), matrix.bfloat16())
            monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
            onednn.times(tokens, matrix)
    assert not shapes.seen


@pytest.mark.parametrize(("family", "layout"), [("llama", "pp=2"), ("gpt2", "tp=2"), ("qwen2", "dp_shard=2")])
@pytest.mark.sampled(every_axis=False)
def test_training_equals_one_process(pool, family, layout):
    with two_ranks_multiplying(pool, with_onednn=True):
        assert_parity(pool, Case(family, train_data=models.samples([40, 64, 33, 57] * 6)), layout)
