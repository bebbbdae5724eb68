"""`hf-parallel plan`."""

import json
import subprocess
import sys

import pytest
import transformers

import hf_parallel
from hf_parallel.cli.main import main
from tests.support import models
from tests.support.launching import ROOT

LLAMA_405B = ROOT / "benchmarks/models/llama-405b.json"


@pytest.fixture
def plan(tmp_path, capsys):
    def run(*flags, config=None):
        (config or models.tiny_config()).save_pretrained(tmp_path)
        try:
            code = main(["plan", str(tmp_path), "--devices=4", "--seq-len=16", "--global-batch=8", *map(str, flags)])
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("name", "flags"), [("best.yaml", ["--lora", "--precision=pure-bf16"]), ("best.json", ["--checkpointing"])]
)
def test_the_best_layout_is_written_as_a_file_that_loads(plan, tmp_path, name, flags):
    code, out, _ = plan("--json", "--output", tmp_path / name, *flags)
    layouts = json.loads(out)["layouts"]
    assert code == 0 and layouts == sorted(layouts, key=lambda layout: layout["step_seconds"])
    plugin = hf_parallel.ParallelPlugin.from_spec(tmp_path / name)
    assert plugin.sizes(4) == layouts[0]["sizes"]
    assert plugin == hf_parallel.ParallelPlugin.from_spec(layouts[0]["spec"])


def test_the_table_is_labelled_and_explains_the_others(plan, tmp_path):
    code, out, _ = plan("--timeline", tmp_path / "best.png", config=models.tiny_config("t5"))
    assert code == 0 and (tmp_path / "best.png").read_bytes().startswith(b"\x89PNG")
    for words in ("estimates", "--per_device_train_batch_size", "cp_size does not work for this 't5' model"):
        assert words in out


def test_nothing_fits(plan, tmp_path):
    code, _, error = plan("--memory=20KB", "--output", tmp_path / "best.yaml")
    assert code == 1 and "memory is short by" in error and not (tmp_path / "best.yaml").exists()


@pytest.mark.parametrize(
    "flag",
    ["--memory=80", "--devices=0", "--device-kind=abacus", "--link=-1", "--timeline=a.txt", "--output=no/a.yaml"],
)
def test_a_bad_flag_gets_one_line(plan, flag):
    code, out, error = plan(flag)
    assert (code, out, error.count("\n")) == (2, "", 1) and flag.partition("=")[0] in error


def test_a_models_own_code_runs_only_when_trusted(plan, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    (tmp_path / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "print('own code ran')\n"
        "class OwnConfig(LlamaConfig): model_type = 'own'\n"
        "class Own(LlamaForCausalLM): config_class = OwnConfig\n"
    )
    kind = type("OwnConfig", (transformers.LlamaConfig,), {"model_type": "own"})
    config = kind(
        **models.CONFIGS["llama"], auto_map={"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    )
    code, out, error = plan(config=config)
    assert (code, out) == (2, "") and "--trust-remote-code" in error
    code, out, _ = plan("--trust-remote-code", config=config)
    assert code == 0 and "own code ran" in out


def test_help_does_not_wait_for_torch():
    script = "import sys; sys.modules['torch'] = None; from hf_parallel.cli.main import main; main(['plan', '--help'])"
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60, check=True)
    assert "--global-batch" in finished.stdout


@pytest.mark.sweep
def test_llama_405b_on_1024_devices(capsys):
    flags = ["--devices=1024", "--memory=80GB", "--seq-len=8192", "--global-batch=2048", "--checkpointing", "--json"]
    assert main(["plan", str(LLAMA_405B), *flags]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["parameters"] == 405_853_388_800
    for layout in found["layouts"]:
        assert layout["sizes"]["tp"] <= 8 and layout["memory"]["peak"] <= found["usable_memory"]
        assert layout["global_batch"] == 2048


def _plan(folder, config, *flags):
    config.save_pretrained(folder)
    return main(["plan", str(folder), "--devices", "2", "--seq-len", "16", "--global-batch", "2", *flags])


def test_a_given_layout_is_estimated_alone(plan):
    code, out, _ = plan("--json", "--parallel_config=dp_shard=4,ep=2", config=models.tiny_config("mixtral"))
    (layout,) = json.loads(out)["layouts"]
    assert (code, layout["spec"]) == (0, "dp_shard=4,ep=2") and layout["traffic"]["expert"] > 0


@pytest.mark.parametrize(
    ("family", "size", "remedy"),
    [("mixtral", 3, "sizes work: 1, 2, 4."), ("gpt_oss", 4, "sizes work: 1, 2."), ("llama", 2, "only ep_size=1 works")],
)
def test_an_expert_size_that_cannot_work_gets_one_line_with_those_that_do(plan, family, size, remedy):
    code, out, error = plan(f"--parallel_config=ep={size}", config=models.tiny_config(family))
    assert (code, out, error.count("\n")) == (2, "", 1) and remedy in error


@pytest.mark.sweep
def test_gpt_oss_120b_fits_on_64_h100s(plan):
    flags = "--devices=64", "--seq-len=4096", "--global-batch=128", "--checkpointing", "--json"
    code, out, _ = plan(*flags, config=transformers.GptOssConfig())
    found = json.loads(out)
    assert code == 0 and found["parameters"] == 116_829_156_672
    assert found["layouts"][0]["config"]["ep_size"] > 1
    assert all(layout["memory"]["peak"] <= found["usable_memory"] for layout in found["layouts"])


def test_planning_lora_on_stacked_experts(tmp_path):
    assert _plan(tmp_path, models.tiny_config("mixtral"), "--lora", "2") == 0


def test_what_a_command_leaves_out_of_a_model_is_said(tmp_path, capsys):
    extras = {"quantization_config": {"quant_method": "gptq"}, "auto_map": {"AutoModelForCausalLM": "own.Model"}}
    assert _plan(tmp_path, models.tiny_config(**extras)) == 0
    notes = capsys.readouterr().err
    assert "dequantized" in notes and "--trust-remote-code" in notes


def test_frozen_weights_are_16_bits_wide_unless_told(plan):
    def frozen(*flags):
        (layout,) = json.loads(plan("--json", "--parallel_config=dp_replicate=4", *flags)[1])["layouts"]
        return layout["memory"]["weights"] - layout["memory"]["gradients"]

    assert frozen("--frozen-bits=32") == 2 * frozen("--lora") > 2 * frozen("--frozen-bits=8") > 0


@pytest.mark.sweep
def test_the_flags_of_a_run_name_its_checkpointing_and_optimizer(plan):
    out = plan("--checkpoint-every=2", "--offload-checkpoints", "--optimizer=adafactor", "--compile")[1]
    assert """_kwargs '{"every_n_layers": 2, "offload": true}' --optim adafactor --torch_compile""" in out
    assert plan("--no-checkpointing", "--checkpoint-every=2")[0] == 2


@pytest.mark.sweep
def test_checkpointing_is_advised_where_it_helps(capsys):
    model = str(ROOT / "benchmarks/models/llama-70b.json")
    assert main(["plan", model, "--devices=32", "--seq-len=16384", "--global-batch=32", "--json"]) == 0
    advised = json.loads(capsys.readouterr().out)["layouts"][0]
    assert advised["activation_checkpointing"] and advised["mfu"] > 0.25
