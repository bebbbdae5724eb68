"""What makes a step faster really happens, and changes no gradient."""

import tempfile
from unittest import mock

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from hf_parallel.data_parallel import scattered_grads
from hf_parallel.distributed import buckets
from hf_parallel.engine import rebalance
from hf_parallel.ops.linear import GradAccumulator
from hf_parallel.parallelize import running
from tests.support import models
from tests.support.parity import Case, assert_close, assert_parity, plugin_for

CHAT = models.samples([200, 9, 12, 8, 190, 10, 11, 9, 7, 13, 60, 55, 8, 9, 64, 10])


def _shapes_run(case, layout):
    with tempfile.TemporaryDirectory() as folder:
        trainer = case.trainer(folder, plugin_for(layout), max_steps=1)
        run, shapes = running.run, []

        def noting(model, function, inputs, **options):
            shapes.extend([inputs["input_ids"].shape] * (options["stage"] == 0))
            return run(model, function, inputs, **options)

        with mock.patch.object(running, "run", noting):
            trainer.train()
    return [tuple(shape) for shape in shapes]


@pytest.mark.parametrize("layout", ["dp_replicate=2", "dp_shard=2", "pp=2", "cp=2"])
@pytest.mark.sampled(every_axis=False)
def test_little_padding_is_computed_and_ranks_share_the_work(pool, layout):
    case = Case(train_data=CHAT, batch=16, args={"train_sampling_strategy": "sequential"})
    assert_parity(pool, case, layout)
    tokens = [sum(rows * length for rows, length in rank) for rank in pool.run(2, _shapes_run, case, layout) if rank]
    real = sum(len(row["input_ids"]) for row in CHAT)
    if layout == "dp_replicate=2":
        assert sum(tokens) < 1.2 * real and max(tokens) < 1.2 * min(tokens)
    elif layout != "dp_shard=2":  # There each further micro-batch would gather all weights again.
        assert max(tokens) < 1.2 * real


def _as_on_an_accelerator(is_on):
    rebalance.COSTS["cpu"] = rebalance.Costs(48, 128 if is_on else 1)


@pytest.mark.parametrize(("positions", "lengths"), [(256, {128, 256}), (220, {128, 220})])
@pytest.mark.sweep
def test_on_accelerators_lengths_are_multiples_of_128_within_the_table_of_positions(pool, positions, lengths):
    case = Case(
        "gpt2", config={"n_positions": positions, "max_position_embeddings": positions}, train_data=CHAT, batch=16
    )
    pool.run(2, _as_on_an_accelerator, True)
    try:
        assert_parity(pool, case, "dp_replicate=2")
        assert {length for rank in pool.run(2, _shapes_run, case, "dp_replicate=2") for _, length in rank} == lengths
    finally:
        pool.run(2, _as_on_an_accelerator, False)


def _hooked(model):
    model.model.norm.register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize(
    ("changes", "layout"),
    [
        ({"prepare": _hooked}, "dp_replicate=2"),
        ({"args": {"neftune_noise_alpha": 1}}, "dp_replicate=2"),
        ({"family": "bert", "config": {"max_position_embeddings": 256}}, "dp_replicate=2"),
        ({}, "dp_replicate=2,num_microbatches=1"),
    ],
    ids=["a hook", "NEFTune", "an encoder", "a given number"],
)
@pytest.mark.sweep
def test_batches_stay_as_they_are_where_their_form_might_matter(pool, changes, layout):
    ranks = pool.run(2, _shapes_run, Case(train_data=CHAT, batch=16, **changes), layout)
    assert [[rows for rows, _ in shapes] for shapes in ranks] == [[8], [8]]


def test_postponed_products_give_the_gradients_of_autograd():
    expected, model, batch = models.tiny_model("gpt2"), models.tiny_model("gpt2"), models.collate(CHAT[1:4])
    (2 * expected(**batch).loss).backward()
    accumulator = GradAccumulator(model)
    with accumulator.training(), accumulator.postponing() as work:
        for _ in range(2):
            model(**batch).loss.backward()
    assert model.transformer.h[0].mlp.c_fc.weight.grad is None
    for product in work:
        product()
    for ours, theirs in zip(model.parameters(), expected.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad, "gradient", scale=max(theirs.grad.abs().max(), 1e-2))


@pytest.mark.sweep
def test_a_loss_may_take_gradients_for_its_own_ends(pool):
    def with_a_look_at_gradients(kind):
        class Looking(kind):
            def compute_loss(self, model, inputs, *args, **kwargs):
                result = super().compute_loss(model, inputs, *args, **kwargs)
                if torch.is_grad_enabled():
                    weights = model.model.embed_tokens.weight, model.model.layers[1].mlp.up_proj.weight
                    assert all(found.any() for found in torch.autograd.grad(result, weights, retain_graph=True))
                return result

        return Looking

    assert_parity(pool, Case(subclass=with_a_look_at_gradients), "dp_replicate=2")


def _sums_started_in_backward(case, layout):
    started, start_all_reduce = [], scattered_grads.start_all_reduce

    def noting(*args):
        started.append(torch._C._current_graph_task_id() != -1)
        return start_all_reduce(*args)

    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        patch.setattr(scattered_grads, "start_all_reduce", noting)
        patch.setattr(buckets, "_SENT_ALONE", 1)
        case.trainer(folder, plugin_for(layout)).train()
    return started


def _sharing_an_mlp(model):
    model.model.layers[2].mlp = model.model.layers[0].mlp
    return model


def test_replicas_sum_gradients_during_the_backward_pass(pool):
    for started in pool.run(2, _sums_started_in_backward, Case(), "dp_replicate=2"):
        assert started == [False] * 39 + [True] * 39


def test_a_weight_that_is_reached_twice_is_sent_after_the_second_time(pool):
    args = {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": True}}
    case = Case(prepare=_sharing_an_mlp, args=args)
    for started in pool.run(2, _sums_started_in_backward, case, "dp_replicate=2"):
        assert started == [False] * 36 + [True] * 36


def _with_rms_norms(model):
    for module in list(model.modules()):
        if isinstance(getattr(module, "LayerNorm", None), torch.nn.LayerNorm):
            module.LayerNorm = LlamaRMSNorm(model.config.hidden_size)
    return model


@pytest.mark.parametrize("layout", ["dp_shard=2", "pp=2,dp_shard=2"])
@pytest.mark.sweep
def test_a_product_with_a_weight_that_fsdp_has_freed_is_kept(pool, layout):
    """The last block ends in a norm, and the head's first layer reads its output."""
    assert_parity(pool, Case("bert", prepare=_with_rms_norms), layout)
