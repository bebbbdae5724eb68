"""`--parallel_config auto`: ranks agree on a layout that the Trainer takes."""

import os
from dataclasses import replace
from unittest import mock

import datasets
import pytest
import torch
import torch.distributed as dist
import transformers

import hf_parallel
from hf_parallel.estimator import auto
from hf_parallel.estimator.auto import choose_layout
from hf_parallel.estimator.empty_model import empty_model
from hf_parallel.weights.lazy_tensor import LazyTensor
from tests.support import models
from tests.support.parity import LENGTHS, Case, assert_parity

CPU = torch.device("cpu")


def _train_on_the_chosen_layout(folder):
    model = hf_parallel.ParallelPlugin().from_config(transformers.AutoModelForCausalLM, models.tiny_config())
    state, lazy = torch.get_rng_state(), [isinstance(parameter, LazyTensor) for parameter in model.parameters()]
    batch = {"per_device_batch": 2, "accumulation": 2}
    config = choose_layout(model, ranks=2, ranks_per_node=2, device=CPU, seq_len=8 + 900 * dist.get_rank(), **batch)
    assert torch.equal(torch.get_rng_state(), state)
    assert any(lazy) and lazy == [isinstance(parameter, LazyTensor) for parameter in model.parameters()]
    args = hf_parallel.TrainingArguments(
        folder, per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=1, save_strategy="no"
    )
    data = {"train_dataset": models.samples([8] * 8), "data_collator": models.collate}
    trainer = hf_parallel.Trainer(model, args, **data, parallel_plugin=hf_parallel.ParallelPlugin(**vars(config)))
    return config, trainer.train().training_loss


def test_ranks_agree_on_a_layout_that_trains_and_read_no_weight_for_it(pool, tmp_path):
    first, second = pool.run(2, _train_on_the_chosen_layout, str(tmp_path))
    assert first == second and first[1] > 0


def test_choosing_passes_over_what_the_caller_cannot_use():
    def only_tensors(config):
        if config.tp_size < 2:
            raise ValueError("Not this one.")

    options = {"ranks": 2, "device": CPU, "seq_len": 8, "per_device_batch": 1, "accumulation": 1, "check": only_tensors}
    assert choose_layout(models.tiny_model(), ranks_per_node=2, **options).tp_size == 2
    with pytest.raises(ValueError, match=r"No layout is valid.*Not this one.*within a node"):
        choose_layout(models.tiny_model(), ranks_per_node=1, **options)


def test_it_deals_out_experts_that_are_too_large_to_all_gather():
    model = empty_model(models.tiny_config("mixtral", num_local_experts=32, intermediate_size=4096), torch.float32)
    options = {"ranks": 2, "ranks_per_node": 1, "device": CPU, "seq_len": 8, "per_device_batch": 1, "accumulation": 1}
    assert choose_layout(model, **options).ep_size == 2


def test_choosing_says_what_is_short():
    options = {"ranks": 1, "ranks_per_node": 1, "device": CPU, "seq_len": 10**6, "accumulation": 1}
    with pytest.raises(ValueError, match=r"short by .* GiB.*activations .*a smaller per-device batch"):
        choose_layout(models.tiny_model(), per_device_batch=10**5, **options)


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


@pytest.mark.sweep
def test_it_passes_over_layouts_that_the_trainer_would_refuse(pool, tmp_path):
    for plugin in pool.run(
        2, _chosen, tmp_path, memory=21 * 2**20, debug="underflow_overflow", per_device_train_batch_size=1
    ):
        assert plugin.tp_size == 2


def test_it_measures_a_stream_and_names_the_length_if_nothing_fits(pool, tmp_path):
    stream = datasets.Dataset.from_list(models.samples(LENGTHS)).to_iterable_dataset()
    assert "for rows of 23 tokens" in pool.refusal(2, _chosen, tmp_path, data=stream, memory=1, max_steps=1)


def _experts_with_lora(model):
    return models.with_lora(model, target_modules=["q_proj"], target_parameters=["gate_up_proj", "gate.weight"])


@pytest.mark.sweep
@pytest.mark.parametrize("layout", ["pp=2", "cp=2", "tp=2", "dp_shard=2"])
def test_lora_on_stacked_experts(pool, layout):
    assert_parity(pool, Case("mixtral", prepare=_experts_with_lora), layout)
