from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.nn.functional import scaled_dot_product_attention

from hf_parallel import merge_sequence, split_sequence
from hf_parallel.context import kernels, visibility
from hf_parallel.context.collator import WHOLE
from hf_parallel.context.ring import Ring
from hf_parallel.mesh import Axis
from tests.support import models
from tests.support.parity import LENGTHS, Case, assert_close, assert_parity, plugin_for, refusal


def test_rank_r_takes_chunk_r_and_its_mirror():
    shards = [split_sequence(torch.arange(12), rank, 3).tolist() for rank in range(3)]
    assert shards == [[0, 1, 10, 11], [2, 3, 8, 9], [4, 5, 6, 7]]


@pytest.mark.parametrize("length", [1, 3, 8, 13])
@pytest.mark.parametrize("degree", [1, 2, 3])
def test_merging_undoes_splitting_at_any_length(length, degree):
    tokens = torch.arange(2 * length * 3).view(2, length, 3)
    inputs = {"tokens": tokens, "nothing": None, "list": [tokens + 1, None], "number": 5}
    merged = merge_sequence([split_sequence(inputs, rank, degree, dim=1) for rank in range(degree)], dim=1)
    torch.testing.assert_close(merged, inputs, rtol=0, atol=0)


def test_bad_splits_and_merges():
    with pytest.raises(ValueError, match="rank is 2 and degree is 2"):
        split_sequence(torch.ones(4), 2, 2)
    with pytest.raises(ValueError, match="not what split_sequence gives"):
        merge_sequence([torch.ones(1), torch.ones(7)])


def test_the_collator_shifts_and_numbers_before_it_cuts(pool, tmp_path):
    def first_batch():
        case = Case(train_data=[{"input_ids": [*range(10, 17)], "labels": [*range(10, 17)]}])
        batch = next(iter(case.trainer(tmp_path, plugin_for("cp=2")).get_train_dataloader()))
        return {name: batch[name][0].tolist() for name in batch if name not in (WHOLE, "labels")}

    assert pool.run(2, first_batch) == [
        {"input_ids": [10, 11, 16, 0], "position_ids": [0, 1, 6, 0], "shift_labels": [11, 12, -100, -100]},
        {"input_ids": [12, 13, 14, 15], "position_ids": [2, 3, 4, 5], "shift_labels": [13, 14, 15, 16]},
    ]


def _packed(sample):
    positions = [position for length in (5, 7, 4) for position in range(length)]
    return {"input_ids": sample["input_ids"], "labels": sample["labels"], "position_ids": positions}


def _shifted_by_two(rows):
    batch = models.collate(rows)
    return {**batch, "shift_labels": torch.nn.functional.pad(batch["labels"][:, 2:], (0, 2), value=-100)}


def _ignoring_shift_labels(model):
    class OwnHead(transformers.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask=None, labels=None, **kwargs):
            logits = self.lm_head(self.model(input_ids, attention_mask).last_hidden_state)
            loss = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
            return {"loss": loss, "logits": logits}

    model.__class__ = OwnHead
    return model


PACKED = [_packed(sample) for sample in models.samples([16] * 11)]
DYNAMIC = {"max_position_embeddings": 20, "rope_parameters": {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 100}}
CASES = {
    "left padding": Case(collator=partial(models.collate, side="left"), predict=True),
    "labels on padding": Case(collator=lambda rows: {**(batch := models.collate(rows)), "labels": batch["input_ids"]}),
    "packed documents": Case(train_data=PACKED, eval_data=PACKED[:7]),
    "packed documents in a window": Case("mistral", train_data=PACKED, eval_data=PACKED[:7]),
    "a window of 3": Case("mistral"),
    "shorter than the ring": Case(train_data=models.samples([2, 3, 2, 2, 3, 2, 2, 3, 2])),
    "given shift_labels": Case(collator=_shifted_by_two),
    "a head that ignores shift_labels": Case(prepare=_ignoring_shift_labels),
    "label smoothing": Case(args={"label_smoothing_factor": 0.1}),
    "learned positions": Case("gpt2", config={"n_positions": max(LENGTHS)}),
    "dynamic RoPE": Case(config=DYNAMIC),
    "sequence classification": Case(head="SequenceClassification"),
}


@pytest.mark.parametrize("layout", ["cp=2", "cp=3"])
@pytest.mark.parametrize("name", CASES)
def test_equals_one_process(pool, name, layout):
    assert_parity(pool, CASES[name], layout)


def test_dynamic_rope_sees_the_global_batch_on_data_ranks_too(pool):
    assert_parity(pool, CASES["dynamic RoPE"], "dp_replicate=2")


