"""A refusal or a bad flag is one message, printed once and last. A bug keeps one traceback."""

import os
import re
import socket
import subprocess
import sys
import textwrap
import time

import pytest
import torch.distributed as dist
import transformers
from accelerate import Accelerator, DataLoaderConfiguration

import hf_parallel
from hf_parallel.distributed import last_word, whereabouts
from tests.support import launching, models
from tests.support.endings import ending, root_cause
from tests.support.parity import Case, plugin_for, ranks_for

sweep = pytest.mark.sweep


class AfterAStep(transformers.TrainerCallback):
    def __init__(self, action, ranks):
        self.action, self.ranks = action, ranks

    def on_step_end(self, args, state, control, model, **kwargs):
        if dist.get_rank() in self.ranks and state.global_step == 1:
            self.action(model)


def _train(folder, layout, action, ranks):
    plugin = plugin_for(layout)
    trainer = Case().trainer(folder, plugin)
    trainer.add_callback(AfterAStep(action, ranks))
    trainer.train()


def _parse(*flags):
    transformers.HfArgumentParser(hf_parallel.TrainingArguments).parse_args_into_dataclasses([*flags])


def _build(folder, layout, family="llama", **args):
    plugin = plugin_for(layout)
    return Case(family).trainer(folder, plugin, **args)


def _with_three_ranks(folder):
    args = hf_parallel.TrainingArguments(str(folder), parallel_config="tp=3")
    hf_parallel.Trainer(models.tiny_model(), args)


REFUSALS = {
    "Unknown key 'pq'": lambda folder: plugin_for("pq=2"),
    "invalid float value: 'abc'": lambda folder: _parse("--learning_rate", "abc"),
    "needs a multiple of 3 ranks": _with_three_ranks,
    "not used by the HfArgumentParser: ['--lerning']": lambda folder: _parse("--lerning"),
    "requires the save and eval strategy to match": lambda folder: _parse("--load_best_model_at_end"),
    "auto_find_batch_size cannot be used": lambda folder: _build(folder, "tp=2", auto_find_batch_size=True),
    "has no experts": lambda folder: _build(folder, "dp_shard=2,ep=2"),
    "No valid checkpoint found": lambda folder: _build(folder, "pp=2").train(resume_from_checkpoint=True),
    "There is no checkpoint at": lambda folder: _build(folder, "pp=2").train(resume_from_checkpoint=f"{folder}/none"),
    "takes a ParallelPlugin": lambda folder: hf_parallel.install("tp=2"),
}


@pytest.mark.parametrize("text", [*[*REFUSALS][:2], *(pytest.param(text, marks=sweep) for text in [*REFUSALS][2:])])
def test_a_refusal_of_all_ranks_is_said_once_and_last(pool, tmp_path, text):
    end = ending(pool, 2, REFUSALS[text], tmp_path)
    assert end.count(text) == 1 and text in end.last, end
    assert not end.count("Traceback") and not end.count("usage:"), end


@pytest.mark.parametrize("layout", ["pp=2", *(pytest.param(each, marks=sweep) for each in ("tp=2", "tp=2,dp_shard=2"))])
def test_a_refusal_of_one_rank_in_training_is_not_lost_among_broken_connections(pool, tmp_path, layout):
    end = ending(pool, ranks_for(layout), _train, tmp_path, layout, lambda model: plugin_for("pq=2"), [1])
    assert end.count("Unknown key") == 1 and "Unknown key" in end.last and not end.count("Traceback"), end
    assert re.match(r"ValueError on rank 1 on \S+, at parity.py:\d+ in plugin_for", end.last)


def _with_a_bug(model):
    raise ValueError("a bug of the script's")


@pytest.mark.parametrize("ranks", [[0, 1], pytest.param([1], marks=sweep)])
def test_an_error_of_the_script_keeps_one_traceback(pool, tmp_path, ranks):
    end = ending(pool, 2, _train, tmp_path, "tp=2", _with_a_bug, ranks)
    assert end.count("Traceback") == 1 and "in _with_a_bug" in end.printed, end
    assert end.last.endswith("ValueError: a bug of the script's")


