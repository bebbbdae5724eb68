"""Every family with a plan equals one process, and its ranks hold only their share."""

import pytest

from hf_parallel.plans.families import FAMILIES
from hf_parallel.plans.resolve import resolve
from tests.support import models
from tests.support.parity import Case, assert_parity, largest_share, refusal

CASES = {family: Case(family) for family in models.CONFIGS}
VARIANTS = {
    "falcon-grouped": Case("falcon", config={"new_decoder_architecture": True, "num_kv_heads": 3}),
    "falcon-alibi": Case("falcon", config={"alibi": True, "multi_query": False, "parallel_attn": False}),
    "gpt_bigcode-all-heads": Case("gpt_bigcode", config={"multi_query": False}),
    "gpt_neox-sequential": Case("gpt_neox", config={"use_parallel_residual": False}),
    "opt-projected": Case("opt", config={"word_embed_proj_dim": 16, "do_layer_norm_before": False}),
    "phi3-one-key-head": Case("phi3", config={"num_key_value_heads": 1}),
    "olmo2-one-key-head": Case("olmo2", config={"num_key_value_heads": 1}),
    "llama-eager": Case(config={"attn_implementation": "eager", "num_key_value_heads": 1}),
}
OTHER_HEADS = ["SequenceClassification", "TokenClassification", "QuestionAnswering"]


def assert_sharded(pool, case, layout):
    """Of three heads one rank has two, so half is out of reach; what is not sharded at all is near the whole."""
    ranks = assert_parity(pool, case, layout)
    assert largest_share(ranks, case) < 0.68
    assert sum(rank["parameters"] for rank in ranks) / max(rank["parameters"] for rank in ranks) > 1.6


@pytest.mark.parametrize("family", ["bert", "roberta", "bart", "opt"])
def test_attention_leaves_the_feed_forward_pair_of_its_block_split(family):
    assert not [name for name, rule in resolve(models.tiny_model(family), {}, 2).items() if rule.reason]


def test_every_plan_is_tested():
    assert FAMILIES.keys() == CASES.keys()


@pytest.mark.parametrize("name", [*CASES, *VARIANTS])
def test_tensor_parallel(pool, name):
    assert_sharded(pool, {**CASES, **VARIANTS}[name], "tp=2")


@pytest.mark.parametrize("name", [*models.DECODERS, *VARIANTS])
@pytest.mark.sampled
def test_sequence_parallel(pool, name):
    assert_sharded(pool, {**CASES, **VARIANTS}[name], "tp=2,sequence_parallel=true")


@pytest.mark.parametrize("name", [*models.DECODERS, "opt-projected"])
@pytest.mark.sampled
def test_pipeline_parallel(pool, name):
    assert_parity(pool, {**CASES, **VARIANTS}[name], "pp=2")


@pytest.mark.parametrize("family", models.DECODERS)
@pytest.mark.sampled
def test_context_parallel(pool, family):
    assert_parity(pool, CASES[family], "cp=2")


@pytest.mark.parametrize(
    ("family", "layout"), [("falcon-alibi", "cp=2"), ("bert", "tp=2,sequence_parallel=true"), ("t5", "cp=2")]
)
def test_axes_that_a_family_cannot_use_are_refused(pool, family, layout):
    message = refusal(pool, (case := {**CASES, **VARIANTS}[family]), layout)
    assert case.family in message
    assert "tp_size" in message


@pytest.mark.parametrize("family", ["gemma", "cohere", "stablelm", "glm4"])
@pytest.mark.sweep
def test_sequence_parallel_takes_any_decoder_that_passes_the_dry_run(pool, family):
    assert_parity(pool, Case(family), "tp=2,sequence_parallel=true,verify=false")


def test_the_dry_run_notices_a_layers_weight_that_its_block_uses(pool):
    message = refusal(pool, Case("gpt_neox_japanese"), "tp=2,sequence_parallel=true,verify=false")
    assert "layers.3 does not work on a part of the tokens" in message


@pytest.mark.parametrize("head", OTHER_HEADS)
@pytest.mark.parametrize("family", ["llama", "gpt2", "bert", "roberta", "t5", "bart"])
@pytest.mark.sampled
def test_other_heads(pool, family, head):
    if (family, head) == ("bart", "TokenClassification"):
        head = "CausalLM"  # the head that BART has instead
    layout = "tp=2,sequence_parallel=true" if family in models.DECODERS else "tp=2"
    assert_parity(pool, Case(family, head), layout)


@pytest.mark.parametrize("family", ["gpt2", "phi3", "falcon", "mixtral", "t5"])
@pytest.mark.sweep
def test_fused_projections_under_sharded_data_parallelism(pool, family):
    assert_parity(pool, CASES[family], "tp=2,dp_shard=2")


@pytest.mark.parametrize("family", ["gpt2", "phi3", "bert", "mixtral"])
@pytest.mark.sampled(every_axis=False)
def test_lora_on_fused_transposed_and_expert_layers(pool, family):
    assert_parity(pool, Case(family, prepare=models.with_lora), "tp=2")


def test_gated_t5(pool):
    assert_sharded(pool, Case("t5", config={"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}), "tp=2")


@pytest.mark.parametrize("family", ["gemma", "cohere", "helium", "starcoder2", "phi", "olmo", "glm4", "smollm3"])
@pytest.mark.sweep
def test_families_with_only_a_plan_in_their_config(pool, family):
    assert_sharded(pool, Case(family, config={"num_key_value_heads": 2}), "tp=2")


@pytest.mark.sweep
@pytest.mark.parametrize("layout", ["tp=3", "tp=4,dp_shard=2"])
@pytest.mark.parametrize("name", [*CASES, *VARIANTS])
def test_wider_layouts(pool, name, layout):
    assert_parity(pool, {**CASES, **VARIANTS}[name], layout)


@pytest.mark.sweep
@pytest.mark.parametrize("family", models.DECODERS)
def test_sequence_parallel_pipelines(pool, family):
    assert_parity(pool, CASES[family], "tp=2,pp=2,dp_shard=2,sequence_parallel=true")
