"""The default group's timeout, and how launched processes end."""

import atexit
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator, InitProcessGroupKwargs, PartialState

import hf_parallel
from hf_parallel.cli.runner import run_script
from hf_parallel.distributed import launch
from tests.support.parity import Case, plugin_for

HOURS = timedelta(hours=2)


def _assert_timeout(expected):
    assert dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout == expected
    assert dist.group.WORLD.get_group_store().timeout == expected


def _parsed(folder):
    parser = transformers.HfArgumentParser(transformers.TrainingArguments)
    parser.parse_args_into_dataclasses(["--output_dir", folder, "--ddp_timeout", "7200"])


TIMEOUTS = {
    "stock arguments": lambda folder: transformers.TrainingArguments(folder, ddp_timeout=7200),
    "our arguments": lambda folder: hf_parallel.TrainingArguments(folder, ddp_timeout=7200),
    "flag": _parsed,
    "accelerator": lambda _: Accelerator(kwargs_handlers=[InitProcessGroupKwargs(timeout=HOURS)]),
    "state": lambda _: PartialState(timeout=HOURS),
}


@pytest.mark.parametrize("given_by", TIMEOUTS)
@pytest.mark.sampled(every_axis=False)
def test_a_timeout_holds_as_soon_as_it_is_given(pool, tmp_path, given_by):
    def script():
        dist.distributed_c10d.default_pg_timeout = timedelta(minutes=10)  # as NCCL's is
        hf_parallel.ParallelPlugin()
        _assert_timeout(timedelta(minutes=30))
        TIMEOUTS[given_by](str(tmp_path))
        _assert_timeout(HOURS)
        transformers.TrainingArguments(str(tmp_path))
        _assert_timeout(HOURS)

    assert pool.exit_codes(2, script) == [0, 0]


def test_under_the_runner_a_script_waits_for_its_data_as_long_as_ddp_timeout_says(pool, tmp_path):
    (tmp_path / "script.py").write_text(
        "import pathlib, sys, time, pytest, transformers\n"
        "args = transformers.TrainingArguments(sys.argv[1], ddp_timeout=1)\n"
        "done = pathlib.Path(sys.argv[1], 'done')\n"
        "if args.process_index == 1:\n"
        "    with pytest.raises(RuntimeError, match='1000ms'), args.main_process_first():\n"
        "        pass\n"
        "    done.touch()\n"
        "while not done.exists():\n"
        "    time.sleep(0.01)\n"
    )
    words = [str(tmp_path / "script.py"), str(tmp_path), "--parallel_config", "tp=2"]
    assert pool.exit_codes(2, run_script, words) == [0, 0]


class _SlowToFinalize:
    def __del__(self, sleep=time.sleep):
        sleep(0.2)


def _end_while_a_gloo_worker_waits_for_the_gil(folder):
    atexit._clear()  # Another library's handler might happen to release the GIL.
    group = Case().trainer(folder, plugin_for("tp=2"))._parallel.mesh.tp.group
    sys.slow_to_finalize = _SlowToFinalize()
    if dist.get_rank() == 1:
        time.sleep(0.1)  # so that on the first rank the worker is the last to hold the tensor
    sys.setswitchinterval(100)
    dist.all_reduce(torch.ones(3), group=group, async_op=True)
    end = time.monotonic() + 0.5
    while time.monotonic() < end:
        pass


def test_ranks_exit_cleanly_right_after_a_collective(pool, tmp_path):
    assert pool.exit_codes(2, _end_while_a_gloo_worker_waits_for_the_gil, tmp_path) == [0, 0]


def _wait_with_a_collective_in_flight():
    group = dist.new_group()
    if dist.get_rank() == 1:
        dist.barrier()
    work = dist.all_reduce(torch.ones(3), group=group, async_op=True)
    if dist.get_rank() == 0:
        launch._wait_for_gloo_workers()
        assert not work.is_completed()
        dist.barrier()
    work.wait()


def test_the_wait_at_exit_is_not_for_other_ranks(pool):
    pool.run(2, _wait_with_a_collective_in_flight)