@sweep
def test_an_accident_in_our_code_is_no_refusal(pool):
    def script():
        hf_parallel.ParallelPlugin()
        whereabouts.diagnosis({0: None, "1": None}, {})

    end = ending(pool, 2, script)
    assert end.count("Traceback") == 1 and "TypeError" in end.last, end


@sweep
def test_a_variable_shows_the_traceback_of_a_refusal(pool):
    def script():
        os.environ["HF_PARALLEL_TRACEBACK"] = "1"
        plugin_for("pq=2")

    end = ending(pool, 2, script)
    assert "in read_spec" in end.printed and "Unknown key" in end.last, end


@sweep
def test_a_refusal_that_is_caught_leaves_no_trace(pool, tmp_path):
    def script():
        with pytest.raises(ValueError, match="multiple of 3"):
            _with_three_ranks(tmp_path)
        _build(tmp_path, "tp=2").train()

    end = ending(pool, 2, script)
    assert not end.report and not end.count("multiple of 3"), end


@sweep
def test_a_bad_flag_that_is_caught_is_not_the_cause_of_a_later_failure(pool, tmp_path):
    def script():
        plugin_for("tp=2")
        with pytest.raises(SystemExit):
            _parse("--seed", "x")
        time.sleep(6)
        _train(tmp_path, "tp=2", _with_a_bug, [1])

    end = ending(pool, 2, script)
    assert end.last.endswith("a bug of the script's") and "invalid int" not in end.report, end


@sweep
def test_a_port_that_is_taken_is_no_timeout(pool):
    def script():
        hf_parallel.ParallelPlugin()
        with socket.create_server(("127.0.0.1", 0)) as taken:
            dist.TCPStore(*taken.getsockname(), is_master=True)

    end = ending(pool, 2, script)
    assert "address already in use" in end.last and not end.count("ddp_timeout"), end


@sweep
def test_a_hand_written_loop(pool):
    def script():
        plugin, loading = plugin_for("tp=2"), DataLoaderConfiguration(split_batches=True)
        plugin.prepare(Accelerator(dataloader_config=loading), models.tiny_model())

    end = ending(pool, 2, script)
    assert end.count("has split_batches") == 1 and "has split_batches" in end.last and not end.count("Traceback"), end


@sweep
def test_what_a_rank_says_takes_the_place_of_what_another_has_left(pool):
    def script():
        hf_parallel.ParallelPlugin()
        if dist.get_rank() == 0:
            last_word.leave(last_word.Cause("", "hf_parallel: tp_size must be a whole number of at least 1, not 7."))
        dist.barrier()
        time.sleep(60 if dist.get_rank() == 0 else 1)
        hf_parallel.ParallelPlugin(tp_size=0)

    end = ending(pool, 2, script)
    assert end.count("tp_size must be") == 1 and end.last.endswith("not 0."), end


@sweep
def test_a_hook_of_the_script_still_sees_the_error(pool, tmp_path):
    def script():
        sys.excepthook = lambda kind, error, frames: (tmp_path / "seen").write_text(str(error))
        plugin_for("pq=2")

    assert ending(pool, 2, script).count("Unknown key") == 1
    assert "Unknown key" in (tmp_path / "seen").read_text()


# Under real launchers

SCRIPT = """
    import os, signal, time
    from transformers import HfArgumentParser, Trainer, TrainerCallback, TrainingArguments
    from tests.support import models

    class Action(TrainerCallback):
        def on_step_end(self, *args, model, **kwargs):
            if os.environ["RANK"] == "{rank}":
                {action}

    (args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
    Trainer(models.tiny_model(), args, models.collate, models.samples([8] * 64), callbacks=[Action]).train()
"""


