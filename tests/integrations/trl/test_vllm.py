"""A vLLM server gets from ranks the weights and the prompts that it gets from one process."""

from functools import cache
from tempfile import TemporaryDirectory

import pytest

from tests.support import models
from tests.support.parity import assert_close, ranks_for
from tests.support.quantized import SIZES
from tests.support.trl_runs import AXES, Run, in_four_bits
from tests.support.vllm_server import Server, as_if_vllm_were_installed

RUNS = {
    "tied": Run("GRPO", samples=True, config={"tie_word_embeddings": True}),
    "LoRA": Run("GRPO", samples=True, lora={"modules_to_save": ["norm"]}),
    "DoRA": Run("RLOO", samples=True, lora={"use_dora": True}),
    "QLoRA": Run("GRPO", samples=True, lora={}, config=SIZES, options=in_four_bits, evaluates=False),
    "distillation": Run("Distillation", samples=True),
    "experts": Run("GRPO", samples=True, family="mixtral"),
}


def _logs(run, folder, layout, url):
    with as_if_vllm_were_installed():
        return run.results(folder, layout, use_vllm=True, vllm_mode="server", vllm_server_base_url=url)[0]


@cache
def _in_one_process(run):
    with Server(models.tiny_model(run.family, **run.config)) as server, TemporaryDirectory() as folder:
        return server, _logs(run, folder, None, server.url)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        *((name, layout) for name in ("tied", "LoRA") for layout in [*AXES, "pp=2,dp_shard=2"]),
        *(("DoRA", "tp=2"), ("DoRA", "pp=2"), ("distillation", "tp=2"), ("experts", "ep=2")),
        *(("QLoRA", layout) for layout in ("tp=2", "pp=2", "dp_shard=2")),
    ],
)
@pytest.mark.sweep
def test_weights_arrive_whole_merged_and_once(pool, tmp_path, name, layout):
    expected, expected_logs = _in_one_process(run := RUNS[name])
    with Server(models.tiny_model(run.family, **run.config)) as server:
        logs = pool.run(ranks_for(layout), _logs, run, tmp_path, layout, server.url)[0]
    assert server.prompts == expected.prompts
    assert len(server.updates) == 2 + run.evaluates  # once for each step
    for weights, right in zip(server.updates, expected.updates, strict=True):
        assert weights.keys() == right.keys() == dict(server.model.named_parameters()).keys()
        for key, tensor in weights.items():
            assert_close(tensor, right[key], key)
    assert_close([each["grad_norm"] for each in logs[:2]], [each["grad_norm"] for each in expected_logs[:2]], "norm")
