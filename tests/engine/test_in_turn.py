"""A subclass's `training_step` passes on the batches of a step one at a time."""

import pytest
import torch
import torch.distributed.nn.functional
from torch.nn import functional

from hf_parallel.engine.global_batch import is_same
from tests.support import models
from tests.support.habits import CLASSES, class_weights_by_hand
from tests.support.losses import AXES, IN_ORDER, data_with, token_losses, with_loss
from tests.support.parity import Case, assert_parity, refusal


def _with_own_step(loss=None, calls=lambda inputs: [inputs]):
    """`calls` gives the batches with which the subclass calls the stock step."""

    def subclass(base):
        class OwnStep(with_loss(loss)(base) if loss else base):
            def training_step(self, model, inputs, *args):
                return sum((base.training_step(self, model, each, *args) for each in calls(inputs)), torch.zeros(()))

        return OwnStep

    return subclass


def _by_torchs_class_weights(trainer, model, inputs):
    outputs = model(inputs["input_ids"], inputs["attention_mask"])
    return functional.cross_entropy(outputs.logits, inputs["labels"], CLASSES), outputs


@pytest.mark.parametrize("layout", ["tp=2", "pp=2", "dp_shard=2"])
@pytest.mark.parametrize("loss", [_by_torchs_class_weights, class_weights_by_hand])
@pytest.mark.sweep
def test_batches_that_a_subclass_passes_on_one_at_a_time(pool, loss, layout):
    data = data_with(lambda number, row: {"labels": int(number % 8 > 5)}, "SequenceClassification")
    options = {"subclass": _with_own_step(loss), "accumulation": 2, "args": IN_ORDER}
    assert_parity(pool, Case(head="SequenceClassification", **options, **data), layout)


def _spread(trainer, model, inputs):
    losses, _, outputs = token_losses(model, inputs)
    return losses.sum(1).std(), outputs


def _on_the_exact_way(calls, rows):
    return Case(subclass=_with_own_step(_spread, calls), accumulation=2, args=IN_ORDER, train_data=rows, eval_data=rows)


ROWS = models.samples([9] * 8)


@pytest.mark.parametrize("rows", [ROWS[:4] * 2, [*ROWS[:4], *ROWS[:2], *ROWS[6:]]], ids=["on all ranks", "on one"])
def test_a_later_batch_that_equals_the_first(pool, rows):
    assert_parity(pool, _on_the_exact_way(lambda inputs: [inputs], rows), "dp_replicate=2")


def _is_last_row(inputs):
    return (inputs["input_ids"] == torch.tensor(ROWS[-1]["input_ids"])).all(1)


def _changing_a_copy(inputs):
    return [inputs | {"labels": inputs["labels"].where(~_is_last_row(inputs)[:, None], 5)}]


def _changing_in_place(inputs):
    inputs["labels"][_is_last_row(inputs)] = 5
    return [inputs]


@pytest.mark.parametrize("layout", AXES)
@pytest.mark.parametrize("calls", [_changing_a_copy, _changing_in_place])
@pytest.mark.sampled("calls", every_axis=False)
def test_only_a_later_batch_is_changed(pool, calls, layout):
    assert_parity(pool, _on_the_exact_way(calls, ROWS), layout)


def _changing_all(inputs):
    return [inputs | {"labels": inputs["labels"].where(torch.arange(9) % 3 > 0, 5)}]


@pytest.mark.parametrize("layout", AXES)
@pytest.mark.sampled(every_axis=False)
def test_every_batch_is_changed(pool, layout):
    assert_parity(pool, _on_the_exact_way(_changing_all, ROWS), layout)


def test_running_again_is_refused_if_it_would_lose_a_change_to_gradients(pool):
    def subclass(base):
        class Decaying(_with_own_step(_spread, _changing_all)(base)):
            def training_step(self, model, *args):
                loss = super().training_step(model, *args)
                model.model.norm.weight.grad.add_(0.1)
                return loss

        return Decaying

    case = Case(subclass=subclass, accumulation=2, train_data=ROWS)
    assert "has also changed gradients" in refusal(pool, case, "cp=2")


def test_batches_are_compared_by_their_bytes_and_by_all_entries():
    batch = {"weights": torch.tensor([1, torch.nan]), "task": "a"}
    assert is_same(batch, batch | {"weights": batch["weights"].clone()})
    assert not is_same(batch, batch | {"task": "b"})


def test_each_batch_runs_twice_on_the_exact_way(pool):
    assert_parity(pool, _on_the_exact_way(lambda inputs: [inputs, inputs], ROWS), "dp_shard=2")


@pytest.mark.parametrize(
    ("calls", "words"),
    [
        (lambda inputs: [] if _is_last_row(inputs).any() else [inputs], "left out a later batch"),
        (lambda inputs: [inputs, *_changing_a_copy(inputs)], "changed a later one"),
        (lambda inputs: _changing_all(inputs) * 2, "ran one several times"),
    ],
)
def test_what_cannot_be_taken_back_is_refused(pool, calls, words):
    assert words in refusal(pool, _on_the_exact_way(calls, ROWS), "tp=2")


def _labelling(inputs):
    return [inputs | {"labels": inputs["input_ids"].clone()}]


def _labelling_half(inputs):
    inputs["labels"][:] = inputs["input_ids"].where(torch.arange(9) % 2 == 0, -100)
    return [inputs]


@pytest.mark.parametrize("layout", ["dp_replicate=2", "pp=2"])
@pytest.mark.parametrize("calls", [_labelling, _labelling_half])
@pytest.mark.sweep
def test_labels_that_the_subclass_makes(pool, calls, layout):
    def collate(rows):
        batch = models.collate(rows)
        if calls is _labelling and batch["input_ids"].shape[1] == 9:  # Evaluation keeps its labels.
            del batch["labels"]
        return batch

    rows = [row | {"labels": row["input_ids"]} for row in ROWS]
    options = {"subclass": _with_own_step(calls=calls), "collator": collate, "train_data": rows}
    assert_parity(pool, Case("bert", "MaskedLM", accumulation=2, **options), layout)
