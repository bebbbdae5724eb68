"""DPO and KTO, with their reference models, log and save what one process does."""

import pytest
import torch
from trl.experimental import orpo

import hf_parallel
from hf_parallel.distributed.shard_spec import local
from hf_parallel.weights import lazy_tensor
from tests.support import models
from tests.support.parity import assert_close, installed, plugin_for
from tests.support.quantized import SIZES
from tests.support.trl_runs import AXES, Run, assert_same, in_four_bits, texts

# The last round is short. DPO's loss is that of the global batch, so there it is a step of its own.
ROWS = {"DPO": 11, "KTO": 13}
KINDS = {
    "a reference model": {},
    "adapters": {"lora": {}},
    "QLoRA": {"lora": {}, "config": SIZES, "options": in_four_bits},
    # With the policy as its reference, the first margins would be rounding errors of either sign, in one process too.
    "precomputed": {
        "args": {"precompute_ref_log_probs": True},
        "options": lambda _: {"ref_model": models.tiny_model(initializer_range=0.1)},
    },
    "precomputed with adapters": {"args": {"precompute_ref_log_probs": True}, "lora": {}},
    "a reference that follows": {"args": {"sync_ref_model": True, "ref_model_sync_steps": 1}},
}
RUNS = {(name, kind): Run(name, rows=rows, **KINDS[kind]) for name, rows in ROWS.items() for kind in KINDS}


@pytest.mark.parametrize("layout", AXES)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ROWS)
@pytest.mark.sampled("name", every_axis=False)
def test_with(pool, tmp_path, name, kind, layout):
    assert_same(pool, tmp_path, RUNS[name, kind], layout)


COPIED = {
    name: Run("DPO", rows=11, config={"tie_word_embeddings": True}, lora={"modules_to_save": name.split()})
    for name in ("embed_tokens", "lm_head", "embed_tokens lm_head", "norm")
}


@pytest.mark.parametrize("layout", ["pp=2,pp_schedule=1f1b", "pp=3"])
@pytest.mark.parametrize("name", COPIED)
@pytest.mark.sampled
def test_a_reference_may_need_weights_that_the_policy_has_replaced(pool, tmp_path, name, layout):
    assert_same(pool, tmp_path, COPIED[name], layout)


WITH_EXPERTS = {
    name: Run(name, rows=rows, family="mixtral", config={"router_aux_loss_coef": 0.3}) for name, rows in ROWS.items()
}


@pytest.mark.parametrize("layout", ["ep=2", "pp=2"])
@pytest.mark.parametrize("name", ROWS)
@pytest.mark.sweep
def test_with_experts(pool, tmp_path, name, layout):
    assert_same(pool, tmp_path, WITH_EXPERTS[name], layout)


@pytest.mark.parametrize("layout", ["pp=2,num_microbatches=3", "pp=2,dp_shard=2,num_microbatches=2", "cp=2,tp=2"])
@pytest.mark.sweep
def test_kto_in_microbatches(pool, tmp_path, layout):
    assert_same(pool, tmp_path, RUNS["KTO", "a reference model"], layout)


def _with_a_squared_loss(trainer_class):
    class Squared(trainer_class):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) ** 2

    return Squared


LOSSES = {
    "sorted pairs": Run("DPO", {"loss_type": ["aot", "sft"]}, rows=11),
    "weighted pairs": Run("DPO", {"use_weighting": True}, rows=11, family="phi"),
    "DPO's, squared": Run("DPO", subclass=_with_a_squared_loss, rows=11),
    "KTO's, squared": Run("KTO", subclass=_with_a_squared_loss),
}


@pytest.mark.parametrize("layout", ["tp=2", "pp=2", "dp_shard=2"])
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.sweep
def test_another_loss(pool, tmp_path, name, layout):
    assert_same(pool, tmp_path, LOSSES[name], layout)


