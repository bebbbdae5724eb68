"""`DataParallel` and `NonParallel`: with `parallelize_module` alone, and in plans."""

import copy
import logging

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

import hf_parallel
from hf_parallel import DataParallel, NonParallel
from hf_parallel.plans import Attention
from hf_parallel.plans.apply import describe
from hf_parallel.plans.resolve import resolve
from hf_parallel.utils.pytree import tensors_in
from tests.support import models
from tests.support.parity import Case, assert_close, assert_parity, largest_share, plugin_for, refusal


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.rows_seen = nn.Linear(6, 6), []

    def forward(self, hidden, table, *, gate, power=1, name=None):
        self.rows_seen.append(len(hidden))
        output = (self.linear(hidden) * table[0] + table[1]) ** power * gate[:, None, None]
        return {"outputs": (output, [output.flatten(0, 1).sin()]), "table": table[0] * self.linear.bias, "name": name}


def _mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def _compare(whole, parallel, call):
    """`call` runs a module on fresh inputs, and returns those and its output."""
    results = []
    for module in (whole, parallel):
        torch.manual_seed(1)
        inputs, output = call(module)
        torch.manual_seed(2)
        sum((tensor * torch.randn_like(tensor)).sum() for tensor in tensors_in(output)).backward()
        gradients = [tensor.grad for tensor in (*inputs, *module.parameters())]
        results.append([*tensors_in(output), *(g.full_tensor() if isinstance(g, DTensor) else g for g in gradients)])
    for expected, actual in zip(*results, strict=True):
        assert_close(actual, expected, "output or gradient")


def _data_parallel_layer(rows, length):
    torch.manual_seed(0)
    whole = Layer()
    parallel = copy.deepcopy(whole)
    parallel.linear.weight.data += dist.get_rank()
    parallelize_module(parallel, _mesh(), DataParallel())

    def call(module):
        inputs = [
            torch.randn(shape, requires_grad=True) for shape in ((rows, length, 6), (1, length, 6), (length, 6), rows)
        ]
        output = module(inputs[0], inputs[1:3], gate=inputs[3], power=2, name="kept")
        assert output["name"] == "kept"
        output["table"] = output["table"].expand(rows, -1, -1)  # With one row on each rank it looks like a batch.
        return inputs, output

    _compare(whole, parallel, call)
    return parallel.rows_seen[0]


@pytest.mark.parametrize(
    ("rows", "length", "rows_seen"),
    [(6, 5, [2, 2, 2]), (4, 5, [2, 1, 1]), (2, 5, [1, 1, 1]), (1, 5, [1, 1, 1]), (5, 5, [5, 5, 5])],
)
def test_data_parallel_alone(pool, rows, length, rows_seen):
    assert pool.run(3, _data_parallel_layer, rows, length) == rows_seen


def test_data_parallel_refuses_an_output_that_it_cannot_gather(pool):
    def call():
        parallelize_module(nn.MSELoss(), _mesh(), DataParallel())(torch.ones(4), torch.ones(4))

    assert "no batch dimension" in pool.refusal(2, call)


BETWEEN = {
    "sharded features": lambda: (ColwiseParallel(), NonParallel(input_layouts=Shard(-1), output_layouts=Shard(-1))),
    "as PrepareModuleInputOutput": lambda: (
        ColwiseParallel(),
        NonParallel(
            input_layouts=(Shard(-1),),
            desired_input_layouts=(Replicate(),),
            output_layouts=Replicate(),
            desired_output_layouts=Shard(-1),
        ),
    ),
    "DTensors": lambda: (ColwiseParallel(use_local_output=False), NonParallel(use_local_output=False)),
    "partial sums": lambda: (
        RowwiseParallel(input_layouts=Replicate(), output_layouts=Partial()),
        NonParallel(input_layouts=Partial(), output_layouts=Shard(-1)),
    ),
}


