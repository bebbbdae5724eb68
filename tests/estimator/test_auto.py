"""`--parallel_config auto`, and models that the planner and the tiny model once got wrong."""

import os
from dataclasses import replace
from unittest import mock

import datasets
import pytest
import transformers

import hf_parallel
from hf_parallel.cli.main import main
from hf_parallel.estimator import auto
from hf_parallel.estimator.block_profile import Job, profile, total
from hf_parallel.verify.tiny_model import Original, _drafts
from tests.support import models
from tests.support.parity import LENGTHS, Case, assert_parity, plugin_for


def _chosen(folder, prepare=lambda model: model, data=None, memory=None, **args):
    """With too little `memory` for a replica, the model must be spread."""
    device_like = auto.device_like
    with (
        mock.patch.dict(os.environ, HF_PARALLEL_CONFIG="auto"),
        mock.patch.object(auto, "device_like", lambda *given: replace(device_like(*given), memory=memory or 2**30)),
    ):
        case = Case(subclass=lambda _: hf_parallel.Trainer, prepare=prepare, train_data=data, args=args)
        trainer = case.trainer(folder, model=prepare(models.tiny_model(hidden_size=192, intermediate_size=512)))
    assert trainer.train().training_loss > 0
    return trainer.parallel_plugin


def test_it_passes_over_layouts_that_the_trainer_would_refuse(pool, tmp_path):
    for plugin in pool.run(2, _chosen, tmp_path, memory=21 * 2**20, optim="adafactor", per_device_train_batch_size=1):
        assert plugin.pp_size == 2


def test_it_measures_a_stream_and_names_the_length_if_nothing_fits(pool, tmp_path):
    stream = datasets.Dataset.from_list(models.samples(LENGTHS)).to_iterable_dataset()
    assert "for rows of 23 tokens" in pool.refusal(2, _chosen, tmp_path, data=stream, memory=1, max_steps=1)


def _experts_with_lora(model):
    return models.with_lora(model, target_modules=["q_proj"], target_parameters=["gate_up_proj", "gate.weight"])


@pytest.mark.sampled
@pytest.mark.parametrize("layout", ["pp=2", "cp=2", "tp=2", "dp_shard=2"])
def test_lora_on_stacked_experts(pool, layout):
    assert_parity(pool, Case("mixtral", prepare=_experts_with_lora), layout)


def _plan(folder, config, *flags):
    config.save_pretrained(folder)
    return main(["plan", str(folder), "--devices", "2", "--seq-len", "16", "--global-batch", "2", *flags])


def test_planning_lora_on_stacked_experts(tmp_path):
    assert _plan(tmp_path, models.tiny_config("mixtral"), "--lora", "2") == 0


def test_what_a_command_leaves_out_of_a_model_is_said(tmp_path, capsys):
    extras = {"quantization_config": {"quant_method": "gptq"}, "auto_map": {"AutoModelForCausalLM": "own.Model"}}
    assert _plan(tmp_path, models.tiny_config(**extras)) == 0
    notes = capsys.readouterr().err
    assert "dequantized" in notes and "--trust-remote-code" in notes


def test_layerdrop_does_not_change_the_estimate():
    kept = [
        total(profile(models.tiny_model("opt", layerdrop=share), {}, 1, False, Job(32), True).parts.values()).kept
        for share in (0.0, 0.5)
    ]
    assert kept[0] == kept[1]


class Own(transformers.LlamaForCausalLM):
    pass


def test_the_twin_of_foreign_code_has_all_its_blocks():
    config, layout = models.tiny_config(num_hidden_layers=12), plugin_for("cp=2")
    assert {len(tiny.blocks) for tiny in _drafts(Original(Own, config), layout)} == {12}
