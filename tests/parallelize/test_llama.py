"""A tiny Llama equals one process on every axis and combination, and each rank holds and computes only its share."""

from itertools import combinations

import pytest
import torch

from tests.support import models
from tests.support.parity import Case, assert_parity, largest_share, plugin_for, ranks_for, reference

AXES = ["tp=2", "cp=2", "pp=2", "dp_shard=2", "dp_replicate=2"]
PAIRS = [",".join(pair) for pair in combinations(AXES, 2)]
BIASES = {"attention_bias": True, "mlp_bias": True}
LLAMA = {tied: Case(config={"tie_word_embeddings": tied, **BIASES}) for tied in (True, False)}
both_ties = pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])


@both_ties
@pytest.mark.parametrize("layout", ["tp=1", *AXES, *PAIRS, "tp=2,cp=2,pp=2"])
@pytest.mark.sampled
def test_equals_one_process(pool, layout, tied):
    assert_parity(pool, LLAMA[tied], layout)


@pytest.mark.parametrize("others", ["", ",tp=2", ",cp=2", ",dp_shard=2", ",dp_replicate=2", ",tp=2,cp=2"])
@pytest.mark.sampled(every_axis=False)
def test_tied_embeddings_on_different_ranks(pool, others):
    assert_parity(pool, LLAMA[True], f"pp=2,pp_schedule=1f1b{others}")


@pytest.mark.sweep
@both_ties
@pytest.mark.parametrize("schedule", ["1f1b", "zbv"])
@pytest.mark.parametrize("axes", [",".join(three) for three in combinations(AXES, 3)])
def test_every_three_axes(pool, axes, schedule, tied):
    assert_parity(pool, LLAMA[tied], f"{axes},pp_schedule={schedule},sequence_parallel={schedule == 'zbv'}")


@pytest.mark.parametrize("layout", ["tp=3", "tp=4"])
@pytest.mark.parametrize("key_heads", [1, 2, 3])
@pytest.mark.sampled
def test_heads_need_not_divide(pool, layout, key_heads):
    case = Case(config={"num_key_value_heads": key_heads, **BIASES})
    ranks = assert_parity(pool, case, layout)
    assert largest_share(ranks, case) < 1 / len(ranks) + 0.1
    assert sum(rank["shapes"]["model.layers.0.self_attn.q_proj.weight"][0] for rank in ranks) == 24


@pytest.mark.sweep
def test_shared_key_heads_under_sharded_data_parallelism(pool):
    assert_parity(pool, Case(config={"num_key_value_heads": 2, **BIASES}), "tp=3,dp_shard=2")


def test_fewer_heads_than_ranks_still_shards_the_weights(pool):
    case = Case(config={"num_attention_heads": 2, "num_key_value_heads": 1, **BIASES})
    assert largest_share(assert_parity(pool, case, "tp=3"), case) < 0.4


@pytest.mark.parametrize("pad_token_id", [3, 60])
def test_only_the_padding_row_is_spared_its_gradient(pool, pad_token_id):
    every_token = [{"input_ids": [*range(67)], "labels": [*range(67)]}] * 2
    case = Case(config={"pad_token_id": pad_token_id}, train_data=every_token)
    assert_parity(pool, case, "tp=2")
    idle_rows = (reference(case)["gradients"][0]["model.embed_tokens.weight"] == 0).all(1).nonzero().flatten()
    assert idle_rows.tolist() == [pad_token_id, 66]  # The last token is never followed by a label.


def _share(layout, folder):
    trainer = LLAMA[False].trainer(folder, plugin_for(layout))
    inputs = {}
    for name, module in trainer.model.named_modules():
        if name.endswith("down_proj"):
            module.register_forward_pre_hook(
                lambda _, args, name=name: inputs.setdefault(name, []).append(args[0].shape)
            )
    trainer.train_dataset = models.samples([16] * 8)
    trainer.train()
    tensors = {name: getattr(p, "to_local", p.detach)() for name, p in trainer.model.named_parameters()}
    assert all(t.untyped_storage().nbytes() <= t.nbytes + 4 * 41 for t in tensors.values())  # FSDP may pad a row
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}, inputs


def _shares(pool, layout, folder):
    return zip(*pool.run(ranks_for(layout), _share, layout, folder), strict=True)


def test_tensor_ranks_hold_and_compute_slices(pool, tmp_path):
    shapes, inputs = _shares(pool, "tp=2", tmp_path)
    expected = {
        "model.embed_tokens.weight": [(34, 24), (33, 24)],
        "lm_head.weight": [(34, 24), (33, 24)],
        "model.layers.0.self_attn.q_proj.weight": [(16, 24), (8, 24)],
        "model.layers.0.self_attn.k_proj.weight": [(8, 24), (4, 24)],
        "model.layers.0.self_attn.o_proj.weight": [(24, 16), (24, 8)],
        "model.layers.0.mlp.up_proj.weight": [(21, 24), (20, 24)],
        "model.layers.0.mlp.down_proj.weight": [(24, 21), (24, 20)],
        "model.norm.weight": [(24,), (24,)],
    }
    assert {name: [rank[name] for rank in shapes] for name in expected} == expected
    assert [rank["model.layers.0.mlp.down_proj"] for rank in inputs] == [[(8, 16, 21)], [(8, 16, 20)]]


def test_context_ranks_compute_half_of_each_sequence(pool, tmp_path):
    _, inputs = _shares(pool, "cp=2", tmp_path)
    assert [rank["model.layers.0.mlp.down_proj"] for rank in inputs] == [[(8, 8, 41)]] * 2


@pytest.mark.parametrize(("schedule", "blocks"), [("1f1b", ["23", "01"]), ("zbv", ["03", "12"])])
def test_pipeline_ranks_hold_and_compute_their_blocks(pool, tmp_path, schedule, blocks):
    shapes, inputs = _shares(pool, f"pp=2,pp_schedule={schedule}", tmp_path)
    assert not shapes[0].keys() & shapes[1].keys()
    assert "lm_head.weight" in shapes[0], "The rank that logs computes the loss."
    assert (
        sum(torch.Size(shape).numel() for rank in shapes for shape in rank.values())
        == reference(LLAMA[False])["parameters"]
    )
    for rank, numbers in zip(inputs, blocks, strict=True):
        assert rank == {f"model.layers.{number}.mlp.down_proj": [(1, 16, 41)] * 8 for number in numbers}


def test_sharded_data_ranks_hold_half_of_the_weights_and_compute_half_of_the_rows(pool, tmp_path):
    shapes, inputs = _shares(pool, "dp_shard=2", tmp_path)
    assert [rank["model.layers.0.mlp.up_proj.weight"] for rank in shapes] == [(21, 24), (20, 24)]
    assert [rank["model.layers.0.mlp.down_proj"] for rank in inputs] == [[(4, 16, 41)]] * 2