def test_a_recurrent_model_is_refused(pool):
    assert "needs a causal decoder" in refusal(pool, Case("mamba"), "cp=2")


def test_a_4d_mask_is_refused(pool):
    def collator(rows):
        batch = models.collate(rows)
        return {**batch, "attention_mask": batch["attention_mask"][:, None, None].bool()}

    assert "4 dimensions" in refusal(pool, Case(collator=collator), "cp=2")


def _problem(length, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(2, heads, length, 8, generator=generator).to(device, dtype) for heads in (4, 2, 2, 4)]


def _ring_attention(length, dtype=torch.float32, mask=None, window=None, device="cpu", **options):
    axis = Axis(dist.group.WORLD)
    *inputs, grad = split_sequence(_problem(length, dtype, device), axis.rank, axis.size, 2)
    seen = visibility.Visibility({"input_ids": grad.new_zeros(2, length), "attention_mask": mask}, axis.size, window)
    ring = Ring(axis, seen, torch.arange(2, device=device))
    out = ring.attend(*(tensor.requires_grad_() for tensor in inputs), 8**-0.5, **options)
    return [out.detach(), *torch.autograd.grad(out, inputs, grad)]


def _plain_attention(length, dtype=torch.float32, mask=None, window=None):
    *inputs, grad = (tensor.double().requires_grad_() for tensor in _problem(length, dtype))
    visible = torch.ones(length, length).tril().triu(1 - (window or length)).bool()
    visible = visible if mask is None else visible & mask[:, None, None].bool()
    out = scaled_dot_product_attention(*inputs, visible, enable_gqa=True)
    return [out.detach(), *torch.autograd.grad(out, inputs, grad)]


def test_long_masked_chunks_are_tiled(pool):
    length = 4 * (visibility.MASKED_TILE + 3)
    options = {"mask": (torch.arange(length) >= torch.tensor([[0], [700]])).long(), "window": 900}
    actual = merge_sequence(pool.run(2, _ring_attention, length, **options), 2)
    for pair in zip(actual, _plain_attention(length, **options), strict=True):
        assert_close(*pair, "attention")


def test_rounding_in_bf16_does_not_grow_with_the_ring(pool):
    expected = _plain_attention(256, torch.bfloat16)
    errors = {}
    for size in (2, 4):
        actual = merge_sequence(pool.run(size, _ring_attention, 256, torch.bfloat16), 2)
        errors[size] = torch.tensor([(a - e).norm() / e.norm() for a, e in zip(actual, expected, strict=True)])
    assert (errors[4] < 1.1 * errors[2]).all()
    assert (errors[4] < 2**-7).all()


def _events(window):
    """The order of fused kernel calls and transfers in a forward pass."""
    events, forward, pass_on = [], kernels.CpuFlash.forward, Ring.pass_on

    class Watched:
        def __init__(self, transfer):
            self.wait = lambda: (events.append("wait"), transfer.wait())

    def watched_pass_on(ring, tensor):
        arriving, transfers = pass_on(ring, tensor)
        events.append("start")
        return arriving, [Watched(transfer) for transfer in transfers]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels.CpuFlash, "forward", lambda *args: (events.append("kernel"), forward(*args))[1])
        patch.setattr(Ring, "pass_on", watched_pass_on)
        patch.setattr(torch.autograd, "grad", lambda *args: ())
        _ring_attention(32, window=window)
    return events


def test_masked_blocks_are_skipped_and_transfers_overlap_the_rest(pool):
    for events in pool.run(4, _events, None):
        assert events.count("kernel") == 9  # of 16 pairs of chunks, and the same on every rank
        assert events[:5] == ["start", "kernel", "kernel", "kernel", "wait"]
    assert sum(events.count("kernel") for events in pool.run(4, _events, 3)) == 8 + 7


def test_the_gradients_of_attention_dropout_follow_its_mask():
    query, key, value, grad = _problem(8)
    ring = Ring(Axis(), visibility.Visibility({"input_ids": torch.zeros(2, 8)}, 1, None), torch.arange(2))

    def attend(value):
        torch.manual_seed(0)
        return ring.attend(query, key, value, 0.3, dropout=0.5, softcap=2.0)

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


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 2**-6)])
@pytest.mark.parametrize("window", [None, 20])
def test_cuda_kernels(dtype, tolerance, window):
    actual = _ring_attention(100, dtype, window=window, device="cuda")
    for ours, expected in zip(actual, _plain_attention(100, dtype, window=window), strict=True):
        assert_close(ours.cpu(), expected, "attention", tolerance=tolerance)
