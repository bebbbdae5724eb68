"""The recipes for DPO and GRPO: their data, and whole runs."""

import re

import pytest

from tests.recipes.test_task_recipes import letters, run_script, table
from tests.support import models
from tests.support.launching import launch
from tests.support.parity import assert_close, installed

# isort: split
from dpo import PreferenceArguments, select_preferences
from grpo import QuestionArguments, exact_match, select_questions, similarity


def test_columns_are_found_by_their_names_in_any_order(tmp_path):
    pairs = table(tmp_path, "a.csv", "Rejected;Question;Chosen\nno;why;007\n")
    assert [*select_preferences(pairs, PreferenceArguments())] == [{"prompt": "why", "chosen": "007", "rejected": "no"}]
    questions = table(tmp_path, "b.jsonl", '{"answer": 42, "question": "what"}')
    assert [*select_questions(questions, QuestionArguments())] == [{"prompt": "what", "answer": "42"}]


def test_a_missing_column_is_named(tmp_path):
    with pytest.raises(ValueError, match="--rejected_column"):
        select_preferences(table(tmp_path, "a.csv", "prompt,chosen\nwhy,yes\n"), PreferenceArguments())


def test_the_rewards():
    completions = [[{"role": "assistant", "content": text}] for text in (" 1987.", "In 1987", "no")]
    assert exact_match(completions, ["1987"] * 3) == [1, 0, 0]
    assert similarity(completions, ["1987"] * 3) == [1, pytest.approx(8 / 11), 0]


def _figures(script, flags):
    with installed():
        return run_script(script, flags)


@pytest.mark.parametrize("script", ["dpo.py", "grpo.py"])
@pytest.mark.sweep
def test_two_ranks_report_the_figures_of_one(pool, tmp_path, script):
    models.tiny_model().save_pretrained(tmp_path / "model")
    letters().save_pretrained(tmp_path / "model")
    flags = ["--model_name_or_path", tmp_path / "model", "--max_steps", 2, "--max_eval_samples", 4, "--optim", "sgd"]
    flags += ["--learning_rate", 0.1, "--output_dir", tmp_path / "saved"]
    (expected,) = pool.run(1, _figures, script, flags)
    figures, _ = pool.run(2, _figures, script, [*flags, "--parallel_config", "pp=2"])
    name = "loss" if script == "dpo.py" else "entropy"
    assert figures[name][0] != figures[name][1]
    assert_close(figures[name], expected[name], name)


@pytest.mark.pretrained
def test_grpo_raises_the_reward_of_a_real_model(tmp_path):
    flags = "--parallel_config", "dp_shard=2", "--output_dir", tmp_path
    code, output = launch("recipes/grpo.py", *flags, time_limit=1500)
    assert code == 0, output
    before, after = map(float, re.search(r"Held-out reward: ([\d.]+) before, ([\d.]+) after", output).groups())
    assert after > 2 * before
