"""That the speed harness runs, and that its checks can fail. No time is compared here."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
import transformers

from hf_parallel.ops import onednn
from hf_parallel.utils import cpu_malloc
from tests.support.launching import ROOT

sys.path.insert(0, str(ROOT / "benchmarks"))
import entrants
import results
import speed
import steady
from contests import Settings, contests

SETTINGS = Settings("model", ranks=2, device="cpu", steps=2, rows_times=1, length_times=1.0)


def _speed(folder, *options):
    command = [sys.executable, "benchmarks/speed.py", "--model", "benchmarks/tiny_llama.json", "--output", folder]
    command += ["--length-times", "0.05", *options]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=400)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return json.loads((folder / "speed.json").read_text())


@pytest.mark.sweep
def test_every_entrant_trains_alike_and_earlier_results_are_marked(tmp_path):
    record = _speed(tmp_path)
    assert [verdict["contest"] for verdict in record["verdicts"]] == ["pp", "cp", "chat", "tp", "dp", "fsdp"]
    assert not any(verdict["absent"] for verdict in record["verdicts"])
    assert "no one has oneDNN or kept memory" in (tmp_path / "speed.md").read_text()
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")

    record = _speed(tmp_path, "dp", "--only", "ours", "--rounds", "2", "--earlier", tmp_path / "speed.json")
    assert len(record["results"]["short: ours, dp_replicate=2"]["rounds"]) == 2
    (verdict,) = record["verdicts"]
    assert verdict["speed"]["peer"].endswith("†")
    assert "†" not in verdict["ours"]
    assert "Not from this run" in (tmp_path / "speed.md").read_text()


@pytest.mark.sweep
def test_the_one_gpu_contests_train_alike_on_a_cpu(tmp_path):
    record = _speed(tmp_path, "full", "lora", "--only", "2 rows", "--steps", "1")
    assert [verdict["contest"] for verdict in record["verdicts"]] == ["full", "lora"]
    assert len(record["results"]) == 8  # ours, the Trainer with and without checkpointing, and TRL
    assert "Liger needs a GPU" in (tmp_path / "speed.md").read_text()


@pytest.mark.sweep
def test_our_expert_parallelism_and_the_stock_one_train_alike(tmp_path):
    (verdict,) = _speed(tmp_path, "moe", "--model", "benchmarks/tiny_moe.json")["verdicts"]
    assert not verdict["absent"]


@pytest.mark.sweep
def test_compiled_entrants_train_alike(tmp_path):
    record = _speed(tmp_path, "dp", "--quick", "--compiler", "aot_eager")
    assert [key.endswith("compiled") for key in record["results"]] == [False, False, True, True]


def _chosen(folder, *flags, gpus=0):
    with mock.patch.object(sys, "argv", ["speed.py", "--output", str(folder), *flags]):
        options = speed.parse()
    return speed.choose(options, speed.settle(options, gpus))


def test_the_machine_decides_the_contests_and_gpus_run_everyone_compiled(tmp_path):
    names = {gpus: [contest.name for contest in _chosen(tmp_path, gpus=gpus)[0]] for gpus in (0, 1, 2)}
    assert names[1] == ["full", "lora"]
    assert names[2] == names[0] + names[1]
    assert not any(entrant.compiled for entrant in _chosen(tmp_path)[1])
    _, eager = _chosen(tmp_path, "--compiler", "none", gpus=2)
    assert not any(entrant.compiled for entrant in eager)
    assert {*_chosen(tmp_path, gpus=2)[1]} >= {*eager, *(replace(entrant, compiled=True) for entrant in eager)}


def test_a_quick_run_keeps_the_fastest_and_the_leanest_peer(tmp_path):
    names = [entrant.name for entrant in _chosen(tmp_path, "pp", "--quick")[1]]
    assert names == ["ours, pp=2", "DDP, 4 rows at a time", "one process, 1 row at a time"]


@pytest.mark.parametrize(("contest", "gpus", "message"), [("lora", 0, "needs a GPU"), ("pp", 1, "at least 2 ranks")])
def test_a_contest_that_cannot_run_says_why(tmp_path, contest, gpus, message):
    with pytest.raises(SystemExit, match=message):
        _chosen(tmp_path, contest, gpus=gpus)


@pytest.mark.parametrize(("name", "size"), [("llama-1b.json", 1_235_814_400), ("llama-8b.json", 8_030_261_248)])
def test_the_one_gpu_models_have_llamas_sizes(name, size):
    config = transformers.AutoConfig.from_pretrained(ROOT / "benchmarks/models" / name)
    with torch.device("meta"):
        assert transformers.AutoModelForCausalLM.from_config(config).num_parameters() == size


@pytest.mark.parametrize(
    ("tuning", "keepers", "has_onednn"),
    [("none", [], False), ("shared", ["peer", "ours"], False), ("ours", ["ours"], True)],
)
def test_what_only_cpus_gain_goes_to_whom_the_results_say(monkeypatch, tuning, keepers, has_onednn):
    keep = cpu_malloc.keep_freed_memory.__wrapped__
    monkeypatch.setattr(entrants, "keep_freed_memory", keep)
    monkeypatch.setattr(onednn, "_is_mkl_slow", lambda: True)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", True)
    with mock.patch.dict(os.environ, clear=True), mock.patch.object(cpu_malloc.ctypes, "CDLL") as libc:
        entrants.tune_cpu(tuning)
        by_a_peer = libc.called
        keep()  # as our step does
        assert ["peer"] * by_a_peer + ["ours"] * libc.called == keepers
    assert onednn.prefers_onednn(torch.empty(256, 256)) == has_onednn


def _results(contest):
    one_round = {"step_seconds": 1, "tokens_per_second": 100, "peak_bytes": 100, "losses": [3.0, 2.0, 1.0]}
    return {entrant.key: results.over_rounds([one_round | {"first_norm": 1.0}] * 2) for entrant in contest.entrants}


def test_we_meet_the_fastest_peer_for_speed_and_the_leanest_for_memory():
    contest = contests(SETTINGS)[0]
    found, (ours, fast, lean, *_) = _results(contest), contest.entrants
    found[ours.key].update(tokens_per_second=210, peak_bytes=25)
    found[fast.key].update(tokens_per_second=200)
    found[lean.key].update(peak_bytes=50)
    (verdict,) = results.verdicts([contest], found)
    assert verdict["speed"] == {"ratio": 1.05, "target": 1.1, "met": False, "peer": fast.name}
    assert verdict["memory"] == {"ratio": 0.5, "target": 0.6, "met": True, "peer": lean.name}


def test_on_one_gpu_we_meet_the_fastest_peer_for_memory_too():
    contest = contests(SETTINGS)[-1]
    found, (*_, fast, lean) = _results(contest), contest.entrants
    found[fast.key].update(tokens_per_second=200, peak_bytes=200)
    found[lean.key].update(peak_bytes=50)
    (verdict,) = results.verdicts([contest], found)
    assert verdict["memory"] == {"ratio": 0.5, "target": 0.7, "met": True, "peer": fast.name}


def test_the_fastest_round_counts_with_the_highest_peak():
    rounds = [{"step_seconds": seconds, "losses": [seconds], "first_norm": 1} for seconds in (3, 2, 4)]
    measured = [each | {"peak_bytes": peak} for each, peak in zip(rounds, (9, 7, 8), strict=True)]
    assert results.over_rounds(measured) == {**rounds[1], "peak_bytes": 9, "rounds": rounds}


@pytest.mark.parametrize("change", [{"losses": [3.0, 2.0, 1.001]}, {"first_norm": 2.0}])
@pytest.mark.parametrize(("place", "turn"), [(-1, 1), (-1, 2), (0, 2)])
def test_an_entrant_that_computes_something_else_in_any_round_is_named(change, place, turn):
    contest = contests(SETTINGS)[0]
    found, key = _results(contest), contest.entrants[place].key
    assert not list(results.disagreements([contest], found, SETTINGS))
    found[key]["rounds"][turn - 1].update(change)
    (fault,) = results.disagreements([contest], found, SETTINGS)
    assert fault.startswith(f"In round {turn}, `{key}`")


@pytest.mark.parametrize("growing", [None, "seconds", "bytes", "reserved", "objects"])
def test_the_check_for_growth_sees_each_kind(growing):
    figures = {"seconds": [1.0] * 200, "bytes": [2**28] * 200, "reserved": [2**29] * 200, "objects": [10**5] * 2}
    if growing:
        figures[growing] = [value * (1 + step / 200) for step, value in enumerate(figures[growing])]
    assert steady.judge([figures])[1] == (growing is None)
