"""The ring's block arithmetic, with all its ranks played in turn by one process: on a GPU, and on the CPU."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from hf_parallel.context_parallel import kernels
from hf_parallel.context_parallel.key_ranges import KeyRanges
from hf_parallel.context_parallel.load_balance import Split, document_starts
from hf_parallel.context_parallel.ring import Ring
from hf_parallel.context_parallel.varlen import varlen_batches_of
from tests.context_parallel.test_splitting import seeded
from tests.parallelize.test_gpu import PACKED
from tests.support.flash import flash_on_the_cpu
from tests.support.parity import Case, assert_close, reference, run_case


@dataclass(frozen=True)
class _Played(Ring):
    """Has every rank's keys and values at hand, and keeps the gradients that it would pass on."""

    pairs: list = field(default_factory=list)
    passed: list = field(default_factory=list)

    def circulate(self, key, value):
        return enumerate(self.pairs)

    def pass_on(self, tensor):
        self.passed.append(tensor)
        return lambda: torch.zeros_like(tensor)


def _packed(*rows):
    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows])
    return {"input_ids": positions, "position_ids": positions}


def _padded(*spans, length):
    mask = torch.stack([torch.isin(torch.arange(length), torch.tensor(span)) for span in spans])
    return {"input_ids": mask, "attention_mask": mask}


def _block_masks(batch, window, degree):
    rows, length = batch["input_ids"].shape
    split, key_ranges = Split.of(length, degree, document_starts(batch, length)), KeyRanges.causal(batch, window)
    return split, [[key_ranges.between(torch.arange(rows), q, k) for k in split.places] for q in split.places]


def _by_blocks(batch, window, degree, problem):
    split, block_masks = _block_masks(batch, window, degree)
    shards = [[split.take(t.transpose(1, 2), rank).transpose(1, 2) for t in problem] for rank in range(degree)]
    pairs, results, grad_pairs = [torch.stack(shard[1:3]) for shard in shards], [], 0
    for rank, (query, key, value, grad) in enumerate(shards):
        ring = _Played(SimpleNamespace(rank=rank, size=degree), block_masks[rank], pairs)
        inputs = [tensor.requires_grad_() for tensor in (query, key, value)]
        out = ring.attend(inputs, kernels.Kernel(query.shape[-1] ** -0.5), None)
        to_query, *ours = torch.autograd.grad(out, inputs, grad)
        results.append([out.detach(), to_query])
        grad_pairs = grad_pairs + torch.stack([*ring.passed[:rank], torch.stack(ours).float(), *ring.passed[rank:]])
    by_tensor = [*zip(*results, strict=True), *grad_pairs.unbind(1)]
    return [split.in_order(torch.cat([*parts], 2).transpose(1, 2)).transpose(1, 2) for parts in by_tensor]


def _assert_equals_plain_attention(batch, window, degree, dtype=torch.float32, device="cpu", tolerance=1e-4):
    (rows, length), generator = batch["input_ids"].shape, torch.Generator().manual_seed(0)
    problem = [torch.randn(rows, heads, length, 16, generator=generator).to(dtype) for heads in (4, 2, 2, 4)]
    places = torch.arange(length)
    visible = (places[:, None] >= places) & (places[:, None] - places < (window or length))
    if "position_ids" in batch:
        visible = visible & (places >= (places - batch["position_ids"])[..., None])
    else:
        visible = visible & batch["attention_mask"][:, None]
    *inputs, grad = (tensor.double().requires_grad_() for tensor in problem)
    out = scaled_dot_product_attention(*inputs, visible[:, None], enable_gqa=True)
    expected = [out.detach(), *torch.autograd.grad(out, inputs, grad)]
    actual = _by_blocks(batch, window, degree, [tensor.to(device) for tensor in problem])
    for name, ours, plain in zip(("output", "queries", "keys", "values"), actual, expected, strict=True):
        assert_close(ours.cpu(), plain, name, scale=max(plain.abs().max(), 1), tolerance=tolerance)


