"""`SFTTrainer` with packing and flash attention, as TRL recommends."""

from unittest import mock

import pytest

from tests.integrations.trl.test_trainers import _run
from tests.support import models
from tests.support.gpu_kernels import flash_attention, hub_kernels, with_attention, with_hub_kernels
from tests.support.parity import assert_close, ranks_for


def _with_kernels(folder, run, layout):
    model = with_attention("flash_attention_2")(with_hub_kernels(models.tiny_model()))
    with flash_attention(), hub_kernels(), mock.patch.object(models, "tiny_model", return_value=model):
        steps, evaluation = _run(str(folder), run, layout, 4, 2)
    return [[step["loss"], step["grad_norm"]] for step in steps], evaluation["eval_loss"]


@pytest.mark.sweep
@pytest.mark.parametrize("layout", ["cp=2", "pp=2", "tp=2,sequence_parallel=true", "dp_shard=2,num_microbatches=2"])
@pytest.mark.parametrize("run", ["packing", "padding free"])
def test_equals_one_process(pool, tmp_path, run, layout):
    expected = _with_kernels(tmp_path, run, None)
    for rank in pool.run(ranks_for(layout), _with_kernels, tmp_path, run, layout):
        for pair in zip(rank, expected, strict=True):
            assert_close(*pair, "losses and gradient norms")
