"""`hf-parallel check` passes on this machine, names what was planted, and outlives ranks that crash or hang.

Its ranks are forks of this process, so they have whatever a test has patched.
"""

import json
import math
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from hf_parallel.check import attention, collectives, suite
from hf_parallel.check.placement import Placement
from hf_parallel.cli.main import main
from hf_parallel.context_parallel import kernels
from hf_parallel.engine import grad_sync
from tests.support import models
from tests.support.flash import flash_on_the_cpu
from tests.support.launching import ROOT, launch

AXES = ["tp", "tp_sequence", "cp_ring", "cp_ulysses", "pp", "ep", "dp_shard", "dp_replicate"]
on_cpu_forks = pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="needs forked ranks")


def cases_in(path):
    return {case["name"]: case for case in json.loads(path.read_text())["cases"]}


def statuses(cases, start=""):
    return {name.removeprefix(start): case["status"] for name, case in cases.items() if name.startswith(start)}


@pytest.fixture
def report(tmp_path):
    return tmp_path / "report.json"


@pytest.fixture
def check(report, capsys):
    def run(*words):
        children = set(multiprocessing.active_children())
        code = main(["check", "--output", str(report), *map(str, words)])
        assert set(multiprocessing.active_children()) <= children
        return code, cases_in(report), capsys.readouterr().out

    return run


def on_second_rank(monkeypatch, name, fault):
    sound = collectives.COLLECTIVES[name]
    monkeypatch.setitem(collectives.COLLECTIVES, name, lambda mine: fault() if dist.get_rank() else sound(mine))


def test_it_passes_here_and_plan_takes_its_rates(check, report, tmp_path, capsys):
    training = "train/cp_ring/fp32/eager", "train/tp_sequence/bf16/eager"
    code, cases, printed = check("--only", "collective", "rate", "attention/*/bf16", *training)
    assert code == 0 and f"PASSED: {len(cases)} ok" in printed, printed
    assert all(name in printed for name in cases) and {*training, "attention/ring/bf16"} <= cases.keys()
    assert all(0 <= each["error"] <= each["bound"] == 1e-4 for each in cases[training[0]]["measurements"])
    stock, ours = (cases[name]["measurements"] for name in ("one_process/bf16", training[1]))
    assert [each["bound"] for each in ours[:2]] == [2 * each["error"] for each in stock]
    assert stock[1]["error"] / 2 < ours[1]["error"], "Either it did not run in bf16, or the yardstick is too long."

    data = json.loads(report.read_text())
    assert data["passed"] and data["versions"]["torch"] == torch.__version__ and len(data["devices"]) == data["ranks"]
    models.tiny_config().save_pretrained(tmp_path)
    flags = "--devices=2", "--seq-len=16", "--global-batch=8", "--json", f"--measured={report}"
    assert main(["plan", str(tmp_path), *flags]) == 0
    planned = json.loads(capsys.readouterr().out)["device"]
    assert {"flops", "half_flops", "memory_rate"} <= data["rates"].keys()
    assert data["rates"].items() <= planned.items() and planned["memory"] == data["devices"][0]["memory"]


@on_cpu_forks
def test_a_fault_in_a_kernel_is_named(check, monkeypatch):
    def with_own_output(kernel, grad, query, key, value, out, lse):
        """Right for a single tile, and wrong in a ring."""
        return sound(kernel, grad, query, key, value, *kernel.forward(query, key, value))

    sound = kernels.CpuFlash.backward
    monkeypatch.setattr(kernels.CpuFlash, "backward", with_own_output)
    code, cases, printed = check("--only", "attention/cpu_flash/bf16", "attention/unfused/fp32")
    assert code == 1 and statuses(cases, "attention/") == {"cpu_flash/bf16": "failed", "unfused/fp32": "ok"}
    wrong = [each["of"] for each in cases["attention/cpu_flash/bf16"]["measurements"] if each["error"] > each["bound"]]
    assert wrong and all("gradient" in what for what in wrong)
    assert "FAILED: 2 ok, 1 failed.\n  attention/cpu_flash/bf16" in printed


@on_cpu_forks
@pytest.mark.sweep
def test_a_missing_gradient_all_reduce_is_named(check, monkeypatch):
    monkeypatch.setattr(grad_sync, "_all_reduce", lambda axis, gradients: None)
    code, cases, printed = check("--only", "train/tp_sequence/*/eager")
    assert code == 1 and statuses(cases, "train/tp_sequence/") == {"fp32/eager": "failed", "bf16/eager": "failed"}
    assert "norm.weight in step" in printed  # Under sequence parallelism, each rank has a term of a norm's gradient.


@on_cpu_forks
@pytest.mark.sweep
def test_ranks_that_crash_hang_or_raise_do_not_take_the_report_with_them(check, monkeypatch):
    on_second_rank(monkeypatch, "all_gather", lambda: os.kill(os.getpid(), signal.SIGKILL))
    on_second_rank(monkeypatch, "reduce_scatter", lambda: time.sleep(600))
    on_second_rank(monkeypatch, "all_to_all", lambda: 1 / 0)
    real = suite.cases
    monkeypatch.setattr(
        suite, "cases", lambda *at: (replace(c, most_seconds=6) if "/reduce" in c.name else c for c in real(*at))
    )
    code, cases, _ = check("--only", "collective/[abrs]*", "rate/matmul")
    assert code == 1 and statuses(cases, "collective/") == {
        **dict.fromkeys(["broadcast", "all_reduce", "send_recv"], "ok"),
        **{"all_gather": "crashed", "reduce_scatter": "hung", "all_to_all": "error"},
    }
    assert cases["collective/all_gather"]["note"].startswith("Rank 1 was ended by a signal")
    assert "in try_collective" in cases["collective/reduce_scatter"]["log"]
    assert cases["collective/all_to_all"]["note"] == "Rank 1 raised ZeroDivisionError: division by zero"
    assert (cases["rate/matmul"]["status"], cases["rate/matmul"]["note"]) == (
        "skipped",
        "It needs collective/all_gather.",
    )


