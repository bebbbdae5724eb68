"""In 16 bits, loss and gradients are at most twice as far from fp32 as the stock Trainer's own mixed precision."""

import dataclasses
import tempfile
from functools import cache

import pytest
import torch
import transformers

from hf_parallel.distributed.shard_spec import index
from tests.support import models
from tests.support.parity import Case, held_blocks, plugin_for, ranks_for

STEPS = 24  # One loss can be near by luck. The weights stay as they are, so each step is a sample of the same error.
CASES = {
    family: Case(
        family,
        config={"num_hidden_layers": 2, "initializer_range": 0.1, **config},
        train_data=models.samples([9, 16, 12, 13] * STEPS),
        batch=4,
        args={"learning_rate": 0.0, "train_sampling_strategy": "sequential"},
    )
    for family, config in {"llama": {}, "gpt2": {}, "mixtral": {"num_experts_per_tok": 4}}.items()
}
CASES["lora"] = dataclasses.replace(CASES["llama"], prepare=models.with_lora)
CASES["checkpointed"] = dataclasses.replace(
    CASES["llama"], args=CASES["llama"].args | {"activation_checkpointing": True}
)
CASES["four blocks"] = dataclasses.replace(CASES["llama"], config={**CASES["llama"].config, "num_hidden_layers": 4})
CASES |= {
    family: dataclasses.replace(CASES["llama"], family=family, config={"initializer_range": 0.1})
    for family in ("qwen3_5_text", "granitemoehybrid")
}


def _steps(case, layout, **precision):
    with tempfile.TemporaryDirectory() as folder:
        trainer, gradients = case.trainer(folder, plugin_for(layout) if layout else None, **precision), []

        class Recorder(transformers.TrainerCallback):
            def on_pre_optimizer_step(self, *args, **kwargs):
                gradients.append(held_blocks(trainer, lambda parameter: parameter.grad))

        trainer.add_callback(Recorder())
        trainer.train()
    return torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry]), gradients


@cache
def _stock(name, mixed=False, narrow_weights=False):
    """FSDP2's mixed precision computes what one process does with its weights rounded to bf16."""
    case = CASES[name]
    if narrow_weights:
        case = dataclasses.replace(case, prepare=lambda model: _narrowed(CASES[name].prepare(model)))
    return _steps(case, None, bf16=mixed)


def _narrowed(model):
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    return model


def _distances(name, losses, gradients):
    exact_losses, exact = _stock(name)
    errors = [
        (step[n].float() - tensor).flatten()
        for step, true in zip(gradients, exact, strict=True)
        for n, tensor in true.items()
    ]
    return torch.stack([(losses - exact_losses).norm(), torch.cat(errors).norm()])


def _assembled(ranks, like):
    whole = {name: torch.full_like(tensor, torch.nan) for name, tensor in like.items()}
    for name, blocks in (entry for rank in ranks for entry in rank.items()):
        for box, values in blocks:
            whole[name][index(box)] = values
    return whole


def _in_sweep(name, *layouts):
    return [pytest.param(name, layout, marks=pytest.mark.sweep) for layout in layouts]


AXES = ["tp=3", "tp=3,sequence_parallel=true", "cp=2", "pp=2", "dp_shard=2", "dp_replicate=2"]


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        *(("llama", layout) for layout in AXES),
        *_in_sweep("llama", "tp=6", "cp=4", "cp=2,cp_method=ulysses", "cp=2,cp_shard_weights=true", "dp_shard=4"),
        *_in_sweep("llama", "pp=2,dp_shard=2", "tp=2,sequence_parallel=true,dp_shard=2", "dp_shard=2,dp_replicate=2"),
        *_in_sweep("llama", *(f"{axis},mlp_tiles=8" for axis in AXES)),
        *_in_sweep("lora", "dp_shard=2,mlp_tiles=8"),
        *_in_sweep(
            "checkpointed", "cp=2,mlp_tiles=4,selective_checkpointing=true", "tp=3,selective_checkpointing=true"
        ),
        *_in_sweep("four blocks", "pp=2,dp_shard=2,pp_schedule=zbv,num_microbatches=1"),
        *_in_sweep("mixtral", "ep=2", "dp_shard=2,ep=2", "dp_shard=4,ep=2", "tp=2,ep=2"),
        *_in_sweep("qwen3_5_text", "cp=2", "tp=2"),
        *_in_sweep("granitemoehybrid", "cp=2,dp_shard=2", "tp=2,sequence_parallel=true"),
        *(case for name in ("gpt2", "mixtral", "lora") for case in _in_sweep(name, *AXES)),
    ],
)
def test_bf16_is_as_near_to_fp32_as_the_stock_trainers(pool, name, layout):
    ranks = pool.run(ranks_for(layout), _steps, CASES[name], layout, bf16=True)
    gradients = [_assembled([rank[1][step] for rank in ranks], _stock(name)[1][step]) for step in range(STEPS)]
    theirs = _distances(name, *_stock(name, mixed=True))
    if plugin_for(layout).uses_fsdp:
        theirs = theirs.maximum(_distances(name, *_stock(name, mixed=True, narrow_weights=True)))
    ours = _distances(name, ranks[0][0], gradients)
    assert theirs.all() and (ours <= 2 * theirs).all(), f"loss and gradients: {ours / theirs} times as far"
