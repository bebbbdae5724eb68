"""Ranks that raise, die or stall."""

import os
import signal
import time
import traceback
from collections import deque
from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import hf_parallel
from tests.support import models
from tests.support.parity import Case, plugin_for, ranks_for, run_case
from tests.support.pool import RankFailure

PROMISED_SECONDS = 30


def _recording_errors(folder, function, *args):
    try:
        function(*args)
    except Exception:
        (folder / f"error{os.environ['RANK']}").write_text(traceback.format_exc())
        raise


def _strike(phase, layout, fault, folder, timeout=1800):
    """The last rank meets `fault` in the given phase."""
    trainer = Case().trainer(
        folder, plugin_for(layout), ddp_timeout=timeout, save_strategy="epoch", eval_strategy="epoch"
    )

    def strike(when=True):
        if when and dist.get_rank() == dist.get_world_size() - 1:
            (folder / "struck").touch()
            fault()

    for module in trainer.model.modules():
        if type(module).__name__ == "LlamaMLP":
            module.register_forward_hook(lambda m, *_: strike(phase == ("training" if m.training else "evaluation")))
    save_model = trainer.save_model
    trainer.save_model = lambda *args, **kwargs: (strike(phase == "saving"), save_model(*args, **kwargs))
    trainer.train()


def _raise():
    raise ValueError("the first cause")


def wait_for(condition, time_limit):
    deadline = time.monotonic() + time_limit
    while not condition():
        assert time.monotonic() < deadline, "It did not happen in time."
        time.sleep(0.002)


def _assert_all_fail(processes, folder):
    wait_for((folder / "struck").exists, 120)
    wait_for(lambda: not any(process.is_alive() for process in processes), PROMISED_SECONDS)
    assert all(process.exitcode != 0 for process in processes)


@pytest.mark.parametrize("phase", ["training", "evaluation", "saving"])
@pytest.mark.parametrize("layout", ["tp=2,pp=2", "cp=2,dp_shard=2"])
@pytest.mark.sampled
def test_when_one_rank_raises_all_end(pool, tmp_path, layout, phase):
    _assert_all_fail(
        pool.start_alone(4, _recording_errors, tmp_path, _strike, phase, layout, _raise, tmp_path), tmp_path
    )
    assert (tmp_path / "error3").read_text().endswith("ValueError: the first cause\n")


def test_when_one_rank_dies_all_end(pool, tmp_path):
    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    _assert_all_fail(pool.start_alone(4, _strike, "training", "pp=2", die, tmp_path), tmp_path)


@pytest.mark.parametrize("axis", ["tp", "cp", "pp", "dp_shard"])
@pytest.mark.sampled
def test_every_group_obeys_ddp_timeout(pool, tmp_path, axis):
    sleep = partial(time.sleep, 600)
    *others, sleeper = pool.start_alone(
        4, _recording_errors, tmp_path, _strike, "training", f"{axis}=2", sleep, tmp_path, 8
    )
    _assert_all_fail(others, tmp_path)
    sleeper.kill()
    assert any("Timed out waiting 8000ms" in path.read_text() for path in tmp_path.glob("error*"))


def test_the_harness_stops_a_case_that_hangs(pool):
    with pytest.raises(RankFailure, match=r"Ranks \[1\] hang|Ranks \[0, 1\] hang"):
        pool.run(2, lambda: time.sleep(600 * dist.get_rank()), time_limit=1)
    assert pool.run(2, dist.get_rank) == [0, 1]


def _stock_arguments_first(folder, with_plugin):
    args = transformers.TrainingArguments(str(folder), max_steps=1, save_strategy="no", dataloader_pin_memory=False)
    assert args.world_size == 1, "Without a GPU, each process believes it is alone."
    plugin = hf_parallel.ParallelPlugin(tp_size=2) if with_plugin else None
    trainer = hf_parallel.Trainer(
        models.tiny_model(), args, models.collate, models.samples([9] * 4), parallel_plugin=plugin
    )
    trainer.train()
    assert (args.world_size, args.process_index) == (2, int(os.environ["RANK"]))


