"""`python -m hf_parallel SCRIPT`: a script that was written for the stock Trainer runs unedited."""

import json
import sys
import textwrap

import pytest

from hf_parallel import ParallelPlugin
from hf_parallel.cli.runner import run_script
from hf_parallel.integrations.trainer.plugin_selection import defaults
from tests.support import models
from tests.support.launching import launch
from tests.support.parity import Case, assert_close, installed, reference, saved_weights


@pytest.fixture
def runner(monkeypatch):
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(sys, "path", list(sys.path))
    with installed():
        yield lambda *words: run_script([*map(str, words)])


@pytest.mark.parametrize(
    "words",
    [
        "SCRIPT a.json --parallel_config num_microbatches=2",
        "SCRIPT --parallel-config=num_microbatches=2 a.json",
        "--parallel_config num_microbatches=2 SCRIPT a.json",
    ],
)
def test_a_script_sees_what_python_would_show_it(runner, tmp_path, capsys, words):
    (tmp_path / "script.py").write_text("import sys\nprint(__name__, sys.path[0], *sys.argv)")
    runner(*words.replace("SCRIPT", str(tmp_path / "script.py")).split())
    printed = capsys.readouterr()
    assert printed.out.split() == ["__main__", str(tmp_path), str(tmp_path / "script.py"), "a.json"]
    assert defaults.flag == ParallelPlugin(num_microbatches=2)
    assert "built no Trainer" in printed.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "usage:"),
        (["missing.py"], "no script 'missing.py'"),
        ([__file__, "--parallel_config", "--seed", 1], "needs a value"),
        ([__file__, "--parallel_config", "pq=2"], "Unknown key 'pq'"),
    ],
)
def test_mistakes_end_the_runner_with_a_message(runner, words, message):
    with pytest.raises(SystemExit, match=message):
        runner(*words)


SCRIPT = """
    import sys
    from transformers import AutoModelForCausalLM, HfArgumentParser, Trainer, TrainingArguments
    from tests.support import models, parity

    assert len(sys.argv) == 2
    (args,) = HfArgumentParser(TrainingArguments).parse_json_file(sys.argv[1])
    model = AutoModelForCausalLM.from_pretrained(args.output_dir)
    trainer = Trainer(model, args, models.collate, models.samples(parity.LENGTHS))
    trainer.train()
    assert len(list(model.parameters())) < 39
    trainer.save_model()
"""


def test_an_unedited_script_under_accelerate_launch(tmp_path):
    (tmp_path / "script.py").write_text(textwrap.dedent(SCRIPT))
    models.tiny_model().save_pretrained(tmp_path / "model")
    args = {"output_dir": str(tmp_path / "model"), "num_train_epochs": 1, "save_strategy": "no", "optim": "sgd"}
    args |= {"learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    (tmp_path / "run.json").write_text(json.dumps(args))
    code, output = launch(
        "-m", "hf_parallel", tmp_path / "script.py", tmp_path / "run.json", "--parallel_config", "pp=2"
    )
    assert code == 0, output
    for name, tensor in reference(Case())["saved"].items():
        assert_close(saved_weights(tmp_path / "model")[name], tensor, name)
