"""That the speed harness runs, and that its checks can fail. No time is compared here."""

import json
import subprocess
import sys

import pytest

from tests.support.launching import ROOT

sys.path.insert(0, str(ROOT / "benchmarks"))
import results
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
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")

    record = _speed(tmp_path, "dp", "--only", "ours", "--rounds", "2", "--earlier", tmp_path / "speed.json")
    assert len(record["results"]["short: ours, dp_replicate=2"]["round_seconds"]) == 2
    (verdict,) = record["verdicts"]
    assert verdict["speed"]["peer"].endswith("†")
    assert "†" not in verdict["ours"]
    assert "Not from this run" in (tmp_path / "speed.md").read_text()


def _results(contest):
    figures = {"tokens_per_second": 100, "peak_bytes": 100, "losses": [3.0, 2.0, 1.0], "first_norm": 1.0}
    return {entrant.key: dict(figures) for entrant in contest.entrants}


def test_we_meet_the_fastest_peer_for_speed_and_the_leanest_for_memory():
    contest = contests(SETTINGS)[0]
    found, (ours, fast, lean, *_) = _results(contest), contest.entrants
    found[ours.key].update(tokens_per_second=210, peak_bytes=25)
    found[fast.key].update(tokens_per_second=200)
    found[lean.key].update(peak_bytes=50)
    (verdict,) = results.verdicts([contest], found)
    assert verdict["speed"] == {"ratio": 1.05, "target": 1.1, "met": False, "peer": fast.name}
    assert verdict["memory"] == {"ratio": 0.5, "target": 0.6, "met": True, "peer": lean.name}


def test_the_fastest_round_counts_with_the_highest_peak():
    rounds = [{"step_seconds": seconds, "peak_bytes": peak} for seconds, peak in [(3, 9), (2, 7), (4, 8)]]
    assert results.over_rounds(rounds) == {"step_seconds": 2, "peak_bytes": 9, "round_seconds": [3, 2, 4]}


@pytest.mark.parametrize("change", [{"losses": [3.0, 2.0, 1.001]}, {"first_norm": 2.0}])
def test_an_entrant_that_computes_something_else_is_named(change):
    contest = contests(SETTINGS)[0]
    found = _results(contest)
    assert not list(results.disagreements([contest], found, SETTINGS))
    found[contest.entrants[-1].key].update(change)
    (fault,) = results.disagreements([contest], found, SETTINGS)
    assert contest.entrants[-1].key in fault


@pytest.mark.parametrize("growing", [None, "seconds", "bytes", "reserved", "objects"])
def test_the_check_for_growth_sees_each_kind(growing):
    figures = {"seconds": [1.0] * 200, "bytes": [2**28] * 200, "reserved": [2**29] * 200, "objects": [10**5] * 2}
    if growing:
        figures[growing] = [value * (1 + step / 200) for step, value in enumerate(figures[growing])]
    assert steady.judge([figures])[1] == (growing is None)
