"""Before it trains, the Trainer checks what no test covers."""

import logging
import random
import re
from datetime import timedelta
from unittest import mock

import numpy
import pytest
import torch
import transformers

from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.plans import Attention, registry
from hf_parallel.verify import preflight, ranks
from hf_parallel.verify.verdict import verify_tiny_model
from tests.support import models
from tests.support.parity import Case, assert_parity, plugin_for, refusal

CPU, TIMEOUT = torch.device("cpu"), timedelta(seconds=60)


class Centre(torch.nn.Module):
    def forward(self, hidden):
        return hidden - hidden.mean(0)


class Centring(transformers.LlamaForCausalLM):
    """Its rows meet in the third block, so micro-batches change its result."""

    def __init__(self, config):
        super().__init__(config)
        self.model.layers[2].mlp = Centre()


class Checking(transformers.LlamaForCausalLM):
    """It fails on the stages that lack the embedding, and on no other."""

    def forward(self, input_ids, attention_mask=None, labels=None, **kwargs):
        weight = self.model.embed_tokens.weight
        assert not weight.isnan().any(), "The embedding has overflowed."
        return super().forward(input_ids, attention_mask, labels=labels, **kwargs)


class Noisy(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.names = random.random(), numpy.random.rand()


class WithArgument(transformers.LlamaForCausalLM):
    def __init__(self, config, argument):
        super().__init__(config)


def case_of(kind, *arguments):
    return Case(prepare=lambda model: kind(model.config, *arguments))


def test_a_model_whose_rows_meet_passes_the_check_on_the_exact_way(pool):
    assert_parity(pool, case_of(Centring), "pp=2")


def test_a_result_that_depends_on_the_split_is_refused_only_where_nobody_asked_for_it(pool):
    def verdicts(original, layout, device, timeout, batch_split=None):
        return mock.Mock(fault=None if batch_split and batch_split.one_process_too else "It differs.")

    def check(spec):
        with mock.patch.object(preflight, "verify_tiny_model", verdicts):
            return preflight._check(mock.Mock(kind=Centring), ParallelConfig.from_spec(spec), CPU, TIMEOUT)

    assert "depends on how the global batch is split" in pool.run(2, check, "pp=2,num_microbatches=2")[0]
    assert "set num_microbatches=1" in pool.refusal(2, check, "pp=2")


def test_the_check_can_be_turned_off(pool, tmp_path):
    def checks(layout):
        with mock.patch.object(preflight, "_check", return_value=None) as check:
            Case("gemma", config={"num_hidden_layers": 3}).trainer(tmp_path, plugin_for(layout))
        preflight._passed.clear()
        return check.call_count

    assert pool.run(2, lambda: [checks("pp=2,verify=false"), checks("pp=2")]) == [[0, 1]] * 2


def test_a_tiny_model_that_fails_on_one_rank_is_refused_on_all(pool):
    assert "The embedding has overflowed" in refusal(pool, case_of(Checking), "pp=2,pp_schedule=1f1b")


def test_a_wrong_declaration_is_refused_for_a_tested_family(pool):
    wrong = Attention(["query_key_value"], "dense", packing="stacked", head_size="head_size")
    case = Case("gpt_neox", config={"num_hidden_layers": 12, "num_attention_heads": 4})
    message = refusal(pool, case, {"tp_size": 2, "plan": {"gpt_neox.layers.9.attention": wrong}})
    assert "gpt_neox.layers.9.attention.dense: its output" in message


def test_the_model_s_own_refusal_comes_first(pool):
    message = refusal(pool, case_of(Centring), "pp=2,pp_schedule=1f1b,pp_partition=3+4")
    assert message.startswith("pp_partition adds up to 7 blocks")


@pytest.mark.sweep
def test_the_check_leaves_no_trace_and_runs_once(pool):
    def check_twice():
        def state():
            generators = random.getstate(), numpy.random.get_state()[1:3], torch.get_rng_state().tolist()
            return str(generators), model.config.to_json_string(), len(ranks._groups()), logging.root.manager.disable

        model = models.with_lora(Noisy(models.tiny_config(num_hidden_layers=9)), lora_dropout=0.1)
        plan = {"model.layers.7.mlp": "data_parallel"}
        layout = ParallelConfig(tp_size=2, pp_size=2, pp_partition=[7, 2], plan=plan)
        before, verdicts = state(), []
        with mock.patch.object(
            preflight, "verify_tiny_model", lambda *a: verdicts.append(verify_tiny_model(*a)) or verdicts[-1]
        ):
            for _ in range(2):
                preflight.check_if_untested(model, layout, CPU, TIMEOUT, preflight.StepShape(1, 4))
        (verdict,) = verdicts
        return before, state(), verdict

    for before, after, verdict in pool.run(4, check_twice):
        assert after == before
        assert 7 in verdict.tiny.blocks
        assert all("lora" in name for name in verdict.comparisons[0].gradient_errors)


@pytest.mark.sweep
def test_training_follows_the_check_under_fsdp(pool):
    assert_parity(pool, Case("gemma", config={"num_key_value_heads": 2}), "tp=2,dp_shard=2")


def test_what_cannot_be_checked_is_warned_of_once(pool, tmp_path):
    case, layouts = case_of(WithArgument, 1), ["tp=2", "pp=2"]

    def warnings():
        with mock.patch.object(preflight.logger, "warning") as warning:
            for layout in layouts:
                case.trainer(tmp_path, plugin_for(layout))
        return [call.args[0] % call.args[1:] for call in warning.call_args_list]

    (warning,), others = pool.run(2, warnings)
    assert re.search("no tiny model of it can be made .* 'argument'", warning)
    assert not others


class Blind(transformers.LlavaForConditionalGeneration):
    def forward(self, input_ids, attention_mask=None, pixel_values=None, labels=None, **kwargs):
        if pixel_values is not None:
            raise RuntimeError("It wants larger images.")
        return super().forward(input_ids, attention_mask=attention_mask, labels=labels, **kwargs)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: Blind(models.tiny_config("llava")), "fails in one process (RuntimeError: It wants larger images.)"),
        (lambda: models.tiny_model("mistral3"), "it takes images in no known form"),
    ],
    ids=["fails", "unknown"],
)
@pytest.mark.sweep
def test_a_check_without_images_is_warned_of(pool, build, cause):
    def check():
        return preflight._check(preflight.Original.of(build()), ParallelConfig(tp_size=2), CPU, TIMEOUT)

    for warning in pool.run(2, check):
        assert "was checked on text alone" in warning
        assert cause in warning


def test_what_counts_as_tested():
    assert all(preflight.is_tested(models.tiny_model(name), ParallelConfig(tp_size=2)) for name in models.CONFIGS)
    llama, tp = models.tiny_model(), ParallelConfig(tp_size=2)
    assert preflight.is_tested(llama, tp)
    assert preflight.is_tested(models.with_lora(models.tiny_model()), tp)
    assert preflight.is_tested(Noisy(llama.config), ParallelConfig(dp_shard_size=2))
    assert not preflight.is_tested(Noisy(llama.config), tp)
    assert not preflight.is_tested(models.tiny_model("gemma"), tp)
    assert not preflight.is_tested(models.tiny_model(base_model_tp_plan={"layers.*.mlp.up_proj": "colwise"}), tp)
    with mock.patch.dict(registry._plans):
        registry.register_plan("llama", {"up_proj": "colwise"})
        assert not preflight.is_tested(llama, tp)
