"""What `plan --measured` makes of a report, and of a file that is none."""

import json

import pytest

from hf_parallel.check.report import Report
from hf_parallel.check.results import START, Result
from hf_parallel.cli.main import main
from hf_parallel.estimator.hardware import GIB, KINDS
from tests.support import models


@pytest.fixture
def report(tmp_path):
    """Of two GPUs in one node, the second of which is slower and smaller."""
    written = Report({}, {})
    written.add(Result(START, "ok"), [{"kind": "a100", "memory": size * GIB} for size in (80, 40)])
    written.add(Result("rate/matmul", "ok"), [{"half_flops": 2e14}, {"half_flops": 1e14}])
    written.add(Result("rate/links", "ok"), [{"link_rate": 2e10, "latency": each} for each in (1e-5, 2e-5)])
    written.write(path := tmp_path / "report.json")
    return path


@pytest.fixture
def plan(report, capsys):
    def run(*flags):
        models.tiny_config().save_pretrained(report.parent)
        job = "--devices=2", "--seq-len=16", "--global-batch=8"
        try:
            code = main(["plan", str(report.parent), *job, f"--measured={report}", *flags])
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return run


def test_the_slowest_rank_counts_and_flags_count_more(plan):
    code, out, _ = plan("--json", "--link=5")
    planned = json.loads(out)
    expected = {"name": "a100", "memory": 40 * GIB, "half_flops": 1e14, "latency": 2e-5, "link_rate": 5e9}
    assert code == 0 and expected.items() <= planned["device"].items()
    assert planned["device"]["network_rate"] == KINDS["a100"].network_rate
    assert "measured" in planned["note"] and "none was measured" not in planned["note"]


def changed(**changes):
    return lambda text: json.dumps(json.loads(text) | changes)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[: len(text) // 2], "not valid JSON"),
        (lambda text: "", "not valid JSON"),
        (lambda text: "[]", "not a report"),
        (changed(format="hf-parallel check 2"), "not a report"),
        (changed(rates={}), "has no rates"),
        (changed(rates=[1]), "damaged"),
        (changed(rates={"flops": 0}), "flops must be a number above 0"),
        (changed(rates={"flops": "fast"}), "flops must be a number above 0"),
        (changed(rates={"link_rate": float("nan")}), "link_rate must be a number above 0"),
        (changed(rates={"memory": 1}), "unknown rate, 'memory'"),
        (changed(devices=[]), "damaged"),
        (changed(devices=[{"kind": "abacus", "memory": 1}]), "damaged"),
        (changed(devices=[{"kind": "h100", "memory": None}]), "memory must be a number above 0"),
    ],
)
def test_a_damaged_report_is_refused_in_one_line(plan, report, damage, cause):
    report.write_text(damage(report.read_text()))
    code, out, error = plan()
    assert (code, out, error.count("\n")) == (2, "", 1) and cause in error and str(report) in error


@pytest.mark.parametrize(
    ("flag", "cause"), [("--measured=none.json", "No such file"), ("--device-kind=l4", "not allowed")]
)
def test_a_missing_report_or_a_second_kind_is_refused_in_one_line(plan, flag, cause):
    code, out, error = plan(flag)
    assert (code, out, error.count("\n")) == (2, "", 1) and cause in error
