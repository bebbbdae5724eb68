"""The router loss is that of one process, which takes the micro-batches of all data ranks together."""

from dataclasses import replace
from types import FunctionType, MethodType

import pytest
import torch
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from tests.support import models
from tests.support.losses import IN_ORDER, takes_exact_way, token_losses, with_loss
from tests.support.parity import Case, assert_parity, plugin_for, refusal

ROUTED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
WHOLE = Case("mixtral", config=ROUTED)
ACCUMULATED = replace(WHOLE, accumulation=2, reference_accumulation=2)
ACROSS_RANKS = ["dp_replicate=2", "dp_shard=2", "ep=2", "pp=2,dp_replicate=2", "cp=2,dp_shard=2,ep=4", "dp_replicate=4"]


@pytest.mark.parametrize("layout", ["tp=2", "tp=2,sequence_parallel=true", "cp=2", "pp=2", "pp=2,cp=2", *ACROSS_RANKS])
@pytest.mark.sampled(every_axis=False)
def test_it_does_not_depend_on_the_layout(pool, layout):
    assert_parity(pool, WHOLE, layout)


@pytest.mark.parametrize("layout", ACROSS_RANKS)
@pytest.mark.sampled(every_axis=False)
def test_it_is_added_once_for_each_accumulation_step(pool, layout):
    assert_parity(pool, ACCUMULATED, layout)


@pytest.mark.parametrize(
    ("layout", "microbatches"),
    [("pp=3,num_microbatches=2", 2), ("pp=2,pp_schedule=zbv,tp=2,sequence_parallel=true,num_microbatches=4", 4)],
)
@pytest.mark.sweep
def test_and_once_for_each_micro_batch_that_was_asked_for(pool, layout, microbatches):
    data = models.samples([13] * 8)
    assert_parity(
        pool, replace(WHOLE, train_data=data, eval_data=data[:1], reference_accumulation=microbatches), layout
    )


def _stock(trainer, model, inputs):
    return (outputs := model(**inputs, num_items_in_batch=trainer.count)).loss, outputs


def _beside(main):
    def loss(trainer, model, inputs):
        losses, labelled, outputs = token_losses(model, inputs)
        return main(losses, labelled) + 0.5 * outputs.aux_loss, outputs

    return replace(WHOLE, subclass=with_loss(loss))


def _not_counting(model):
    model.accepts_loss_kwargs = False
    return model


def _unlabelled_rank():
    rows = models.samples([9, 12, 7, 11, 8, 13, 6, 10])
    return [row | {"labels": [-100] * len(row["labels"])} if number < 4 else row for number, row in enumerate(rows)]


ADDED = {
    "to the stock loss by a subclass": replace(WHOLE, subclass=with_loss(_stock)),
    "to a mean": _beside(lambda losses, labelled: losses.sum() / labelled.sum()),
    "to a sum": _beside(lambda losses, labelled: losses.sum() / 50),
    "to a model's own mean": replace(WHOLE, prepare=_not_counting),
    "on a rank with no label": replace(WHOLE, train_data=_unlabelled_rank(), args=IN_ORDER),
    "to a mean on such a rank": replace(WHOLE, train_data=_unlabelled_rank(), args=IN_ORDER, prepare=_not_counting),
}


@pytest.mark.parametrize("layout", ["dp_replicate=2", "dp_shard=2,ep=2", "pp=2,ep=2"])
@pytest.mark.parametrize("name", ADDED)
@pytest.mark.sampled(every_axis=False)
def test_however_it_is_added(pool, name, layout):
    assert_parity(pool, ADDED[name], layout)


@pytest.mark.parametrize("name", ["to a mean", "to a sum"])
@pytest.mark.sweep
def test_it_does_not_force_the_exact_way(pool, name):
    assert not takes_exact_way(pool, ADDED[name], "dp_replicate=2")


def _balancing_by_itself(trainer, model, inputs):
    losses, labelled, outputs = token_losses(model, inputs)
    balance = load_balancing_loss_func(outputs.router_logits, 4, 2, inputs["attention_mask"])
    return losses.sum() / labelled.sum() + balance, outputs


@pytest.mark.sweep
def test_a_scripts_own_router_loss(pool):
    assert_parity(pool, replace(WHOLE, subclass=with_loss(_balancing_by_itself)), "ep=2")


def _as_liger_patches(model):
    """Its `forward` lies in a file that has imported the function."""

    def forward(self, input_ids, attention_mask=None, labels=None, **kwargs):
        outputs = self.model(input_ids, attention_mask)
        loss = self.loss_function(self.lm_head(outputs.last_hidden_state), labels, self.vocab_size, **kwargs)
        return {"loss": loss + 0.5 * load_balancing_loss_func(outputs.router_logits, 4, 2, attention_mask)}

    names = {"__name__": "liger_kernel.transformers", "load_balancing_loss_func": load_balancing_loss_func}
    model.forward = MethodType(FunctionType(forward.__code__, names, None, forward.__defaults__), model)
    return model


DOGE = {"is_moe": True, "num_experts": 16, "num_experts_per_tok": 2, "num_hidden_layers": 2}
ELSEWHERE = {
    "in a patched forward": replace(WHOLE, prepare=_as_liger_patches),
    "by another formula": Case(
        "doge", config=ROUTED | DOGE, train_data=models.samples([9] * 8), eval_data=models.samples([9] * 4)
    ),
}


@pytest.mark.parametrize("name", ELSEWHERE)
@pytest.mark.sweep
def test_one_that_is_computed_elsewhere(pool, name):
    assert_parity(pool, ELSEWHERE[name], "dp_replicate=2")


def _generating(layout, folder):
    trainer = WHOLE.trainer(folder, plugin_for(layout))
    count = 1 + torch.distributed.get_rank()
    with trainer._parallel.router_loss.across_ranks(True, True, lambda _: False):
        return trainer.model.generate(torch.tensor([[5, 6]]), min_new_tokens=count, max_new_tokens=count).shape[1]


def test_a_loss_may_generate_more_tokens_on_one_rank(pool, tmp_path):
    assert pool.run(2, _generating, "dp_replicate=2", tmp_path) == [3, 4]


@pytest.mark.parametrize("layout", ["pp=2,pp_schedule=1f1b", "pp=2,pp_schedule=interleaved", "cp=3,cp_method=ulysses"])
@pytest.mark.sweep
def test_a_router_loss_leaves_out_padding_and_dense_layers(pool, layout):
    assert_parity(pool, Case("qwen3_moe", config=ROUTED, accumulation=2, reference_accumulation=2), layout)


def test_a_router_loss_that_only_the_batch_asks_for_is_refused(pool):
    case = Case("mixtral", collator=lambda rows: {**models.collate(rows), "output_router_logits": True})
    assert "must be set in the model's config" in refusal(pool, case, "pp=2")


def test_a_router_loss_that_is_turned_on_too_late_is_refused(pool, tmp_path):
    def train():
        trainer = Case("mixtral").trainer(tmp_path, plugin_for("cp=2"))
        trainer.model.config.output_router_logits = True
        trainer.train()

    assert "before the Trainer is built" in pool.refusal(2, train)


def test_a_router_loss_that_would_see_some_rows_is_refused(pool):
    layout = {"tp_size": 2, "plan": {"model.layers.*.mlp": "data_parallel"}}
    assert "router loss" in refusal(pool, Case("mixtral", config={"output_router_logits": True}), layout)
