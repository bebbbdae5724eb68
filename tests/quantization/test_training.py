"""QLoRA on each axis gives the result of the stock Trainer with the same quantization."""

import pytest

from tests.support.parity import assert_parity
from tests.support.quantized import Quantized

AXES = ["dp_shard=2", "tp=2", "pp=2", "cp=2", "dp_replicate=2"]


@pytest.mark.parametrize("layout", AXES)
@pytest.mark.parametrize("format", ["nf4-double", "int8", "ao-int8"])
def test_each_axis(pool, tmp_path, format, layout):
    assert_parity(pool, Quantized(format=format).write(tmp_path), layout)
