"""Subclasses and adapters that do what the stock Trainer lets them."""

from functools import partial

import peft
import pytest
import torch

from tests.support import models
from tests.support.parity import LENGTHS, Case, assert_parity, plugin_for, refusal

AXES = ["tp=2", "cp=2", "pp=2", "dp_shard=2", "dp_replicate=2"]


def _copying(kind):
    class Copying(kind):
        def _prepare_inputs(self, inputs):
            return dict(super()._prepare_inputs(inputs))

        def training_step(self, model, inputs, *args):
            return super().training_step(model, dict(inputs), *args)

    return Copying


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_copied_dummy_batch_still_counts_for_nothing(pool, family):
    data = {"train_data": models.samples(LENGTHS[:9]), "eval_data": models.samples([13] * 5)}
    assert_parity(pool, Case(family, subclass=_copying, accumulation=2, predict=True, **data), "dp_replicate=2")


def _twice(kind):
    class Twice(kind):
        def training_step(self, model, inputs, *args):
            first = super().training_step(model, dict(inputs), *args)
            return first + super().training_step(model, {**inputs, "input_ids": inputs["input_ids"] // 2}, *args)

    return Twice


@pytest.mark.sampled(every_axis=False)
@pytest.mark.parametrize("layout", AXES)
def test_a_step_that_runs_each_batch_twice(pool, layout):
    assert_parity(pool, Case(subclass=_twice, accumulation=2, config={"tie_word_embeddings": True}), layout)


def _with_state(kind):
    class WithState(kind):
        def training_step(self, model, inputs, *args):
            self.factor = inputs["input_ids"].shape[1] / 10
            return super().training_step(model, inputs, *args)

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
            return (loss, outputs) if return_outputs else loss * self.factor

    return WithState


@pytest.mark.sweep
def test_what_a_step_sets_for_a_batch_holds_for_that_batch(pool):
    assert_parity(pool, Case(subclass=_with_state, accumulation=2, reference_accumulation=2), "pp=2")


def test_a_prediction_from_left_padding_keeps_its_row_whole(pool):
    rows = [{**row, "labels": [*row["input_ids"][:-2], -100, -100]} for row in models.samples(LENGTHS)]
    case = Case(config={"attn_implementation": "eager"}, train_data=rows, collator=partial(models.collate, side="left"))
    assert_parity(pool, case, "pp=2")


def _penalising(kind):
    class Penalising(kind):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss = model(**inputs).loss
            return loss + torch.autograd.grad(loss, model.model.norm.weight, create_graph=True)[0].norm()

    return Penalising


def _adapted(config):
    return Case(prepare=lambda model: peft.get_peft_model(model, config))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case(subclass=_penalising), "create_graph"),
        (_adapted(peft.AdaLoraConfig(total_step=4, target_modules=["q_proj"])), "AdaLoRA"),
        (_adapted(peft.PrefixTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM")), "Prefix tuning"),
    ],
)
def test_refusals(pool, case, message):
    assert message in refusal(pool, case, "tp=2")


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda model: model.merge_and_unload(), "merge it in one process"),
        (lambda model: model.generate(torch.tensor([[5]]), max_time=1), "max_time"),
    ],
)
def test_what_would_part_tensor_ranks_is_refused(pool, tmp_path, misuse, message):
    case = Case(prepare=models.with_lora)
    assert message in pool.refusal(2, lambda: misuse(case.trainer(tmp_path, plugin_for("tp=2")).model))
