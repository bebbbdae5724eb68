"""What is recorded about a run is what one process would record."""

import copy
import io
import logging
import re
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace

import pytest
import transformers

from hf_parallel.utils.patching import temporarily
from tests.support import models
from tests.support.parity import Case, installed, plugin_for, ranks_for
from tests.support.quantized import Quantized
from tests.support.trl_runs import Run

# Rows of one length, as the Trainer counts padding, of which a rank's batch has less than the global one.
ROWS = {"train_data": models.samples([12] * 11), "eval_data": models.samples([9] * 10)}
ARGS = {"include_num_input_tokens_seen": "all"}
TIED = Case(config={"tie_word_embeddings": True}, args=ARGS, accumulation=2, reference_accumulation=2, **ROWS)
CASES = {
    "tied": TIED,
    "lora": replace(TIED, prepare=lambda model: models.with_lora(model, modules_to_save=["norm"])),
    "experts": replace(TIED, family="mixtral", config={}),
}


@contextmanager
def _trainers_log():
    logger, handler = transformers.trainer.logger, logging.StreamHandler(text := io.StringIO())
    level = logger.level
    logger.setLevel(logging.INFO)
    with temporarily(logger, "handlers", [handler]), temporarily(logger, "propagate", False):
        yield text
    logger.setLevel(level)


def _counts(trainer):
    model = trainer.model
    parts = [model, model.get_base_model().base_model if hasattr(model, "peft_config") else model.base_model]
    if getattr(model, "is_loaded_in_4bit", False):  # Of a part, Transformers would count the bytes.
        parts.pop()
    with redirect_stdout(io.StringIO()) as printed:
        getattr(model, "print_trainable_parameters", lambda: None)()
    options = [{}, {"only_trainable": True}, {"exclude_embeddings": True}]
    counts = [part.num_parameters(**each) for part in parts for each in options]
    return counts, trainer.get_num_trainable_parameters(), printed.getvalue()


def _count_of(metrics, name):
    (prefix,) = (key.removesuffix("runtime") for key in metrics if key.endswith("runtime"))
    return round(metrics[f"{prefix}{name}_per_second"] * metrics[f"{prefix}runtime"])


def _records(case, layout, folder):
    trainer, records = case.trainer(folder, plugin_for(layout) if layout else None), {}

    class Counting(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, **kwargs):
            if state.is_world_process_zero:  # alone, as W&B's does
                records["in a callback"] = _counts(trainer)

    trainer.add_callback(Counting())
    with _trainers_log() as log:
        speeds = [trainer.train().metrics, trainer.evaluate(), trainer.predict(trainer.eval_dataset).metrics]
    if not trainer.is_world_process_zero():
        return None
    trainer.create_model_card()
    lines = dict(re.findall(r"^  (Num.*|Total.*) = (.*)", log.getvalue(), re.MULTILINE))
    assert {"Number of trainable parameters", "Total optimization steps"} <= lines.keys()
    return records | {
        "counts": _counts(trainer),
        "log": lines,
        "state": (trainer.state.total_flos, trainer.state.num_input_tokens_seen, trainer.state.epoch),
        "speeds": [_count_of(metrics, name) for metrics in speeds for name in ("samples", "steps")],
        "bytes": None if isinstance(case, Quantized) else trainer.model.get_memory_footprint(),
        "card": dict(re.findall(r"^- (\w+): (.*)", (folder / "README.md").read_text(), re.MULTILINE)),
    }


def _assert_as_in_one_process(pool, folder, case, layout):
    records = pool.run(ranks_for(layout), _records, case, layout, folder / "ranks")[0]
    expected = _records(case, None, folder / "alone")
    card, _ = records.pop("card"), expected.pop("card")
    assert records == expected
    assert (card["total_train_batch_size"], card["total_eval_batch_size"]) == (str(case.batch), str(case.eval_batch))
    assert card["num_devices"] == str(ranks_for(layout))
    assert plugin_for(card["parallel_config"]).sizes(ranks_for(layout)) == plugin_for(layout).sizes(ranks_for(layout))
    return card


