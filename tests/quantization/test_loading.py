"""What a rank holds of a quantized model, and what is refused."""

import gc
import logging
import subprocess
import sys
import weakref
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import peft
import pytest
import torch
from accelerate import Accelerator
from torch import nn

from hf_parallel.distributed.shard_spec import local
from hf_parallel.modeling.quantized import is_packed, is_quantized
from hf_parallel.quantization.loading import from_pretrained_quantized
from hf_parallel.weights.lazy_tensor import LazyTensor, read, read_whole
from tests.support import models
from tests.support.parity import plugin_for, refusal
from tests.support.quantized import SIZES, Quantized

sweep = pytest.mark.sweep
# Loads as a plugin that shards weights does, with no ranks.
PACKING = SimpleNamespace(
    from_pretrained=lambda kind, name, **kw: from_pretrained_quantized(kind, name, kw, packs=True)
)


def _dequantized_by_the_library(layer):
    if type(layer) is nn.Linear:
        return getattr(layer.weight, "get_original_weight", layer.weight.dequantize)()
    return peft.utils.integrations.dequantize_module_weight(layer)


@pytest.mark.parametrize(
    ("format", "how", "sizes"),
    [
        ("nf4-double", "loading", {}),
        ("nf4-double", "stored", {"hidden_size": 72, "intermediate_size": 250}),  # Runs cross the ends of rows.
        pytest.param("nf4-double", "loading", {"intermediate_size": 17000}, marks=sweep),  # several slabs, long rows
        pytest.param("fp4", "loading", {"hidden_size": 72, "intermediate_size": 250}, marks=sweep),
        pytest.param("nf4-float-storage", "stored", {}, marks=sweep),
        *(
            pytest.param(format, how, {}, marks=sweep)
            for format in ("ao-int8", "ao-int8-groups", "ao-int8-tensor", "ao-float8", "ao-intx")
            for how in ("loading", "stored")
        ),
    ],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float32, marks=sweep)])
def test_any_range_of_inputs_has_the_librarys_values(tmp_path, format, how, sizes, dtype):
    case = Quantized(config=SIZES | sizes | {"num_hidden_layers": 1}, format=format, how=how, dtype=dtype)
    stock, ours = case.write(tmp_path).load(), case.load(PACKING)
    assert all(isinstance(parameter, LazyTensor) for parameter in ours.parameters())
    layers = {name: layer for name, layer in ours.named_modules() if is_packed(layer)}
    assert len(layers) == 7
    for name, layer in layers.items():
        expected, form, rows = _dequantized_by_the_library(stock.get_submodule(name)), layer.format, layer.weight
        for inputs in (range(form.width), range(5, 40), range(37, form.width - 2), range(64, form.width)):
            shard = torch.cat([read(rows, (range(3, len(rows)), span)) for span in form.byte_spans(inputs)], 1)
            assert torch.equal(form.dequantize(form.unpack(shard, inputs), inputs, dtype), expected[3:, inputs])


@sweep
@pytest.mark.parametrize("how", ["loading", "stored"])
def test_int8_has_the_librarys_codes_and_scales(tmp_path, how):
    case = Quantized(format="int8", how=how).write(tmp_path)
    theirs, ours = (model.model.layers[0].mlp.down_proj for model in (case.load(), case.load(PACKING)))
    parts = ours.format.unpack(read_whole(ours.weight), ours.inputs)
    assert torch.equal(parts["codes"], theirs.weight.data) and torch.equal(parts["scales"][:, 0], theirs.weight.SCB)


def test_prepare_model_for_kbit_training_reads_no_weight(tmp_path):
    case = Quantized(dtype=torch.bfloat16).write(tmp_path)
    stock, ours = (peft.prepare_model_for_kbit_training(case.load(plugin)) for plugin in (None, PACKING))
    assert all(isinstance(parameter, LazyTensor) for parameter in ours.parameters())
    assert ours.lm_head.weight.dtype == torch.float32
    assert torch.equal(read_whole(ours.lm_head.weight), stock.lm_head.weight)
    ours.model.norm.weight.data.zero_()  # `data` is still the parameter's memory.
    assert not ours.model.norm.weight.any()


def test_the_packed_model_runs_before_it_is_sharded_and_is_not_saved(tmp_path):
    case, ids = Quantized().write(tmp_path), torch.tensor([[5, 9, 20, 7]])
    model = case.load(PACKING)
    torch.testing.assert_close(model(ids).logits, case.load()(ids).logits)
    with pytest.raises(ValueError, match="not serializable"):
        model.save_pretrained(tmp_path / "packed")


def test_an_input_that_was_cast_like_the_weight_is_refused(tmp_path):
    layer = Quantized().write(tmp_path).load(PACKING).model.layers[0].mlp.up_proj
    with pytest.raises(ValueError, match="Leave that layer unquantized"):
        layer(torch.ones(1, layer.in_features).to(layer.weight.dtype))


def _packed_bytes(model):
    return sum(local(layer.weight).untyped_storage().nbytes() for layer in model.modules() if is_packed(layer))


