"""The recipes for chat, classification, T5 and MoE models: their data, and whole runs on tiny models."""

import json
import logging
import re
import runpy
import string
import sys
from contextlib import ExitStack, redirect_stdout
from io import StringIO
from unittest import mock

import datasets
import peft
import pytest
import tokenizers
import transformers

from tests.support import models
from tests.support.launching import ROOT
from tests.support.parity import assert_close

sys.path.insert(0, str(ROOT / "recipes"))
from bert_classification import LabelledArguments, class_names, select_labelled
from chat_data import ChatArguments, encode, load_conversations, select_conversations
from data_files import read_file
from data_sources import Table
from t5 import PairArguments, score, select_pairs

TEMPLATES = {
    "plain": "{% for m in messages %}<s>{{ m.role }} {{ m.content }}</s>-{% endfor %}",
    "trimming": "{% for m in messages %}{{ m.role }} {{ m.content | trim }} </s>{% endfor %}",
    # As in reasoning models, a conversation does not start with the text of its earlier turns alone.
    "last differs": "{% for m in messages %}<s>{{ m.role }}{{ 'think' * loop.last }} {{ m.content }}</s>{% endfor %}",
}


def letters(template=TEMPLATES["plain"]):
    symbols = ["?", "<s>", "</s>", "<pad>", *string.ascii_lowercase, *string.digits, " ", "-"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({s: n for n, s in enumerate(symbols)}, [], unk_token="?"))
    tokenizer.normalizer, tokenizer.decoder = tokenizers.normalizers.Lowercase(), tokenizers.decoders.Fuse()
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template, **special)


def table(folder, name, content):
    (folder / name).write_text(content)
    return Table(read_file(str(folder / name)), name)


def chat(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(contents)]


def run_script(script, flags):
    """As `python script flags` would, but in a rank that is running already. Returns the held-out figures."""
    log = logging.getLogger("hf_parallel")
    with (
        ExitStack() as afterwards,
        mock.patch.object(sys, "argv", [script, *map(str, flags)]),
        mock.patch.object(sys, "path", [str(ROOT / "recipes"), *sys.path]),
        mock.patch.object(log, "handlers", []),
        mock.patch.object(transformers.Trainer, "end"),  # It would end the pool's process group.
        redirect_stdout(StringIO()) as output,
    ):
        afterwards.callback(log.setLevel, log.level)
        runpy.run_path(str(ROOT / "recipes" / script), run_name="__main__")
    figures = re.findall(r"Held-out ([\w ]+): ([\d.]+) before, ([\d.]+) after", output.getvalue())
    return {name: [float(before), float(after)] for name, before, after in figures}


EP2 = "configs/ep2.yaml"
RECIPES = {
    "lora_chat.py": ("llama", "CausalLM", ["--lora_r", 2], {"loss"}),
    "bert_classification.py": ("bert", "MaskedLM", ["--max_length", 24], {"loss", "accuracy"}),
    "t5.py": ("t5", "Seq2SeqLM", ["--max_target_length", 6], {"loss", "exact match", "word f1"}),
    "moe.py": ("qwen3_moe", "CausalLM", ["--block_size", 32, "--router_aux_loss_coef", 0.1], {"loss"}),
}
IN_EVERY_RUN = {("lora_chat.py", "tp=2"), ("bert_classification.py", "pp=2"), ("t5.py", "pp=2"), ("moe.py", EP2)}


@pytest.mark.parametrize(
    ("script", "layout"),
    [
        pytest.param(script, layout, marks=[] if (script, layout) in IN_EVERY_RUN else pytest.mark.sweep)
        for script in RECIPES
        for layout in ("tp=2", "pp=2", "dp_shard=2", "cp=2", *[EP2] * (script == "moe.py"))
        if (script, layout) != ("t5.py", "cp=2")  # Context parallelism takes no encoder-decoder.
    ],
)
@pytest.mark.sampled(every_axis=False)
def test_two_ranks_report_the_figures_of_one(pool, tmp_path, script, layout):
    family, head, flags, names = RECIPES[script]
    models.tiny_model(family, head).save_pretrained(tmp_path / "model")
    letters().save_pretrained(tmp_path / "model")
    flags = [*flags, "--model_name_or_path", tmp_path / "model", "--max_steps", 3, "--max_eval_samples", 6]
    flags += ["--optim", "sgd", "--learning_rate", 0.1, "--output_dir", tmp_path / "saved"]
    batch = "--per_device_train_batch_size"
    (expected,) = pool.run(1, run_script, script, [*flags, batch, 8])
    flags += [
        batch,
        4 if layout in ("dp_shard=2", EP2) else 8,
        "--parallel_config",
        ROOT / EP2 if layout == EP2 else layout,
    ]
    figures, _ = pool.run(2, run_script, script, flags)
    assert figures.keys() == names
    assert figures["loss"][1] < figures["loss"][0]
    for name in names:
        assert_close(figures[name], expected[name], name)
    if script == "lora_chat.py":
        saved = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "saved")
        assert all(weight.any() for name, weight in saved.named_parameters() if "lora_B" in name)
    elif script == "bert_classification.py":
        assert transformers.pipeline("text-classification", str(tmp_path / "saved"))("a")[0]["label"].isalpha()
    elif script == "moe.py":
        assert transformers.pipeline("text-generation", str(tmp_path / "saved"))("a b", max_new_tokens=3)
        first_step = json.loads((tmp_path / "saved" / "trainer_state.json").read_text())["log_history"][0]
        assert first_step["expert_imbalance"] >= 1


