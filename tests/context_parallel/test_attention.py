"""Attention over a split sequence, against plain attention."""

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from hf_parallel.context_parallel import block_sparse, kernels
from hf_parallel.context_parallel.attention import SplitMask
from hf_parallel.context_parallel.key_ranges import KeyRanges
from hf_parallel.context_parallel.load_balance import Split, document_starts
from hf_parallel.context_parallel.ring import Ring
from hf_parallel.distributed.mesh import Axis
from tests.context_parallel.test_splitting import seeded
from tests.support.parity import assert_close


def _problem(length, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(2, heads, length, 8, generator=generator).to(device, dtype) for heads in (4, 2, 2, 4)]


def _split_mask(axis, length, method="ring", mask=None, window=None):
    batch = {"input_ids": torch.zeros(2, length), "attention_mask": mask}
    return SplitMask(axis, method, Split.of(length, axis.size, None), KeyRanges.causal(batch, window), torch.arange(2))


def _split_attention(length, dtype=torch.float32, **options):
    """The output and the gradients, on all ranks."""
    axis = Axis(dist.group.WORLD)
    mask = _split_mask(axis, length, **options)
    *inputs, grad = (mask.split.take(t.transpose(1, 2), axis.rank).transpose(1, 2) for t in _problem(length, dtype))
    out = mask.attend([tensor.requires_grad_() for tensor in inputs], kernels.Kernel(8**-0.5))
    shards = [out.detach(), *torch.autograd.grad(out, inputs, grad)]
    return [mask.split.in_order(torch.cat([*axis.all_gather(t.transpose(1, 2))], 1)).transpose(1, 2) for t in shards]


def _plain_attention(length, dtype=torch.float32, mask=None, window=None):
    *inputs, grad = (tensor.double().requires_grad_() for tensor in _problem(length, dtype))
    visible = torch.ones(length, length).tril().triu(1 - (window or length)).bool()
    visible = visible if mask is None else visible & mask[:, None, None].bool()
    out = scaled_dot_product_attention(*inputs, visible, enable_gqa=True)
    return [out.detach(), *torch.autograd.grad(out, inputs, grad)]


@pytest.mark.parametrize("method", ["ring", "ulysses"])
@pytest.mark.sweep
def test_long_masked_sequences_are_tiled(pool, method):
    length = 2 * (block_sparse.LARGEST_MASK + 103)
    options = {"mask": (torch.arange(length) >= torch.tensor([[0], [700]])).long(), "window": 900}
    actual, _ = pool.run(2, _split_attention, length, method=method, **options)
    for pair in zip(actual, _plain_attention(length, **options), strict=True):
        assert_close(*pair, "attention")


def _tiles_of_each_rank(batch, window, degree):
    rows, length = batch["input_ids"].shape
    split, key_ranges = Split.of(length, degree, document_starts(batch, length)), KeyRanges.causal(batch, window)
    return split, [[key_ranges.between(torch.arange(rows), q, k) for k in split.places] for q in split.places]


@seeded
@given(st.integers(1, 400), st.integers(1, 3), st.none() | st.integers(1, 200), st.booleans(), st.randoms())
def test_tiles_cover_each_visible_pair_once(length, degree, window, packed, random):
    generator, places = torch.Generator().manual_seed(random.randrange(1000)), torch.arange(length)
    marks = torch.rand(2, length, generator=generator) < 0.02
    positions = places - (marks * places).cummax(1).values
    extra = {"position_ids": positions} if packed else {"attention_mask": ~marks & (places >= random.randrange(length))}
    expected = (places[:, None] >= places) & (places[:, None] - places < (window or length))
    expected = expected & (places >= (places - positions)[..., None] if packed else extra["attention_mask"][:, None])

    split, block_masks = _tiles_of_each_rank({"input_ids": marks, **extra}, window, degree)
    covered, at = torch.zeros(2, length + 6, length + 6, dtype=torch.long), split.places.expand(-1, 2, -1)
    for rank, source in ((rank, source) for rank in range(degree) for source in range(degree)):
        for tile in block_masks[rank][source].tiles:
            seen = torch.ones(tile.shape, dtype=torch.long)
            seen = block_masks[rank][source].masks(tile, "cpu")[0][:, 0] if tile.masked else seen
            rows = torch.arange(2)[tile.rows, None, None]
            queries, keys = at[rank][tile.rows, tile.queries, None], at[source][tile.rows, None, tile.keys]
            covered[rows, queries, keys] += seen.tril() if tile.causal else seen
    assert torch.equal(covered[:, :length, :length], expected.long())
    assert covered.sum() == expected.sum()