def _held(case, layout, folder):
    """As a share of the whole, and the number of the library's weights that are alive."""
    whole = sum(
        layer.weight.numel() for layer in replace(case, how="loading").load(PACKING).modules() if is_packed(layer)
    )
    model = case.model(plugin := plugin_for(layout))
    originals = [weakref.ref(layer.weight) for layer in model.modules() if is_quantized(layer)]
    trainer = case.trainer(folder, plugin, model)
    gc.collect()
    return _packed_bytes(trainer.model) / whole, sum(original() is not None for original in originals)


@sweep
@pytest.mark.parametrize("layout", ["dp_shard=2", "tp=2", "pp=2"])
@pytest.mark.parametrize("how", ["loading", "whole"])
def test_a_rank_keeps_only_its_share(pool, tmp_path, layout, how):
    case = Quantized(config=SIZES | {"hidden_size": 512, "intermediate_size": 1024}, how=how).write(tmp_path)
    for share, alive in pool.run(2, _held, case, layout, tmp_path):
        assert 0.45 < share < 0.55 and not alive


def _bytes_after_the_forward_pass(case, folder):
    trainer, seen = case.trainer(folder, plugin_for("dp_shard=2"), max_steps=1), []

    def count(*_):
        tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter))
        storages = [tensor.untyped_storage() for tensor in tensors if tensor.dtype == torch.uint8]
        seen.append(sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()))

    count()
    trainer.model.get_base_model().model.norm.register_forward_hook(count)
    trainer.train()
    return (seen[1] - seen[0]) / _packed_bytes(trainer.model)


@sweep
def test_fsdp_frees_a_blocks_weights_until_its_backward_pass(pool, tmp_path):
    """Kept, they would add twice a rank's share. Of 8 blocks, FSDP's buffers hold about two."""
    case = Quantized(config=SIZES | {"num_hidden_layers": 8}).write(tmp_path)
    assert max(pool.run(2, _bytes_after_the_forward_pass, case, tmp_path)) < 1


def _warnings(case, folder):
    with mock.patch.object(logging.getLogger("hf_parallel"), "warning") as warning:
        case.trainer(folder, plugin_for("tp=2"))
    return [call.args[0] % call.args[1:] for call in warning.call_args_list]


@sweep
def test_a_layer_that_stays_whole_gets_a_warning(pool, tmp_path):
    case = Quantized(prepare=partial(models.with_lora, use_dora=True, target_modules=["down_proj"])).write(tmp_path)
    (warning,), others = pool.run(2, _warnings, case, tmp_path)
    assert "stay whole" in warning and "not plain LoRA" in warning and "mlp.down_proj" in warning and not others
    assert pool.run(2, _warnings, Quantized().write(tmp_path), tmp_path) == [[], []]


def _as_gptq(model):
    model.hf_quantizer.quantization_config.quant_method = "gptq"
    return models.with_lora(model)


@sweep
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "ao-dynamic"}, "it quantizes its inputs too"),
        ({"format": "ao-int8", "how": "by hand", "prepare": lambda model: model}, "this one has none"),
        ({"how": "whole", "prepare": _as_gptq}, "quantized with gptq cannot be sharded"),
    ],
)
def test_refusals(pool, tmp_path, options, message):
    assert message in refusal(pool, Quantized(**options).write(tmp_path), "tp=2")


def _save_without_adapters(case, folder):
    model = case.load(plugin := plugin_for("pp=2"))
    plugin.prepare(Accelerator(cpu=True), model)
    model.save_pretrained(folder)


@sweep
def test_packed_rows_are_never_saved(pool, tmp_path):
    case = Quantized(how="whole").write(tmp_path)
    assert "this one has none" in pool.refusal(2, _save_without_adapters, case, tmp_path / "saved")
    assert not list(tmp_path.glob("saved/*"))


def _after_a_refusal(case, folder):
    model, ids = case.model(), torch.tensor([[5, 9, 20, 7]])
    before = model(ids).logits
    with pytest.raises(ValueError, match="matches no module"):
        case.trainer(folder, plugin_for({"tp_size": 2, "plan": {"nothing": "colwise"}}), model)
    return any(map(is_packed, model.modules())), torch.equal(model(ids).logits, before)


@sweep
@pytest.mark.parametrize("format", ["nf4-double", "int8", "ao-int8"])
def test_a_refusal_leaves_the_librarys_layers(pool, tmp_path, format):
    case = Quantized(format=format, how="whole").write(tmp_path)
    assert pool.run(2, _after_a_refusal, case, tmp_path) == [(False, True)] * 2


@sweep
def test_the_libraries_are_not_imported_for_a_plain_model():
    script = "import sys, hf_parallel.plugin, hf_parallel.integrations.prepare; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", script], check=True, timeout=120, capture_output=True, text=True)
    assert not {"hf_parallel.quantization.bnb", "hf_parallel.quantization.ao", "bitsandbytes"} & {
        *imported.stdout.split()
    }
