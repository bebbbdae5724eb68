"""When training starts, rank 0 alone says what is about to run."""

import io
import logging
import re
from contextlib import redirect_stderr
from dataclasses import replace

import pytest
import transformers
from accelerate import Accelerator
from torch.utils.data import DataLoader

import hf_parallel
from hf_parallel.distributed.shard_spec import local
from hf_parallel.integrations import summary
from hf_parallel.integrations.trainer.plugin_selection import plugin_from
from hf_parallel.weights.counts import Held
from tests.support import models
from tests.support.parity import LENGTHS, Case, installed, plugin_for, ranks_for
from tests.support.quantized import SIZES, Quantized
from tests.support.trl_runs import Run

ONE_STEP = Case(accumulation=2, args={"max_steps": 1})


def _printed(function):
    """The summaries in what `function` writes, each as its title and its labelled lines."""
    with redirect_stderr(io.StringIO()) as output:
        function()
    found = re.findall(r"^hf_parallel: (.*)\n((?:  .*\n)+)", output.getvalue(), re.MULTILINE)
    return [{"title": title, **dict(re.findall(r"  (.*?): +(.*)", lines))} for title, lines in found]


def _of_a_trainer(case, layout, folder, **changes):
    trainer = case.trainer(folder, plugin_for(layout), **changes)
    held = [local(parameter) for parameter in trainer.model.parameters()]
    return _printed(trainer.train), sum(each.numel() for each in held), sum(each.nbytes for each in held)


def _summary(pool, folder, case, layout):
    """And each rank's parameters and bytes."""
    ranks = pool.run(ranks_for(layout), _of_a_trainer, case, layout, folder)
    (lines,), *others = (printed for printed, *_ in ranks)
    assert not any(others)
    return lines, [held for _, *held in ranks]


def _in_words(parameters, nbytes):
    return f"{parameters:,} parameters in {nbytes / 1024:,.2f} KiB"


def test_a_pipeline(pool, tmp_path):
    lines, held = _summary(pool, tmp_path, ONE_STEP, "pp=2,pp_schedule=1f1b,pp_partition=3+1,shard_optimizer=true")
    assert lines == {
        "title": "2 ranks as pp=2",
        "options": "shard_optimizer",
        "pipeline": "1f1b schedule, 8 micro-batches in a step, stages of 3+1 blocks",
        "global batch": "8 rows = 4 per device x 2 accumulation steps x 1 data-parallel rank",
        "model": f"{ONE_STEP.model().num_parameters():,} parameters, all trained",
        "rank 0": _in_words(*held[0]),
        "rank 1": _in_words(*held[1]),
    }


@pytest.mark.parametrize("layout", ["ep=2", "tp=2", "cp=2", "dp_shard=2", "pp=2,ep=2"])
@pytest.mark.sampled(every_axis=False)
def test_experts_and_adapters(pool, tmp_path, layout):
    case = replace(ONE_STEP, family="mixtral", prepare=lambda model: models.with_lora(model, target_modules=["q_proj"]))
    (lines, held), model = _summary(pool, tmp_path, case, layout), case.model()
    trained, every = model.get_nb_trainable_parameters()
    experts = sum(parameter.numel() for name, parameter in model.named_parameters() if ".experts." in name)
    assert lines["model"] == f"{every:,} parameters, {trained:,} trained, {experts:,} in experts"
    assert lines["global batch"].startswith("8 rows = ")
    assert {line for label, line in lines.items() if "rank" in label} == {_in_words(*each) for each in held}


@pytest.mark.parametrize("layout", ["tp=2", "pp=2", "dp_shard=2", "dp_replicate=2"])
@pytest.mark.parametrize("format", ["nf4-double", "int8", "ao-int8", "ao-nf4"])
@pytest.mark.sweep
def test_a_quantized_weight_counts_as_its_matrix_and_its_bytes(pool, tmp_path, format, layout):
    sizes = SIZES | {"intermediate_size": 256, "num_key_value_heads": 4}
    how = "by hand" if format == "ao-nf4" else "loading"
    case = Quantized(config=sizes, format=format, how=how, args={"max_steps": 1})
    plain = Case(config=case.config, prepare=models.with_lora, args=case.args)
    (lines, _), (expected, held) = (_summary(pool, tmp_path, each, layout) for each in (case.write(tmp_path), plain))
    quantized = sum(p.numel() for name, p in plain.model().named_parameters() if "base_layer" in name)
    assert lines["model"] == f"{expected['model']}, {quantized:,} quantized"
    share = {"dp_replicate=2": 1}.get(layout, 1 / 2)
    for rank, (plain_count, plain_size) in enumerate(held):
        count, size = _figures(lines.get("each rank") or lines[f"rank {rank}"])
        bits = 32 - 8 * (plain_size - size) / (quantized * share)
        assert count == plain_count
        assert 0 < bits - (4 if "nf4" in format else 8) < 2  # The rest are scales.