@on_cpu_forks
def test_where_ranks_share_a_gpu_the_axes_that_gloo_cannot_serve_are_skipped(check, monkeypatch):
    monkeypatch.setattr(Placement, "shares_gpus", True)
    on_second_rank(monkeypatch, "send_recv", lambda: os._exit(1))
    code, cases, _ = check("--only", "train/pp/fp32", "rate/links")
    assert code == 0 and set(statuses(cases, "train/").values()) == {"skipped"}
    assert cases["train/pp/fp32/eager"]["note"] == "It needs collective/send_recv."
    assert cases["collective/send_recv"]["note"].startswith("Gloo lacks it on a GPU")
    assert cases["rate/links"]["status"] == "skipped"


@on_cpu_forks
def test_what_the_time_limit_cuts_off_is_not_called_a_pass(check, monkeypatch):
    on_second_rank(monkeypatch, "broadcast", lambda: time.sleep(600))
    code, cases, printed = check("--only", "collective", "--time-limit=1")
    assert code == 1 and set(statuses(cases, "collective/").values()) == {"out of time"} and "INCOMPLETE" in printed


@on_cpu_forks
def test_a_result_that_is_not_a_number_fails_and_the_report_is_still_json(check, report, monkeypatch):
    sound = kernels.Unfused.forward
    monkeypatch.setattr(kernels.Unfused, "forward", lambda *given: [each * math.nan for each in sound(*given)])
    code, cases, _ = check("--only", "attention/unfused/fp32", "--ranks=1")
    assert code == 1 and cases["attention/unfused/fp32"]["measurements"][0]["error"] == "inf"
    json.loads(report.read_text(), parse_constant=pytest.fail)


def test_every_kernel_has_a_case():
    tried = {subject.kernel for subject in attention.KERNELS.values()}
    assert set(kernels.Kernel.__subclasses__()) == tried | {kernels.CudaVarlen}
    with flash_on_the_cpu():
        findings = attention.try_ring(Placement(1, 1, gpus=0), "fp32")
    assert "CudaVarlen" in findings.note and all(each.holds for each in findings.measurements)


@pytest.mark.parametrize(
    ("gpus", "ranks", "expected"),
    [
        (0, None, "2 CPU ranks over gloo"),
        (1, None, "2 GPU ranks over gloo, 2 on 1 GPU"),
        (1, 1, "1 GPU rank over nccl"),
        (8, None, "8 GPU ranks over nccl"),
    ],
)
def test_the_ranks_follow_from_the_gpus(monkeypatch, gpus, ranks, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert str(Placement.here(ranks)) == expected


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--only=training", "No case matches 'training'"),
        ("--ranks=0", "--ranks"),
        ("--ranks=65", "At most 64"),
        ("--timeout=soon", "--timeout"),
        ("--output=no/such/folder.json", "--output"),
    ],
)
def test_bad_input_is_one_line(report, capsys, flag, cause):
    try:
        code = main(["check", f"--output={report}", flag])
    except SystemExit as stop:
        code = stop.code
    out, error = capsys.readouterr()
    assert (code, out, error.count("\n")) == (2, "", 1) and cause in error and not report.exists()


@pytest.mark.sweep
def test_the_whole_check_passes_without_datasets_or_pytest(tmp_path):
    script = (
        "import sys; sys.modules.update(datasets=None, pytest=None); from hf_parallel.cli.main import main; "
        "sys.exit(main(['check']))"
    )
    variables = dict(os.environ, PYTHONPATH=str(ROOT), HF_HUB_OFFLINE="1")
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout + done.stderr
    cases = cases_in(tmp_path / "hf-parallel-check.json")
    assert statuses(cases, "train/").keys() > {
        f"{axis}/{precision}/{mode}"
        for axis in AXES
        for precision in ("fp32", "bf16")
        for mode in ("eager", "compiled")
    }
    assert torch.cuda.is_available() or set(statuses(cases).values()) == {"ok"}


@pytest.mark.sweep
@pytest.mark.parametrize("ranks", [1, 3, 4])
def test_other_numbers_of_ranks(check, ranks):
    code, cases, printed = check("--only", "collective", "train/*/*/eager", f"--ranks={ranks}")
    assert code == 0 and len(statuses(cases, "train/")) == 2 * (len(AXES) if ranks > 1 else 1), printed


@pytest.mark.sweep
@on_cpu_forks
def test_under_a_launcher_it_uses_its_ranks_and_goes_on_after_a_crash(report, tmp_path):
    (script := tmp_path / "with_fault.py").write_text(
        "import os, sys\n"
        "from hf_parallel.check.collectives import COLLECTIVES\n"
        "from hf_parallel.cli.main import main\n"
        "if os.environ['RANK'] == '1': COLLECTIVES['send_recv'] = lambda mine: os._exit(7)\n"
        "sys.exit(main(sys.argv[1:]))\n"
    )
    only = "collective", "rate/links", "train/tp/fp32/eager"
    code, output = launch(script, "check", "--output", report, "--only", *only, options=["--mixed_precision=bf16"])
    bad = {name: status for name, status in statuses(cases_in(report)).items() if status != "ok"}
    assert code == 1 and bad.keys() == {"collective/send_recv"} and output.count("FAILED: ") == 1, output
