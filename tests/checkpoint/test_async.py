"""`async_save`: training goes on, and the checkpoint is the one that a plain save writes."""

import errno
import json
import os
import shutil
import signal
import sys
import threading
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator

from hf_parallel.checkpoint import dcp, saver, sharded_state
from hf_parallel.checkpoint.sharded_state import read_plain
from hf_parallel.distributed.mesh import Axis
from hf_parallel.distributed.store_axis import StoreAxis
from hf_parallel.utils.first_call import before_any_call
from hf_parallel.utils.pytree import map_tensors
from tests.checkpoint.test_checkpoint import ADAMW, TIED, contents, train
from tests.checkpoint.test_faults import PROMISED_SECONDS, wait_for
from tests.integrations.accelerate import test_loop
from tests.support import models
from tests.support.parity import Case, plugin_for, ranks_for, saved_weights

ON = ",async_save=true"


def _held_back(patch):
    """The background writes nothing until the event is set."""
    go_on, stock = threading.Event(), saver._Background.run
    patch.setattr(saver._Background, "run", lambda thread: (go_on.wait(60), stock(thread)))
    return go_on


def _train_ahead_of_the_save(case, layout, folder, **changes):
    trainer, seen = case.trainer(folder, plugin_for(layout + ON), **changes), []

    class Gate(transformers.TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            seen.append(state.global_step)

        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 6:
                seen.append((folder / "checkpoint-4").exists())
                dist.barrier()
                go_on.set()

    trainer.add_callback(Gate())
    with pytest.MonkeyPatch.context() as patch:
        go_on = _held_back(patch)
        trainer.train()
    assert seen == [4, False, 7]
    assert (folder / "checkpoint-7").exists()


def _stored(checkpoint):
    """All that is in it, but for what names the run."""
    state, files = checkpoint / "parallel_state", [path for path in checkpoint.rglob("*") if path.is_file()]
    reader = dcp.Reader(state) if state.exists() else None
    plain = {path.name: read_plain(path) for path in files if path.suffix == ".pt" and path.name != "random_state.pt"}
    return {
        "names": sorted(str(path.relative_to(checkpoint)) for path in files),
        "model": {path.name: path.read_bytes() for path in files if path.suffix == ".safetensors"},
        "state": {key: reader.whole(key).tolist() for key in (reader.tensors if reader else ())},
        "plain": map_tensors(lambda tensor: getattr(tensor, "dequantize", lambda: tensor)().tolist(), plain),
        "step": json.loads((checkpoint / "trainer_state.json").read_text())["global_step"],
    }


def _sweep(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


def _without_the_optimizer(trainer_class):
    return type("Lean", (trainer_class,), {"_save_optimizer_and_scheduler": lambda self, output_dir: None})


LORA, EXPERTS = Case(batch=4, args=ADAMW, prepare=models.with_lora), Case("mixtral", batch=4, args=ADAMW)
WIDE = Case(config={"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 2}, batch=4, args=ADAMW)


@pytest.mark.parametrize(
    ("case", "layout", "changes"),
    [
        (TIED, "tp=2", {}),
        (EXPERTS, "pp=2", {"optim": "adafactor"}),
        _sweep(TIED, "tp=1", {}),
        _sweep(TIED, "pp=2,dp_shard=2", {}),
        _sweep(TIED, "cp=2,shard_optimizer=true", {}),
        _sweep(TIED, "tp=2,dp_replicate=2", {"save_only_model": True}),
        _sweep(EXPERTS, "dp_shard=4,ep=2", {}),
        _sweep(LORA, "tp=2,dp_shard=2", {}),
        _sweep(WIDE, "dp_shard=2", {"optim": "adamw_bnb_8bit"}),
        _sweep(WIDE, "tp=2", {"optim": "adamw_bnb_8bit"}),
        _sweep(WIDE, "tp=2", {"optim": "adamw_torch_8bit"}),
        _sweep(WIDE, "dp_shard=2", {"optim": "adamw_torch_4bit"}),
        _sweep(Case(batch=4, args=ADAMW, subclass=_without_the_optimizer), "tp=2", {}),
        _sweep(Case("gpt2", batch=4, args=ADAMW, prepare=lambda model: model.bfloat16()), "tp=3", {}),
    ],
)
def test_it_writes_the_state_of_its_step_while_training_goes_on(pool, tmp_path, case, layout, changes):
    train(pool, case, layout, tmp_path / "plain", **changes)
    pool.run(ranks_for(layout), _train_ahead_of_the_save, case, layout, tmp_path / "async", **changes)
    for name in ("checkpoint-4", "checkpoint-7"):
        assert _stored(tmp_path / "async" / name) == _stored(tmp_path / "plain" / name)
    assert sorted(path.name for path in (tmp_path / "async").iterdir()) == ["checkpoint-4", "checkpoint-7"]


def _fail_in_the_background(folder, name, error):
    trainer = TIED.trainer(folder, plugin_for("tp=2" + ON), max_steps=10**4, save_steps=10**4)
    stock_open = Path.open

    def failing_open(path, mode="r", *args, **kwargs):
        if dist.get_rank() == 1 and name in path.name and "r" not in mode.replace("r+", ""):
            raise error
        return stock_open(path, mode, *args, **kwargs)

    class SaveOnce(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_save = state.global_step == 2

    trainer.add_callback(SaveOnce())
    with pytest.MonkeyPatch.context() as patch, pytest.raises((OSError, RuntimeError, MemoryError)) as caught:
        patch.setattr(Path, "open", failing_open)
        trainer.train()
    return trainer.state.global_step, f"{caught.value!r} {caught.value.__notes__}"


@pytest.mark.parametrize(
    ("name", "error"),
    [
        (".distcp", OSError(errno.ENOSPC, "the cause")),
        _sweep("model.safetensors", OSError(errno.ENOSPC, "the cause")),
        _sweep(".distcp", MemoryError("the cause")),
    ],
)
def test_a_failure_in_the_background_stops_all_ranks_with_its_cause(pool, tmp_path, name, error):
    steps, messages = zip(*pool.run(2, _fail_in_the_background, tmp_path, name, error, time_limit=60), strict=True)
    assert steps[0] == steps[1]
    assert all("the cause" in message and "checkpoint-2 was being written" in message for message in messages)
    assert not contents(tmp_path)


def _with_users_of_the_folder(folder):
    found = []

    class Uploader(transformers.TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            if state.is_world_process_zero:
                found.append(os.path.exists(f"{args.output_dir}/checkpoint-{state.global_step}/model.safetensors"))  # noqa: PTH110

    def with_a_file_of_its_own(trainer_class):
        class Subclass(trainer_class):
            def _save_checkpoint(self, model, trial):
                super()._save_checkpoint(model, trial)
                Path(self.args.output_dir, f"checkpoint-{self.state.global_step}", "own").touch()

        return Subclass

    trainer = TIED.trainer(folder / "callback", plugin_for("tp=2" + ON))
    trainer.add_callback(Uploader())
    trainer.train()
    Case(batch=4, args=ADAMW, subclass=with_a_file_of_its_own).trainer(folder, plugin_for("tp=2" + ON)).train()
    return found


def test_a_callback_and_a_subclass_find_the_checkpoint(pool, tmp_path):
    assert pool.run(2, _with_users_of_the_folder, tmp_path)[0] == [True, True]
    assert len([*tmp_path.glob("checkpoint-*/own")]) == 2


def test_only_a_call_that_could_reach_the_disk_waits():
    def waits(body):
        done = []
        before_any_call(body, lambda: done.append(True), but_for=("<lambda>",))
        assert sys.getprofile() is None
        return bool(done)

    assert not waits(lambda: [].append(len("a")))
    assert waits(lambda: os.getcwd())  # noqa: PTH109
    assert waits(lambda: Path().exists())
    assert waits(lambda: threading.Lock().acquire())


@pytest.mark.sweep
def test_limits_the_best_model_and_the_hub(pool, tmp_path):
    def run(folder, layout):
        options = {"save_steps": 1, "eval_strategy": "steps", "eval_steps": 1, "save_total_limit": 2}
        trainer = TIED.trainer(
            folder, plugin_for(layout), load_best_model_at_end=True, greater_is_better=True, **options
        )
        pushed, trainer.args.push_to_hub = [], True
        trainer._push_from_checkpoint = lambda at: pushed.append((trainer.state.global_step, Path(at).exists()))
        trainer._finish_current_push = lambda: None
        trainer.train()
        trainer.args.push_to_hub = False
        trainer.save_model()
        return pushed, sorted(path.name for path in folder.glob("checkpoint-*"))

    plain = pool.run(2, run, tmp_path / "plain", "tp=2")
    assert plain[0][0] == [(step, True) for step in range(1, 8)]
    assert pool.run(2, run, tmp_path / "async", "tp=2" + ON) == plain
    torch.testing.assert_close(saved_weights(tmp_path / "async"), saved_weights(tmp_path / "plain"), rtol=0, atol=0)


def _stop_while_saving(folder, fault, delay=1):
    """The last rank begins to write `delay` seconds after the fault."""
    trainer = TIED.trainer(folder, plugin_for("tp=2" + ON))

    class Fault(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 5:
                (folder / "struck").touch()
                threading.Timer(delay * dist.get_rank(), go_on.set).start()
                fault()

    trainer.add_callback(Fault())
    go_on = _held_back(pytest.MonkeyPatch())
    trainer.train()


@pytest.mark.sweep
def test_an_error_in_training_does_not_lose_the_checkpoint_on_its_way(pool, tmp_path):
    processes = pool.start_alone(2, _stop_while_saving, tmp_path, lambda: 1 / 0, 25)
    wait_for(lambda: not any(process.is_alive() for process in processes), 120)
    assert (tmp_path / "checkpoint-4").exists()


@pytest.mark.sweep
def test_no_rank_waits_long_for_the_part_of_one_that_died(pool, tmp_path):
    def die():
        if dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    processes = pool.start_alone(2, _stop_while_saving, tmp_path, die)
    wait_for((tmp_path / "struck").exists, 120)
    wait_for(lambda: not any(process.is_alive() for process in processes), PROMISED_SECONDS)
    assert all(process.exitcode for process in processes)
    assert not (tmp_path / "checkpoint-4").exists()


def _loop_that_ends_at_once(folder, fails):
    plugin, model, accelerator = plugin_for("tp=2" + ON), models.tiny_model(), Accelerator()
    plugin.prepare(accelerator, model)
    accelerator.prepare(torch.optim.AdamW(model.parameters()))
    patch = pytest.MonkeyPatch()
    go_on = _held_back(patch)
    accelerator.save_state(folder / "state")
    if fails:
        patch.setattr(Path, "rename", lambda *_: shutil.copy(folder / "absent", folder))
    threading.Timer(0.5, go_on.set).start()


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.sweep
def test_a_loop_that_never_waits_does_so_at_its_exit(pool, tmp_path, fails):
    assert any(pool.exit_codes(2, _loop_that_ends_at_once, tmp_path, fails)) == fails
    assert (tmp_path / "state").exists() != fails


@pytest.mark.sweep
def test_a_loop_resumes_from_it(pool, tmp_path):
    def run(resume):
        figures, _ = test_loop._with_a_plugin("dp_shard=2" + ON, tmp_path, resume=resume)
        wait_for((tmp_path / "state").exists, 60)
        return figures

    straight = pool.run(2, run, False)[0]
    assert pool.run(2, run, True)[0] == straight[2:]


@pytest.mark.sweep
def test_step_counts_may_be_more_than_the_store_takes(pool, tmp_path):
    def save():
        dist.init_process_group("gloo")  # The pool's own store is a file, which has no limit.
        world = Axis(dist.group.WORLD)
        small = {f"{world.rank}/{number}": {"step": torch.tensor(float(number))} for number in range(12_000)}
        (tmp_path / "parallel_state").mkdir(exist_ok=True)
        ranks = StoreAxis(world.group, name="counts", timeout=timedelta(seconds=60))
        sharded_state._write_other_state(small, {}, {}, tmp_path, "optimizer", ranks)

    assert pool.exit_codes(2, save) == [0, 0]
    (file,) = (tmp_path / "parallel_state").iterdir()
    state = read_plain(file)["state"]
    assert len(state) == 24_000 and state["1/11999"]["step"] == 11_999
