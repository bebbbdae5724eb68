"""The counters of the benchmark of hybrids."""

import sys

import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from tests.support.launching import ROOT

sys.path.insert(0, str(ROOT / "benchmarks"))
from hybrid import Activations, Arithmetic


def test_products_are_counted_as_torch_counts_them():
    layer, inputs = torch.nn.Linear(5, 7), torch.randn(2, 3, 5, requires_grad=True)
    with Arithmetic() as ours, FlopCounterMode(display=False) as theirs:
        (layer(inputs).mT @ inputs).sum().backward()
    assert ours.flops == {"products": theirs.get_total_flops()}


def test_attention_and_solves_are_counted_in_both_passes():
    values, system = torch.randn(1, 2, 9, 4, requires_grad=True), torch.eye(9).expand(1, 2, 9, 9)
    with Arithmetic() as counter:
        solved = torch.linalg.solve_triangular(system, values, upper=False).contiguous()
        functional.scaled_dot_product_attention(solved, solved, solved, is_causal=True).sum().backward()
    assert counter.flops == {"solves": 2 * 9 * values.numel(), "attention": (2 + 5) * 2 * 45 * 2 * 4}


def test_a_storage_counts_once_and_weights_do_not():
    layer, inputs = torch.nn.Linear(5, 7), torch.randn(3, 5, requires_grad=True)
    activations = Activations(layer)
    with activations:
        layer(inputs).sum() + layer(inputs[:2]).sum()
    assert activations.total() == inputs.nbytes
