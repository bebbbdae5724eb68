"""Any loss that is a function of the batch and the model's outputs equals one process's, on every axis."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional
import transformers
from torch.nn import functional

from tests.support import models
from tests.support.habits import (
    ADAPTER_OFF,
    ADDITIVE,
    NOT_ADDITIVE,
    gather_with_gradient,
    heavier_later,
    of_rows,
    of_tokens,
    pooled,
    weighted_rows,
)
from tests.support.losses import AXES, IN_ORDER, data_with, token_losses, with_loss
from tests.support.parity import Case, assert_parity

COMMONEST = [
    *("a weight for each row", "labels named tags", "another loss in training", "rows with only a KL term"),
    *("times num_processes", "ignore_index", "class weights by hand", "gathered negatives"),
]


@pytest.mark.parametrize("layout", AXES)
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in COMMONEST else pytest.mark.sweep) for name in ADDITIVE | NOT_ADDITIVE],
)
@pytest.mark.sampled("name")
def test_a_habit(pool, name, layout):
    assert_parity(pool, (ADDITIVE | NOT_ADDITIVE)[name], layout)


@pytest.mark.parametrize("layout", AXES)
@pytest.mark.sweep
def test_adapters_may_be_switched_off_inside_the_loss(pool, layout):
    assert_parity(pool, ADAPTER_OFF, layout)


def _remembering_its_rank(base):
    class Remembering(base):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.rank = dist.get_rank() if dist.is_initialized() else 0

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            queries, outputs = pooled(model, inputs["input_ids"], inputs["attention_mask"])
            keys = gather_with_gradient(self, queries.roll(1, 1), 0) if dist.is_initialized() else queries.roll(1, 1)
            loss = functional.cross_entropy(queries @ keys.T, torch.arange(len(queries)) + self.rank * len(queries))
            return (loss, outputs) if return_outputs else loss

    return Remembering


def test_a_loss_that_remembers_its_rank_runs_as_under_ddp(pool):
    rows = models.samples([9] * 8)
    assert_parity(pool, Case(subclass=_remembering_its_rank, train_data=rows, eval_data=rows), "dp_replicate=2")


class _Pairs(transformers.DefaultDataCollator):
    """All first halves, and then all second ones."""

    def __call__(self, rows):
        return models.collate([*rows, *({**row, "input_ids": row["input_ids"][::-1]} for row in rows)])


@pytest.mark.parametrize("layout", ["pp=2", "dp_shard=2", "tp=2"])
@pytest.mark.sweep
def test_preferences_whose_losses_all_start_equal(pool, layout):
    def loss(trainer, model, inputs):
        losses, _, outputs = token_losses(model, inputs)
        with torch.no_grad(), model.disable_adapter():
            reference, *_ = token_losses(model, inputs)
        chosen, rejected = (reference - losses).sum(1).chunk(2)
        return functional.softplus(0.1 * (rejected - chosen)).mean(), outputs

    options = {"prepare": partial(models.with_lora, init_lora_weights=True), "collator": _Pairs(), "accumulation": 2}
    assert_parity(pool, Case(subclass=with_loss(loss), **options), layout)


@pytest.mark.parametrize("layout", ["pp=2", "dp_replicate=2"])
@pytest.mark.sweep
def test_a_collator_that_orders_the_rows_makes_the_global_batch_itself(pool, layout):
    def preference(losses, labelled, trainer):
        chosen, rejected = losses.sum(1).chunk(2)
        return functional.softplus(0.1 * (chosen - rejected)).mean()

    assert_parity(pool, of_tokens(preference, collator=_Pairs(), eval_data=models.samples([9, 5, 7, 8])), layout)


@pytest.mark.sweep
def test_a_collator_that_normalizes_weights(pool):
    def collate(rows):
        return (batch := models.collate(rows)) | {"w": batch["w"] / batch["w"].sum()}

    assert_parity(
        pool, of_rows(lambda losses, x: losses @ x["w"], heavier_later, collator=collate, accumulation=2), "pp=2"
    )


def test_weights_that_differ_only_in_a_later_batch(pool):
    rows = data_with(lambda number, row: {"w": 5.0 if number == 21 else 1.0}, "SequenceClassification", [9] * 24)
    case = Case(head="SequenceClassification", subclass=with_loss(weighted_rows), args=IN_ORDER, accumulation=2, **rows)
    assert_parity(pool, case, "dp_replicate=2")
