"""`hf-parallel trl`: TRL's own scripts, from the file that `trl` takes."""

import json
import os
import shlex
import subprocess
import sys

import pytest
import transformers
import trl
import yaml

from hf_parallel.cli.main import main
from hf_parallel.cli.trl import launch_command
from tests.support import models
from tests.support.launching import ROOT
from tests.support.parity import assert_close
from tests.support.trl_runs import texts


@pytest.mark.parametrize(
    ("settings", "flags", "expected"),
    [
        ({"parallel_config": "tp=2,pp=2"}, [], "--nproc_per_node=4"),
        ({"parallel_config": {"tp_size": 2}, "num_processes": 6}, [], "--nproc_per_node=6"),
        ({"env": {"HF_PARALLEL_CONFIG": "cp=3"}}, [], "--nproc_per_node=3"),
        ({"parallel_config": "tp=2"}, ["--num_machines", "2", "--num_processes=8"], "--nnodes=2 --nproc_per_node=4"),
    ],
)
def test_the_launcher_gets_its_options_and_the_script_the_rest(tmp_path, monkeypatch, settings, flags, expected):
    monkeypatch.setattr("torch.accelerator.device_count", lambda: 0)
    (path := tmp_path / "x.yaml").write_text(yaml.safe_dump(settings), encoding="utf-8-sig")
    command = " ".join(launch_command("sft", ["--config", str(path), *flags, "--max_steps", "3"]))
    assert expected in command
    assert command.endswith(f"-m hf_parallel -m trl.scripts.sft --config {path} --max_steps 3")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_steps: 3", "No layout"),
        ("- 3", "must map"),
        ("a: [", "not YAML"),
        ("accelerate_config: zero3", "dp_shard"),
    ],
)
def test_a_file_that_cannot_be_used(tmp_path, text, message):
    (path := tmp_path / "x.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        launch_command("sft", ["--config", str(path)])


@pytest.mark.parametrize("parser_class", [transformers.HfArgumentParser, trl.TrlParser])
@pytest.mark.sweep
def test_the_flags_that_plan_prints_are_taken_by_both_parsers(tmp_path, parser_class):
    model, path = ROOT / "benchmarks" / "models" / "llama-1b.json", tmp_path / "layout.yaml"
    assert (
        main(
            [
                "plan",
                str(model),
                "--devices",
                "2",
                "--memory",
                "80GB",
                "--seq-len",
                "512",
                "--global-batch",
                "2",
                "--output",
                str(path),
            ]
        )
        == 0
    )
    flags = shlex.split(path.read_text().splitlines()[0].partition(" with ")[2])
    assert parser_class(trl.SFTConfig).parse_args(flags).bf16 is True


def _norms(folder, script, layout):
    models.tiny_model().save_pretrained(folder / "model")
    models.tiny_model(initializer_range=0.1).save_pretrained(folder / "teacher")
    models.tiny_model(head="SequenceClassification", num_labels=1).save_pretrained(folder / "reward")
    for name in ("model", "reward"):
        models.tiny_tokenizer().save_pretrained(folder / name)
    columns = {"dpo": ("chosen", "rejected"), "kto": ("completion", "label")}.get(script, ())
    texts("prompt", *columns, rows=16).to_json(folder / "data" / "train.jsonl")
    settings = {"model_name_or_path": "model", "dataset_name": "data", "output_dir": "out", "max_steps": 2}
    settings |= {"use_cpu": True, "bf16": False, "logging_steps": 1, "max_completion_length": 5, "optim": "sgd"}
    settings |= {"reward_model_name_or_path": "reward", "teacher_model_name_or_path": "teacher", "report_to": "none"}
    (folder / "x.yaml").write_text(yaml.safe_dump(settings | ({"parallel_config": layout} if layout else {})))
    command = ["hf_parallel.cli.main", "trl", script] if layout else [f"trl.scripts.{script}"]
    environment = dict(os.environ, GLOO_SOCKET_IFNAME="lo", PYTHONPATH=str(ROOT))
    subprocess.run(
        [sys.executable, "-m", *command, "--config", "x.yaml"], cwd=folder, env=environment, timeout=400, check=True
    )
    state = json.loads((folder / "out" / "checkpoint-2" / "trainer_state.json").read_text())
    assert (folder / "out" / "checkpoint-2" / "parallel_checkpoint.json").exists() == bool(layout)
    return [entry["grad_norm"] for entry in state["log_history"]]


@pytest.mark.parametrize(
    ("script", "layout"),
    [("grpo", "pp=2"), ("rloo", "cp=2"), ("distillation", "tp=2"), ("kto", "pp=2"), ("dpo", "tp=2")],
)
@pytest.mark.sweep
def test_a_script_trains_as_in_one_process(tmp_path, script, layout):
    assert_close(_norms(tmp_path / "ranks", script, layout), _norms(tmp_path / "alone", script, None), "gradient norm")
