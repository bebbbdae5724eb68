"""Loss, gradients and the clipping norm are those of the global batch, however it is split."""

import re

import pytest
import torch
from torch.nn.functional import cross_entropy

from tests.support import models
from tests.support.losses import AXES, IN_ORDER, with_loss
from tests.support.parity import Case, assert_parity, refusal


def _with_labels(counts, head="CausalLM"):
    rows = models.samples([27] * len(counts), head)
    return [
        {**row, "labels": [-100] * (27 - n) + row["input_ids"][27 - n :]} for row, n in zip(rows, counts, strict=True)
    ]


UNEVEN = Case(batch=6, accumulation=3, train_data=_with_labels([2, 25, 7, 1, 19, 3, 25, 2, 9]), args=IN_ORDER)
ANSWERS = models.samples([12] * 11, "QuestionAnswering")
ANSWERS[4].update(start_positions=12, end_positions=12)  # beyond the end, so ignored
UNLABELLED_ROWS = _with_labels([0, 0, 1, 3, 0, 26, 0, 0, 4])


@pytest.mark.parametrize("layout", AXES)
def test_accumulation_with_a_short_last_global_batch(pool, layout):
    assert_parity(pool, UNEVEN, layout)


@pytest.mark.parametrize("layout", AXES)
def test_a_rank_shard_or_microbatch_without_labels(pool, layout):
    assert_parity(pool, Case(batch=4, train_data=UNLABELLED_ROWS, args=IN_ORDER), layout)


@pytest.mark.parametrize("layout", ["dp_replicate=2", "dp_shard=2"])
@pytest.mark.parametrize(
    "case",
    [
        Case("bert", accumulation=2),
        Case("bert", batch=4, train_data=UNLABELLED_ROWS, args=IN_ORDER),
        Case("t5", accumulation=2),
        Case("gpt2", accumulation=2),
        Case("bart", "CausalLM"),  # It does not shift its labels.
        Case("bert", "SequenceClassification", accumulation=2),
        Case("llama", "SequenceClassification"),
        Case("llama", "TokenClassification"),
        # Its softmax runs over the padding too, so the collator must pad every batch alike.
        Case("bert", "QuestionAnswering", train_data=ANSWERS, eval_data=ANSWERS[:7]),
    ],
    ids=lambda case: f"{case.family}-{case.head}",
)
@pytest.mark.sampled
def test_heads_that_take_their_own_mean(pool, case, layout):
    assert_parity(pool, case, layout)


@pytest.mark.parametrize("layout", [*AXES, "pp=2,pp_schedule=1f1b", "pp=2,pp_schedule=1f1b,tp=2,dp_shard=2"])
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.sampled
def test_clipping_uses_the_norm_of_the_whole_model(pool, layout, tied):
    args = {"max_grad_norm": 0.01, "learning_rate": 10.0}
    assert_parity(pool, Case(config={"tie_word_embeddings": tied, "num_key_value_heads": 1}, args=args), layout)