@pytest.mark.skipif(torch.cuda.is_available(), reason="With a GPU, stock arguments join the ranks themselves.")
@pytest.mark.parametrize("with_plugin", [True, False])
def test_processes_that_believe_they_are_alone_are_joined_or_refused(pool, tmp_path, with_plugin):
    processes = pool.start_alone(2, _recording_errors, tmp_path, _stock_arguments_first, tmp_path, with_plugin)
    wait_for(lambda: not any(process.is_alive() for process in processes), 120)
    errors = [path.read_text() for path in tmp_path.glob("error*")]
    assert len(errors) == (0 if with_plugin else 2), errors
    assert all("each believes it is alone" in error for error in errors)


def test_a_world_size_without_a_meeting_place_is_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match=r"MASTER_ADDR.*each believes it is alone"):
        hf_parallel.ParallelPlugin()


class Calls(TorchDispatchMode):
    """This rank's communication, as steps. The calls of one step start together."""

    def __init__(self):
        super().__init__()
        self.steps, self.batching = [], False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d":
            place, box = next((n, arg) for n, arg in enumerate(args) if isinstance(arg, torch.ScriptObject))
            group, name = dist.ProcessGroup.unbox(box), func.__name__.partition(".")[0]
            ranks = dist.get_process_group_ranks(group)
            if name in ("send", "recv_"):
                ranks = [dist.get_rank(), ranks[args[place + 1]]][:: 1 if name == "send" else -1]
                name = f"transfer of {args[0][0].numel()}"
            if not self.batching:
                self.steps.append([])
            self.steps[-1].append((name, group.group_name, tuple(ranks)))
        return func(*args, **(kwargs or {}))


def _record(layout, folder):
    calls, groups, batch, new_group = Calls(), [], dist.batch_isend_irecv, dist.new_group

    def recorded_batch(operations):
        calls.steps.append([])
        calls.batching = True
        transfers = batch(operations)
        calls.batching = False
        return transfers

    with pytest.MonkeyPatch.context() as patch, calls:
        patch.setattr(dist, "batch_isend_irecv", recorded_batch)
        patch.setattr(dist, "new_group", lambda ranks, **kw: (groups.append(ranks), new_group(ranks, **kw))[1])
        config = {"tie_word_embeddings": True} | ({"output_router_logits": True} if "ep=" in layout else {})
        run_case(
            Case("mixtral" if "ep=" in layout else "llama", config=config, args={"save_strategy": "epoch"}),
            layout,
            folder,
        )
    return calls.steps, groups


def _stuck_ranks(recordings):
    """Replay with every call blocking until all its ranks make it, which is stricter than NCCL."""
    queues = [deque(list(step) for step in steps) for steps in recordings]
    while ready := next(
        (c for q in queues if q for c in q[0] if all(queues[r] and c in queues[r][0] for r in c[2])), None
    ):
        for rank in ready[2]:
            queues[rank][0].remove(ready)
            if not queues[rank][0]:
                queues[rank].popleft()
    return {rank: queue[0] for rank, queue in enumerate(queues) if queue}


def test_the_replay_finds_peers_that_both_send_first():
    there, back = ("transfer", "0", (0, 1)), ("transfer", "0", (1, 0))
    assert _stuck_ranks([[[there], [back]], [[back], [there]]]).keys() == {0, 1}
    assert not _stuck_ranks([[[there, back]], [[back, there]]])


@pytest.mark.parametrize(
    "layout",
    [
        *("cp=3", "pp=2,cp=2,cp_method=ulysses", "pp=2,cp=2", "pp=2,tp=2,pp_schedule=1f1b", "pp=4", "pp=2,dp_shard=2"),
        *(f"pp=2,pp_schedule={name}" for name in ("gpipe", "interleaved", "dualpipev")),
        *("cp=2,dp_shard=2", "cp=2,tp=2,sequence_parallel=true"),
        *(pytest.param(layout, marks=pytest.mark.sweep) for layout in ("dp_shard=4,ep=2", "pp=2,ep=2", "tp=2,ep=2")),
    ],
)
@pytest.mark.sampled
def test_the_order_of_calls_cannot_deadlock_nccl(pool, tmp_path, layout):
    steps, groups = zip(*pool.run(ranks_for(layout), _record, layout, tmp_path), strict=True)
    assert all(made == groups[0] for made in groups)
    assert any(call[0].startswith(("transfer", "alltoall")) for step in steps[0] for call in step)
    assert not _stuck_ranks(steps)
