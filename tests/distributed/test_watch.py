"""A timeout says which rank did not arrive, and says so before it fires."""

import os
import re
import signal
import socket
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import hf_parallel
from hf_parallel.distributed import launch, watch
from hf_parallel.distributed.whereabouts import Answer, diagnosis
from tests.distributed.test_failures import AfterAStep
from tests.support import launching
from tests.support.endings import ending
from tests.support.parity import Case, plugin_for, ranks_for

sweep = pytest.mark.sweep
HOST = re.escape(socket.gethostname())


def _sleep(model):
    time.sleep(100)


def _stop(model):
    os.kill(os.getpid(), signal.SIGSTOP)


def _train(folder, layout, action, rank, timeout):
    plugin = plugin_for(layout)
    dist.barrier()
    trainer = Case().trainer(folder, plugin, ddp_timeout=timeout)
    trainer.add_callback(AfterAStep(action, [rank]))
    trainer.train()


def _absent(message):
    return [line.strip() for line in message.partition("Did not arrive:\n")[2].splitlines()]


STATES = {_sleep: r"busy at test_watch.py:\d+ in _sleep", _stop: "does not answer.*"}
LAYOUTS = [("pp=2", 1), ("tp=2", 0), ("dp_replicate=2", 1), ("dp_shard=2", 0), ("cp=2", 1), ("pp=4", 2)]
LAYOUTS += [("tp=2,pp=2", 3), ("tp=2,dp_shard=2", 1), ("pp=2,dp_replicate=2,pp_schedule=zbv", 2)]
CASES = [(*layout, action) for layout in LAYOUTS for action in STATES]


@pytest.mark.parametrize(("layout", "rank", "action"), [CASES[0], *(pytest.param(*c, marks=sweep) for c in CASES[1:])])
def test_the_rank_that_all_others_wait_for_is_named(pool, tmp_path, layout, rank, action):
    size = ranks_for(layout)
    end = ending(pool, size, _train, tmp_path, layout, action, rank, 8)
    (absent,) = _absent(end.last)
    assert re.fullmatch(f"rank {rank} on {HOST}: {STATES[action]}", absent), end
    assert end.printed.count("Did not arrive") == end.report.count("Did not arrive") == 1, end
    assert not end.count("Traceback"), end


def _join(seconds):
    hf_parallel.ParallelPlugin()
    dist.barrier()
    launch.set_timeout(timedelta(seconds=seconds))


def _as_under_nccl(timeout=16):
    """The call returns at once, the host blocks elsewhere, and the process is ended with no exception."""
    _join(timeout)
    if dist.get_rank() == 1:
        _stop(None)
    dist.all_reduce(torch.ones(1), async_op=True)
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline and not watch._current[0].stall:  # Nothing more is said after that.
        time.sleep(0.05)
    os.kill(os.getpid(), signal.SIGKILL)


def test_it_is_said_before_a_watchdog_would_abort_the_process(pool):
    end = ending(pool, 2, _as_under_nccl)
    assert _absent(end.printed) == _absent(end.last) and re.match("rank 1 .* does not answer", _absent(end.last)[0])


@sweep
def test_a_rank_that_is_late_before_any_trainer_exists_is_named(pool, tmp_path):
    def script():
        args = hf_parallel.TrainingArguments(str(tmp_path), ddp_timeout=4)
        with args.main_process_first():
            _sleep(None)

    assert re.fullmatch(f"rank 0 on {HOST}: {STATES[_sleep]}", *_absent(ending(pool, 2, script).last))


@sweep
def test_a_rank_is_named_while_another_waits_in_the_store(pool):
    def script():
        _join(4)
        if dist.get_rank() == 1:
            _sleep(None)
        dist.new_group(timeout=timedelta(seconds=4))

    end = ending(pool, 2, script)
    assert _absent(end.printed)[0].startswith("rank 1") and _absent(end.last)[0].startswith("rank 1"), end


@sweep
def test_a_rank_that_has_left_is_named(pool, tmp_path):
    end = ending(pool, 2, _train, tmp_path, "tp=2", lambda model: sys.exit(0), 1, 60)
    assert re.fullmatch(f"rank 1 on {HOST}: has exited", *_absent(end.last)), end


@sweep
def test_ranks_that_wait_for_each_other_show_their_lines(pool):
    def script():
        _join(4)
        group = dist.new_group(timeout=timedelta(seconds=4))
        if dist.get_rank() == 0:
            dist.recv(torch.ones(1), src=1, group=group)
        else:
            dist.recv(torch.ones(1), src=0, group=group)

    last = ending(pool, 2, script).last
    assert "Every rank waits for another" in last and len({*re.findall(r"test_watch.py:\d+", last)}) == 2, last


@sweep
def test_a_rank_that_comes_just_in_time_is_not_blamed_for_a_later_failure(pool):
    def script():
        _join(6)
        time.sleep(5 * dist.get_rank())
        dist.barrier()
        time.sleep(1)
        sys.exit(3)

    end = ending(pool, 2, script)
    assert "Did not arrive" in end.printed and "Did not arrive" not in end.report, end


@sweep
def test_nor_is_it_blamed_when_the_rank_that_waited_is_killed(pool):
    def script():
        _join(6)
        time.sleep(5 * dist.get_rank())
        dist.barrier()
        time.sleep(1 + 60 * dist.get_rank())
        os.kill(os.getpid(), signal.SIGKILL)

    end = ending(pool, 2, script)
    assert "Did not arrive" in end.printed and "Did not arrive" not in end.report, end


@sweep
def test_without_torchrun_the_first_rank_may_end_long_before_the_others():
    script = (
        "import hf_parallel, time; a = hf_parallel.TrainingArguments(use_cpu=True); time.sleep(6 * a.process_index)"
    )
    job = ["env", "WORLD_SIZE=2", "MASTER_ADDR=127.0.0.1", f"MASTER_PORT={launching.free_port()}"]
    ranks = [launching.start(*job, f"RANK={n}", f"LOCAL_RANK={n}", sys.executable, "-c", script) for n in range(2)]
    for code, output in [launching.finish(rank, 240) for rank in ranks]:
        assert code == 0 and "TCPStore" not in output, output


@sweep
def test_ranks_that_all_work_alone_for_longer_than_the_timeout_ask_nothing(pool):
    def script():
        _join(2)
        for transfer in [dist.all_reduce(torch.ones(size), async_op=True) for size in (2**22, 1)]:
            transfer.wait()
        time.sleep(4)
        assert watch._current[0]._store.get("news") == b"{}"

    end = ending(pool, 2, script)
    assert not end.report and "waited" not in end.printed, end


def test_a_large_job_is_told_in_a_few_lines():
    answers = {rank: Answer("step.py:1", has_pending=True) for rank in range(4096)} | {77: Answer("data.py:2"), 9: None}
    lines = diagnosis(answers, {rank: f"node{rank // 8}" for rank in answers}).splitlines()
    assert lines[1].startswith("  ranks 0-8, 10-76, 78-4095 on node0, node1") and len(lines[1]) < 200
    assert lines[3].startswith("  rank 9 on node1: does not answer")
    assert lines[4:] == ["  rank 77 on node9: busy at data.py:2"]
