"""`generate` gives one process's tokens under every layout."""

import tempfile

import numpy as np
import pytest
import torch
import transformers

import hf_parallel
from tests.support import models
from tests.support.parity import Case, assert_close, assert_parity, plugin_for, ranks_for, reference

PROMPTS = torch.tensor([[3, 3, 5, 9, 11, 30, 7], [12, 40, 41, 66, 8, 9, 10], [3, 20, 21, 22, 23, 24, 25]])
WAYS = {
    "greedy": {},
    "beams": {"num_beams": 3},
    "sampled": {"do_sample": True},
    "no cache": {"use_cache": False},
    "static cache": {"cache_implementation": "static"},
}


def _generate(case, layout, ways=WAYS):
    with tempfile.TemporaryDirectory() as folder:
        trainer = case.trainer(folder, layout and plugin_for(layout))
    model, is_first = trainer.model.eval(), not layout or trainer._parallel.mesh.model_parallel.rank == 0
    inputs = {"input_ids": PROMPTS, "attention_mask": PROMPTS.ne(3).long()}
    results = {}
    for name, options in ways.items():
        torch.manual_seed(0 if is_first or not plugin_for(layout).shards_weights else 1)
        output = model.generate(**inputs, max_new_tokens=6, return_dict_in_generate=True, output_logits=True, **options)
        results[name] = output.sequences, torch.stack(output.logits)
    return results


def _assert_same_tokens(pool, case, layout, ways=WAYS):
    expected = _generate(case, None, ways)
    for rank in pool.run(ranks_for(layout), _generate, case, layout, ways):
        for name, (tokens, logits) in expected.items():
            assert torch.equal(rank[name][0], tokens), name
            assert_close(rank[name][1], logits, f"logits, {name}")


@pytest.mark.parametrize(
    "layout",
    [
        *("tp=2", "cp=2", "pp=2,pp_schedule=1f1b", "pp=2,pp_schedule=zbv", "dp_shard=2"),
        "pp=2,tp=2,sequence_parallel=true",
        *(pytest.param(more, marks=pytest.mark.sweep) for more in ("pp=3", "pp=2,dp_shard=2", "cp=2,tp=2,pp=2")),
    ],
)
@pytest.mark.sampled
def test_every_way_to_generate_on_each_axis(pool, layout):
    _assert_same_tokens(pool, Case("gemma2"), layout)


@pytest.mark.sampled
@pytest.mark.parametrize("layout", ["tp=2", "pp=2"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "opt", "falcon", "mixtral", "t5", "bart"])
def test_other_families(pool, family, layout):
    _assert_same_tokens(pool, Case(family), layout, {name: WAYS[name] for name in ("greedy", "beams")})


def _sample_in_groups(case, layout):
    with tempfile.TemporaryDirectory() as folder:
        trainer = case.trainer(folder, layout and plugin_for(layout))
    logits, groups = [], []
    if pipeline := layout and trainer._parallel.pipeline:
        infer = pipeline.infer
        pipeline.infer = lambda forward, sizes: groups.append(len(sizes)) or infer(forward, sizes)
    torch.manual_seed(0)
    options = {"do_sample": True, "logits_processor": [lambda _, scores: logits.append(scores.clone()) or scores]}
    tokens = trainer.model.eval().generate(PROMPTS, attention_mask=PROMPTS.ne(3).long(), max_new_tokens=6, **options)
    return tokens, torch.stack(logits), groups


@pytest.mark.parametrize("layout", ["pp=2,pp_schedule=zbv", "pp=2,pp_schedule=1f1b"])
@pytest.mark.parametrize(
    "family",
    [
        *("gemma2", "llama", "gpt2", "opt", "falcon", "gpt_neox", "mixtral", "gpt_oss", "deepseek_v3", "llama4_text"),
        *("qwen3_5_text", "nemotron_h", "lfm2", "falcon_h1", "jamba", "llava", "gemma3", "qwen3_vl"),
    ],
)
@pytest.mark.sampled(every_axis=False)
def test_groups_of_rows_follow_each_other_through_a_pipeline(pool, family, layout):
    expected, expected_logits, _ = _sample_in_groups(case := Case(family), None)
    for tokens, logits, groups in pool.run(2, _sample_in_groups, case, layout):
        assert torch.equal(tokens, expected)
        assert_close(logits, expected_logits, "logits")
        assert groups == [2] * len(logits)


def _generate_own_lengths(layout):
    rank = torch.distributed.get_rank() if layout else None
    with tempfile.TemporaryDirectory() as folder:
        model = Case().trainer(folder, layout and plugin_for(layout)).model
    return [model.generate(PROMPTS[1:2, : 3 + n], max_new_tokens=2 + 3 * n) for n in (0, 1) if rank in (n, None)]


def test_data_ranks_that_shard_weights_may_finish_at_different_times(pool):
    ranks = pool.run(2, _generate_own_lengths, "dp_shard=2")
    assert [tokens.tolist() for (tokens,) in ranks] == [tokens.tolist() for tokens in _generate_own_lengths(None)]


@pytest.mark.parametrize("layout", ["tp=2", "pp=2"])
def test_different_prompts_on_the_ranks_of_one_model_are_refused(pool, layout):
    assert "different inputs" in pool.refusal(2, _generate_own_lengths, layout)


def _seq2seq(trainer_class):
    return hf_parallel.Seq2SeqTrainer if trainer_class is hf_parallel.Trainer else transformers.Seq2SeqTrainer


GENERATING = Case(
    "bart",
    config={"tie_word_embeddings": False, "init_std": 0.5},
    subclass=_seq2seq,
    arguments_class=transformers.Seq2SeqTrainingArguments,
    args={"predict_with_generate": True, "generation_max_length": 8, "generation_num_beams": 2},
    trainer_options=lambda model: {"compute_metrics": lambda result: {"rows": len(result.predictions)}},
    eval_data=[{**row, "labels": row["input_ids"]} for row in models.samples([9] * 5)],
    predict=True,
)


@pytest.mark.parametrize("layout", ["pp=2", "tp=2,dp_shard=2"])
@pytest.mark.sweep
def test_predict_with_generate(pool, layout):
    expected = reference(GENERATING)["prediction"]
    assert len(np.unique(expected.predictions, axis=0)) > 1
    for rank in assert_parity(pool, GENERATING, layout):
        assert np.array_equal(rank["prediction"].predictions, expected.predictions)
        assert rank["prediction"].metrics["test_rows"] == 5
        assert rank["prediction"].metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], rel=1e-4)
