"""Experts that are dealt out to ranks give one process's result, alone and beside every other axis."""

from dataclasses import replace
from functools import partial
from types import MethodType
from unittest import mock

import pytest
import torch
import transformers
from transformers.integrations import moe

from hf_parallel.distributed import buckets
from tests.engine.test_grad_hooks import _after_building
from tests.support import models
from tests.support.losses import IN_ORDER, token_losses, with_loss
from tests.support.parity import Case, assert_parity, plugin_for, ranks_for, reference, refusal

FAMILIES = {
    "mixtral": Case("mixtral"),
    "qwen2_moe": Case("qwen2_moe"),
    "qwen3_moe": Case("qwen3_moe"),
    "gpt_oss": Case("gpt_oss", config={"num_local_experts": 4, "intermediate_size": 8}),
    "deepseek_v3": Case("deepseek_v3"),
    "llama4_text": Case("llama4_text"),
}
BESIDE = [
    *("cp=2,ep=2", "dp_shard=2,ep=2", "tp=2,ep=2", "tp=2,sequence_parallel=true,ep=2", "pp=2,ep=2"),
    *("dp_shard=4,ep=2", "dp_replicate=4,ep=2"),
]
MIXTRAL, DEEPSEEK = FAMILIES["mixtral"], FAMILIES["deepseek_v3"]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sampled(every_axis=False)
def test_each_family(pool, family):
    ranks = assert_parity(pool, FAMILIES[family], "ep=2")
    for name, shape in reference(FAMILIES[family])["shapes"].items():
        is_dealt_out = ".experts." in name
        assert ranks[0]["shapes"][name] == ((shape[0] // 2, *shape[1:]) if is_dealt_out else shape)


@pytest.mark.parametrize("layout", BESIDE)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sampled(every_axis=False)
def test_beside_another_axis(pool, family, layout):
    assert_parity(pool, FAMILIES[family], layout)


@pytest.mark.parametrize(
    "layout",
    [
        *("dp_shard=2,dp_replicate=2,ep=4", "dp_shard=2,dp_replicate=2,ep=2", "cp=2,dp_shard=2,ep=2"),
        *("cp=2,cp_shard_weights=true,ep=2", "cp=2,cp_method=ulysses,ep=4", "pp=2,pp_schedule=zbv,dp_shard=2,ep=2"),
        *("pp=2,pp_schedule=interleaved,cp=2,ep=2", "tp=2,dp_shard=2,ep=2", "pp=2,dp_shard=4,ep=2"),
    ],
)
@pytest.mark.sweep
def test_beside_several(pool, layout):
    assert_parity(pool, replace(DEEPSEEK, accumulation=2, args={"activation_checkpointing": True}), layout)


@pytest.mark.parametrize(("experts", "layout"), [(3, "ep=2"), (5, "dp_shard=4,ep=2"), (4, "cp=3,ep=3")])
@pytest.mark.sampled(every_axis=False)
def test_experts_that_the_ranks_do_not_divide(pool, experts, layout):
    assert_parity(pool, Case("mixtral", config={"num_local_experts": experts}), layout)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["qwen2_moe", "deepseek_v3", "llama4_text"])
@pytest.mark.sampled("reentrant")
def test_activation_checkpointing(pool, family, reentrant):
    args = {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": reentrant}}
    assert_parity(pool, Case(family, args=args), "ep=2")


def _with_lora(model):
    return models.with_lora(
        model, target_modules=["q_proj", "o_proj"], target_parameters=["experts.gate_up_proj", "experts.down_proj"]
    )


@pytest.mark.parametrize("layout", ["ep=2", "ep=4", "dp_shard=2,ep=2", "dp_shard=4,ep=2", "tp=2,ep=2", "pp=2,ep=2"])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "llama4_text"])
@pytest.mark.sampled(every_axis=False)
def test_lora_on_attention_and_on_experts(pool, family, layout):
    assert_parity(pool, replace(FAMILIES[family], prepare=_with_lora), layout)


def _favouring_the_first_two(model):
    for block in model.model.layers:
        block.mlp.router.bias.data[:2] += 100
    return model


@pytest.mark.parametrize("layout", ["ep=2", "dp_shard=4,ep=2"])
@pytest.mark.sweep
def test_a_rank_and_experts_that_get_no_token(pool, layout):
    assert_parity(pool, replace(FAMILIES["gpt_oss"], prepare=_favouring_the_first_two), layout)


def test_data_ranks_with_unequal_numbers_of_micro_batches(pool):
    rows = models.samples([120, 5, 6, 7, 30, 31, 32, 4, 9])
    assert_parity(pool, Case("mixtral", train_data=rows, args=IN_ORDER), "ep=2")


def _with_a_kernel(model):
    moe.ExpertsInterface.register("a_kernel", moe.batched_mm_experts_forward)
    model.config._experts_implementation_internal = "a_kernel"
    return _favouring_the_first_two(model)


def _with_other_shared_experts(trainer):
    for shared in (block.mlp.shared_experts for block in trainer.model.model.layers[1:]):
        shared.forward = MethodType(lambda self, hidden: 0.5 * type(self).forward(self, hidden), shared)


PATCHED = {
    "a kernel for the experts": replace(FAMILIES["gpt_oss"], prepare=_with_a_kernel),
    "other shared experts": replace(DEEPSEEK, subclass=_after_building(_with_other_shared_experts)),
}


@pytest.mark.parametrize("name", PATCHED)
@pytest.mark.sweep
def test_what_a_script_has_put_in_is_what_runs(pool, name):
    assert_parity(pool, PATCHED[name], "ep=2")


