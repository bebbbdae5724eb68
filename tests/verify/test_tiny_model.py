"""Tiny models keep what matters of the original."""

import pytest
import torch
import transformers
from transformers import AutoConfig

from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.verify.reference import BatchSplit
from hf_parallel.verify.tiny_model import NoTinyModel, Original, _drafts, find_tiny_model
from tests.support import models
from tests.support.parity import plugin_for

CPU = torch.device("cpu")


def full_size(family, head="CausalLM", **changes):
    with torch.device("meta"):
        return Original.of(models.auto_class(head).from_config(AutoConfig.for_model(family, **changes)))


def tiny_model_of(original, **layout):
    layout = ParallelConfig(**layout)
    tiny, _ = find_tiny_model(original, layout, BatchSplit(1, 1, 4, 1), CPU)
    return tiny, tiny.build(original, CPU)


@pytest.mark.parametrize(("queries", "keys", "ranks"), [(128, 8, 2), (9, 3, 2), (28, 4, 3), (64, 1, 4), (40, 40, 3)])
def test_a_tiny_model_keeps_ratios_remainders_and_ties(queries, keys, ranks):
    sizes = {"hidden_size": 128 * queries, "intermediate_size": 11009, "vocab_size": 50257, "num_hidden_layers": 80}
    original = full_size(
        "llama", num_attention_heads=queries, num_key_value_heads=keys, tie_word_embeddings=True, **sizes
    )
    before = original.config.to_dict()
    _, model = tiny_model_of(original, tp_size=ranks)
    assert model.config.num_attention_heads / model.config.num_key_value_heads == queries / keys
    assert (model.config.num_key_value_heads < ranks) == (keys < ranks)
    for name in ("num_attention_heads", "num_key_value_heads", "intermediate_size", "vocab_size"):
        assert getattr(model.config, name) % ranks == before[name] % ranks
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.num_parameters() < 3e6
    assert original.config.to_dict() == before


def test_a_tiny_model_has_each_kind_of_block_and_sliding_windows_that_its_batches_exceed():
    tiny, model = tiny_model_of(full_size("gemma3_text"))
    assert set(model.config.layer_types) == {"sliding_attention", "full_attention"}
    assert model.config.sliding_window < tiny.batches["padded"]["input_ids"].shape[1] / 2
    _, model = tiny_model_of(full_size("deepseek_v3", first_k_dense_replace=20))
    assert [hasattr(block.mlp, "experts") for block in model.model.layers] == [False, False, False, True]
    _, model = tiny_model_of(full_size("qwen2_moe", decoder_sparse_step=6))  # No list tells of these.
    assert any(hasattr(block.mlp, "experts") for block in model.model.layers)


def test_a_size_of_unknown_name_cannot_exhaust_memory():
    class WithTable(transformers.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.table = torch.nn.Embedding(config.slots, 1024)

    with pytest.raises(NoTinyModel, match="still has 1,024,0"):
        tiny_model_of(Original(WithTable, transformers.LlamaConfig(slots=10**6, num_hidden_layers=2)))


class Own(transformers.LlamaForCausalLM):
    pass


def test_the_tiny_model_of_foreign_code_has_all_its_blocks():
    config, layout = models.tiny_config(num_hidden_layers=12), plugin_for("cp=2")
    assert {len(tiny.blocks) for tiny in _drafts(Original(Own, config), layout)} == {12}
