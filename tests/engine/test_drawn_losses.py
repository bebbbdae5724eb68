"""Losses that are drawn from weights, masks, denominators and several terms equal one process's."""

from dataclasses import dataclass

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from tests.support.losses import AXES, data_with, token_losses, with_loss
from tests.support.parity import Case, assert_parity

VALUES = {
    "cross-entropy": lambda losses, logits: losses,
    "z-loss": lambda losses, logits: logits.logsumexp(-1).square() / 10,
    "focal": lambda losses, logits: (1 - (-losses).exp()).square() * losses,
    "against other rows": lambda losses, logits: (logits[..., 5] - logits[:, :1, 5].mean()).square(),
}
MASKS = {
    "labels": lambda inputs, losses: inputs["labels"][:, 1:] != -100,
    "attention": lambda inputs, losses: inputs["attention_mask"][:, 1:] == 1,
    "a column": lambda inputs, losses: inputs["keep"][:, 1:] == 1,
    "even tokens": lambda inputs, losses: inputs["input_ids"][:, 1:] % 2 == 0,
    "hard tokens": lambda inputs, losses: losses > 4,
}
WEIGHTS = {
    "none": lambda inputs: 1.0,
    "of rows": lambda inputs: inputs["w"][:, None],
    "of tokens": lambda inputs: inputs["token_weights"][:, 1:],
    "of classes": lambda inputs: torch.linspace(0.5, 2, 67)[inputs["input_ids"][:, 1:]],
}
DENOMINATORS = {
    "weights": lambda terms, weights, mask, count: terms.sum() / weights.sum().clamp(min=1e-3),
    "mask": lambda terms, weights, mask, count: terms.sum() / max(int(mask.sum()), 1),
    "count": lambda terms, weights, mask, count: terms.sum() / count,
    "rows": lambda terms, weights, mask, count: terms.sum() / len(terms) / 10,
    "each row's own": lambda terms, weights, mask, count: (terms.sum(1) / mask.sum(1).clamp(min=1)).mean(),
    "before the sum": lambda terms, weights, mask, count: (terms * (mask / mask.sum().clamp(min=1))).sum(),
    "a constant": lambda terms, weights, mask, count: terms.sum() / 100,
}


@dataclass(frozen=True)
class Term:
    values: str
    mask: str
    weights: str
    denominator: str
    coefficient: float
    from_step: int

    def of(self, trainer, inputs, losses, logits):
        mask = MASKS[self.mask](inputs, losses)
        weights = mask * WEIGHTS[self.weights](inputs)
        terms = VALUES[self.values](losses, logits) * weights
        return self.coefficient * DENOMINATORS[self.denominator](terms, weights, mask, trainer.count)


def _columns(number, row):
    places = range(len(row["input_ids"]))
    return {
        "w": (0.2, 1.0, 5.0)[number % 3] if number > 3 else 1.0,
        "keep": [int(number != 2 and (place + number) % 3 > 0) for place in places],
        "token_weights": [0.5 + (place * number) % 4 for place in places],
    }


def _check(pool, terms, layout, accumulation):
    def loss(trainer, model, inputs):
        losses, _, outputs = token_losses(model, inputs)
        active = [terms[0], *(term for term in terms[1:] if trainer.state.global_step >= term.from_step)]
        return sum(term.of(trainer, inputs, losses, outputs.logits[:, :-1]) for term in active), outputs

    options = {"config": {"num_hidden_layers": 2}, "args": {"learning_rate": 0.02}, **data_with(_columns)}
    assert_parity(pool, Case(subclass=with_loss(loss), accumulation=accumulation, **options), layout)


def _drawing(examples, number):
    names = (st.sampled_from(list(table)) for table in (VALUES, MASKS, WEIGHTS, DENOMINATORS))
    term = st.builds(Term, *names, st.sampled_from([1.0, 0.3, 0.01]), st.integers(0, 1))
    drawn = given(
        terms=st.lists(term, min_size=1, max_size=3), layout=st.sampled_from(AXES), accumulation=st.integers(1, 2)
    )
    options = {
        "deadline": None,
        "database": None,
        "phases": [Phase.generate],
        "suppress_health_check": list(HealthCheck),
    }
    return lambda test: seed(number)(settings(max_examples=examples, **options)(drawn(test)))


@_drawing(4, 0)
def test_drawn_losses(pool, terms, layout, accumulation):
    _check(pool, terms, layout, accumulation)


@pytest.mark.sweep
@_drawing(200, 1)
def test_many_drawn_losses(pool, terms, layout, accumulation):
    _check(pool, terms, layout, accumulation)