def _without_the_first_expert(model):
    experts = model.model.layers[0].mlp.experts
    experts.forward = partial(lambda stock, x, ids, weights: stock(x, ids, weights * (ids != 0)), experts.forward)
    return model


def test_experts_with_a_forward_of_the_scripts_own_are_refused(pool):
    assert "Use a forward hook" in refusal(pool, replace(MIXTRAL, prepare=_without_the_first_expert), "ep=2")


def _with_a_rare_head(model):
    model.rare = torch.nn.Linear(models.VOCABULARY, 1)
    return model.bfloat16()


def _using_it_on_one_rank(trainer, model, inputs):
    losses, _, outputs = token_losses(model, inputs)
    if (rare := inputs["is_rare"] > 0).any():
        losses = losses.sum() + 0.01 * model.rare(outputs.logits[rare, 0].bfloat16()).sum()
    return losses.sum() / 100, outputs


def _steps_with_many_buckets(folder, layout):
    rows = [row | {"is_rare": int(number < 18)} for number, row in enumerate(models.samples([9] * 32))]
    case = Case("mixtral", prepare=_with_a_rare_head, subclass=with_loss(_using_it_on_one_rank), train_data=rows)
    with mock.patch.object(buckets, "_SENT_ALONE", 1):
        return case.trainer(folder, plugin_for(layout), bf16=True, **IN_ORDER).train().global_step


@pytest.mark.parametrize("layout", ["ep=2", "ep=4"])
@pytest.mark.sweep
def test_a_rank_that_holds_back_its_buckets_does_not_hang_the_all_to_all(pool, tmp_path, layout):
    assert set(pool.run(ranks_for(layout), _steps_with_many_buckets, tmp_path, layout)) == {4}


def _ignoring_the_model_on_one_rank(trainer, model, inputs):
    losses, labelled, outputs = token_losses(model, inputs)
    return losses.sum() / trainer.count if labelled.any() else model.model.norm.weight.sum() * 0, outputs


def _across_rows(trainer, model, inputs):
    losses, _, outputs = token_losses(model, inputs)
    return losses.sum(1).logsumexp(0), outputs


@pytest.mark.parametrize("layout", ["ep=2", "dp_shard=4,ep=2", "cp=2,ep=2"])
@pytest.mark.parametrize("loss", [_ignoring_the_model_on_one_rank, _across_rows])
@pytest.mark.sweep
def test_a_loss_of_ones_own(pool, loss, layout):
    rows = models.samples([9, 12, 7, 11, 8, 13, 6, 10])
    rows[:4] = [row | {"labels": [-100] * len(row["labels"])} for row in rows[:4]]
    assert_parity(pool, Case("mixtral", subclass=with_loss(loss), train_data=rows, args=IN_ORDER), layout)


@pytest.mark.parametrize("layout", ["ep=2", "dp_shard=2,ep=2", "dp_shard=4,ep=2"])
@pytest.mark.sampled(every_axis=False)
def test_fused_adamw_and_a_norm_that_counts_each_expert_once(pool, layout):
    args = {"optim": "adamw_torch_fused", "learning_rate": 1e-3, "adam_epsilon": 1e-4, "max_grad_norm": 0.01}
    assert_parity(pool, Case("mixtral", args=args), layout)


def _generated(layout, folder):
    trainer, tokens = DEEPSEEK.trainer(folder, layout and plugin_for(layout)), []
    for rank in [trainer.accelerator.process_index] if layout else range(2):
        counts = dict.fromkeys(("min_new_tokens", "max_new_tokens"), 2 + 3 * rank)
        tokens += trainer.model.generate(torch.tensor([[5 + rank, 6, 7]]), do_sample=False, **counts).tolist()
    return tokens


@pytest.mark.parametrize("layout", ["ep=2", "dp_shard=2,ep=2", "pp=2,ep=2", "tp=2,ep=2"])
@pytest.mark.sweep
def test_ranks_generate_from_their_own_prompts_to_their_own_lengths(pool, tmp_path, layout):
    generated = {tuple(tokens) for (tokens,) in pool.run(ranks_for(layout), _generated, layout, tmp_path)}
    assert generated == set(map(tuple, _generated(None, tmp_path)))


def _surgery(model):
    class Surgery(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
            gradient = model.model.layers[1].mlp.experts.down_proj.grad
            gradient[1:3] /= gradient.norm()

    return {"callbacks": [Surgery()]}


@pytest.mark.parametrize("layout", ["ep=2", "dp_shard=4,ep=2"])
@pytest.mark.sweep
def test_a_callback_sees_all_experts(pool, layout):
    assert_parity(pool, Case("mixtral", config={"num_local_experts": 5}, trainer_options=_surgery), layout)


@pytest.mark.sweep
def test_the_tiny_model_of_the_first_check_has_an_expert_for_each_rank(pool):
    assert_parity(
        pool, replace(DEEPSEEK, eval_batch=8, config={"n_routed_experts": 16, "num_hidden_layers": 2}), "ep=8"
    )


def test_a_model_without_experts_is_refused(pool):
    assert "no experts on Transformers' experts interface, so only ep_size=1" in refusal(pool, Case(), "ep=2")


def test_so_are_more_ranks_than_experts(pool):
    message = refusal(pool, Case("mixtral", config={"num_local_experts": 3}), "ep=4")
    assert message == "ep_size=4 is more than the 3 experts of MixtralForCausalLM. These sizes work: 1, 2."


def test_and_a_size_that_does_not_divide_the_ranks():
    with pytest.raises(
        ValueError, match=r"^ep_size=4 must divide .* is 6 on 12 ranks\. These sizes work: 1, 2, 3, 6\.$"
    ):
        plugin_for("tp=2,ep=4").sizes(12)