def test_a_pipeline(pool, tmp_path):
    card = _assert_as_in_one_process(pool, tmp_path, TIED, "pp=2,pp_schedule=1f1b,pp_partition=3+1,verify=false")
    assert card["parallel_config"] == "pp=2,pp_schedule=1f1b,pp_partition=3+1"


@pytest.mark.parametrize("layout", ["tp=2", "cp=2", "pp=2,pp_schedule=zbv", "dp_shard=2", "tp=2,pp=2"])
@pytest.mark.parametrize("name", ["lora", "tied", "experts"])
@pytest.mark.sampled(every_axis=False)
def test_other_layouts(pool, tmp_path, name, layout):
    _assert_as_in_one_process(pool, tmp_path, CASES[name], layout)


@pytest.mark.parametrize("layout", ["ep=2", "dp_shard=2,ep=2,pp=2"])
@pytest.mark.sweep
def test_experts_on_other_ranks(pool, tmp_path, layout):
    _assert_as_in_one_process(pool, tmp_path, CASES["experts"], layout)


@pytest.mark.parametrize("layout", ["tp=2", "pp=2", "dp_shard=2"])
@pytest.mark.parametrize("format", ["nf4-double", "int8", "ao-int8"])
@pytest.mark.sweep
def test_quantized_weights(pool, tmp_path, format, layout):
    _assert_as_in_one_process(pool, tmp_path, Quantized(format=format, args=ARGS, **ROWS).write(tmp_path), layout)


def _frozen_later(layout, folder):
    trainer = TIED.trainer(folder, plugin_for(layout) if layout else None, max_steps=1)
    for name, parameter in trainer.model.named_parameters():
        parameter.requires_grad_("mlp" not in name)
    trainer.train()
    copied = copy.deepcopy(trainer.model)
    return _counts(trainer), copied.num_parameters()


@pytest.mark.sweep
def test_what_other_stages_froze_is_known_once_training_starts(pool, tmp_path):
    assert pool.run(2, _frozen_later, "pp=2", tmp_path) == [_frozen_later(None, tmp_path)] * 2


def _counts_of_a_family(family, layout, folder):
    model = Case(family).trainer(folder, plugin_for(layout) if layout else None).model
    parts = [part for part in (model, model.base_model, model.get_decoder()) if hasattr(part, "num_parameters")]
    return [(part.num_parameters(), part.num_parameters(exclude_embeddings=True)) for part in parts]


@pytest.mark.parametrize("layout", ["tp=2", "pp=2,pp_schedule=1f1b"])
@pytest.mark.parametrize("family", ["t5", "bert", "gpt2", "deepseek_v3"])
@pytest.mark.sweep
def test_models_with_other_ties_and_embeddings(pool, tmp_path, family, layout):
    expected = _counts_of_a_family(family, None, tmp_path)
    assert pool.run(2, _counts_of_a_family, family, layout, tmp_path) == [expected] * 2


def _of_trl(run, layout, folder):
    with installed():
        trainer = run.build(folder, layout, include_num_input_tokens_seen="non_padding")
        with _trainers_log() as log:
            speeds = trainer.train().metrics
        counts = _counts(trainer)
    lines = dict(re.findall(r"^  (Num.*|Total.*) = (.*)", log.getvalue(), re.MULTILINE))
    amounts = trainer.state.num_input_tokens_seen, _count_of(speeds, "samples"), speeds["total_flos"]
    return lines, counts, amounts


@pytest.mark.parametrize("layout", ["pp=2", "cp=2", "tp=2"])
@pytest.mark.parametrize("name", ["DPO", "GRPO"])
@pytest.mark.sweep
def test_trls_trainers(pool, tmp_path, name, layout):
    run = Run(name, lora={})
    assert pool.run(2, _of_trl, run, layout, tmp_path / "ranks")[0] == _of_trl(run, None, tmp_path / "alone")