@pytest.mark.parametrize(("lengths", "window"), [([8192], None), ([5000, 130, 2200, 20, 842], None), ([8192], 2048)])
def test_little_more_than_what_is_visible_is_computed_and_equally_on_all_ranks(lengths, window):
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    _, block_masks = _tiles_of_each_rank({"input_ids": positions, "position_ids": positions}, window, 4)
    work = [
        sum(torch.Size(tile.shape).numel() / (1 + tile.causal) for block_mask in rank for tile in block_mask.tiles)
        for rank in block_masks
    ]
    assert sum(work) < 1.15 * (positions + 1).clamp(max=window or 8192).sum()
    assert window or max(work) < 1.1 * sum(work) / 4


def test_a_mask_that_is_not_one_run_of_keys_is_refused():
    with pytest.raises(ValueError, match="one run of tokens"):
        KeyRanges.of_function(lambda row, head, query, key: (query - key) % 2 == 0, 1, 16, None, "cpu")


def test_rounding_in_bf16_does_not_grow_with_the_ring(pool):
    expected = _plain_attention(256, torch.bfloat16)
    errors = {}
    for size in (2, 4):
        actual = pool.run(size, _split_attention, 256, torch.bfloat16)[0]
        errors[size] = torch.tensor([(a - e).norm() / e.norm() for a, e in zip(actual, expected, strict=True)])
    assert (errors[4] < 1.1 * errors[2]).all()
    assert (errors[4] < 2**-7).all()


def _events(window):
    """The order of fused kernel calls and transfers in a forward pass."""
    events, forward, pass_on = [], kernels.CpuFlash.forward, Ring.pass_on

    def watched_pass_on(ring, tensor):
        arriving = pass_on(ring, tensor)
        events.append(f"start {tensor.shape[2]} heads")
        return lambda: (events.append("wait"), arriving())[1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels.CpuFlash, "forward", lambda *args: (events.append("kernel"), forward(*args))[1])
        patch.setattr(Ring, "pass_on", watched_pass_on)
        inputs = [tensor[:, :, :8] for tensor in _problem(32)[:3]]
        _split_mask(Axis(dist.group.WORLD), 32, window=window).attend(inputs, kernels.Kernel(1.0))
    return events


def test_masked_blocks_are_skipped_and_transfers_overlap_the_rest(pool):
    for events in pool.run(4, _events, None):
        assert events == ["start 2 heads", "kernel", "wait"] * 3 + ["kernel"]
    assert [events.count("kernel") for events in pool.run(4, _events, 3)] == [2, 3, 3, 2]


def test_the_gradients_of_attention_dropout_follow_its_mask():
    query, key, value, grad = _problem(8)

    def attend(value):
        return _split_mask(Axis(), 8).attend([query, key, value], kernels.Kernel(0.3, dropout=0.5, softcap=2.0))

    kept = attend(torch.eye(8).expand_as(value)) != 0  # With these values the output is the weights.
    assert 0.4 < kept.sum() / (8 * 36) < 0.6
    inputs = [tensor.requires_grad_() for tensor in (query, key, value)]
    scores = 2 * (query @ key.repeat_interleave(2, 1).mT * 0.3 / 2).tanh() + torch.full((8, 8), -torch.inf).triu(1)
    expected = (2 * kept * scores.softmax(-1)) @ value.repeat_interleave(2, 1)
    for pair in zip(*(torch.autograd.grad(out, inputs, grad) for out in (attend(value), expected)), strict=True):
        assert_close(*pair, "gradient")


@pytest.mark.parametrize("kind", [kernels.CudaFlash, kernels.CudaEfficient])
def test_the_cuda_operators_still_take_our_arguments(kind):
    query, key, value, grad = _problem(10, torch.bfloat16, "meta")
    kernel = kind(0.3, mask=torch.ones(2, 1, 10, 10, dtype=torch.bool, device="meta"))
    out, lse = kernel.forward(query, key, value)
    assert lse.shape == query.shape[:3]
    assert [t.shape for t in kernel.backward(grad, query, key, value, out, lse)] == [
        query.shape,
        key.shape,
        value.shape,
    ]
