"""The checks send a loss the exact way only if it needs that, and leave no trace."""

import logging
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional

from tests.support import models
from tests.support.habits import (
    ADDITIVE,
    of_tokens,
)
from tests.support.losses import AXES, takes_exact_way, token_losses, with_loss
from tests.support.parity import Case, plugin_for


@pytest.mark.parametrize("layout", ["dp_replicate=2", "pp=2"])
@pytest.mark.parametrize("name", ADDITIVE)
@pytest.mark.sampled
def test_a_loss_that_weights_can_split_is_not_slowed(pool, name, layout):
    assert not takes_exact_way(pool, ADDITIVE[name], layout)


def _masking_at_random(rows):
    batch = models.collate(rows)
    return batch | {"labels": batch["labels"].where(torch.rand(batch["labels"].shape) < 0.7, -100)}


def test_dropout_and_a_random_collator_do_not_force_the_exact_way(pool):
    options = {"config": {"attention_dropout": 0.3}, "collator": _masking_at_random}
    case = of_tokens(lambda losses, labelled, _: losses.sum() / labelled.sum(), **options)
    assert not takes_exact_way(pool, case, "dp_replicate=2")


@pytest.mark.parametrize("layout", AXES)
@pytest.mark.parametrize(
    "name", ["a mean with unlabelled micro-batches", "rows with only a KL term", "a weight for each row"]
)
@pytest.mark.sweep
def test_rounding_in_bf16_does_not_force_the_exact_way(pool, name, layout):
    assert not takes_exact_way(pool, replace(ADDITIVE[name], args={"bf16": True}, accumulation=2), layout)


def test_the_hardest_half_is_found_out_in_bf16(pool):
    case = of_tokens(lambda losses, *_: losses.sum(1).topk(max(len(losses) // 2, 1)).values.mean(), args={"bf16": True})
    assert takes_exact_way(pool, case, "dp_replicate=2")


def _recording(trainer, model, inputs):
    losses, labelled, outputs = token_losses(model, inputs)
    trainer.records.append(int(trainer.accelerator.gather_for_metrics(labelled.sum()).sum()))
    if dist.is_initialized() and dist.get_rank() == 0:
        trainer.logged += 1
    return losses.sum() / trainer.count if trainer.state.global_step < 1 else losses.sum(1).std(), outputs


def _records_and_warnings(layout, folder):
    trainer = Case(subclass=with_loss(_recording)).trainer(folder, layout and plugin_for(layout), num_train_epochs=2)
    trainer.records, trainer.logged, warnings = [], 0, []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("hf_parallel").addHandler(handler)
    trainer.train()
    records, logged = list(trainer.records), trainer.logged
    trainer.evaluate()
    logging.getLogger("hf_parallel").removeHandler(handler)
    return records, logged, warnings


def test_the_exact_way_is_announced_once_and_trials_leave_no_records(pool, tmp_path):
    expected, *_ = _records_and_warnings(None, tmp_path)
    first, second = pool.run(2, _records_and_warnings, "dp_replicate=2", tmp_path)
    assert first[0] == second[0] == expected
    assert (first[1], second[1]) == (4, 0)
    assert ["slower, exact way" in warning for warning in first[2] + second[2]] == [True]
