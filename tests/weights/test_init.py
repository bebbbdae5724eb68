"""Sharded init, and models that are built or loaded without any rank holding them whole."""

import gc
import inspect
import json
import math
import pickle
import weakref

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from transformers import AutoModelForCausalLM

from hf_parallel import ParallelPlugin, init
from hf_parallel.distributed.shard_spec import box_shape
from hf_parallel.weights import tiled_rng
from hf_parallel.weights.lazy_tensor import LazyTensor
from hf_parallel.weights.safetensors_files import SafetensorsFile
from tests.support import models
from tests.support.parity import Case, assert_close, assert_parity, plugin_for, ranks_for, saved_weights

ARGUMENTS = {"constant_": [0.25], "full_like": [0.25], "trunc_normal_": [0.1, 2.0, -1.0, 1.5], "uniform_": [-3, 1]}
IN_PLACE = [name for name in init.__all__ if name.endswith("_")]
SHAPE = (301, 515)


def _filled(name, tensor):
    torch.manual_seed(3)
    return getattr(init, name)(tensor, *ARGUMENTS.get(name, ()))


def _fills_agree(mesh_shape, placements):
    mesh = init_device_mesh("cpu", mesh_shape)
    for name in set(init.__all__) - {"empty_like"}:
        for shape in (SHAPE, (1, 3, 5)):
            sharded = _filled(name, nn.Parameter(distribute_tensor(torch.full(shape, math.nan), mesh, placements)))
            assert sharded.placements == tuple(placements)
            assert torch.equal(sharded.full_tensor(), _filled(name, torch.empty(shape))), name
    assert init.empty_like(sharded).to_local().shape == sharded.to_local().shape


@pytest.mark.parametrize(
    ("mesh_shape", "placements"),
    [
        ((2,), [Shard(0)]),
        ((3,), [Shard(1)]),
        ((2, 2), [Shard(1), Shard(0)]),
        ((2, 2), [Shard(0)] * 2),
        ((2, 2), [Replicate(), Shard(1)]),
    ],
)
def test_one_seed_gives_the_same_bits_in_every_layout(pool, mesh_shape, placements):
    pool.run(math.prod(mesh_shape), _fills_agree, mesh_shape, placements)


@pytest.mark.parametrize("name", IN_PLACE)
def test_signatures_and_distributions_are_those_of_torch(name):
    def signature(function):
        return [(parameter.name, parameter.default) for parameter in inspect.signature(function).parameters.values()]

    assert signature(getattr(init, name)) == signature(getattr(nn.init, name))
    ours, theirs = (
        _filled(name, torch.empty(SHAPE)),
        getattr(nn.init, name)(torch.empty(SHAPE), *ARGUMENTS.get(name, ())),
    )
    quantiles = torch.linspace(0.02, 0.98, 9)
    assert_close(ours.quantile(quantiles), theirs.quantile(quantiles), name, tolerance=0.03)
    assert ours.std() == 0 or not torch.equal(ours[:40, :40], ours[256:296, 256:296])


def test_a_rank_draws_only_the_tiles_of_its_shard():
    drawn = []
    tiled_rng.fill_box(
        torch.empty(1024, 256), (range(1024), range(256, 512)), (1024, 1024), 0, lambda t, _: drawn.append(t.numel())
    )
    assert sum(drawn) == 1024 * 256


def _filled_again(layout, folder):
    trainer = Case("gpt2").trainer(folder, plugin_for(layout))
    torch.manual_seed(5)
    for parameter in trainer.model.parameters():
        (init.xavier_uniform_ if parameter.ndim > 1 else init.normal_)(parameter)
    trainer.save_model()


def test_the_parameters_of_a_sharded_model_can_be_filled_again(pool, tmp_path):
    for layout in ("tp=1", "tp=2,dp_shard=2"):
        pool.run(ranks_for(layout), _filled_again, layout, tmp_path / layout)
    torch.testing.assert_close(saved_weights(tmp_path / layout), saved_weights(tmp_path / "tp=1"), rtol=0, atol=0)


def test_partial_tensors_are_refused(pool):
    def fill():
        init.ones_(DTensor.from_local(torch.ones(2), init_device_mesh("cpu", (2,)), [Partial()]))

    assert "Shard or Replicate" in pool.refusal(2, fill)


