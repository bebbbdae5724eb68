"""Models that run GPU kernels, which no dry run can call, and models whose `forward` someone has replaced."""

import os
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, wraps
from types import MethodType
from unittest import mock

import pytest
import torch
import transformers

import hf_parallel
from hf_parallel.engine import step
from tests.support import gpu_kernels, models
from tests.support.gpu_kernels import (
    HUB_FLASH,
    flash_attention,
    flex_attention,
    fused_forward,
    hub_kernels,
    liger_in_the_file,
    liger_installed,
    trainer_within,
    with_attention,
    with_hub_kernels,
)
from tests.support.parity import Case, assert_close, assert_parity, plugin_for, ranks_for, reference
from tests.support.pool import TIME_TO_COMPILE

sweep = partial(pytest.param, marks=pytest.mark.sweep)
AXES = ["tp=2", "tp=2,sequence_parallel=true", "cp=2", "pp=2", "dp_shard=2", "dp_replicate=2"]


class _BuiltWithLiger(Case):
    def model(self):
        with liger_in_the_file():
            return super().model()


KERNELS = {
    "flash": Case(prepare=with_attention("flash_attention_2"), subclass=trainer_within(flash_attention)),
    "flash without sdpa": Case("gemma2", prepare=with_attention(HUB_FLASH), subclass=trainer_within(flash_attention)),
    "flex": Case(prepare=with_attention("flex_attention"), subclass=trainer_within(flex_attention)),
    "hub": Case(prepare=with_hub_kernels, subclass=trainer_within(hub_kernels)),
    "use_liger_kernel": Case(args={"use_liger_kernel": True}, subclass=trainer_within(liger_installed)),
    "liger's classes": _BuiltWithLiger(subclass=trainer_within(liger_in_the_file)),
}


@pytest.mark.sampled(every_axis=False)
@pytest.mark.parametrize("layout", AXES)
@pytest.mark.parametrize("name", list(KERNELS)[3:])
def test_layers_that_are_kernels_equal_one_process(pool, name, layout):
    assert_parity(pool, KERNELS[name], layout)


@pytest.mark.parametrize("name", [sweep("flash"), "flash without sdpa", sweep("flex")])
def test_attention_kernels_equal_one_process_in_a_pipeline(pool, name):
    assert_parity(pool, KERNELS[name], "pp=2")


@pytest.mark.parametrize("layout", ["tp=2,sequence_parallel=true", sweep("cp=2"), sweep("pp=2")])
def test_so_do_hub_kernels_under_adapters(pool, layout):
    case = Case(prepare=lambda model: models.with_lora(with_hub_kernels(model)), subclass=trainer_within(hub_kernels))
    assert_parity(pool, case, layout)


def _gpt_neo_with_flash(model):
    for block in model.transformer.h:
        block.attn.attention.__class__ = transformers.models.gpt_neo.modeling_gpt_neo.GPTNeoFlashAttention2
        block.attn.attention._flash_attn_uses_top_left_mask = False
    return with_attention("flash_attention_2")(model)


@pytest.mark.sweep
def test_so_does_a_model_with_a_class_of_its_own_for_flash(pool):
    options = {"prepare": _gpt_neo_with_flash, "subclass": trainer_within(flash_attention)}
    assert_parity(pool, Case("gpt_neo", config={"attention_types": [[["global"], 4]]}, **options), "pp=2")


@pytest.mark.sweep
@pytest.mark.parametrize("layout", ["tp=2,sequence_parallel=true", "cp=2", "dp_shard=2"])
@pytest.mark.parametrize("name", ["flash", "hub", "use_liger_kernel"])
def test_in_bf16_and_compiled_they_equal_fp32_to_its_rounding(pool, tmp_path, name, layout):
    fp32 = KERNELS[name]
    case = replace(fp32, args={**fp32.args, "bf16": True, "torch_compile_backend": "aot_eager", "max_steps": 1})
    for rank in pool.run(2, _first_step, case, layout, tmp_path, time_limit=TIME_TO_COMPILE):
        for figure in ("loss", "grad_norm"):
            assert_close(rank[figure], reference(fp32)[figure][0], figure, tolerance=2**-5)


def _first_step(case, layout, folder):
    with mock.patch.dict(os.environ):  # The arguments leave their choices there.
        trainer = case.trainer(folder, plugin_for(layout))
        trainer.train()
    return trainer.state.log_history[0]


def _with_auto(case, folder):
    """The losses, the kernels that ran, and whether a step was rebalanced."""
    rebalanced, rebalance = [], step.rebalance
    gpu_kernels.device.launches.clear()
    with (
        mock.patch.dict(os.environ, HF_PARALLEL_CONFIG="auto"),
        mock.patch.object(step, "rebalance", lambda *args: rebalanced.append(rebalance(*args)) or rebalanced[-1]),
    ):
        case = replace(case, subclass=lambda _, within=case.subclass: within(hf_parallel.Trainer))
        trainer = case.trainer(folder, per_device_train_batch_size=4, max_steps=1)
        loss = trainer.train().training_loss
    return loss, +gpu_kernels.device.launches, any(rebalanced)


@pytest.mark.sampled
@pytest.mark.parametrize("name", KERNELS)
def test_auto_takes_them_and_their_batches_are_rebalanced(pool, tmp_path, name):
    for loss, launches, was_rebalanced in pool.run(2, _with_auto, KERNELS[name], tmp_path):
        assert_close(loss, reference(KERNELS[name])["loss"][0], "loss")
        assert launches
        assert was_rebalanced