def _figures(line):
    count, size, unit = re.fullmatch(r"(\S+) parameters in (\S+) (.)iB", line.replace(",", "")).groups()
    return int(count), float(size) * {"K": 2**10, "M": 2**20}[unit]


@pytest.mark.parametrize(
    ("schedule", "count", "runs"), [("1f1b", 1, "gpipe"), ("dualpipev", 2, "zbv"), ("interleaved", 5, "breadth-first")]
)
@pytest.mark.sweep
def test_the_schedule_is_the_one_that_runs(pool, tmp_path, schedule, count, runs):
    case, layout = Case(args={"max_steps": 1}), f"pp=2,pp_schedule={schedule},num_microbatches={count}"
    lines, _ = _summary(pool, tmp_path, case, layout)
    assert lines["pipeline"].startswith(f"{runs} schedule, as {schedule} cannot take {count} micro-batch")


def test_many_ranks_are_folded():
    stages = [Held(3000, 6 * 2**30)] * 4 + [Held(2000, 4 * 2**20)] * 4
    assert dict(summary._ranks(stages)) == {
        "ranks 0-3": "3,000 parameters in 6.00 GiB",
        "ranks 4-7": "2,000 parameters in 4.00 MiB",
    }
    uneven = [Held(1000 + rank % 7, (10 + rank % 7) * 2**30) for rank in range(512)]
    assert dict(summary._ranks(uneven)) == {
        "each rank": "1,000 to 1,006 parameters in 10.00 GiB to 16.00 GiB, most on rank 6"
    }


def _of_a_loop(layout, rows):
    accelerator, model = Accelerator(gradient_accumulation_steps=2), models.tiny_model()
    loop = plugin_for(layout).prepare(accelerator, model)
    loader = accelerator.prepare(DataLoader(models.samples(LENGTHS[:rows]), 2, collate_fn=models.collate))
    return _printed(lambda: [loop.backward(window) for window in loop.windows(loader)])


@pytest.mark.parametrize(
    ("layout", "rows", "batch"),
    [
        ("dp_shard=2", 11, "8 rows = 2 per device x 2 accumulation steps x 2 data-parallel ranks"),
        pytest.param("dp_shard=2", 5, "5 rows in the first step", marks=pytest.mark.sweep),
        pytest.param("cp=2", 11, "4 rows = 2 per device x 2 accumulation steps", marks=pytest.mark.sweep),
    ],
)
def test_a_hand_written_loop_says_it_once(pool, layout, rows, batch):
    (lines,), others = pool.run(2, _of_a_loop, layout, rows)
    assert lines["global batch"].startswith(batch)
    assert not others


def _under_auto(folder):
    with installed():
        case = replace(ONE_STEP, subclass=lambda _: hf_parallel.Trainer)
        trainer = replace(case, trainer_options=lambda _: {"parallel_plugin": plugin_from("auto")}).trainer(folder)
        return _printed(trainer.train), str(trainer._parallel.mesh.dims)


@pytest.mark.sweep
def test_it_names_what_auto_chose(pool, tmp_path):
    ((lines,), layout), _ = pool.run(2, _under_auto, tmp_path)
    assert lines["title"] == f"2 ranks as {layout}, chosen by auto"


def _of_trl(name, layout, folder):
    with installed():
        return _printed(Run(name).build(folder, layout, max_steps=1).train)


@pytest.mark.parametrize(("name", "layout"), [("DPO", "pp=2"), ("GRPO", "dp_shard=2")])
@pytest.mark.sweep
def test_trls_trainers_say_it_too(pool, tmp_path, name, layout):
    (lines,), others = pool.run(2, _of_trl, name, layout, tmp_path)
    assert (lines["title"], lines["global batch"][:6], others) == (f"2 ranks as {layout}", "8 rows", [])


def _silenced(folder):
    logger = logging.getLogger("hf_parallel")
    logger.setLevel(logging.WARNING)
    try:
        by_logger = _of_a_trainer(ONE_STEP, "tp=2", folder)[0]
    finally:
        logger.setLevel(logging.NOTSET)
    level = transformers.logging.get_verbosity()
    try:
        return by_logger, _of_a_trainer(ONE_STEP, "tp=2", folder, log_level="error")[0]
    finally:
        transformers.logging.set_verbosity(level)


@pytest.mark.sweep
def test_it_can_be_turned_off(pool, tmp_path):
    assert pool.run(2, _silenced, tmp_path) == [([], [])] * 2
