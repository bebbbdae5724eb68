"""Internals whose names could stay while their part in Transformers changes."""

import torch

from hf_parallel.modeling.router_logits import is_recording_hook, recorded_router_logits
from hf_parallel.weights import from_config
from tests.support import models


def test_transformers_still_initialises_through_its_table_of_functions():
    assert {"normal_", "trunc_normal_", "zeros_"} <= from_config._FILLS.keys()


def test_transformers_still_records_router_logits_where_we_look():
    model, seen = models.tiny_model("mixtral", output_router_logits=True), []
    model.model.norm.register_forward_hook(lambda *_: seen.extend(recorded_router_logits()))
    assert len(model(torch.ones(1, 3, dtype=torch.long)).router_logits) == len(seen) == 4
    assert all(map(is_recording_hook, model.model.layers[0].mlp.gate._forward_hooks.values()))
