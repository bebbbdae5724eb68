"""`mlp_tiles` and each kind of activation checkpointing: one process's result, for no more work than they must do."""

import tempfile
import weakref
from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from hf_parallel.context_parallel.ring import Ring
from hf_parallel.modeling.mlps import dense_mlps, routed_experts
from hf_parallel.modeling.structure import ModelStructure
from hf_parallel.ops.kept_attention import KeepingAttention, kept_or_computed
from hf_parallel.utils.patching import around_own_forward
from tests.parallelize.test_compile import EVEN, _compiling
from tests.support import models
from tests.support.parity import Case, assert_parity, held_blocks, plugin_for, ranks_for, refusal
from tests.support.pool import TIME_TO_COMPILE
from tests.support.quantized import Quantized

SEQUENCE, ULYSSES, ZBV = "tp=2,sequence_parallel=true", "cp=2,cp_method=ulysses", "pp=2,pp_schedule=zbv"
AXES = ["dp_replicate=2", "dp_shard=2", "tp=2", SEQUENCE, "cp=2", ULYSSES, "pp=2,pp_schedule=1f1b", ZBV]
TILES, SELECTIVE = "mlp_tiles=3", "selective_checkpointing=true"


def checkpointing(**options):
    return {"activation_checkpointing": True, "activation_checkpointing_kwargs": options or None}


def _unpinned(kind):
    """Only a machine with an accelerator has pinned memory. Told that it has none, torch copies to plain memory."""

    class Unpinned(kind):
        def train(self):
            with mock.patch("torch.cpu.is_available", return_value=False):
                return super().train()

    return Unpinned


CASES = {
    "plain": Case(),
    "checkpointed": Case(args=checkpointing()),
    "reentrant": Case(args=checkpointing(use_reentrant=True)),
    "every third": Case(args=checkpointing(every_n_layers=3)),
    "offloaded": Case(args=checkpointing(offload=True), subclass=_unpinned),
    "lora": Case(prepare=models.with_lora),
    "checkpointed lora": Case(prepare=models.with_lora, args=checkpointing()),
    "own loss": Case(trainer_options=lambda model: {"compute_loss_func": lambda outputs, *_, **__: _root(outputs)}),
    "two tokens": Case("mixtral", batch=2, train_data=models.samples([2, 9, 7, 2])),
    **{
        family: Case(family, args=checkpointing())
        for family in ("gpt2", "gemma2", "phi3", "t5", "mixtral", "qwen2_moe", "gpt_oss", "qwen3_5_text", "llama4_text")
    },
}


def _root(outputs):
    return outputs.logits[:, :2].square().mean().log()


def _in_sweep(name, options, *layouts):
    return [pytest.param(name, f"{layout},{options}", marks=pytest.mark.sweep) for layout in layouts]


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("checkpointed", f"{SEQUENCE},{TILES},{SELECTIVE}"),
        ("checkpointed", f"cp=2,{TILES},{SELECTIVE}"),
        *_in_sweep("plain", TILES, *AXES, "tp=2,dp_shard=2"),
        *_in_sweep("checkpointed", f"{TILES},{SELECTIVE}", "dp_replicate=2", "dp_shard=2", "tp=2", ULYSSES, ZBV),
        *_in_sweep("checkpointed", f"{TILES},{SELECTIVE}", "cp=2,pp=2", "pp=2,dp_shard=2,shard_optimizer=true"),
        *_in_sweep("reentrant", f"{TILES},{SELECTIVE}", "dp_shard=2", SEQUENCE, "cp=2", "pp=2"),
        *(pytest.param(name, axis, marks=pytest.mark.sweep) for name in ("every third", "offloaded") for axis in AXES),
        *_in_sweep("offloaded", f"{TILES},{SELECTIVE}", "cp=2"),
        *_in_sweep("lora", TILES, "dp_shard=2", "tp=2", SEQUENCE, "cp=2", ZBV),
        *_in_sweep("checkpointed lora", f"{TILES},{SELECTIVE}", "dp_shard=2", SEQUENCE, "pp=2"),
        *_in_sweep("own loss", TILES, "dp_shard=2", "pp=2"),
        *(case for family in ("gpt2", "gemma2", "phi3") for case in _in_sweep(family, TILES, SEQUENCE)),
        *_in_sweep("t5", f"{TILES},{SELECTIVE}", "tp=2"),
        *_in_sweep("mixtral", TILES, "dp_replicate=2,ep=2", SEQUENCE),
        *_in_sweep("two tokens", TILES, "dp_replicate=2,ep=2"),
        *_in_sweep("qwen2_moe", f"{TILES},{SELECTIVE}", "dp_shard=2,ep=2", "cp=2,ep=2"),
        *_in_sweep("gpt_oss", f"{TILES},{SELECTIVE}", "tp=2", "cp=2"),
        *_in_sweep("qwen3_5_text", f"{TILES},{SELECTIVE}", "cp=2"),
        *_in_sweep("llama4_text", TILES, "dp_replicate=2,ep=2"),
    ],
)
def test_parity(pool, name, layout):
    assert_parity(pool, CASES[name], layout)