def _from_config(family, layout, folder, seed=7):
    # Fresh memory is then NaN.
    torch.use_deterministic_algorithms(True)
    try:
        plugin, config = plugin_for(layout), models.tiny_config(family, tie_word_embeddings=True)
        torch.manual_seed(dist.get_rank())
        model = plugin.from_config(models.auto_class(models.ENCODERS.get(family, "CausalLM")), config, seed=seed)
        assert all(isinstance(parameter, LazyTensor) for parameter in model.parameters() if parameter.ndim > 1)
        trainer = Case(family).trainer(folder, plugin, model=model)
    finally:
        torch.use_deterministic_algorithms(False)
    trainer.save_model()
    return trainer.evaluate()["eval_loss"]


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        *(("llama", layout) for layout in ("tp=4", "pp=2,pp_schedule=1f1b,dp_shard=2", "cp=2,dp_replicate=2")),
        *((family, "tp=2,dp_shard=2") for family in ("gpt2", "t5", "bert", "mixtral", "gemma3_text", "vit")),
        ("deepseek_v3", "dp_shard=4,ep=2"),
    ],
)
@pytest.mark.sweep
def test_from_config_gives_one_model_in_every_layout(pool, tmp_path, family, layout):
    (loss,) = pool.run(1, _from_config, family, "tp=1", tmp_path / "one")
    assert_close(pool.run(ranks_for(layout), _from_config, family, layout, tmp_path / "many"), [loss] * 4, "loss")
    torch.testing.assert_close(saved_weights(tmp_path / "many"), saved_weights(tmp_path / "one"), rtol=0, atol=0)
    stock = models.auto_class(models.ENCODERS.get(family, "CausalLM")).from_pretrained(tmp_path / "many")
    assert_close(Case(family).trainer(tmp_path, model=stock).evaluate()["eval_loss"], loss, "loss of the saved model")


@pytest.mark.parametrize("family", models.CONFIGS)
def test_from_config_follows_the_models_own_init(family):
    wider = {"hidden_size": 96} if "hidden_size" in models.CONFIGS[family] else {"n_embd": 96, "d_model": 96}
    if family == "gpt_oss":  # Its sinks and router biases are random, and a few values say little of their spread.
        wider |= {"num_local_experts": 32, "num_attention_heads": 32}
    config = models.tiny_config(
        family, **wider, tie_word_embeddings=True, **({"word_embed_proj_dim": 96} if family == "opt" else {})
    )
    auto_class = models.auto_class(models.ENCODERS.get(family, "CausalLM"))
    torch.manual_seed(0)
    ours, stock = ParallelPlugin().from_config(auto_class, config), auto_class.from_config(config)
    torch.testing.assert_close(dict(ours.named_buffers()), dict(stock.named_buffers()), rtol=0, atol=0)
    for (name, mine), (stock_name, theirs) in zip(ours.named_parameters(), stock.named_parameters(), strict=True):
        assert name == stock_name, "The same weights are tied."
        assert torch.equal((mine == 0).all(-1), (theirs == 0).all(-1)), name
        assert mine.std().item() == pytest.approx(theirs.std().item(), rel=5 / math.sqrt(mine.numel())), name


def test_the_seed_decides_and_the_global_generator_is_left_alone():
    before = torch.get_rng_state()
    heads = [
        ParallelPlugin().from_config(AutoModelForCausalLM, models.tiny_config(), seed).lm_head.weight
        for seed in (0, 0, 1)
    ]
    assert torch.equal(heads[0], heads[1])
    assert not torch.equal(heads[0], heads[2])
    assert torch.equal(torch.get_rng_state(), before)


def test_ranks_that_drew_from_different_seeds_take_the_model_of_rank_zero(pool, tmp_path):
    pool.run(1, _from_config, "llama", "tp=1", tmp_path / "one", 0)
    pool.run(2, lambda: _from_config("llama", "tp=2", tmp_path / "two", dist.get_rank()))
    torch.testing.assert_close(saved_weights(tmp_path / "two"), saved_weights(tmp_path / "one"), rtol=0, atol=0)


def test_from_config_takes_a_matrix_that_a_parametrization_reads():
    config = transformers.Wav2Vec2Config(num_hidden_layers=1, hidden_size=48, conv_dim=[8] * 7, intermediate_size=8)
    model = ParallelPlugin().from_config(transformers.AutoModelForCTC, config)
    assert model(torch.randn(1, 4000)).logits.isfinite().all()


def test_a_pending_model_can_be_pickled():
    model = ParallelPlugin().from_config(AutoModelForCausalLM, models.tiny_config())
    torch.testing.assert_close(pickle.loads(pickle.dumps(model)).state_dict(), model.state_dict(), rtol=0, atol=0)


