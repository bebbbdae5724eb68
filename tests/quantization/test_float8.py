"""FP8 training through torchao, with its products emulated."""

from dataclasses import replace
from functools import partial

import pytest

from tests.support import models
from tests.support.parity import Case, plugin_for, refusal
from tests.support.quantized import SIZES, assert_as_close_as_one_process

pytestmark = pytest.mark.sweep
LAYOUTS = ["dp_shard=2", "tp=2", "tp=2,sequence_parallel=true", "pp=2", "cp=2", "dp_replicate=2"]


def _in_float8(model, recipe="tensorwise", **options):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = replace(Float8LinearConfig.from_recipe_name(recipe), emulate=True, **options)
    return convert_to_float8_training(model, config=config, module_filter_fn=lambda _, name: name != "lm_head")


EXACT = Case(config=SIZES)
CASES = {recipe: Case(config=SIZES, prepare=partial(_in_float8, recipe=recipe)) for recipe in ("tensorwise", "rowwise")}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("recipe", CASES)
def test_each_axis(pool, recipe, layout):
    assert_as_close_as_one_process(pool, CASES[recipe], EXACT, layout)


def test_with_lora(pool):
    case = Case(config=SIZES, prepare=lambda model: models.with_lora(_in_float8(model)))
    assert_as_close_as_one_process(pool, case, Case(config=SIZES, prepare=models.with_lora), "tp=2,dp_shard=2")


def test_with_experts(pool):
    case = Case("mixtral", prepare=_in_float8, config={"initializer_range": 0.05})
    assert_as_close_as_one_process(pool, case, Case("mixtral", config=case.config), "dp_shard=2,ep=2")


def _shapes(layout, folder):
    mlp = CASES["tensorwise"].trainer(folder, plugin_for(layout)).model.model.layers[0].mlp
    return [tuple(layer.weight.shape) for layer in (mlp.up_proj, mlp.down_proj)]


def test_its_layers_are_sharded(pool, tmp_path):
    assert pool.run(2, _shapes, "tp=2", tmp_path) == [[(96, 128), (128, 96)]] * 2


def test_all_gathering_in_float8_is_refused(pool):
    case = Case(config=SIZES, prepare=partial(_in_float8, enable_fsdp_float8_all_gather=True))
    assert "enable_fsdp_float8_all_gather=False" in refusal(pool, case, "dp_shard=2")
