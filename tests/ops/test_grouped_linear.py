"""The grouped product equals a product for each expert, with torch's kernel and with the loop."""

import pytest
import torch

from hf_parallel.ops import grouped_linear
from tests.support.parity import assert_close


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("by_kernel", [False, True])
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize(("lengths", "outputs"), [([3, 0, 5], 8), ([0, 0, 0], 8), ([1, 2, 0], 7)])
def test_values_and_gradients(monkeypatch, device, by_kernel, is_transposed, mixed, lengths, outputs):
    monkeypatch.setattr(grouped_linear, "has_grouped_kernel", lambda rows: by_kernel)
    rows = torch.randn(sum(lengths), 16, device=device, requires_grad=True)
    weight = torch.randn(3, *((16, outputs) if is_transposed else (outputs, 16)), device=device, requires_grad=True)
    runs = grouped_linear.Runs(torch.tensor(lengths, device=device).cumsum(0, dtype=torch.int32), lengths)
    with torch.autocast(device, torch.bfloat16, enabled=mixed):
        ours = grouped_linear.grouped_linear(rows, weight, runs, is_transposed=is_transposed)
        matrices = weight if is_transposed else weight.mT
        theirs = torch.cat([run @ matrix for run, matrix in zip(rows.split(lengths), matrices, strict=True)])
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    results = ((each, *torch.autograd.grad(each.square().sum(), (rows, weight))) for each in (ours, theirs))
    for actual, expected in zip(*results, strict=True):
        if expected.numel():
            assert_close(actual, expected, "a result", tolerance=2**-7 if mixed else 1e-5)
