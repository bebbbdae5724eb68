"""Tiny models of other heads equal one process, in other layouts."""

from datetime import timedelta

import pytest

from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.verify.verdict import verify_tiny_model
from tests.support.parity import ranks_for
from tests.verify.test_tiny_model import CPU, full_size

TIMEOUT = timedelta(seconds=60)


def fault_of(family, head, changes, layout):
    return verify_tiny_model(full_size(family, head, **changes), ParallelConfig.from_spec(layout), CPU, TIMEOUT).fault


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("family", "head", "changes", "layout"),
    [
        ("bert", "MaskedLM", {}, "cp=2"),
        ("bert", "QuestionAnswering", {}, "pp=2"),
        ("distilbert", "TokenClassification", {}, "pp=2"),
        ("gemma", "SequenceClassification", {}, "tp=2,dp_shard=2"),
        ("t5", "Seq2SeqLM", {"decoder_start_token_id": 0}, "tp=2,pp=2"),
        ("vit", "ImageClassification", {}, "tp=2"),
        ("whisper", "SpeechSeq2Seq", {}, "pp=2"),
        ("llava", "ImageTextToText", {}, "pp=2"),
        ("mixtral", "CausalLM", {"output_router_logits": True}, "pp=2,dp_replicate=2,num_microbatches=2"),
        ("gemma3n_text", "CausalLM", {}, "tp=2"),  # Its last blocks reuse the keys of others.
        ("zamba", "CausalLM", {}, "pp=2"),  # Blocks on both stages share weights.
        ("phimoe", "CausalLM", {}, "tp=2"),
        ("llama", "CausalLM", {}, "dp_replicate=5"),
        ("llama", "CausalLM", {}, "pp=3,pp_schedule=dualpipev"),
        ("qwen2", "CausalLM", {}, "tp=2,cp=2,cp_method=ulysses,sequence_parallel=true"),
    ],
)
def test_other_heads_and_layouts(pool, family, head, changes, layout):
    assert set(pool.run(ranks_for(layout), fault_of, family, head, changes, layout)) == {None}


def test_a_micro_batch_of_one_document_is_split_as_its_packed_batch_was(pool):
    assert pool.run(2, fault_of, "llama", "CausalLM", {}, "cp=2,num_microbatches=4") == [None, None]