@pytest.mark.parametrize("layout", AXES)
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.sweep
def test_activations_are_offloaded(pool, tmp_path, layout, checkpointing):
    changes = {"activation_offloading": True, "activation_checkpointing": checkpointing}
    assert_same(pool, tmp_path, RUNS["DPO", "a reference model"], layout, **changes)


def _shares_held(folder, layout):
    read_whole, realise = [], lazy_tensor.realise
    lazy_tensor.realise = lambda x: read_whole.append(x.ndim * isinstance(x, lazy_tensor.LazyTensor)) or realise(x)
    try:
        with installed():
            trainer = RUNS["DPO", "a reference model"].build(folder, layout)
    finally:
        lazy_tensor.realise = realise
    assert 2 not in read_whole
    whole = models.tiny_model().num_parameters()
    return [sum(local(p).numel() for p in model.parameters()) / whole for model in (trainer.model, trainer.ref_model)]


@pytest.mark.parametrize("layout", ["tp=2", "pp=2", "dp_shard=2"])
@pytest.mark.sampled(every_axis=False)
def test_a_rank_reads_and_holds_its_share_of_both_models(pool, tmp_path, layout):
    assert max(map(max, pool.run(2, _shares_held, tmp_path, layout))) < 0.6


def _norms_of_two_trainers(folder, layout):
    def with_own_precomputing(trainer_class):
        return type("Own", (trainer_class,), {"_precompute_ref_logps": lambda *args: args[1]})

    ref_model = models.tiny_model(initializer_range=0.1)
    run = Run("DPO", {"max_steps": 1}, subclass=with_own_precomputing, options=lambda _: {"ref_model": ref_model})
    return [run.results(folder, layout, beta=beta)[0][0]["grad_norm"] for beta in (0.1, 0.5)]


@pytest.mark.parametrize("layout", ["tp=2", "pp=2", "dp_shard=2"])
@pytest.mark.sweep
def test_a_reference_model_serves_a_second_trainer(pool, tmp_path, layout):
    ours = pool.run(2, _norms_of_two_trainers, tmp_path, layout)[0]
    assert_close(ours, pool.run(1, _norms_of_two_trainers, tmp_path, None)[0], "gradient norms")


def _orpo_losses(folder, layout):
    ranks = torch.distributed.get_world_size()
    with installed():
        options = {"optim": "sgd", "learning_rate": 0.1, "logging_steps": 1, "use_cpu": True, "bf16": False}
        trainer = orpo.ORPOTrainer(
            model=models.tiny_model(),
            args=orpo.ORPOConfig(folder, 2, report_to=[], num_train_epochs=1, save_strategy="no", **options),
            train_dataset=texts("prompt", "chosen", "rejected", rows=4 * ranks),
            processing_class=models.tiny_tokenizer(),
            parallel_plugin=plugin_for(layout) if layout else None,
        )
        trainer.train()
    assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.sweep
def test_an_unknown_trainer_runs_as_under_ddp_and_names_what_works_elsewhere(pool, tmp_path):
    assert pool.run(2, _orpo_losses, str(tmp_path), "dp_replicate=2") == pool.run(2, _orpo_losses, str(tmp_path), None)
    message = pool.refusal(2, _orpo_losses, str(tmp_path), "tp=2")
    assert "ORPOTrainer" in message and "dp_replicate=2" in message and "GRPOTrainer" in message


def _mixed_in(trainer_class):
    return type("Mixed", (trainer_class, hf_parallel.Trainer), {})


@pytest.mark.sweep
def test_our_trainer_may_be_mixed_in_without_install(pool, tmp_path):
    def first_loss(run, layout):
        trainer = run.build(tmp_path, layout, max_steps=2)
        return trainer.train().training_loss

    ours = pool.run(2, first_loss, Run("DPO", lora={}, rows=11, subclass=_mixed_in), "dp_shard=2")[0]
    assert_close(ours, pool.run(1, first_loss, Run("DPO", lora={}, rows=11), None)[0], "loss")
