"""FSDP over context ranks, its units for the embedding and the head, and activation checkpointing under it."""

import tempfile
from functools import partial

import pytest
import torch

from tests.support import models
from tests.support.parity import Case, assert_parity, largest_share, plugin_for


@pytest.mark.parametrize(
    ("layout", "share"),
    [
        ("cp=2", 0.52),
        *(
            pytest.param(layout, share, marks=pytest.mark.sweep)
            for layout, share in [("cp=3,cp_method=ulysses", 0.36), ("cp=2,dp_replicate=2", 0.52), ("cp=2,tp=2", 0.32)]
        ),
        pytest.param("cp=2,pp=2,pp_schedule=1f1b,pp_partition=2+2", 0.27, marks=pytest.mark.sweep),
        pytest.param("dp_replicate=2", 1, marks=pytest.mark.sweep),
    ],
)
def test_context_ranks_can_shard_the_weights(pool, layout, share):
    case = Case(accumulation=2, args={"max_grad_norm": 0.5})
    assert largest_share(assert_parity(pool, case, f"{layout},cp_shard_weights=true"), case) <= share


def test_a_loss_may_read_the_embedding_and_the_head_at_any_time(pool):
    def reading(kind):
        class Reading(kind):
            def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                scale = model.lm_head.weight.square().mean()
                loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
                loss = loss * (scale + model.model.embed_tokens.weight.square().mean())
                return (loss, outputs) if return_outputs else loss

        return Reading

    assert_parity(pool, Case(subclass=reading), "dp_shard=2")


@pytest.mark.parametrize("layout", ["dp_shard=2", "cp=2,cp_shard_weights=true"])
def test_the_embedding_and_the_head_may_have_adapters(pool, layout):
    adapt = partial(models.with_lora, target_modules=["q_proj", "embed_tokens", "lm_head"])
    assert_parity(pool, Case(config={"tie_word_embeddings": False}, prepare=adapt), layout)


def _runs_of_a_layer(layout):
    with tempfile.TemporaryDirectory() as folder:
        trainer, runs = Case().trainer(folder, plugin_for(layout), max_steps=1, activation_checkpointing=True), []
        layer = trainer.model.model.layers[0].input_layernorm
        layer.register_forward_hook(lambda *_: runs.append(torch._C._current_graph_task_id() != -1))
        trainer.train()
    return runs


@pytest.mark.parametrize("layout", ["dp_shard=2", "cp=2,cp_shard_weights=true"])
def test_blocks_are_recomputed_under_activation_checkpointing(pool, layout):
    assert pool.run(2, _runs_of_a_layer, layout) == [[False, True]] * 2
