"""Splitting sequences and batches, and gathering them again."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from transformers import BatchEncoding

from hf_parallel import NoChunk, gather, merge_sequence, scatter, split_sequence
from hf_parallel.context_parallel.load_balance import Split, document_starts

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)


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


@seeded
@given(st.lists(st.integers(1, 20), min_size=1, max_size=3), st.integers(1, 5), st.data())
def test_shards_hold_each_value_once_and_merge_back(shape, degree, data):
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    tensor = torch.arange(torch.Size(shape).numel()).view(shape)
    shards = [split_sequence(tensor, rank, degree, dim) for rank in range(degree)]
    assert sorted(value for shard in shards for value in shard.flatten().tolist()) == tensor.flatten().tolist()
    assert max(shard.shape[dim] for shard in shards) - min(shard.shape[dim] for shard in shards) <= 1
    assert torch.equal(merge_sequence(shards, dim), tensor)


@seeded
@given(st.integers(1, 8), st.integers(1, 16), st.integers(1, 4), st.sampled_from([1, -1]), st.booleans())
def test_entries_without_a_sequence_pass_through(rows, length, degree, dim, scores):
    passing = {
        "labels": torch.rand(rows, length + 1) if scores else torch.arange(rows),
        "pixel_values": torch.rand(rows, 3, 8, 8),
    }
    batch = BatchEncoding(
        {"input_ids": torch.randint(9, (rows, length)), "features": torch.rand(rows, length, 5), **passing}
    )
    shards = [split_sequence(batch, rank, degree, dim) for rank in range(degree)]
    for shard in shards:
        assert isinstance(shard, BatchEncoding)
        assert all(shard[name] is passing[name] for name in passing)
        assert shard["features"].shape == (*shard["input_ids"].shape, 5)
    torch.testing.assert_close(dict(merge_sequence(shards, dim)), dict(batch), rtol=0, atol=0)


def test_embedded_tokens_tell_the_length_too():
    batch = {"inputs_embeds": torch.rand(2, 8, 6), "labels": torch.rand(2, 8), "cache_position": torch.arange(8)}
    batch |= {"classes": torch.ones(2, 4), "pixel_values": [torch.rand(3, 4, 4)]}
    shards = [split_sequence(batch, rank, 2) for rank in range(2)]
    assert [tuple(shards[0][name].shape) for name in list(batch)[:4]] == [(2, 4, 6), (2, 4), (4,), (2, 4)]
    torch.testing.assert_close(merge_sequence(shards), batch, rtol=0, atol=0)


def test_a_batch_of_lists_is_refused():
    with pytest.raises(ValueError, match="return_tensors"):
        split_sequence(BatchEncoding({"input_ids": [[1, 2, 3, 4]]}), 0, 2)


def test_a_mesh_or_a_dtensor_gives_the_rank_and_degree(pool):
    def shards():
        mesh, tokens = init_device_mesh("cpu", (2, 2), mesh_dim_names=("cp", "tp")), torch.arange(8)
        with pytest.raises(ValueError, match="none is named 'cp'"):
            split_sequence(tokens, init_device_mesh("cpu", (2, 2)))
        spread = distribute_tensor(tokens, mesh, [Shard(0), Replicate()])
        ways = [(tokens, mesh), (tokens, mesh["cp"]), (tokens, spread), (spread,)]
        return [split_sequence(*way).tolist() for way in ways]

    assert pool.run(4, shards) == [[[0, 1, 6, 7]] * 4] * 2 + [[[2, 3, 4, 5]] * 4] * 2


def _packed(lengths, degree):
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    return positions, Split.of(sum(lengths), degree, document_starts({"position_ids": positions}, sum(lengths)))


@seeded
@given(st.lists(st.integers(1, 40), min_size=1, max_size=9), st.integers(1, 5))
def test_the_split_of_packed_documents_can_be_undone(lengths, degree):
    _, split = _packed(lengths, degree)
    tokens = torch.arange(sum(lengths))[None]
    side_by_side = torch.cat([split.take(tokens, rank) for rank in range(degree)], 1)
    assert torch.equal(split.in_order(side_by_side), tokens)
    assert torch.equal(split.by_rank(tokens), side_by_side)


@seeded
@given(st.lists(st.integers(1, 3000), min_size=1, max_size=30), st.integers(2, 8))
def test_the_busiest_rank_has_at_most_a_tenth_more_attention_work(lengths, degree):
    positions, split = _packed([*lengths, 24 * degree], degree)
    work = torch.stack([split.take(positions + 1, rank).sum() for rank in range(degree)]).double()
    assert work.max() <= 1.1 * work.mean()


@seeded
@given(st.integers(1, 20), st.integers(1, 25), st.lists(st.sampled_from(["rows", "whole", "other"]), max_size=4))
def test_gathering_undoes_scattering(rows, chunks, kinds):
    make = {"rows": lambda: torch.rand(rows, 2), "whole": lambda: NoChunk(torch.rand(rows)), "other": object}
    inputs = [make[kind]() for kind in (*kinds, "rows", "other")]
    microbatches = scatter(*inputs, chunks=chunks)
    sizes = [len(microbatch[-2]) for microbatch in microbatches]
    assert len(microbatches) == min(rows, chunks)
    assert max(sizes) - min(sizes) <= 1
    for given_value, value in zip(inputs, gather(microbatches), strict=True):
        expected = given_value.tensor if isinstance(given_value, NoChunk) else given_value
        assert value is expected or torch.equal(value, expected)
