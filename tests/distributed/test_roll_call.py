"""A collective call that one rank makes alone is refused within seconds, and a rank that is slow is waited for."""

import time

import pytest
import torch
import torch.distributed as dist

import hf_parallel
from tests.integrations.trainer.test_callbacks import Mine
from tests.support.parity import Case, plugin_for, ranks_for, saved_weights

PROMPT = torch.tensor([[5, 6, 7]])


def _summon(trainer):
    with hf_parallel.summon_full_params(trainer.model) as full:
        full["lm_head.weight"]


def _safe_save(trainer):
    state_dict = trainer.model.state_dict()
    if trainer.args.should_save:
        trainer._save(trainer.args.output_dir, state_dict={key: value.cpu() for key, value in state_dict.items()})


CALLS = {
    "save_model": _safe_save,
    "save_pretrained": lambda trainer: trainer.model.save_pretrained(trainer.args.output_dir),
    "generate": lambda trainer: trainer.model.generate(PROMPT, max_new_tokens=1),
    "the model": lambda trainer: trainer.model.eval()(PROMPT),
    "evaluate or predict": lambda trainer: trainer.evaluate(),
    "summon_full_params for lm_head.weight": _summon,
}


def _alone(layout, what, folder):
    trainer = Case().trainer(folder, plugin_for(layout))
    for go_on in (dist.barrier, trainer.train):
        if trainer.is_world_process_zero():
            with pytest.raises(ValueError, match=f"{what} must be called on every rank, but rank . has gone on"):
                CALLS[what](trainer)
        go_on()
    trainer.save_model()


@pytest.mark.parametrize("layout", ["tp=2", "pp=2", "dp_shard=2", pytest.param("pp=4", marks=pytest.mark.sweep)])
@pytest.mark.parametrize("what", CALLS)
@pytest.mark.sampled(every_axis=False)
def test_the_others_have_gone_on(pool, tmp_path, layout, what):
    pool.run(ranks_for(layout), _alone, layout, what, tmp_path, time_limit=60)
    assert saved_weights(tmp_path)


def _saving_as_the_others_exit(folder):
    plugin = plugin_for("dp_shard=2")
    try:
        _safe_save(Case().trainer(folder, plugin))
    except ValueError as error:
        (folder / "error").write_text(str(error))


def test_the_others_have_exited(pool, tmp_path):
    assert pool.exit_codes(2, _saving_as_the_others_exit, tmp_path) == [0, 0]
    assert "must be called on every rank, but rank 1 has exited" in (tmp_path / "error").read_text()


def test_a_callback_that_reads_a_weight_on_one_rank_is_named(pool, tmp_path):
    def look(model):
        if dist.get_rank() == 0:
            with pytest.raises(ValueError, match=r"Mine\.on_pre_optimizer_step reads lm_head\.weight must be called"):
                model.lm_head.weight.norm()

    def run():
        trainer = Case().trainer(tmp_path, plugin_for("tp=2"), max_steps=1)
        trainer.add_callback(Mine(look))
        trainer.train()

    pool.run(2, run)


def _with_a_slow_rank(layout, folder):
    trainer = Case().trainer(folder, plugin_for(layout))
    trainer.train()
    trainer.save_model()  # Ranks have now sent and received unequal numbers of tensors.
    if trainer.accelerator.process_index == 0:  # One replica may generate alone.
        time.sleep(3.5 * (dist.get_rank() == 1))
        CALLS["generate"](trainer)
    dist.barrier()


@pytest.mark.parametrize("layout", ["tp=2,dp_replicate=2", pytest.param("pp=4", marks=pytest.mark.sweep)])
@pytest.mark.sweep
def test_a_slow_rank_is_waited_for(pool, tmp_path, layout):
    pool.run(4, _with_a_slow_rank, layout, tmp_path)
