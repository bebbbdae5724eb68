"""Cases whose model is loaded quantized, by the plugin on ranks and by Transformers for the reference."""

import math
import tempfile
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TorchAoConfig

from hf_parallel.distributed.shard_spec import index
from hf_parallel.quantization.apply import keep_from_repacking
from tests.support import models
from tests.support.parity import Case, ranks_for, reference, run_case

# At tp=2 the MLP's shards end inside a run of 64 values. The scales of its matrices have two factors.
SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "initializer_range": 0.08}


def _four_bits(**options):
    return lambda: BitsAndBytesConfig(load_in_4bit=True, **{f"bnb_4bit_{key}": v for key, v in options.items()})


def torchao_config(name):
    from torchao import quantization as ao
    from torchao.prototype._nf4tensor_api import NF4WeightOnlyConfig

    quiet = {"set_inductor_config": False}
    return {
        "ao-int8": lambda: ao.Int8WeightOnlyConfig(**quiet),
        "ao-int8-groups": lambda: ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(64), **quiet),
        "ao-int8-tensor": lambda: ao.Int8WeightOnlyConfig(granularity=ao.PerTensor(), **quiet),
        "ao-float8": lambda: ao.Float8WeightOnlyConfig(**quiet),
        "ao-intx": lambda: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(64)),
        "ao-nf4": NF4WeightOnlyConfig,
        "ao-dynamic": lambda: ao.Int8DynamicActivationInt8WeightConfig(**quiet),
    }[name]()


_BITSANDBYTES = {
    "nf4-double": _four_bits(quant_type="nf4", use_double_quant=True),
    "nf4-bf16": _four_bits(quant_type="nf4", use_double_quant=True, compute_dtype=torch.bfloat16),
    "fp4": _four_bits(),
    "nf4-float-storage": _four_bits(quant_type="nf4", quant_storage=torch.float32),
    "int8": lambda: BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0),
    "int8-outliers": lambda: BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=2.5),
}


def quantization(name):
    return _BITSANDBYTES[name]() if name in _BITSANDBYTES else TorchAoConfig(torchao_config(name))


@dataclass(eq=False)
class Quantized(Case):
    """`how` is "loading", "stored" for a quantized file, "whole" without the plugin's loader, or "by hand"."""

    config: dict = field(default_factory=SIZES.copy)
    format: str = "nf4-double"
    how: str = "loading"
    dtype: torch.dtype = torch.float32
    prepare: object = models.with_lora
    folder: Path | None = None

    def write(self, folder):
        self.folder = folder / "plain"
        models.tiny_model(self.family, **self.config).save_pretrained(self.folder)
        if self.how == "stored":
            options = {"quantization_config": quantization(self.format), "dtype": self.dtype}
            AutoModelForCausalLM.from_pretrained(self.folder, **options).save_pretrained(folder / "quantized")
            self.folder = folder / "quantized"
        return self

    def load(self, plugin=None):
        options = {"quantization_config": quantization(self.format)} if self.how in ("loading", "whole") else {}
        if plugin and self.how != "whole":
            model = plugin.from_pretrained(AutoModelForCausalLM, self.folder, dtype=self.dtype, **options)
        else:
            model = AutoModelForCausalLM.from_pretrained(self.folder, dtype=self.dtype, **options)
        if self.how == "by hand":
            from torchao.quantization import quantize_

            quantize_(model.base_model if self.format == "ao-nf4" else model, torchao_config(self.format))
        if not plugin:  # Else an evaluation on some CPUs would round the reference's scales.
            keep_from_repacking(model)
        return model

    def model(self, plugin=None):
        model = self.load(plugin)
        torch.manual_seed(0)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "TorchaoLoraLinear was instantiated without")
            return self.prepare(model)

    def trainer(self, folder, plugin=None, model=None, **changes):
        return super().trainer(folder, plugin, self.model(plugin) if model is None else model, **changes)


def assert_as_close_as_one_process(pool, case, exact, layout):
    """The promise for low precision: no further from `exact` than twice as far as the stock Trainer is with `case`."""
    wanted, stock = reference(exact), reference(case)
    with tempfile.TemporaryDirectory() as folder:
        ranks = pool.run(ranks_for(layout), run_case, case, layout, folder)
    gradients = {name: torch.full_like(tensor, math.nan) for name, tensor in wanted["gradients"][0].items()}
    for name, blocks in (entry for rank in ranks for entry in rank["gradients"][0].items()):
        for box, values in blocks:
            gradients[name][index(box)] = values

    def distance(tensors):
        return torch.cat([(tensors[name] - t).flatten() for name, t in wanted["gradients"][0].items()]).norm()

    size = torch.cat([tensor.flatten() for tensor in wanted["gradients"][0].values()]).norm()
    assert 0 < distance(stock["gradients"][0]) < size / 4, "The bound says nothing."
    assert distance(gradients) <= 2 * distance(stock["gradients"][0])
    assert distance(gradients) >= distance(stock["gradients"][0]) / 4, "The ranks did not compute in low precision."