def _summed_loss(self, model, inputs, return_outputs=False, **_):
    outputs = model(**inputs, num_items_in_batch=1)
    return (outputs.loss, outputs) if return_outputs else outputs.loss


def test_a_step_that_is_repeated_runs_the_kernels_for_training(pool):
    """The first step guesses wrongly how this loss reduces. The norm for inference has no backward pass."""

    def subclass(base):
        return type("Summing", (trainer_within(hub_kernels)(base),), {"compute_loss": _summed_loss})

    case = Case(prepare=with_hub_kernels, subclass=subclass, args={"learning_rate": 1e-3})
    assert_parity(pool, case, "dp_replicate=2")


def _launches_with_liger(layout, folder):
    gpu_kernels.device.launches.clear()
    KERNELS["use_liger_kernel"].trainer(folder, plugin_for(layout), max_steps=1).train()
    return Counter(gpu_kernels.device.launches)


@pytest.mark.parametrize(("layout", "is_fused"), [sweep("dp_replicate=2", True), ("tp=2", False)])
def test_ligers_loss_runs_only_where_head_and_sequence_are_whole(pool, tmp_path, layout, is_fused):
    for launches in pool.run(2, _launches_with_liger, layout, tmp_path):
        assert launches["liger mlp"]
        assert bool(launches["fused loss"]) == is_fused


def _doubled(self, *args, **kwargs):
    """Unlike the stock loss, so that a patch which is passed over shows."""
    outputs = fused_forward(self, *args, **kwargs)
    return {"loss": 2 * outputs["loss"]} if "loss" in outputs else outputs


def _bind(model):
    model.forward = MethodType(_doubled, model)
    return model


def _wrap(model):
    """As TRL does, it keeps the earlier `forward` for some calls."""
    earlier = model.forward
    model.forward = lambda labels=None, **kw: earlier(**kw) if labels is None else _doubled(model, labels=labels, **kw)
    return model


_STOCK_FORWARD = transformers.LlamaForCausalLM.forward


@contextmanager
def _class_patched():
    with pytest.MonkeyPatch.context() as patch:
        patched = wraps(_STOCK_FORWARD)(lambda *args, **kwargs: _doubled(*args, **kwargs))
        patch.setattr(transformers.LlamaForCausalLM, "forward", patched)
        yield


def _patched_once_built(base):
    return type("Late", (trainer_within(_class_patched)(base),), {"__init__": base.__init__})


LABELS = {"label_names": ["labels"]}
FUSED = {
    "in the class": Case(subclass=trainer_within(_class_patched), config={"tie_word_embeddings": True}, args=LABELS),
    "in the class, after the Trainer": Case(subclass=_patched_once_built),
    "on the instance": Case(prepare=_bind, subclass=trainer_within(), args=LABELS),
    "on the instance, after the Trainer": Case(subclass=trainer_within(when_built=_bind)),
    "around the instance, after the Trainer": Case(subclass=trainer_within(when_built=_wrap)),
}


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.sampled(every_axis=False)
def test_a_fused_loss_gets_the_whole_vocabulary(pool, name):
    assert_parity(pool, FUSED[name], "tp=2")


@pytest.mark.sampled(every_axis=False)
@pytest.mark.parametrize("layout", AXES[1:-1])
@pytest.mark.parametrize("name", list(FUSED)[:4])
def test_a_fused_loss_equals_one_process_on_the_other_axes(pool, name, layout):
    assert_parity(pool, FUSED[name], layout)


@pytest.mark.sweep
@pytest.mark.parametrize("layout", ["tp=2,pp=2", "tp=2,dp_shard=2", "tp=2,cp=2"])
def test_and_on_two_axes(pool, layout):
    assert_parity(pool, FUSED["in the class"], layout)


class _PatchingLater(transformers.TrainerCallback):
    def on_step_end(self, *args, model, **kwargs):
        _bind(model)


@pytest.mark.parametrize("layout", ["cp=2", sweep("tp=2")])
def test_so_it_does_if_it_comes_in_the_middle_of_training(pool, layout):
    assert_parity(pool, Case(trainer_options=lambda model: {"callbacks": [_PatchingLater]}), layout)


def _needing_labels(model):
    model.forward = MethodType(lambda self, labels, **kwargs: _doubled(self, labels=labels, **kwargs), model)
    return model


@pytest.mark.sweep
def test_the_last_stage_has_a_tied_head_that_only_a_kernel_reads(pool):
    case = Case(config={"tie_word_embeddings": True}, prepare=_needing_labels, subclass=trainer_within(), args=LABELS)
    assert_parity(pool, case, "pp=2")


def _loss_outside_a_step(layout, folder):
    model = FUSED["on the instance, after the Trainer"].trainer(folder, layout and plugin_for(layout)).model.eval()
    with torch.no_grad():
        return model(**models.collate(models.samples([9, 5])))["loss"]


@pytest.mark.parametrize("layout", ["tp=2", sweep("tp=2,pp=2")])
def test_and_outside_a_step(pool, tmp_path, layout):
    for loss in pool.run(ranks_for(layout), _loss_outside_a_step, layout, tmp_path):
        assert_close(loss, _loss_outside_a_step(None, tmp_path), "loss")
