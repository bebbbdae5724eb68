"""`hf-parallel verify` catches planted faults, and says where they are."""

import contextlib
import io
import json
import subprocess
import sys
import tempfile
from unittest import mock

import pytest
from transformers import AutoConfig

from hf_parallel.cli.main import main
from hf_parallel.context_parallel.key_ranges import KeyRanges
from hf_parallel.plans import Attention, registry
from hf_parallel.tensor_parallel.style import Sharding
from tests.support import models
from tests.support.launching import ROOT, launch


def saved_config(folder, family):
    AutoConfig.for_model(family, num_hidden_layers=8).save_pretrained(folder)
    return str(folder)


def command(*words):
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.redirect_stderr(printed):
        return main(["verify", *map(str, words)]), printed.getvalue()


@pytest.mark.sweep
def test_the_command_starts_its_ranks_and_prints_a_table(tmp_path):
    words = ["verify", saved_config(tmp_path, "qwen3"), "--parallel_config", "tp=2,pp=2"]
    done = subprocess.run(
        [sys.executable, "-m", "hf_parallel.cli.main", *words], capture_output=True, text=True, cwd=ROOT, timeout=200
    )
    of_torchao = "/torchao/", "register_constant()"  # It warns when Transformers imports it.
    others = [line for line in done.stderr.splitlines() if not any(word in line for word in of_torchao)]
    assert (done.returncode, others) == (0, [])
    assert "on 4 x cpu" in done.stdout
    assert [line.split()[0] for line in done.stdout.splitlines() if line.endswith(" ok")] == ["padded", "packed"]


@pytest.mark.sweep
def test_the_command_uses_a_launcher_s_ranks(tmp_path):
    words = ["verify", saved_config(tmp_path, "llama"), "--parallel_config", "cp=2"]
    code, output = launch("-m", "hf_parallel.cli.main", *words, ranks=4)
    assert code == 0, output
    assert output.count("on 4 x cpu: dp_replicate=2, cp=2") == 1


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_the_command_starts_the_ranks_that_experts_need(tmp_path, family):
    words = ["verify", saved_config(tmp_path, family), "--parallel_config", "ep=2"]
    done = subprocess.run(
        [sys.executable, "-m", "hf_parallel.cli.main", *words], capture_output=True, text=True, cwd=ROOT, timeout=200
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "on 2 x cpu: dp_replicate=2, ep=2" in done.stdout


def _without_gradient_sums():
    return mock.patch.object(Sharding, "all_reduce_gradients", lambda self, parameters: None)


def _with_wrong_plan():
    wrong = Attention(["query_key_value"], "dense", packing="stacked", head_size="head_size")
    return mock.patch.dict(registry._plans, gpt_neox=registry.Plan({"attention": wrong}))


def _without_padding_mask():
    build = KeyRanges.__init__
    return mock.patch.object(KeyRanges, "__init__", lambda self, first, stop, _, **more: build(self, first, stop, None))


def _without_document_mask():
    return mock.patch("hf_parallel.context_parallel.key_ranges.document_starts", lambda *_: None)


@pytest.mark.parametrize(
    ("fault", "family", "layout", "batch", "culprit"),
    [
        (_without_gradient_sums, "qwen3", "tp=2", "padded", "model.layers.7.self_attn.k_norm: the gradient of its"),
        (_with_wrong_plan, "gpt_neox", "tp=2", "padded", "gpt_neox.layers.0.attention.dense: its output"),
        (_without_padding_mask, "llama", "cp=2", "padded", "model.layers.0.self_attn.o_proj: its output"),
        (_without_document_mask, "llama", "cp=2", "packed", "model.layers.0.self_attn.o_proj: its output"),
    ],
)
def test_planted_faults_are_caught_and_located(pool, tmp_path, fault, family, layout, batch, culprit):
    def with_fault(*words):
        with fault():
            return command(*words)

    (code, printed), other = pool.run(2, with_fault, saved_config(tmp_path, family), "--parallel_config", layout)
    assert (code, other) == (1, (1, ""))
    assert f"On the {batch} batch, the first to differ from one process is {culprit}" in printed


def test_real_weights_are_read(pool, tmp_path):
    losses = []
    for scale in (1, 0.5):
        model = models.tiny_model("gpt2", resid_pdrop=0.5)
        model.lm_head.weight.data *= scale
        model.save_pretrained(tmp_path)
        (code, printed), _ = pool.run(2, command, tmp_path, "--parallel_config", "tp=2", "--real-weights")
        assert code == 0, printed
        losses.append(float(printed.split("padded")[1].split()[0]))
    assert losses[0] > losses[1]


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        ("auto", "hf-parallel plan"),
        ("tq=2", "Unknown key 'tq'"),
        ("pp=2,pp_schedule=1f1b,pp_partition=3+4", "adds up to 7 blocks, but the model has 8"),
        ("ep=2", "only ep_size=1 works"),
        ("tp=8,dp_shard=64", "accelerate launch"),
    ],
)
def test_a_bad_layout_is_one_line(tmp_path, layout, cause):
    code, printed = command(saved_config(tmp_path, "llama"), "--parallel_config", layout)
    assert (code, printed.count("\n")) == (2, 1)
    assert cause in printed


def test_an_unknown_model_or_flag_is_one_line(tmp_path, capsys):
    code, printed = command(tmp_path / "nothing", "--parallel_config", "tp=2")
    assert (code, printed.count("\n")) == (2, 1)
    assert "nothing" in printed
    with pytest.raises(SystemExit, match="2"):
        main(["verify", "gpt2", "--parallel_config", "tp=2", "--timeout", "soon"])
    assert capsys.readouterr().err.count("\n") == 1


def test_help_does_not_wait_for_torch():
    script = "import sys, atexit; atexit.register(lambda: print('torch' in sys.modules))\n"
    script += "from hf_parallel.cli.main import main; main(['verify', '--help'])"
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True, timeout=60)
    assert "--real-weights" in printed
    assert printed.endswith("False\n")


@pytest.mark.sweep
def test_remote_code_runs_only_when_trusted(pool, tmp_path):
    (tmp_path / "own.py").write_text(
        f"import pathlib, transformers\npathlib.Path({str(tmp_path / 'ran')!r}).touch()\n"
        "class OwnConfig(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(transformers.LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    code = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": code}))
    code, printed = command(tmp_path, "--parallel_config", "tp=2")
    assert (code, (tmp_path / "ran").exists()) == (2, False)
    assert "--trust-remote-code" in printed

    def trusting():
        with mock.patch("transformers.dynamic_module_utils.HF_MODULES_CACHE", tempfile.mkdtemp(dir=tmp_path)):
            return command(tmp_path, "--parallel_config", "tp=2", "--trust-remote-code")

    (code, printed), _ = pool.run(2, trusting)
    assert code == 0, printed
    assert printed.startswith("OwnModel, a tiny model")