def _non_parallel_between(name):
    torch.manual_seed(0)
    whole = nn.Sequential(nn.Linear(6, 8, bias=False), nn.LayerNorm(8), nn.Linear(8, 6))
    parallel = parallelize_module(
        copy.deepcopy(whole), _mesh(), dict(zip("012", (*BETWEEN[name](), RowwiseParallel()), strict=True))
    )
    _compare(whole, parallel, lambda module: ([hidden := torch.randn(3, 6, requires_grad=True)], module(hidden)))


@pytest.mark.parametrize("name", BETWEEN)
def test_non_parallel_between_sharded_neighbours(pool, name):
    pool.run(2, _non_parallel_between, name)


PLANS = {
    "attention by rows": {"model.layers.*.self_attn": "data_parallel"},
    "a whole MLP": {"model.layers.*.mlp": NonParallel()},
    "one row layer": {
        "model.layers.*.mlp.down_proj": DataParallel(),
        "model.layers.1.self_attn.o_proj": "non_parallel",
    },
    "one column layer": {
        "model.layers.*.self_attn.k_proj": "non_parallel",
        "model.layers.*.mlp.up_proj": "data_parallel",
    },
    "norms": {"model.norm": "data_parallel", "model.layers.*.input_layernorm": "data_parallel"},
    "inside a region": {"model.layers.*.mlp.act_fn": "data_parallel"},
    "a tied head by rows": {"lm_head": "data_parallel"},
    "a whole embedding": {"model.embed_tokens": "non_parallel"},
    "turned around": {"model.layers.*.mlp.up_proj": "rowwise", "model.layers.*.self_attn.o_proj": ColwiseParallel()},
    "the embedding by features": {"model.embed_tokens": "colwise", "lm_head": "rowwise"},
}


@pytest.mark.parametrize("others", [{}, {"sequence_parallel": True}], ids=["tp", "sequence"])
@pytest.mark.parametrize("name", PLANS)
@pytest.mark.sampled
def test_a_users_plan(pool, name, others):
    config = {"tie_word_embeddings": name != "the embedding by features", "attention_bias": True, "mlp_bias": True}
    assert_parity(pool, Case(config=config), {"tp_size": 2, "plan": PLANS[name], **others})


@pytest.mark.parametrize("axis", ["cp_size", "pp_size", "dp_shard_size"])
@pytest.mark.parametrize("pattern", ["model.layers.*.self_attn", "model.layers.*"])
@pytest.mark.sweep
def test_data_parallel_layers_with_another_axis(pool, pattern, axis):
    args = {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": True}}
    layout = {"tp_size": 2, axis: 2, "num_microbatches": 2, "plan": {pattern: "data_parallel"}}
    assert_parity(pool, Case(args=args), layout)


@pytest.mark.parametrize("block", [0, 1])
def test_attention_layers_that_share_a_position_bias_stay_alike(pool, block):
    plan = {f"encoder.block.{block}.layer.0.SelfAttention": "non_parallel"}
    assert_parity(pool, Case("t5", config={"num_heads": 2}), {"tp_size": 2, "plan": plan})


def test_a_plan_is_checked_also_where_it_does_nothing(pool):
    assert "matches no module" in refusal(pool, Case(), {"pp_size": 2, "plan": {"model.lyers": "colwise"}})


def test_a_plan_in_yaml_replaces_the_rules_below_it(pool):
    shapes = assert_parity(pool, Case(), "configs/tp2_own_plan.yaml")[1]["shapes"]
    assert shapes["model.layers.2.self_attn.q_proj.weight"] == (24, 24)
    assert shapes["model.layers.0.mlp.up_proj.weight"] == (41, 24)
    assert shapes["model.layers.1.mlp.up_proj.weight"] == (20, 24)


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"model.layer.*.mlp": "non_parallel"}, r"matches no module.*Did you mean 'model.layers.\*.mlp'"),
        ({"model.norm": "colwise"}, "model.norm cannot be colwise: LlamaRMSNorm is not a linear layer.*'non_parallel'"),
        ({"model.layers.*.mlp": "rowwise"}, r"model.layers.0.mlp cannot be rowwise.*model.layers.\*.mlp.gate_proj"),
        ({"model.layers": "data_parallel"}, r"never called.*'model.layers.\*'"),
        ({"model.layers.0": "data_parallel", "model.layers.0.mlp.up_proj": "colwise"}, "inside model.layers.0"),
        ({"model.norm": SequenceParallel()}, "model.norm cannot have the style SequenceParallel"),
        ({"model": "non_parallel", "lm_head": "non_parallel"}, "No layer of LlamaForCausalLM can be sharded"),
    ],
)
def test_bad_plans(plan, message):
    with pytest.raises(ValueError, match=message):
        resolve(models.tiny_model(), plan, 2)


