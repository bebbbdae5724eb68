"""`torch_compile`: a block is one graph, which all blocks share, and the result is one process's."""

import dataclasses
import tempfile
from types import MethodType

import pytest
import torch
from torch._dynamo.utils import counters

from tests.support import models
from tests.support.parity import Case, assert_parity, plugin_for, ranks_for
from tests.support.pool import TIME_TO_COMPILE

SEQUENCE, ULYSSES = "tp=2,sequence_parallel=true", "cp=2,cp_method=ulysses"
AXES = ["dp_replicate=2", "dp_shard=2", "tp=2", SEQUENCE, "cp=2", ULYSSES, "pp=2"]
EVEN = Case(config={"num_hidden_layers": 2}, train_data=models.samples([13] * 16), eval_data=models.samples([13] * 4))
CHECKPOINTED = {"activation_checkpointing": True}


def _patched(model):
    """As Liger does, it gives each layer a `forward` of its own."""
    for block in model.model.layers:
        for layer in (block.mlp, block.input_layernorm):
            layer.forward = MethodType(type(layer).forward, layer)
    return model


CASES = {
    "even": EVEN,
    "lengths vary": Case(config={"num_hidden_layers": 2}),
    "checkpointed": dataclasses.replace(EVEN, args=CHECKPOINTED),
    "patched": dataclasses.replace(EVEN, prepare=_patched),
    "lora": dataclasses.replace(EVEN, prepare=models.with_lora),
    **{family: dataclasses.replace(EVEN, family=family, config={}) for family in ("gpt2", "opt", "gpt_oss", "mixtral")},
}


def _compiling(case, backend="aot_eager"):
    def subclass(kind):
        def build(args, **options):
            if "parallel_plugin" in options:
                torch.compiler.reset()
                counters.clear()
                args = dataclasses.replace(args, torch_compile_backend=backend)
            return kind(args=args, **options)

        return build

    return dataclasses.replace(case, subclass=subclass)


def _in_sweep(name, layouts, backend="aot_eager"):
    return [pytest.param(name, layout, backend, marks=pytest.mark.sweep) for layout in layouts]


def _compiled():
    return counters["stats"]["unique_graphs"], list(counters["graph_break"])


@pytest.mark.parametrize(
    ("name", "layout", "backend"),
    [
        ("checkpointed", SEQUENCE, "aot_eager"),
        *_in_sweep("even", [*AXES, "cp=2,cp_shard_weights=true"]),
        *_in_sweep("even", [SEQUENCE, "cp=2"], "inductor"),
        *_in_sweep("checkpointed", ["dp_shard=2", "cp=2"]),
        *_in_sweep("lengths vary", [SEQUENCE, "cp=2", ULYSSES]),
        *_in_sweep("patched", ["dp_replicate=2", "tp=2", SEQUENCE]),
        *_in_sweep("lora", [SEQUENCE]),
        *_in_sweep("gpt2", ["tp=2"]),
        *_in_sweep("opt", [SEQUENCE]),
        *_in_sweep("gpt_oss", ["cp=2"]),
        *_in_sweep("mixtral", [SEQUENCE]),
    ],
)
def test_compiled_blocks_equal_one_process_without_compiling(pool, name, layout, backend):
    assert_parity(pool, _compiling(CASES[name], backend), layout, TIME_TO_COMPILE)
    for graphs, breaks in pool.run(ranks_for(layout), _compiled):
        assert graphs and not breaks
        if name in ("even", "checkpointed", "patched"):
            assert graphs == 2  # for training and for evaluation


@pytest.mark.parametrize(
    ("family", "layout", "args"),
    [("mixtral", "dp_shard=2,ep=2", {}), ("qwen2_moe", SEQUENCE + ",ep=2", CHECKPOINTED), ("deepseek_v3", "ep=2", {})],
)
@pytest.mark.sweep
def test_experts_that_are_dealt_out_run_between_graphs_that_blocks_share(pool, family, layout, args):
    counts = []
    for blocks in (3, 5):
        case = dataclasses.replace(EVEN, family=family, config={"num_hidden_layers": blocks}, args=args)
        assert_parity(pool, _compiling(case), layout, TIME_TO_COMPILE)
        counts.append(pool.run(ranks_for(layout), _compiled)[0][0])
    assert counts[0] == counts[1] > 0


def _with_dropout(layout, *, later):
    case = _compiling(
        dataclasses.replace(EVEN, config={**EVEN.config, "attention_dropout": 0.0 if later else 0.5}), "eager"
    )
    with tempfile.TemporaryDirectory() as folder:
        trainer = case.trainer(folder, plugin_for(layout), max_steps=1)
        trainer.train()
        if later:
            trainer.model.model.layers[0].self_attn.attention_dropout = 0.5
            trainer.train()
    return trainer.state.log_history[0]["loss"]


def _without_compiling(layout):
    with tempfile.TemporaryDirectory() as folder:
        case = dataclasses.replace(EVEN, config={**EVEN.config, "attention_dropout": 0.5})
        trainer = case.trainer(folder, plugin_for(layout), max_steps=1)
        trainer.train()
    return trainer.state.log_history[0]["loss"]


@pytest.mark.parametrize("layout", ["tp=2", SEQUENCE, "cp=2"])
@pytest.mark.sweep
def test_dropout_draws_the_same_masks_as_without_compiling(pool, layout):
    assert pool.run(2, _with_dropout, layout, later=False) == pytest.approx(pool.run(2, _without_compiling, layout))


@pytest.mark.sweep
def test_dropout_that_is_turned_on_after_compiling_is_refused(pool):
    assert "no dropout when it was compiled" in pool.refusal(2, _with_dropout, "tp=2", later=True)


def _beside_a_mixer(layout, folder):
    """Each block of Falcon-H1 has attention and a scan."""
    case = _compiling(dataclasses.replace(EVEN, family="falcon_h1"), "eager")
    trainer = case.trainer(folder, plugin_for(layout + ",verify=false"), max_steps=1)
    trainer.train()
    trainer.model.model.layers[0].self_attn.attention_dropout = 0.5
    with pytest.raises(ValueError) as refusal:
        trainer.train()
    return str(refusal.value)


@pytest.mark.parametrize("layout", ["tp=2", SEQUENCE])
@pytest.mark.sweep
def test_later_dropout_beside_a_split_mixer_is_refused_but_the_mixer_s_seeds_are_not(pool, tmp_path, layout):
    for message in pool.run(2, _beside_a_mixer, layout, tmp_path, time_limit=TIME_TO_COMPILE):
        assert "no dropout when it was compiled" in message


def _with_dynamo_off():
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHDYNAMO_DISABLE", "1")
        _compiling(EVEN).trainer(folder, plugin_for("tp=2"), max_steps=1).train()
    return _compiled()


def test_with_dynamo_off_the_seeds_of_split_layers_are_not_taken_for_dropout(pool):
    assert pool.run(2, _with_dynamo_off) == [(0, [])] * 2