@pytest.mark.sweep
def test_lora_chat_in_4_bits(pool, tmp_path):
    models.tiny_model().save_pretrained(tmp_path / "model")
    letters().save_pretrained(tmp_path / "model")
    flags = ["--model_name_or_path", tmp_path / "model", "--max_steps", 3, "--max_eval_samples", 6, "--optim", "sgd"]
    flags += ["--learning_rate", 0.1, "--output_dir", tmp_path / "saved", "--per_device_train_batch_size"]
    (plain,) = pool.run(1, run_script, "lora_chat.py", [*flags, 8])
    (expected,) = pool.run(1, run_script, "lora_chat.py", [*flags, 8, "--load_in_4bit"])
    figures, _ = pool.run(2, run_script, "lora_chat.py", [*flags, 4, "--load_in_4bit", "--parallel_config=dp_shard=2"])
    assert figures["loss"][1] < figures["loss"][0] != plain["loss"][0]
    assert_close(figures["loss"], expected["loss"], "loss")


@pytest.mark.parametrize("template", TEMPLATES)
def test_only_the_answers_and_their_ends_have_labels(template):
    tokenizer = letters(TEMPLATES[template])
    sample = encode([{"role": "system", "content": "yes"}, *chat("yes", "yes", "say user", "user")], tokenizer, 200)
    assert all(label in (-100, token) for token, label in zip(sample["input_ids"], sample["labels"], strict=True))
    marked = "".join("." if label < 0 else tokenizer.decode(label) for label in sample["labels"])
    assert re.fullmatch(r"\.{20,}yes ?</s>\.{20,}user ?</s>\.?", marked)


CHATS = {
    "a.jsonl": json.dumps({"Messages": chat("hi", "42")}) + '\n{"Messages": []}',
    "sharegpt.json": '[{"conversations": [{"from": "human", "value": "hi"}, {"from": "GPT", "value": 42}]}]',
    "pairs.csv": "Question;Answer\nhi;42\n;\n",
    "turns.csv": 'dialogue\n"' + json.dumps(chat("hi", "42")).replace('"', '""') + '"',
}


@pytest.mark.parametrize("name", CHATS)
def test_every_form_gives_the_same_conversation(tmp_path, name):
    rows = select_conversations(table(tmp_path, name, CHATS[name]), ChatArguments())
    assert list(rows["messages"]) == [chat("hi", "42")]


@pytest.mark.parametrize(
    ("turns", "template", "message"),
    [
        (chat("a", "b"), None, "no chat template"),
        (chat("a", "b"), "{{ raise_exception('No system turn.') }}", "template refuses .* No system turn"),
        (chat("a" * 30, "b"), TEMPLATES["plain"], "no turn of the assistant within --max_length 30"),
        ([{"role": "narrator", "content": "a"}], TEMPLATES["plain"], "'narrator'.* is not a turn"),
    ],
)
def test_bad_conversations_name_their_cause(tmp_path, turns, template, message):
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": turns}))
    with pytest.raises(ValueError, match=message):
        load_conversations(ChatArguments(train_file=str(tmp_path / "a.jsonl"), max_length=30), letters(template), 0)


@pytest.mark.parametrize(
    ("content", "names"),
    [
        ("Review;Sentiment\na;Good\nb; good \nc;bad\n", ["bad", "Good"]),
        ("id,tweet,label\n1,a,10\n2,b,2\n3,c,2.0\n", ["2", "10"]),
        ("text,topic\na,NA\nb,None\nc,NA\n", ["NA", "None"]),
    ],
)
def test_spellings_of_a_label_are_one_class(tmp_path, content, names):
    rows = select_labelled(table(tmp_path, "a.csv", content), LabelledArguments())
    assert list(rows["text"]) == ["a", "b", "c"]
    assert list(class_names(rows, None).values()) == names


def test_a_dataset_brings_the_names_of_its_classes():
    rows = datasets.Dataset.from_dict({"sentence": ["a", "b", "c"], "label": [1, -1, 0]})
    rows = select_labelled(
        Table(rows.cast_column("label", datasets.ClassLabel(names=["no", "yes"])), ""), LabelledArguments()
    )
    assert rows.to_dict() == {"text": ["a", "c"], "label": ["yes", "no"]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,label\na,x\nb,\n", "the row with 'b' has nothing in 'label'"),
        ("text,label\na,x\nb,x\n", "at least two classes"),
        ("text,label\na,x\nb,y\n", "held-out label 'z' is not among"),
        ("text,stars\na,1\nb,2\n", "Give --label_column"),
    ],
)
def test_bad_labels_name_their_cause(tmp_path, content, message):
    held_out = datasets.Dataset.from_dict({"label": ["z"]})
    with pytest.raises(ValueError, match=message):
        class_names(select_labelled(table(tmp_path, "a.csv", content), LabelledArguments()), held_out)


def test_the_direction_of_a_pair_is_never_guessed(tmp_path):
    pairs = table(tmp_path, "a.tsv", "en\tde\nyes\tja\n")
    with pytest.raises(ValueError, match="Give --target_column"):
        select_pairs(pairs, PairArguments())
    assert select_pairs(pairs, PairArguments(target_column="EN")).to_list() == [{"source": "ja", "target": "yes"}]


def test_scores_ignore_padding():
    tokenizer = letters()
    written, wanted = (
        tokenizer(texts, padding=True, return_tensors="np").input_ids for texts in (["a", "b c d"], ["a", "b"])
    )
    written[written == tokenizer.pad_token_id] = -100
    assert score(transformers.EvalPrediction(written, wanted), tokenizer) == {"exact_match": 0.5, "word_f1": 0.75}