@pytest.mark.parametrize("options", [{"every_n_layers": 2}, {"offload": True}])
@pytest.mark.sweep
def test_the_stock_options_with_experts_that_are_dealt_out(pool, options):
    assert_parity(pool, Case("qwen2_moe", args=checkpointing(**options), subclass=_unpinned), "dp_shard=2,ep=2")


@pytest.mark.parametrize(
    ("layout", "backend"),
    [(SEQUENCE, "aot_eager"), ("cp=2", "aot_eager"), ("pp=2", "aot_eager"), ("dp_shard=2", "inductor")],
)
@pytest.mark.sweep
def test_parity_when_compiled(pool, layout, backend):
    case = _compiling(replace(EVEN, args=checkpointing()), backend)
    assert_parity(pool, case, f"{layout},{TILES},{SELECTIVE}", TIME_TO_COMPILE)


def _trained(case, layout, before=lambda trainer: None, **changes):
    with tempfile.TemporaryDirectory() as folder:
        trainer = case.trainer(folder, plugin_for(layout), max_steps=1, **changes)
        seen = before(trainer)
        trainer.train()
    return held_blocks(trainer), seen


def _assert_masks_are_replayed(case, layout):
    """Tiles draw other masks than a whole MLP. So the reference has the same tiles, and keeps their activations."""
    with mock.patch("hf_parallel.ops.tiles.checkpoint", lambda run, *tile, **_: run(*tile)):
        kept, _ = _trained(case, f"{layout},{TILES}")
    for changes in ({}, checkpointing(), checkpointing(use_reentrant=True)):
        for name, blocks in _trained(case, f"{layout},{TILES},{SELECTIVE}", **changes)[0].items():
            torch.testing.assert_close([block[1] for block in blocks], [block[1] for block in kept[name]], msg=name)


@pytest.mark.parametrize("layout", ["dp_shard=2", "tp=2", SEQUENCE, "cp=2", "pp=2"])
@pytest.mark.sweep
def test_dropout_is_replayed(pool, layout):
    rates = {"attn_pdrop": 0.5, "resid_pdrop": 0.5}
    case = Case("gpt2", config=rates, prepare=lambda model: models.with_lora(model, lora_dropout=0.5))
    pool.run(ranks_for(layout), _assert_masks_are_replayed, case, layout)


def test_what_follows_a_kept_result_draws_the_same_numbers():
    def block():
        return kept_or_computed("dropout", lambda: torch.rand(3), torch.device("cpu")), torch.rand(3)

    run, state = KeepingAttention(block, watches_sdpa=False), torch.get_rng_state()
    first = run()
    torch.set_rng_state(state)
    torch.testing.assert_close(run(), first)


def _watch_activations(trainer):
    """The tokens that went through the first MLP, and the most whose activations were alive at once."""
    seen, alive = Counter(), weakref.WeakKeyDictionary()

    def watch(forward, hidden):
        output = forward(hidden)
        alive[output.untyped_storage()] = hidden.shape[-2]
        seen.update(tokens=hidden.shape[-2])
        seen["alive"] = max(seen["alive"], sum(alive.values()))
        return output

    around_own_forward(trainer.model.model.layers[0].mlp.act_fn, watch)
    return seen


@pytest.mark.parametrize("args", [{}, checkpointing()], ids=["alone", "in a checkpoint"])
def test_an_mlp_runs_twice_and_holds_a_tile_at_a_time(pool, args):
    case = Case(batch=2, train_data=models.samples([24] * 2), args=args)
    for _, seen in pool.run(2, _trained, case, "dp_replicate=2,mlp_tiles=6", _watch_activations):
        assert seen["tokens"] == 2 * 24 and seen["alive"] <= 2 * 4


class _Kernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = Counter()

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls[func.overloadpacket.__name__] += 1
        return func(*args, **kwargs or {})


def _attention_calls(case, layout):
    """Of the forward kernel, and of rounds of the ring in either pass."""
    with tempfile.TemporaryDirectory() as folder:
        trainer = case.trainer(folder, plugin_for(layout), max_steps=1)
        trainer.model_accepts_loss_kwargs = False  # Under a mode, the count's type would reach the gradients.
        with mock.patch.object(Ring, "circulate", autospec=True, side_effect=Ring.circulate) as rounds:
            with _Kernels() as kernels:
                trainer.train()
            return kernels.calls["_scaled_dot_product_flash_attention_for_cpu"], rounds.call_count


