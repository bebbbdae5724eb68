"""Whether a loss shifts its labels, held against what the loss really does with the first of them."""

import pytest
import torch
import transformers
from torch.nn import functional

from hf_parallel.modeling.causal_loss import shifts_labels
from tests.support import models


def _ignores_the_first_label(model):
    tokens = torch.tensor([[5, 6, 7, 8]])
    one, other = (model.eval()(input_ids=tokens, labels=torch.tensor([[first, 6, 7, 8]])).loss for first in (9, 10))
    return bool(one == other)


@pytest.mark.parametrize(
    ("family", "head", "shifts"),
    [
        pytest.param("llama", "CausalLM", True, id="through loss_function"),
        pytest.param("bart", "CausalLM", False, id="a decoder that takes shifted labels"),
        pytest.param("bart", "Seq2SeqLM", False, id="an encoder and a decoder"),
        pytest.param("bert", "MaskedLM", False, id="an encoder"),
    ],
)
def test_the_answer_is_what_the_loss_does(family, head, shifts):
    model = models.tiny_model(family, head)
    assert shifts_labels(model) == _ignores_the_first_label(model) == shifts


@pytest.mark.parametrize("family", ["llama", "bart"])
def test_a_subclass_that_shifts_inline(family):
    stock = models.tiny_model(family, "CausalLM")

    class Inline(type(stock)):
        def forward(self, input_ids, labels):
            output = super().forward(input_ids)
            output["loss"] = functional.cross_entropy(output.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
            return output

    model = Inline(stock.config)
    assert shifts_labels(model) and _ignores_the_first_label(model)


@pytest.mark.parametrize("name", ["Musicgen", "MusicgenMelody"])
def test_a_decoder_of_codebooks_does_not_shift(name):
    sizes = {"hidden_size": 8, "ffn_dim": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "num_codebooks": 2}
    model = getattr(transformers, f"{name}ForCausalLM")(getattr(transformers, f"{name}DecoderConfig")(**sizes)).eval()
    tokens, labels = torch.ones(2, 3, dtype=torch.long), torch.tensor([[[5, 5], [6, 6], [7, 7]]])
    assert model(tokens, labels=labels).loss != model(tokens, labels=labels.where(labels != 5, 9)).loss
    assert not shifts_labels(model)


@pytest.mark.parametrize(("family", "shifts"), [("llama", True), ("bart", False)])
def test_adapters_do_not_change_it(family, shifts):
    assert shifts_labels(models.with_lora(models.tiny_model(family, "CausalLM"), task_type="CAUSAL_LM")) == shifts