def test_from_config_keeps_what_only_a_constructor_sets():
    class Own(transformers.PreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.table, self.doubled = nn.Parameter(torch.eye(3)), nn.Parameter(torch.eye(3))
            self.doubled.data.mul_(2)
            self.linear, self.rotation = nn.Linear(3, 3), nn.Linear(3, 3)
            self.post_init()
            self.linear.weight.data.fill_(3).div_(2)
            nn.init.orthogonal_(self.rotation.weight)

    model = ParallelPlugin().from_config(Own, transformers.PreTrainedConfig())
    assert isinstance(model.linear.weight, LazyTensor)
    assert torch.equal(model.linear.weight, torch.full((3, 3), 1.5))
    assert torch.equal(model.table + model.doubled, 3 * torch.eye(3))
    torch.testing.assert_close(model.rotation.weight @ model.rotation.weight.T, torch.eye(3))


def _loading(folder, head, prepare=lambda model: model, **options):
    """Loads through the plugin on ranks, and in the stock way for the reference."""

    def load(_):
        torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)
        auto_class = models.auto_class(head)
        loader = (
            (lambda *args, **kw: ParallelPlugin().from_pretrained(auto_class, *args, **kw))
            if dist.is_initialized()
            else auto_class.from_pretrained
        )
        return prepare(loader(folder, dtype=torch.float32, **options))

    return load


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", "tp=2,pp=2"),
        ("gpt2", "tp=2,dp_shard=2"),
        ("mixtral", "tp=2,dp_shard=2"),
        ("qwen3_moe", "tp=2"),
        ("qwen3_moe", "tp=2,ep=2"),
        ("t5", "tp=2"),
        ("vit", "tp=2"),
    ],
)
@pytest.mark.parametrize("file_size", ["8KB", "1GB"])
@pytest.mark.sampled(every_axis=False)
def test_from_pretrained_converts_dtypes_and_keys(pool, tmp_path, family, layout, file_size):
    models.tiny_model(family).bfloat16().save_pretrained(tmp_path, max_shard_size=file_size)
    assert_parity(pool, Case(family, prepare=_loading(tmp_path, models.ENCODERS.get(family, "CausalLM"))), layout)


def test_legacy_names_and_a_head_that_the_file_lacks(pool, tmp_path):
    models.tiny_model("bert").save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    legacy = {name.replace("LayerNorm.weight", "LayerNorm.gamma"): tensor.clone() for name, tensor in tensors.items()}
    save_file(legacy, tmp_path / "model.safetensors", {"format": "pt"})
    head = "SequenceClassification"
    _, report = ParallelPlugin().from_pretrained(models.auto_class(head), tmp_path, output_loading_info=True)
    assert {name.split(".")[-2] for name in report["missing_keys"]} == {"classifier", "dense"}
    assert_parity(pool, Case("bert", head, prepare=_loading(tmp_path, head)), "tp=2,dp_replicate=2")


def _resize_and_adapt(model):
    model.resize_token_embeddings(70)
    model = models.with_lora(model, modules_to_save=["input_layernorm"])
    untouched = model.get_base_model().model.layers[0].mlp.up_proj.base_layer.weight
    assert isinstance(untouched, LazyTensor) == dist.is_initialized()
    return model


@pytest.mark.sweep
def test_a_pending_model_can_be_resized_and_given_adapters(pool, tmp_path):
    models.tiny_model(tie_word_embeddings=True).save_pretrained(tmp_path)
    assert_parity(pool, Case(prepare=_loading(tmp_path, "CausalLM", _resize_and_adapt)), "tp=2,pp=2")


def _values_read(layout, folder):
    counts, read = [], SafetensorsFile._read
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            SafetensorsFile, "_read", lambda *args: (counts.append(box_shape(args[2]).numel()), read(*args))[1]
        )
        plugin = plugin_for(layout)
        model = plugin.from_pretrained(AutoModelForCausalLM, folder)
        assert not counts
        Case().trainer(folder, plugin, model=model)
    return sum(counts), sum(getattr(p, "to_local", p.detach)().numel() for p in model.parameters())


@pytest.mark.parametrize("layout", ["tp=2,dp_shard=2", "pp=2"])
def test_each_rank_reads_exactly_its_share(pool, tmp_path, layout):
    models.tiny_model("mixtral").save_pretrained(tmp_path)
    assert "experts.0.w1" in "".join(load_file(tmp_path / "model.safetensors"))
    for read, held in pool.run(ranks_for(layout), _values_read, layout, tmp_path):
        assert read == held


def _whole_parameters_alive(layout, folder):
    from hf_parallel.weights.sharded import ShardedWeights

    model, alive, fill = models.tiny_model(), [], ShardedWeights.fill
    originals = [weakref.ref(parameter) for parameter in model.parameters() if parameter.ndim > 1]
    gc.disable()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            ShardedWeights, "fill", lambda *args: (alive.append(sum(p() is not None for p in originals)), fill(*args))
        )
        Case().trainer(folder, plugin_for(layout), model=model)
    gc.enable()
    return alive, sum(parameter() is not None for parameter in originals)


@pytest.mark.parametrize("layout", ["tp=2", "tp=2,pp=2,dp_shard=2"])
def test_a_model_that_the_script_loaded_is_released_tensor_by_tensor(pool, tmp_path, layout):
    for alive, left in pool.run(ranks_for(layout), _whole_parameters_alive, layout, tmp_path):
        assert sorted(set(alive), reverse=True) == list(range(alive[0], 0, -1))
        assert alive[0] == 30 if layout == "tp=2" else alive[0] <= 16
        assert left == 0


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:-9])])
def test_a_missing_or_truncated_file_is_named(tmp_path, damage):
    models.tiny_model().save_pretrained(tmp_path, max_shard_size="20KB")
    name = max(json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"].values())
    damage(tmp_path / name)
    with pytest.raises(ValueError, match=f"{name}: it is missing, cut short"):
        ParallelPlugin().from_pretrained(AutoModelForCausalLM, tmp_path)
