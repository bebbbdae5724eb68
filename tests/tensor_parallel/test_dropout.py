from collections import defaultdict
from itertools import combinations

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from hf_parallel import DropoutForParallelInput, DropoutForReplicatedInput
from tests.support import models
from tests.support.parity import Case, held_blocks, plugin_for, ranks_for

KINDS = [DropoutForParallelInput, DropoutForReplicatedInput]
AXES = ["tp=2", "cp=2", "pp=2", "dp_shard=2", "dp_replicate=2"]
PAIRS = [",".join(pair) for pair in combinations(AXES, 2)]
SEQUENCE = "tp=2,sequence_parallel=true"


def with_dropout(family, p):
    names = {
        "gpt2": ["attn_pdrop", "resid_pdrop", "embd_pdrop"],
        "opt": ["dropout", "attention_dropout"],
        "bart": ["dropout", "attention_dropout", "activation_dropout"],
        "bert": ["hidden_dropout_prob", "attention_probs_dropout_prob"],
        "t5": ["dropout_rate"],
        "mixtral": ["attention_dropout", "router_jitter_noise"],
    }
    return dict.fromkeys(names.get(family, ["attention_dropout"]), p)


def _masks(kind, seed_step):
    dropout = kind.from_native_module(nn.Dropout(0.5), dist.group.WORLD)
    masks = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed + seed_step * dist.get_rank())
        masks.append([dropout(torch.ones(200)).tolist() for _ in range(2)])
    assert masks[0] == masks[1] != masks[2], "It follows the seed."
    assert masks[0][0] != masks[0][1]
    assert {*masks[0][0]} == {0, 2}
    assert dropout.eval()(torch.ones(9)).all()
    for reentrant in (True, False):
        hidden = torch.ones(200, requires_grad=True)
        output = checkpoint(lambda hidden: dropout.train()(hidden) * hidden.detach(), hidden, use_reentrant=reentrant)
        output.sum().backward()
        assert torch.equal(hidden.grad, output), "The recomputed mask is the same."
    return masks[0]


@pytest.mark.parametrize("seed_step", [0, 5], ids=["one seed", "a seed for each rank"])
@pytest.mark.parametrize("kind", KINDS)
def test_masks_alone(pool, kind, seed_step):
    first, second = pool.run(2, _masks, kind, seed_step)
    assert (first == second) == (kind is DropoutForReplicatedInput)


@pytest.mark.parametrize(("layout", "residual"), [("tp=2", KINDS[1]), (SEQUENCE, KINDS[0])])
def test_the_plan_swaps_each_dropout(pool, tmp_path, layout, residual):
    def kinds():
        model = Case("gpt2").trainer(tmp_path, plugin_for(layout)).model.transformer
        return [
            type(d)
            for d in (model.drop, model.h[0].attn.attn_dropout, model.h[0].attn.resid_dropout, model.h[0].mlp.dropout)
        ]

    assert pool.run(2, kinds)[0] == [KINDS[1], KINDS[0], residual, residual]


def _streams(family, layout, folder):
    """What the default generator would give next, at places in each block: any dropout there draws from it."""
    case = Case(family, config=with_dropout(family, 0.5), accumulation=2, train_data=models.samples([16]) * 16)
    trainer, seen = case.trainer(folder, plugin_for(layout)), defaultdict(list)

    def watch(module, place):
        module.register_forward_pre_hook(lambda *_: seen[place].append(hash(bytes(torch.get_rng_state().numpy()))))

    for name, module in trainer.model.named_modules():
        if name.endswith(("attn.c_proj", "out_proj")):
            watch(module, "among heads")
        if name.endswith(("ln_2", "final_layer_norm")) and any(map(str.isdigit, name.rpartition(".")[0])):
            watch(module, "between layers")
    trainer.train()
    return seen


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        *(("gpt2", layout) for layout in [*PAIRS, SEQUENCE, "cp=2,cp_method=ulysses"]),
        ("opt", "tp=2,pp=2"),
        ("opt", SEQUENCE),
    ],
)
@pytest.mark.sampled
def test_streams_repeat_only_where_activations_are_replicated(pool, tmp_path, family, layout):
    ranks = pool.run(ranks_for(layout), _streams, family, layout, tmp_path)
    among_heads, between = ([s for rank in ranks for s in rank[place]] for place in ("among heads", "between layers"))
    assert len(among_heads) == len(between) >= 16
    assert len(set(among_heads)) == len(among_heads)
    if "tp=2" in layout and layout != SEQUENCE:
        assert all(ranks[r]["between layers"] == ranks[r + 1]["between layers"] for r in range(0, len(ranks), 2))
        assert len(set(between)) == len(between) // 2
    else:
        assert len(set(between)) == len(between)


