"""Jobs that are killed while they save, and those that the launcher starts again."""

import json
import random
import time
import zlib

import pytest
import torch.distributed as dist
import transformers

from hf_parallel.checkpoint import hf_export, newest
from hf_parallel.distributed.mesh import Axis
from tests.checkpoint.test_faults import wait_for
from tests.support import models
from tests.support.launching import launch
from tests.support.parity import Case, held_blocks, plugin_for, ranks_for

SAVING = {"optim": "adamw_torch", "save_strategy": "steps", "save_steps": 1, "save_total_limit": 1, "max_steps": 10**4}
SAVING |= {"learning_rate": 1e-3}
WIDE = {"hidden_size": 240, "attention_dropout": 0.1}


def _saving_run(layout, model, folder, notes, last_step=None):
    """Each rank notes a checksum of its weights after each step."""
    case = Case(config=WIDE, prepare=models.with_lora if model == "LoRA" else lambda model: model)
    trainer = case.trainer(folder, plugin_for(layout), **SAVING)

    class Reporter(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_training_stop = state.global_step == last_step
            values = (values for blocks in held_blocks(trainer).values() for _, values in blocks)
            with (notes / f"rank{dist.get_rank()}").open("a") as stream:
                stream.write(f"{state.global_step} {zlib.crc32(b''.join(each.numpy().tobytes() for each in values))}\n")
            (notes / f"step-{state.global_step}").touch()

    trainer.add_callback(Reporter())
    with pytest.MonkeyPatch.context() as patch:
        if model == "several files":
            patch.setitem(hf_export.export.__kwdefaults__, "file_bytes", 200_000)
        trainer.train(resume_from_checkpoint=any(folder.glob("checkpoint-*")))


def _newest(folder, prefix):
    return max((int(path.name.removeprefix(prefix)) for path in folder.glob(f"{prefix}*")), default=0)


def _sweep(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


@pytest.mark.parametrize(
    ("layout", "model", "kills"),
    [
        ("tp=2", "one file", 3),
        ("tp=2,async_save=true", "several files", 3),
        *(
            _sweep(layout + background, model, 13)
            for background in ("", ",async_save=true")
            for layout, model in [
                ("dp_shard=2", "several files"),
                ("pp=2", "LoRA"),
                ("tp=2,pp=2", "several files"),
                ("tp=2,dp_shard=2", "LoRA"),
            ]
        ),
    ],
)
def test_kills_lose_no_checkpoint_and_each_resumes_to_the_bit(pool, tmp_path, layout, model, kills):
    folder, notes, straight = (tmp_path / name for name in ("killed", "notes", "straight"))
    ranks, moments, interrupted = ranks_for(layout), random.Random(0), 0
    notes.mkdir(), straight.mkdir()
    for number in range(4 * kills):
        if number >= kills and interrupted >= max(kills // 4, 1):
            break
        step = _newest(folder, "checkpoint-") + 3
        processes = pool.start_alone(ranks, _saving_run, layout, model, folder, notes)
        wait_for((notes / f"step-{step}").exists, 120)
        one_step = (notes / f"step-{step}").stat().st_mtime - (notes / f"step-{step - 1}").stat().st_mtime
        time.sleep(moments.uniform(0, 1.2 * one_step))
        seen = _newest(folder, "checkpoint-")
        for process in processes:
            process.kill()
        for process in processes:
            process.join()
        interrupted += (folder / "_saving").exists()
        # A save waits for the one before it.
        assert _newest(folder, "checkpoint-") >= max(seen, _newest(notes, "step-") - 1 - ("async" in layout))
        for checkpoint in folder.glob("checkpoint-*"):
            newest.verify(checkpoint, Axis())
            assert (len([*checkpoint.glob("model-*")]) > 1) == (model == "several files")
        for marker in notes.glob("step-*"):
            marker.unlink()
    assert interrupted >= max(kills // 4, 1), "Too few kills fell into a save for this test to mean anything."
    print(f"{interrupted} of {number} kills fell into a save.")

    last_step = _newest(folder, "checkpoint-") + 3
    pool.run(ranks, _saving_run, layout, model, folder, notes, last_step)
    pool.run(ranks, _saving_run, layout, model, straight, straight, last_step)
    for name in (f"rank{rank}" for rank in range(ranks)):
        assert {*(notes / name).read_text().splitlines()} == {*(straight / name).read_text().splitlines()}


SCRIPT = """
import os, signal, sys, transformers
from pathlib import Path
from tests.checkpoint.test_checkpoint import TIED
from tests.support.parity import plugin_for

folder, layout, deadly_steps = Path(sys.argv[1]), sys.argv[2], [*map(int, sys.argv[3:])]
attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])

class Killer(transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, **kwargs):
        if rank == 0:
            print(f"attempt {attempt} begins at step {state.global_step}", flush=True)

    def on_step_end(self, args, state, control, **kwargs):
        if rank == 1 and [state.global_step] == deadly_steps[attempt : attempt + 1]:
            trainer.accelerator.saver.wait_alone()
            os.kill(os.getpid(), signal.SIGKILL)

trainer = TIED.trainer(folder, plugin_for(layout))
trainer.add_callback(Killer())
trainer.train()
if rank == 1 and attempt == len(deadly_steps) > 0:
    os.kill(os.getpid(), signal.SIGKILL)
trainer.save_model()
"""


@pytest.mark.parametrize("layout", ["pp=2", "dp_shard=2,async_save=true"])
@pytest.mark.sweep
def test_with_max_restarts_a_killed_job_goes_on_by_itself(tmp_path, layout):
    def run(*deadly_steps):
        code, output = launch(script, tmp_path / "run", layout, *deadly_steps, options=["--max_restarts", "3"])
        assert code == 0, output
        state = json.loads((tmp_path / "run/checkpoint-7/trainer_state.json").read_text())
        return (
            output,
            [entry["loss"] for entry in state["log_history"]],
            (tmp_path / "run/model.safetensors").read_bytes(),
        )

    (script := tmp_path / "train.py").write_text(SCRIPT)
    _, *straight = run()
    # The checkpoints that are there by now are another launch's, and none of them may be taken up.
    output, *restarted = run(2, 6)
    assert [f"attempt {n} begins at step {step}" in output for n, step in enumerate((0, 0, 4, 7))] == [True] * 4, output
    assert restarted == straight


STAGES = """
import os, signal, sys
from pathlib import Path
from tests.checkpoint.test_checkpoint import TIED
from tests.support.parity import plugin_for

folder = Path(sys.argv[1])
for steps in (7, 5):
    if not (done := folder.parent / f"done-{steps}").exists():
        trainer = TIED.trainer(folder, plugin_for("tp=2"), max_steps=steps)
        print(f"stage of {steps} steps ends at {trainer.train().global_step}", flush=True)
        done.touch()
        if steps == 7:
            os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.sweep
def test_a_restarted_script_that_skips_a_stage_does_not_take_its_checkpoint_for_the_next(tmp_path):
    (script := tmp_path / "train.py").write_text(STAGES)
    code, output = launch(script, tmp_path / "run", options=["--max_restarts", "1"])
    assert code == 0 and "stage of 5 steps ends at 5" in output and "has no checkpoint of it" in output, output
