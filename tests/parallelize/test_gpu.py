"""The parity cases on GPUs over NCCL, against the stock Trainer on the CPU. Each runs if there are enough devices."""

import math

import pytest
import torch
import transformers

from tests.support import models
from tests.support.parity import LENGTHS, Case, assert_parity, ranks_for, reference, run_case
from tests.support.pool import Pool

pytestmark = pytest.mark.gpu

AXES = ["dp_replicate=1", "dp_replicate=2", "dp_shard=2", "tp=2", "cp=2", "pp=2"]
LAYOUTS = [
    *AXES,
    "tp=2,sequence_parallel=true",
    "cp=2,cp_method=ulysses",
    *(f"pp=2,pp_schedule={name}" for name in ("gpipe", "1f1b", "interleaved", "zbv", "dualpipev")),
    *("tp=2,pp=2", "cp=2,pp=2", "tp=2,cp=2", "pp=2,dp_shard=2", "tp=2,dp_shard=2", "cp=2,dp_shard=2", "cp=4", "tp=4"),
    "tp=2,cp=2,pp=2",
]
FUSED = {"head_dim": 8, "tie_word_embeddings": True}  # The fused kernels take multiples of 8.
PACKED = {"collator": transformers.DataCollatorWithFlattening(), "train_data": models.samples(LENGTHS)}
LLAMA = Case(config=FUSED, accumulation=2, eval_data=models.samples([13] * 7), predict=True)
CASES = {
    "packed": Case(config=FUSED, **PACKED),
    "windows and caps": Case("gemma2", config=FUSED),
    "checkpointed": Case(config=FUSED, args={"activation_checkpointing": True, "max_grad_norm": 0.01}),
    "lora": Case(config=FUSED, prepare=models.with_lora),
    "experts": Case("mixtral", config=FUSED),
    "gpt2": Case("gpt2"),
    "bert": Case("bert"),
}


@pytest.fixture(scope="module")
def all_gpus():
    ranks = Pool("cuda")
    yield ranks
    ranks.close()


@pytest.fixture
def gpus(all_gpus, layout):
    if torch.cuda.device_count() < ranks_for(layout):
        pytest.skip(f"needs {ranks_for(layout)} CUDA devices")
    return all_gpus


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_equals_one_process(gpus, layout):
    assert_parity(gpus, LLAMA, layout)


@pytest.mark.parametrize("layout", AXES)
@pytest.mark.parametrize("name", CASES)
def test_every_kind_of_case_equals_one_process(gpus, layout, name):
    assert_parity(gpus, CASES[name], layout)


@pytest.mark.parametrize("layout", AXES)
@pytest.mark.parametrize("data", [{}, PACKED], ids=["padded", "packed"])
def test_bf16_equals_fp32_to_its_rounding(gpus, layout, data, tmp_path):
    expected = reference(Case(config=FUSED, **data))
    case = Case(config=FUSED, args={"bf16": True}, **data)
    for rank in gpus.run(ranks_for(layout), run_case, case, layout, tmp_path):
        for name in ("loss", "grad_norm", "eval_loss"):
            assert math.isclose(rank[name][0], expected[name][0], rel_tol=2**-5), name