def _trained(family, layout, folder, p=0.1, **changes):
    trainer = Case(family, config=with_dropout(family, p)).trainer(folder, plugin_for(layout), **changes)
    trainer.train()
    return held_blocks(trainer)


def test_equal_heads_get_different_attention_masks(pool, tmp_path):
    def heads():
        trainer = Case(config={"attention_dropout": 0.5, "num_key_value_heads": 2}).trainer(
            tmp_path, plugin_for("tp=2")
        )
        attention, outputs = trainer.model.model.layers[0].self_attn, []
        for projection in (attention.q_proj, attention.k_proj, attention.v_proj):
            dist.broadcast(projection.weight.data, 0)
        attention.o_proj.register_forward_pre_hook(lambda _, args: outputs.append(args[0].detach()))
        trainer.evaluate()
        trainer.train()
        return outputs[0], outputs[2]

    first, second = pool.run(2, heads)
    assert torch.equal(first[0], second[0])
    assert not torch.equal(first[1], second[1])


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        *(("gpt2", layout) for layout in ("tp=2", "tp=2,cp=2", f"{SEQUENCE},pp=2,pp_schedule=1f1b", "cp=2,dp_shard=2")),
        *((family, SEQUENCE) for family in ("opt", "mixtral")),
        ("bart", "tp=2"),
        ("bert", "cp=2,cp_method=ulysses"),
        ("t5", "pp=3"),
    ],
)
@pytest.mark.sampled
def test_checkpointing_replays_every_mask(pool, tmp_path, family, layout):
    def runs():
        plain = _trained(family, layout, tmp_path, 0.5)
        for reentrant in (True, False):
            options = {
                "activation_checkpointing": True,
                "activation_checkpointing_kwargs": {"use_reentrant": reentrant},
            }
            for name, blocks in _trained(family, layout, tmp_path, 0.5, **options).items():
                torch.testing.assert_close([b[1] for b in blocks], [b[1] for b in plain[name]], msg=name)

    pool.run(ranks_for(layout), runs)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        *((family, "tp=2") for family in ("gpt2", "bert", "t5", "bart", "opt", "qwen3")),
        ("gpt2", SEQUENCE),
        ("mixtral", SEQUENCE),
        ("llama", "tp=4"),
    ],
)
@pytest.mark.sweep
def test_replicated_weights_are_bit_equal_after_20_steps(pool, tmp_path, family, layout):
    options = {"max_steps": 20, "optim": "adamw_torch", "learning_rate": 0.01, "max_grad_norm": 1.0}
    copies = defaultdict(list)
    for rank in pool.run(ranks_for(layout), _trained, family, layout, tmp_path, **options):
        for name, blocks in rank.items():
            for box, values in blocks:
                copies[name, box].append(values)
    assert sum(len(values) > 1 for values in copies.values()) >= 5
    assert all(torch.equal(first, other) for first, *others in copies.values() for other in others)


@pytest.mark.parametrize(
    ("family", "layout", "layer"),
    [("t5", "pp=2,pp_partition=3+1", "encoder.dropout"), ("bert", "cp=2", "bert.embeddings")],
)
def test_what_several_ranks_compute_outside_the_blocks_gets_one_mask(pool, tmp_path, family, layout, layer):
    def last_mask():
        case = Case(family, config=with_dropout(family, 0.5), train_data=models.samples([9]))
        trainer, seen = case.trainer(tmp_path, plugin_for(layout)), []
        trainer.model.get_submodule(layer).register_forward_hook(lambda *call: seen.append(call[-1] == 0))
        trainer.train()
        return seen[-1]

    first, second = pool.run(2, last_mask)
    assert first.any()
    assert torch.equal(first, second)


def test_masks_follow_the_seed(pool, tmp_path):
    def weight(seed):
        return _trained("gpt2", "tp=2", tmp_path, seed=seed, data_seed=0)["transformer.ln_f.weight"][0][1].tolist()

    first, again, other = pool.run(2, lambda: [weight(seed) for seed in (1, 1, 2)])[0]
    assert first == again != other
