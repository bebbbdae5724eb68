"""The exact way, with other layouts, models and uses of the model."""

from dataclasses import replace
from functools import partial

import numpy
import pytest

from tests.support import models
from tests.support.habits import NOT_ADDITIVE, of_tokens
from tests.support.losses import AXES, takes_exact_way, token_losses, with_loss
from tests.support.parity import Case, assert_parity


@pytest.mark.parametrize(
    "layout",
    [
        *AXES,
        "tp=2,sequence_parallel=true",
        "pp=2,pp_schedule=zbv",
        "pp=2,dp_shard=2",
        "pp=2,cp=2",
        "pp=2,tp=2,sequence_parallel=true",
        "tp=2,dp_shard=2",
        "cp=2,dp_shard=2",
    ],
)
@pytest.mark.parametrize("variant", ["tied", "checkpointing"])
@pytest.mark.sampled(every_axis=False)
def test_the_exact_way_with_accumulation(pool, layout, variant):
    changes = {
        "tied": {"config": {"tie_word_embeddings": True}},
        "checkpointing": {"args": {"activation_checkpointing": True}},
    }
    case = replace(NOT_ADDITIVE["gathered negatives"], accumulation=2, predict=True, **changes[variant])
    case.eval_data = models.samples([13] * 7)
    assert_parity(pool, case, layout)


def _spread_of_the_stock_loss(trainer, model, inputs):
    outputs = model(**inputs)
    return outputs.loss + outputs.logits[:, 0].std(0, correction=0).mean(), outputs


@pytest.mark.parametrize("layout", ["dp_shard=2", "pp=2,pp_schedule=1f1b"])
@pytest.mark.parametrize("family", ["t5", "bart", "bert", "gpt2", "gemma2", "mixtral", "vit", "llava", "whisper"])
@pytest.mark.sweep
def test_the_exact_way_on_other_models(pool, family, layout):
    assert_parity(pool, Case(family, subclass=with_loss(_spread_of_the_stock_loss), accumulation=2), layout)


def _adapter_on_and_off(trainer, model, inputs):
    with model.disable_adapter():
        plain, *_ = token_losses(model, inputs)
    losses, _, outputs = token_losses(model, inputs)
    return (losses - plain).sum(1).logsumexp(0), outputs


@pytest.mark.sweep
def test_a_micro_batch_runs_again_with_the_settings_that_it_had(pool):
    prepare = partial(models.with_lora, modules_to_save=["norm"])
    assert_parity(pool, Case(prepare=prepare, subclass=with_loss(_adapter_on_and_off), accumulation=2), "dp_shard=2")


@pytest.mark.sweep
def test_numpy_draws_alike_on_all_ranks_on_the_exact_way(pool):
    case = of_tokens(lambda losses, *_: numpy.random.beta(1, 1) * losses.sum(1).std())
    assert takes_exact_way(pool, case, "pp=2")


def _on_what_it_generates(trainer, model, inputs):
    tokens = model.generate(inputs["input_ids"][:, :3], max_new_tokens=2, min_new_tokens=2, use_cache=False)
    return (outputs := model(tokens)).logits.logsumexp(-1).mean(), outputs


@pytest.mark.sweep
def test_a_loss_that_generates_in_a_pipeline(pool):
    assert_parity(pool, Case(subclass=with_loss(_on_what_it_generates)), "pp=2")


@pytest.mark.sweep
def test_predictions_need_no_loss_on_a_part_of_the_batch(pool):
    case = replace(NOT_ADDITIVE["the hardest rows"], predict=True, eval_data=models.samples([13] * 7))
    assert_parity(pool, case, "dp_replicate=2")
