"""The recipe, launched as users launch it, on a tiny model."""

import csv
import json
import re
import sys
from functools import partial

import datasets
import pytest
import tokenizers
import transformers

from tests.support import models
from tests.support.launching import ROOT, launch
from tests.support.parity import assert_close

sys.path.insert(0, str(ROOT / "recipes"))
from common import TrainingArguments
from long_context import pack
from text_data import DataArguments, load_texts

TEXTS = ['A "quoted" text, with a comma;\nand two lines.', "NA", "Ünïcode 123"]


@pytest.fixture(scope="module")
def tiny_llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    letters = {
        letter: number for number, letter in enumerate(["?", "<s>", "</s>", "<pad>", *"abcdefghijklmnopqrstuvwxyz "])
    }
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(letters, [], unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(folder)
    models.tiny_model(tie_word_embeddings=True).save_pretrained(folder)
    return folder


def run_recipe(folder, *flags, script="recipes/llama.py", launch=launch, **options):
    """Returns the logged losses, the held-out loss before and after, and all that was printed."""
    code, output = launch(script, "--output_dir", folder, *flags, **options)
    assert code == 0, output
    history = json.loads((folder / "trainer_state.json").read_text())["log_history"]
    held_out = re.search(r"Held-out loss: ([\d.]+) before, ([\d.]+) after", output)
    _, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return [entry["loss"] for entry in history if "loss" in entry], [*map(float, held_out.groups())], output


@pytest.mark.parametrize("by_accelerate", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_two_ranks_log_the_losses_of_one(pool, tiny_llama, tmp_path, by_accelerate):
    flags = ["--model_name_or_path", tiny_llama, "--learning_rate", 0.01]
    expected, (before, after), _ = run_recipe(tmp_path / "one", *flags, ranks=1, launch=pool.launch)
    start = partial(launch, options=["--config_file", "configs/accelerate/one_node.yaml"])
    losses, held_out, output = run_recipe(
        tmp_path / "two",
        *flags,
        "--parallel_config",
        "configs/pp2.yaml",
        launch=start if by_accelerate else pool.launch,
    )
    assert after < before
    assert_close([*losses, *held_out], [*expected, before, after], "losses")
    assert output.count("Layout: pp=2") == 1
    assert re.search(r"Tokens per second: \d+\nPeak memory: rank 0 [\d.]+ GiB, rank 1 [\d.]+ GiB", output)
    assert set(re.findall(r"\| \d+/(\d+) \[", output)) == {"10"}, "There is one progress bar."


@pytest.mark.sweep
def test_pretraining_from_a_config_on_a_file(pool, tiny_llama, tmp_path):
    (tmp_path / "text.txt").write_text("the quick brown fox jumps over the lazy dog " * 50)
    flags = ["--config_name", tiny_llama / "config.json", "--tokenizer_name", tiny_llama, "--learning_rate", 0.01]
    flags += ["--train_file", tmp_path / "text.txt", "--block_size", 31, "--parallel_config", "tp=2"]
    _, (before, after), _ = run_recipe(tmp_path, *flags, launch=pool.launch)
    assert after < before


@pytest.mark.sweep
def test_the_long_context_recipe_packs_documents_and_splits_them(pool, tiny_llama, tmp_path):
    assert pack([[5, 6, 7], [8, 9, 10, 11], [12]], 5) == {
        "input_ids": [[5, 6, 7, 8, 9], [10, 11, 12]],
        "position_ids": [[0, 1, 2, 0, 1], [0, 1, 0]],
    }
    flags = ["--model_name_or_path", tiny_llama, "--learning_rate", 0.01]
    _, (before, after), output = run_recipe(tmp_path, *flags, script="recipes/long_context.py", launch=pool.launch)
    assert "Layout: cp=2" in output
    assert after < before


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("family", "flags", "expected"),
    [
        ("mixtral", [], "Weight of the load-balancing loss: 0.001.*Layout: dp_shard=2 with ep=2.*expert_imbalance"),
        ("mixtral", ["--parallel_config", "auto", "--router_aux_loss_coef", 0], "expert_imbalance"),
        ("deepseek_v3", [], "expert_imbalance"),
        ("deepseek_v3", ["--router_aux_loss_coef", 0.1], "error: .* has no load-balancing loss"),
        ("llama", [], "error: .* has no experts"),
    ],
)
def test_the_moe_recipe_spreads_experts_or_says_why_not(pool, tiny_llama, tmp_path, family, flags, expected):
    models.tiny_config(family).save_pretrained(tmp_path)
    flags = [*flags, "--config_name", tmp_path, "--tokenizer_name", tiny_llama, "--max_steps", 2, "--block_size", 32]
    code, output = pool.launch("recipes/moe.py", "--output_dir", tmp_path / "saved", *flags)
    assert re.search(expected, output, re.DOTALL), output
    assert bool(code) == expected.startswith("error")


def test_bad_input_ends_all_ranks_with_one_message(pool, tiny_llama):
    code, output = pool.launch("recipes/llama.py", "--model_name_or_path", tiny_llama, "--parallel_config", "tp=3")
    assert code != 0
    assert output.count("needs a multiple of 3 ranks, but this run has 2") == 1


def _write_table(path, delimiter, encoding="utf-8"):
    with path.open("w", newline="", encoding=encoding) as stream:
        csv.writer(stream, delimiter=delimiter).writerows([("number", "Text"), *enumerate(TEXTS), (9, "")])


WRITERS = {
    "a.jsonl": lambda path: path.write_text("\n".join(json.dumps({"text": text, "title": "x"}) for text in TEXTS)),
    "a.parquet": lambda path: datasets.Dataset.from_dict({"content": TEXTS}).to_parquet(path),
    "a.csv": lambda path: _write_table(path, ","),
    "spreadsheet.CSV": lambda path: _write_table(path, ";", "utf-8-sig"),
    "a.tsv": lambda path: _write_table(path, "\t", "utf-16"),
    "wide.csv": lambda path: _write_table(path, ",", "utf-32"),
    "indented.json": lambda path: path.write_text(json.dumps([{"text": text} for text in TEXTS], indent=2), "utf-32"),
    "lines.json": lambda path: datasets.Dataset.from_dict({"text": TEXTS}).to_json(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_texts(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert list(load_texts(DataArguments(train_file=str(tmp_path / name)))[0]["text"]) == TEXTS


SAVED = {
    "blank.csv": '\r\n;;\r\nid; Text ;\r\n1;007;\r\n\r\n;;\r\n2;;\r\n3; "two\r\nlines";\r\n',
    "declared.csv": 'sep=|\nbody|a,b,c\n007|x\nbody|a,b,c\n"two\nlines"|y',
    "joined.csv": 'text\n007\n\ufefftext\n"two\nlines"\n',
    "pandas.csv": ',tweet,likes\n0,007,5\n1,"two\nlines",6\n',
    "blank.jsonl": '\r\n{"Content": "007", "id": 1}\r\n\r\n{}\r\n{"Content": "two\\nlines", "id": "b"}\r\n',
    "array.json": '[\r\n "007",\r\n null,\r\n "two\\nlines"\r\n]',
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them_give_the_same_texts(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name].encode("utf-8-sig"))
    assert list(load_texts(DataArguments(train_file=str(tmp_path / name)))[0]["text"]) == ["007", "two\nlines"]


@pytest.mark.parametrize(("flags", "expected"), [([], None), (["--bf16"], True), (["--bf16", "false"], False)])
def test_bf16_needs_no_value(flags, expected):
    assert transformers.HfArgumentParser(TrainingArguments).parse_args(flags).bf16 is expected


def test_a_file_that_changed_is_read_again(tmp_path):
    for text in ("one", "a stray \0 stays", "two\0 in a\0 short text", "a\0" + "long text" * 50 + "\0 with \0 three"):
        (tmp_path / "a.txt").write_text(text)
        assert list(load_texts(DataArguments(train_file=str(tmp_path / "a.txt")))[0]["text"]) == [text]


def test_a_dataset_brings_its_own_held_out_split(tmp_path):
    for split in ("train", "validation"):
        (tmp_path / f"{split}.jsonl").write_text(json.dumps({"text": split}))
    assert [list(texts["text"]) for texts in load_texts(DataArguments(dataset_name=str(tmp_path)))] == [
        ["train"],
        ["validation"],
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", None, "does not exist"),
        ("a.xlsx", b"x", "Cannot tell the format"),
        ("a.txt", b" \n", "holds no text"),
        ("a.txt", "é".encode("latin-1"), "Save it as UTF-8"),
        ("a.txt", "some text".encode("utf-16-le"), "NUL bytes.*Save it as UTF-8"),
        ("a.txt", "это три слова".encode("utf-16-be"), "NUL bytes"),
        ("a.txt", "一个中文的句子".encode("utf-16-le"), "Save it as UTF-8"),
        ("a.csv", "text\none\n".encode("utf-32-be"), "NUL bytes"),
        ("a.parquet", b"text\none\n", "Parquet magic bytes"),
        ("a.json", b'[\n"a",\n"b"', "line 3 is not JSON"),
        ("a.json", b"[" * 10**4, "recursion depth"),
        ("a.csv", b"text\nan unquoted, comma\n", "line 2 do not match the header"),
        ("a.jsonl", b"", "it is empty"),
        ("a.csv", b'text\n\none\n"never closed\nthree\n', "quote on line 4 is not closed"),
        ("a.csv", b"Export;\ntext;label\none;1\n", "must start with the names of its columns"),
        ("a.csv", b"Export\ntext\none\n", "Give --text_column"),
        ("a.csv", b"There is no header above this line\nnor here\n", "Give --text_column"),
        ("a.csv", b"text,text\na,b\n", "names 'text' twice"),
        ("a.jsonl", b'{"text": ["a"]}', "which is not text"),
        ("a.csv", b"question,answer\nq,a\n", "Give --text_column"),
        ("a.jsonl", b'{"text": "a"}\n{"text', "line 2 is not JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b"\n{"text": "c"}\n', "starts on line 2"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_bad_data_files_name_their_cause(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message) as raised:
        load_texts(DataArguments(train_file=str(tmp_path / name)))
    assert name in str(raised.value)
    assert "\n" not in str(raised.value)


@pytest.mark.pretrained
def test_smollm2_logs_the_same_losses_in_every_layout(tmp_path):
    expected, (before, after), _ = run_recipe(tmp_path / "one", "--max_steps", 5, ranks=1)
    assert after < before
    for layout in ("pp=2", "tp=2", "cp=2"):
        losses, held_out, _ = run_recipe(tmp_path / "two", "--max_steps", 5, "--parallel_config", layout)
        assert_close([*losses, *held_out], [*expected, before, after], layout)


def _steps_of_the_loop(folder, *flags, ranks):
    code, output = launch("recipes/accelerate_loop.py", "--output_dir", folder, "--block_size", 32, *flags, ranks=ranks)
    assert code == 0, output
    return [[*map(float, found)] for found in re.findall(r"Step \d+: loss ([\d.]+), gradient norm ([\d.]+)", output)]


@pytest.mark.sweep
def test_the_hand_written_loop_resumes_and_logs_the_losses_of_one_process(tiny_llama, tmp_path):
    flags = ["--model_name_or_path", tiny_llama, "--learning_rate", 0.01, "--max_steps", 5, "--save_steps", 3]
    expected = _steps_of_the_loop(tmp_path / "one", *flags, ranks=1)
    assert len(expected) == 5
    assert_close(_steps_of_the_loop(tmp_path / "two", *flags, "--parallel_config", "pp=2", ranks=2), expected, "steps")
    resumed = _steps_of_the_loop(tmp_path / "two", *flags, "--parallel_config", "tp=2", "--resume", ranks=2)
    assert_close(resumed, expected[3:], "resumed steps")
