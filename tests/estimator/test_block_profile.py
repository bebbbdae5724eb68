"""The activations that a block keeps, measured on short rows."""

import pytest
import torch

from hf_parallel.estimator.block_profile import profile, total
from hf_parallel.estimator.job import Job
from tests.support import models


def assert_estimate_of_activations(family, autocast, **changes):
    """It is within 2% of what autograd keeps for a row of 400 tokens."""
    model, length = models.tiny_model(family, max_position_embeddings=400, use_cache=False, **changes).train(), 400
    predicted = total(profile(model, {}, 1, False, Job(length, autocast), on_cpu=True).parts.values())
    saved, inputs = {}, torch.ones(1, length, dtype=torch.long)
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.setdefault(x.untyped_storage().data_ptr(), x), id)
    with hooks, torch.autocast("cpu", enabled=bool(autocast)):
        model(inputs, attention_mask=inputs)
    own = {parameter.data_ptr() for parameter in model.parameters()}
    kept = sum(tensor.untyped_storage().nbytes() for address, tensor in saved.items() if address not in own)
    into_the_head = length * 24 * (autocast or torch.float32).itemsize  # The chunked loss is estimated apart.
    assert predicted.kept + predicted.remade + predicted.casts + predicted.recasts + into_the_head == pytest.approx(
        kept, rel=0.02
    )


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", {}), ("llama", {"attn_implementation": "eager"}), ("mistral", {}), ("mixtral", {}), ("bert", {})],
)
def test_activations_of_a_long_row_follow_from_short_ones(family, changes, autocast):
    assert_estimate_of_activations(family, autocast, **changes)


def test_rows_that_a_model_pads_are_measured_beyond_the_padding():
    model = models.tiny_model("longformer", "MaskedLM", attention_window=32, max_position_embeddings=600)
    assert (
        profile(model, {}, 1, False, Job(512), on_cpu=True).parts["longformer.encoder.layer.0"].output == 512 * 24 * 4
    )


def test_layerdrop_does_not_change_the_estimate():
    kept = [
        total(profile(models.tiny_model("opt", layerdrop=share), {}, 1, False, Job(32), True).parts.values()).kept
        for share in (0.0, 0.5)
    ]
    assert kept[0] == kept[1]