BATCHES = {
    "whole": _padded(range(200), range(200), length=200),
    "packed": _packed([90, 1, 2, 33, 75], [7, 150, 44]),
    "padded": _padded(range(201), range(70, 201), range(130), length=201),
    "gaps": _padded([place for place in range(200) if place % 7], length=200),
}


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 2**-5), (torch.half, 2**-8)])
@pytest.mark.parametrize("degree", [1, 2, 4])
@pytest.mark.parametrize("window", [None, 20])
@pytest.mark.parametrize("name", BATCHES)
def test_the_cuda_kernels_add_up_to_plain_attention(name, window, degree, dtype, tolerance):
    _assert_equals_plain_attention(BATCHES[name], window, degree, dtype, "cuda", tolerance)


@pytest.mark.parametrize("window", [None, 20])
@pytest.mark.parametrize("name", BATCHES)
def test_varlen_batches_add_up_to_plain_attention(name, window):
    with flash_on_the_cpu() as calls:
        _assert_equals_plain_attention(BATCHES[name], window, 3)
    assert calls or (name, window) in (("whole", None), ("gaps", 20))


@settings(seeded, max_examples=30)
@given(st.integers(2, 90), st.integers(1, 3), st.none() | st.integers(1, 50), st.booleans(), st.integers(0, 1000))
def test_so_do_those_of_any_batch(length, degree, window, packed, seed):
    places = torch.arange(length)
    marks = torch.rand(2, length, generator=torch.Generator().manual_seed(seed)) < 0.1
    extra = {"position_ids": places - (marks * places).cummax(1).values} if packed else {"attention_mask": ~marks}
    with flash_on_the_cpu():
        _assert_equals_plain_attention({"input_ids": marks, **extra}, window, degree)


def test_hundreds_of_documents_take_two_calls_for_each_step_of_the_ring():
    lengths = torch.randint(1, 300, (200,), generator=torch.Generator().manual_seed(0)).tolist()
    _, block_masks = _block_masks(_packed(lengths, lengths[::-1]), None, 4)
    assert max(len(varlen_batches_of(block_mask, "cpu")) for rank in block_masks for block_mask in rank) <= 2


def test_a_sliding_window_takes_a_few_calls_and_no_mask():
    _, block_masks = _block_masks(_padded(range(8192), length=8192), 3000, 4)
    assert max(len(varlen_batches_of(each, "cpu") or each.tiles) for rank in block_masks for each in rank) <= 5


def test_whole_rows_stay_with_the_dense_kernel_which_needs_no_copy():
    _, block_masks = _block_masks(BATCHES["whole"], None, 4)
    assert all(varlen_batches_of(block_mask, "cpu") is None for rank in block_masks for block_mask in rank)


def _train_with_varlen(case, layout, folder):
    with flash_on_the_cpu() as calls:
        return run_case(case, layout, folder), len(calls)


@pytest.mark.parametrize("layout", ["cp=2", pytest.param("cp=2,cp_method=ulysses", marks=pytest.mark.sweep)])
def test_ranks_train_packed_documents_through_varlen_batches(pool, tmp_path, layout):
    case = Case("qwen2", **PACKED)
    for result, calls in pool.run(2, _train_with_varlen, case, layout, tmp_path):
        assert calls
        for name in ("loss", "grad_norm", "eval_loss"):
            assert_close(result[name], reference(case)[name], name)


def test_the_variable_length_operators_still_take_our_arguments():
    _, ((block_mask,),) = _block_masks(BATCHES["packed"], None, 1)
    varlen = varlen_batches_of(block_mask, "meta")[0]
    query, key = (
        torch.empty(places.shape[1], heads, 16, dtype=torch.bfloat16, device="meta")
        for places, heads in ((varlen.queries, 4), (varlen.keys, 2))
    )
    kernel = kernels.CudaVarlen(0.3, varlen=varlen)
    out, lse = kernel.forward(query, key, key)
    assert (out.shape, lse.shape) == (query.shape, query.shape[:2])
    assert [t.shape for t in kernel.backward(out, query, key, key, out, lse)] == [query.shape, key.shape, key.shape]