def _token_losses(outputs, labels):
    return cross_entropy(outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none"), labels[:, 1:] != -100


LOSSES = {
    "over the given count": lambda losses, labelled, count: losses.sum() / count,
    "over the count as a number": lambda losses, labelled, count: losses.sum() / float(count),
    "mean of labels": lambda losses, labelled, count: losses.sum() / labelled.sum(),
    "mean of rows": lambda losses, labelled, count: (losses.sum(1) / labelled.sum(1)).mean(),
    "sum": lambda losses, labelled, count: losses.sum() / 100,
    "count, and a mean of labels": lambda losses, labelled, count: (
        losses.sum() / count + 0.1 * losses.square().sum() / labelled.sum()
    ),
    "count, and a mean of rows": lambda losses, labelled, count: losses.sum() / count + 0.1 * losses.amax(1).mean(),
}


@pytest.mark.parametrize("layout", ["dp_shard=2", "pp=2", "pp=2,dp_replicate=2", "cp=2,tp=2"])
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.sampled(every_axis=False)
def test_a_users_loss_function(pool, name, layout):
    def loss(outputs, labels, num_items_in_batch):
        return LOSSES[name](*_token_losses(outputs, labels), num_items_in_batch)

    assert_parity(pool, Case(accumulation=2, trainer_options=lambda model: {"compute_loss_func": loss}), layout)


def _class_weighted(trainer, model, inputs):
    labels, outputs = inputs.pop("labels"), model(**inputs)
    return torch.nn.CrossEntropyLoss(torch.tensor([1.0, 5.0]))(outputs.logits.view(-1, 2), labels.view(-1)), outputs


def _masked_by(name):
    def loss(trainer, model, inputs):
        kept, ids = inputs[name][:, 1:].bool(), inputs["input_ids"]
        outputs = model(ids, inputs["attention_mask"])
        return cross_entropy(outputs.logits[:, :-1][kept], ids[:, 1:][kept]), outputs

    return with_loss(loss)


def _with_loss_mask(rows):
    batch = models.collate(rows)
    return {**batch, "loss_mask": (batch["labels"] != -100).long(), "labels": batch["input_ids"]}


OTHER_MEANS = {
    "class weights": Case(head="SequenceClassification", subclass=with_loss(_class_weighted)),
    "class weights of tokens": Case(head="TokenClassification", subclass=with_loss(_class_weighted)),
    "a loss mask": Case(subclass=_masked_by("loss_mask"), collator=_with_loss_mask),
    "the attention mask": Case(subclass=_masked_by("attention_mask")),
}


@pytest.mark.parametrize("layout", ["dp_shard=2", "pp=2"])
@pytest.mark.parametrize("name", OTHER_MEANS)
@pytest.mark.sampled(every_axis=False)
def test_means_over_other_things_than_labels(pool, name, layout):
    assert_parity(pool, OTHER_MEANS[name], layout)


@pytest.mark.parametrize("layout", ["pp=2", "pp=2,num_microbatches=1"])
def test_a_loss_that_compares_rows(pool, layout):
    def against_the_other_rows(trainer, model, inputs):
        outputs = model(**inputs)
        return outputs.logits[:, 0].logsumexp(0), outputs

    case = Case(head="SequenceClassification", subclass=with_loss(against_the_other_rows))
    assert_parity(pool, case, layout)


def test_one_rank_alone_may_look_at_the_logits(pool):
    def logging_accuracy(trainer, model, inputs):
        outputs = model(**inputs)
        if trainer.is_world_process_zero():
            trainer.accuracy = (outputs.logits.argmax(-1) == inputs["labels"]).float().mean()
        return outputs.loss, outputs

    assert_parity(pool, Case(subclass=with_loss(logging_accuracy)), "tp=2")


def test_half_an_answer_is_refused_only_where_the_batch_is_split(pool):
    data = [{**ANSWERS[0], "end_positions": 20}, *ANSWERS[1:]]
    case = Case("bert", "QuestionAnswering", train_data=data)
    assert "ends beyond" in refusal(pool, case, "dp_replicate=2")
    assert_parity(pool, case, "tp=2")


def _doubling(base):
    class Doubling(base):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
            return (2 * loss, outputs) if return_outputs else 2 * loss

    return Doubling


@pytest.mark.parametrize("layout", AXES)
@pytest.mark.sampled(every_axis=False)
def test_an_override_of_compute_loss(pool, layout):
    assert_parity(pool, Case(subclass=_doubling, batch=4, train_data=UNLABELLED_ROWS, args=IN_ORDER), layout)


@pytest.mark.parametrize("layout", ["tp=2", "pp=2", "dp_shard=2"])
def test_a_penalty_on_all_weights_is_refused_where_they_are_sharded(pool, layout):
    def compute_loss(self, model, inputs, **_):
        return model(**inputs).loss + 1e-6 * sum(parameter.square().sum() for parameter in model.parameters())

    case = Case(subclass=lambda base: type("Custom", (base,), {"compute_loss": compute_loss}))
    assert re.search("a rank has only (some|a part of the weights)", refusal(pool, case, layout))


def test_a_loss_that_reads_split_features_through_a_hook_is_refused(pool):
    def with_penalty(trainer, model, inputs):
        seen = []
        with model.model.layers[1].mlp.up_proj.register_forward_hook(lambda *call: seen.append(call[-1])):
            outputs = model(**inputs)
        return outputs.loss + seen[0].square().mean(), outputs

    assert "reads a shard" in refusal(pool, Case(subclass=with_loss(with_penalty)), "tp=2")
    assert_parity(pool, Case(subclass=with_loss(with_penalty)), "cp=2")


def test_a_loss_that_uses_the_split_head_weight_itself(pool):
    def own_head(trainer, model, inputs):
        outputs = model.model(inputs["input_ids"])
        return (outputs.last_hidden_state @ model.lm_head.weight.T).logsumexp(-1).mean(), outputs

    assert_parity(pool, Case(subclass=with_loss(own_head)), "tp=2")


@pytest.mark.parametrize(
    "backward", [lambda trainer, loss: trainer.accelerator.backward(loss), lambda _, loss: loss.backward()]
)
def test_a_training_step_that_runs_its_own_backward_pass_is_refused(pool, backward):
    def training_step(self, model, inputs, num_items_in_batch=None):
        backward(self, model(**inputs).loss)
        return torch.zeros(())

    case = Case(subclass=lambda base: type("Custom", (base,), {"training_step": training_step}))
    assert "super().training_step" in refusal(pool, case, "dp_replicate=2")
