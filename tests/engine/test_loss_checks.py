"""A loss that reads weights, or takes gradients itself, is right or is refused."""

import re

import pytest
import torch
from torch import nn

from tests.support.losses import IN_ORDER, data_with, with_loss
from tests.support.parity import Case, assert_parity, refusal

PENALTIES = {
    "a part's parameters": lambda model: sum(weight.square().sum() for weight in model.model.layers.parameters()),
    "each layer": lambda model: sum(layer.weight.norm() for layer in model.modules() if isinstance(layer, nn.Linear)),
    "one weight": lambda model: model.model.layers[1].mlp.up_proj.weight.abs().mean(),
}


def _penalised(penalty):
    def loss(trainer, model, inputs):
        return (outputs := model(**inputs)).loss + 1e-4 * penalty(model), outputs

    return Case(subclass=with_loss(loss))


@pytest.mark.parametrize("layout", ["tp=2", "pp=2", "dp_shard=2"])
@pytest.mark.parametrize("name", PENALTIES)
@pytest.mark.sampled
def test_a_penalty_on_shards_is_refused(pool, name, layout):
    assert re.search("loss reads|needs a weight", refusal(pool, _penalised(PENALTIES[name]), layout))


@pytest.mark.parametrize("layout", ["tp=2", "pp=2", "dp_shard=2"])
@pytest.mark.sweep
def test_one_on_a_weight_that_is_whole_is_right(pool, layout):
    assert_parity(pool, _penalised(lambda model: 1e3 * model.model.norm.weight.norm()), layout)


def _adversarial(differentiate, normalize, **options):
    def loss(trainer, model, inputs):
        embedded = model.get_input_embeddings()(inputs.pop("input_ids"))
        outputs = model(inputs_embeds=embedded, **inputs)
        if not model.training:
            return outputs.loss, outputs
        noise = 0.1 * normalize(differentiate(outputs.loss, embedded))
        return outputs.loss + model(inputs_embeds=embedded + noise, **inputs).loss, outputs

    data = data_with(lambda number, row: {}, "SequenceClassification", [9] * 16)
    return Case(head="SequenceClassification", subclass=with_loss(loss), args=IN_ORDER, **data, **options)


def _by_grad(loss, embedded):
    return torch.autograd.grad(loss, embedded, retain_graph=True)[0]


def _by_backward(loss, embedded):
    embedded.retain_grad()
    loss.backward(retain_graph=True)
    return embedded.grad


NORMS = {"of each row": lambda x: x / x.norm(dim=(1, 2), keepdim=True), "of all": lambda x: x / x.norm()}


@pytest.mark.parametrize("layout", ["tp=2", "pp=2", "dp_replicate=2"])
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.sweep
def test_adversarial_noise_from_the_gradient(pool, norm, layout):
    assert_parity(pool, _adversarial(_by_grad, NORMS[norm], accumulation=2), layout)


@pytest.mark.parametrize(
    ("differentiate", "layout", "words"),
    [
        (_by_grad, "cp=2", "only a part"),
        (_by_grad, "dp_shard=2", "only a part"),
        (_by_backward, "dp_replicate=2", "`backward`"),
    ],
)
def test_a_gradient_that_would_be_wrong_is_refused(pool, differentiate, layout, words):
    assert words in refusal(pool, _adversarial(differentiate, NORMS["of all"]), layout)