def _command(folder, layout, *flags, rank=-1, action="pass"):
    (script := folder / "script.py").write_text(textwrap.dedent(SCRIPT.format(rank=rank, action=action)))
    return ["-m", "hf_parallel", script, "--parallel_config", layout, "--output_dir", folder, *flags]


def _assert_once_and_last(code, output, text):
    assert code != 0 and output.count(text) == 1 and text in root_cause(output), output
    assert output.count("Traceback") <= 1 and "[rank" not in output, output  # That one is the launcher's own.


def test_under_torchrun():
    ((code, output),) = launching.torchrun("-m", "hf_parallel", "missing.py")
    _assert_once_and_last(code, output, "there is no script 'missing.py'")


@sweep
@pytest.mark.parametrize(
    ("flags", "text"),
    [(["--auto_find_batch_size"], "auto_find_batch_size cannot"), (["--seed", "x"], "invalid int value: 'x'")],
)
def test_under_accelerate_launch(tmp_path, flags, text):
    code, output = launching.launch(*_command(tmp_path, "tp=2", *flags), options=["--quiet"])
    _assert_once_and_last(code, output, text)
    assert "Traceback" not in output


@sweep
def test_a_recipe(tmp_path):
    code, output = launching.launch("recipes/llama.py", "--model_name_or_path", tmp_path, "--parallel_config", "tp=3")
    _assert_once_and_last(code, output, "needs a multiple of 3 ranks")


@sweep
def test_a_command_of_trl():
    words = ["trl", "sft", "--parallel_config", "tp=2", "--learning_rate", "abc"]
    process = launching.start(sys.executable, "-m", "hf_parallel.cli.main", *words)
    _assert_once_and_last(*launching.finish(process, 240), "invalid float value: 'abc'")


@sweep
@pytest.mark.parametrize("rank", [0, 1])
def test_each_node_says_why(tmp_path, rank):
    command = _command(tmp_path, "pp=2", rank=rank, action="import hf_parallel; hf_parallel.ParallelPlugin(tp_size=0)")
    for code, output in launching.torchrun(*command, ranks=1, nodes=2):
        _assert_once_and_last(code, output, "tp_size must be a whole number")
        assert f"on rank {rank} on" in root_cause(output)


@sweep
def test_the_other_node_names_a_rank_that_was_killed(tmp_path):
    command = _command(tmp_path, "tp=2", rank=1, action="os.kill(os.getpid(), signal.SIGKILL)")
    (code, first), (_, second) = launching.torchrun(*command, ranks=1, nodes=2)
    assert code != 0 and re.search(r"Did not arrive:\s+rank 1 on \S+: does not answer", root_cause(first)), first
    assert "SIGKILL" in root_cause(second)


@sweep
def test_a_timeout_ends_the_launchers_report(tmp_path):
    code, output = launching.launch(*_command(tmp_path, "pp=2", "--ddp_timeout", 10, rank=1, action="time.sleep(99)"))
    assert code != 0 and re.search(r"rank 1 on \S+: busy at script.py:9 in on_step_end$", root_cause(output)), output


@sweep
def test_an_attempt_that_is_followed_by_another_says_why_too():
    ((code, output),) = launching.torchrun("-m", "hf_parallel", "missing.py", options=["--max-restarts", 1])
    assert code != 0 and output.count("there is no script") == 2 and "there is no script" in root_cause(output)


@sweep
def test_a_shell_script_that_hides_the_exit_code_does_not_hide_the_message():
    ((code, output),) = launching.torchrun("--no-python", "sh", "-c", f"{sys.executable} -m hf_parallel no.py; true")
    assert code == 0 and "there is no script" in output


@sweep
def test_one_process_prints_the_message_alone(tmp_path):
    command = [sys.executable, *map(str, _command(tmp_path, "tp=2"))]
    environment = dict(os.environ, PYTHONPATH=str(launching.ROOT))
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert re.match("hf_parallel: .* but this run has 1", done.stderr.splitlines()[-1])