def test_a_family_without_a_plan_is_refused(pool):
    assert "register_plan" in refusal(pool, Case("fnet", "MaskedLM"), "tp=2")


def test_the_log_gives_the_plan_and_the_reason_for_each_fallback(pool, tmp_path):
    def logged():
        lines = {logging.INFO: [], logging.WARNING: []}
        handler, logger = logging.Handler(), logging.getLogger("hf_parallel")
        handler.emit = lambda record: lines[record.levelno].extend(record.getMessage().splitlines())
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        prepare = lambda model: models.with_lora(model, use_dora=True, target_modules=["q_proj"])  # noqa: E731
        Case(prepare=prepare).trainer(tmp_path, plugin_for("tp=2"))
        logger.removeHandler(handler)
        return lines

    lines, warning = pool.run(2, logged)[0].values()
    assert len(lines) < 10
    assert warning[1:] == ["  NonParallel (its adapter is not plain LoRA): model.layers.*.self_attn.q_proj"]
    assert warning[1] in lines
    assert "  split by features: model.layers.*.mlp" in lines


class OwnAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.head_dim = 4
        self.qkv, self.out = nn.Linear(24, 72), nn.Linear(24, 24)

    def forward(self, hidden):
        heads = (part.unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for part in self.qkv(hidden).chunk(3, -1))
        return self.out(nn.functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))


class OwnModel(nn.Module):
    """No config, and a softmax over features that a careless pairing of layers would get wrong."""

    def __init__(self):
        super().__init__()
        self.embedding, self.attention, self.head = nn.Embedding(67, 24), OwnAttention(), nn.Linear(24, 67)
        self.mlp = nn.Sequential(nn.Linear(24, 201), nn.GELU(), nn.Linear(201, 24))
        self.mixer = nn.Sequential(nn.Linear(24, 201), nn.Softmax(-1), nn.Linear(201, 24))
        self.scale = nn.Parameter(torch.tensor(0.5))

    def forward(self, input_ids, attention_mask, labels):
        hidden = self.embedding(input_ids)
        for layer in (self.attention, self.mlp, self.mixer):
            hidden = hidden + self.scale * layer(hidden)
        logits = self.head(hidden)
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()), "logits": logits}


OWN_PLAN = {"mlp.0": "colwise", "mlp.2": "rowwise", "mixer.0": "colwise", "mixer.2": "rowwise", "embedding": "rowwise"}
OWN_PLAN |= {"attention": Attention(["qkv"], "out", packing="stacked"), "head": "colwise"}


def _own_model(_):
    hf_parallel.register_plan("OwnModel", OWN_PLAN)
    torch.manual_seed(0)
    return OwnModel()


@pytest.mark.parametrize(("layout", "share"), [("tp=2", 0.52), ("tp=2,dp_shard=2", 0.27)])
@pytest.mark.sweep
def test_a_registered_plan_for_a_users_own_model(pool, layout, share):
    case = Case(prepare=_own_model)
    assert largest_share(assert_parity(pool, case, layout), case) < share


def test_layers_are_paired_only_where_that_is_right():
    assert "split by features: mlp" in describe(resolve(_own_model(None), {}, 2))


def test_a_registered_pattern_must_match():
    hf_parallel.register_plan("Layer", {"linaer": "colwise"})
    with pytest.raises(ValueError, match="Did you mean 'linear'"):
        resolve(Layer(), {}, 2)
