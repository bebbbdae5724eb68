"""A rank reads only its experts, in each format in which they are published, and saves the ordinary one."""

import json
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from hf_parallel.distributed.shard_spec import slabs
from hf_parallel.weights import safetensors_files, sharded
from tests.support import models
from tests.support.parity import Case, assert_blocks_match, held_blocks, plugin_for, saved_weights


def _vision_language(features):
    config = models.OTHERS["qwen3_vl"]
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": features, "num_hidden_layers": 2}
    return Case("qwen3_vl_moe", "ImageTextToText", config | {"text_config": config["text_config"] | experts})


def _as_mxfp4(name, stack):
    if stack.ndim < 3:
        return {name: stack}
    shape = len(stack), stack.shape[2], stack.shape[1] // 32
    blocks, scales = torch.randint(256, (*shape, 16)), torch.randint(120, 124, shape)
    return {f"{name}_blocks": blocks.byte(), f"{name}_scales": scales.byte()}


def _as_fp8(name, matrix):
    return {name: matrix.to(torch.float8_e4m3fn), f"{name}_scale_inv": 1 + torch.rand([n // 8 for n in matrix.shape])}


# A model, how its experts are stored, what its config says of that, and how to ask for them unpacked.
FORMATS = {
    "one by one": (Case("mixtral"), lambda name, matrix: {name: matrix}, None, None),
    "transposed": (_vision_language(8), lambda name, stack: {name: stack.mT.contiguous()}, None, None),
    "mxfp4": (
        Case("gpt_oss", config={"hidden_size": 32, "intermediate_size": 32, "num_local_experts": 8}),
        _as_mxfp4,
        {"quant_method": "mxfp4"},
        partial(transformers.Mxfp4Config, dequantize=True),
    ),
    "fp8": (
        Case("deepseek_v3"),
        _as_fp8,
        {"quant_method": "fp8", "weight_block_size": [8, 8], "activation_scheme": "dynamic"},
        partial(transformers.FineGrainedFP8Config, dequantize=True, weight_block_size=(8, 8)),
    ),
}


def _loaded(load, folder, name):
    case, _, _, unpacking = FORMATS[name]
    options = {"quantization_config": unpacking(), "dtype": torch.bfloat16} if unpacking else {}
    return load(models.auto_class(case.head or "CausalLM"), str(folder), **options)


def _bytes_read_and_blocks(folder, name):
    sizes, stock, plugin = [], safetensors_files.SafetensorsFile._read, plugin_for("ep=2")

    def read(file, key, box):
        values = stock(file, key, box)
        sizes.append(values.nbytes * (".experts." in key))
        return values

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(safetensors_files.SafetensorsFile, "_read", read)
        patch.setattr(sharded, "slabs", partial(slabs, elements=1))  # one expert at a time, as at real sizes
        trainer = FORMATS[name][0].trainer(folder / "run", plugin, _loaded(plugin.from_pretrained, folder, name))
    return sum(sizes), held_blocks(trainer)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.sampled(every_axis=False)
def test_a_rank_reads_only_its_experts(pool, tmp_path, name):
    case, stored, quantization, _ = FORMATS[name]
    case.model().save_pretrained(tmp_path)
    tensors = {}
    for key, tensor in saved_weights(tmp_path).items():
        tensors |= stored(key, tensor) if ".experts." in key else {key: tensor}
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    if quantization:
        config = tmp_path / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": quantization}))

    expected = _loaded(lambda auto, *args, **options: auto.from_pretrained(*args, **options), tmp_path, name)
    sizes, blocks = zip(*pool.run(2, _bytes_read_and_blocks, tmp_path, name), strict=True)
    assert_blocks_match(blocks, held_blocks(Case().trainer(tmp_path, model=expected)), "the loaded value")
    assert sizes == (sum(tensor.nbytes for key, tensor in tensors.items() if ".experts." in key) / 2,) * 2


@pytest.mark.parametrize("layout", ["ep=2", "tp=2"])
@pytest.mark.sweep
def test_stacks_that_loading_may_transpose_are_saved_as_one_process_saves_them(pool, tmp_path, layout):
    case = _vision_language(12)  # Then a stack is square, and nothing would show that it was turned.
    case.model().save_pretrained(tmp_path / "alone")
    pool.run(2, lambda: case.trainer(tmp_path / "ranks", plugin_for(layout)).save_model())
    torch.testing.assert_close(*(load_file(tmp_path / each / "model.safetensors") for each in ("ranks", "alone")))