@pytest.mark.parametrize(
    ("layout", "is_compiled"),
    [
        ("cp=2", False),
        *(pytest.param(*case, marks=pytest.mark.sweep) for case in [("tp=2", False), ("tp=2", True), ("cp=2", True)]),
    ],
)
def test_attention_runs_as_often_as_without_checkpointing(pool, layout, is_compiled):
    def calls(spec, args):
        case = replace(EVEN, args=args)
        return pool.run(
            2, _attention_calls, _compiling(case) if is_compiled else case, spec, time_limit=TIME_TO_COMPILE
        )

    plain = calls(layout, {})
    assert calls(f"{layout},{SELECTIVE}", checkpointing()) == plain
    kernels, rounds = plain[0]  # Compiled, the ring is one operator, which hides its kernels.
    assert (kernels or rounds) and calls(layout, checkpointing())[0] == (2 * kernels, 3 * rounds / 2)


def _checkpointed_blocks(layout):
    def blocks(trainer):
        return {number: layer for number, layer in enumerate(trainer.model.model.layers) if [*layer.parameters()]}

    _, held = _trained(CASES["every third"], layout, blocks)
    return {number for number, block in held.items() if block.gradient_checkpointing}


def test_every_nth_block_is_counted_over_all_stages(pool):
    assert set().union(*pool.run(2, _checkpointed_blocks, "pp=2,pp_partition=2+2")) == {0, 3}


def _imbalance(layout):
    with tempfile.TemporaryDirectory() as folder:
        trainer = Case("mixtral").trainer(folder, plugin_for(f"{layout},log_throughput=true"), max_steps=1)
        trainer.train()
    return trainer.state.log_history[0]["expert_imbalance"]


@pytest.mark.sweep
def test_the_load_of_experts_counts_all_tiles(pool):
    assert pool.run(2, _imbalance, f"ep=2,{TILES}") == pool.run(2, _imbalance, "ep=2")


@pytest.mark.parametrize(
    ("family", "names"),
    [
        ("llama", {"mlp"}),
        ("gpt2", {"mlp"}),
        ("t5", {"1", "2"}),
        ("qwen2_moe", {"mlp", "shared_expert", "experts"}),
        ("granitemoehybrid", {"shared_mlp", "experts"}),
        ("opt", set()),
    ],
)
def test_mlps_are_found_by_what_they_do(family, names):
    structure = ModelStructure(models.tiny_model(family))
    found = [*dense_mlps(structure), *routed_experts(structure)]
    assert {structure.names[mlp].rpartition(".")[2] for mlp in found} == names


class _Centred(nn.Sequential):
    def forward(self, hidden):
        return super().forward(hidden - hidden.mean(-2, keepdim=True) * self.training)


def test_a_module_that_mixes_tokens_in_training_is_no_mlp():
    model = models.tiny_model()
    for block, kind in zip(model.model.layers, [_Centred, nn.Sequential] * 2, strict=True):
        block.mlp = kind(nn.Linear(24, 9), nn.Dropout(), nn.Linear(9, 24))
    assert dense_mlps(ModelStructure(model)) == [block.mlp for block in model.model.layers[1::2]]


def _hooked(model):
    model.model.layers[1].mlp.up_proj.register_forward_hook(lambda _, __, output: output.cumsum(1))
    return model


def _switching(kind):
    class Switching(kind):
        def compute_loss(self, model, inputs, **options):
            model.set_adapter("default")
            loss = super().compute_loss(model, inputs, **options)
            model.set_adapter("other")
            return loss

    return Switching


def _with_two_adapters(model):
    model = models.with_lora(model)
    model.add_adapter("other", model.peft_config["default"])
    return model


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (Case("opt"), "finds no MLP in OPTForCausalLM"),
        (Case(prepare=_hooked), "Put it on model.layers.1.mlp itself"),
        (Case(prepare=_with_two_adapters, subclass=_switching), "switched before its backward pass"),
        (Case(prepare=lambda model: models.with_lora(model, alora_invocation_tokens=[5])), "Activated LoRA"),
    ],
)
@pytest.mark.sweep
def test_what_tiles_would_change_is_refused(pool, case, words):
    assert words in refusal(pool, case, f"dp_replicate=2,{TILES}")


@pytest.mark.parametrize("layout", ["dp_shard=2", SEQUENCE])
@pytest.mark.sweep
def test_parity_with_qlora(pool, tmp_path, layout):
    case = Quantized(format="nf4-double", args=checkpointing()).write(tmp_path)
    assert_parity(pool, case, f"{layout},{TILES},{SELECTIVE}")
