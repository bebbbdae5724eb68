"""Planning for hybrids and vision-language models: their scans, their traffic under cp_size, and their towers."""

from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.config.step_shape import StepShape
from hf_parallel.context_parallel import halo, ring, scans, ulysses
from hf_parallel.distributed.collectives import all_gather_scatter_grad
from hf_parallel.estimator import report
from hf_parallel.estimator.block_profile import profile
from hf_parallel.estimator.empty_model import empty_model
from hf_parallel.estimator.job import Job
from hf_parallel.estimator.search import rank_layouts, rank_one
from hf_parallel.parallelize import running
from hf_parallel.parallelize.decide import decide
from hf_parallel.parallelize.model import ParallelModel
from tests.estimator.released import BILLIONS, released_config
from tests.estimator.test_block_profile import assert_estimate_of_activations
from tests.estimator.test_planner import CPU, ONE, planner_for
from tests.support import models

LONG = 131_072


def _sweep_but(families, *quick):
    return [pytest.param(family, marks=[pytest.mark.sweep] * (family not in quick)) for family in families]


def _estimate(planner, spec):
    return planner.estimate(ParallelConfig.from_spec(spec), ONE)


@pytest.mark.parametrize("autocast", [None, pytest.param(torch.bfloat16, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("family", _sweep_but(models.HYBRIDS, "qwen3_5_text"))
def test_activations_on_a_cpu_are_those_of_a_run(family, autocast):
    chunks = {name: 64 for name in models.HYBRIDS[family] if name.endswith("chunk_size")}
    assert_estimate_of_activations(family, autocast, **chunks)


@pytest.mark.parametrize("family", _sweep_but(["qwen3_5_text", "nemotron_h", "jamba"], "nemotron_h"))
def test_a_scan_is_linear_in_the_length_and_keeps_less_on_a_gpu(family):
    model, kept = models.tiny_model(family), {}
    for on_cpu in (True, False):
        short, long = (
            profile(model, {}, 1, False, Job(length), on_cpu).parts["model.layers.0"] for length in (LONG // 8, LONG)
        )
        assert long.attention == long.scores == 0
        assert (long.forward, long.kept) == pytest.approx((8 * short.forward, 8 * short.kept), rel=1e-3)
        kept[on_cpu] = long.kept
    assert kept[False] < kept[True]


def _with_even_heads(family):
    return models.tiny_model(family, num_key_value_heads=2, use_cache=False)


def _sent_in_a_forward_pass(family, spec):
    """The bytes that this rank hands to collectives and to the ring, for other ranks."""
    model, sent = _with_even_heads(family), {"collectives": 0, "ring": 0}
    parallel = ParallelModel(model, ParallelConfig.from_spec(spec), CPU, timedelta(minutes=1), StepShape())
    all_to_all, pass_on, inputs = scans.all_to_all, ring.start_passing_on, {"input_ids": torch.full((1, 256), 5)}

    def exchanged(flat, axis, leaving, arriving):
        sent["collectives"] += (sum(leaving) - leaving[dist.get_rank()]) * flat.itemsize
        return all_to_all(flat, axis, leaving, arriving)

    def gathered(tensor, axis, dim):
        sent["collectives"] += (axis.size - 1) * tensor.nbytes
        return all_gather_scatter_grad(tensor, axis, dim)

    def passed_on(tensor, axis):
        sent["ring"] += tensor.nbytes
        return pass_on(tensor, axis)

    options = {"is_split": False, "most_targets": None, "seed": 0, "custom_loss": False, "stage": 0, "received": None}
    with (
        mock.patch.object(scans, "all_to_all", exchanged),
        mock.patch.object(ulysses, "all_to_all", exchanged),
        mock.patch.object(halo, "all_gather_scatter_grad", gathered),
        mock.patch.object(ring, "start_passing_on", passed_on),
    ):
        running.run(parallel, lambda: model(**inputs), inputs, **options)
    return sent


@pytest.mark.sweep
@pytest.mark.parametrize("method", ["ring", "ulysses"])
@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h", "granitemoehybrid", "jamba"])
def test_context_traffic_is_that_of_real_ranks(pool, family, method):
    spec = f"cp=2,cp_method={method}"
    estimate = _estimate(planner_for(_with_even_heads(family), 2, seq_len=256), spec)
    assert estimate.setting.splits_in_collator
    # In fp32 the backward pass sends as much again, and the ring also its gradients.
    real = max(
        2 * sent["collectives"] + 3 * sent["ring"] for sent in pool.run(2, _sent_in_a_forward_pass, family, spec)
    )
    assert estimate.speed.traffic.context == real


def test_only_attention_goes_round_the_ring():
    planner = planner_for(models.tiny_model("qwen3_5_text"), 2, seq_len=LONG)
    ring = 3 * 2 * 3 * 8  # Keys and values of 3 heads, in both passes, and their gradients.
    scan = 2 * (2 * 4 + 2 * (2 * 6 + 2))  # A key head and two value heads with their gates, in both passes.
    sent = _estimate(planner, "cp=2").speed.traffic.context
    assert sent == pytest.approx(LONG / 2 * 4 * 2 * (ring + scan), rel=1e-3)


@pytest.mark.sweep
def test_ranks_beyond_a_scans_heads_do_not_shrink_it():
    planner = planner_for(models.tiny_model("qwen3_5_text"), 16, seq_len=4096)
    kept = {size: _estimate(planner, f"cp={size}").setting.stages[0].blocks.kept / size for size in (2, 4, 16)}
    assert kept[4] == pytest.approx(kept[2] / 2, rel=0.02)
    assert kept[16] > 2 * kept[4] / 4


@pytest.mark.sweep
def test_context_ranks_skip_what_lies_outside_a_window():
    planner = planner_for(models.tiny_model("gemma3"), 2, seq_len=LONG)
    blocks = _estimate(planner, "cp=2").setting.stages[0].blocks
    assert blocks.attention == pytest.approx(2 * 4 * 24 * LONG * (LONG / 2 + 3), rel=1e-6)  # Two layers of each kind.
    assert blocks.scores == 0


@pytest.mark.sweep
def test_a_tower_counts_on_the_first_stage_and_is_sharded():
    model = models.tiny_model("qwen3_5")
    planner, tower = planner_for(model, 2), {name for name, _ in model.named_parameters() if ".visual." in name}
    first, last = planner.shares(ParallelConfig.from_spec("pp=2,pp_schedule=1f1b"))
    assert tower <= first.shapes.keys() and tower.isdisjoint(last.shapes)
    whole, sharded = (_estimate(planner, spec).fullest for spec in ("dp_replicate=2", "dp_shard=2"))
    assert whole.optimizer == 2 * whole.weights == 2 * sum(parameter.nbytes for parameter in model.parameters())
    assert sharded.optimizer == pytest.approx(whole.optimizer / 2, rel=0.02)


@pytest.mark.parametrize(("kind", "has_kernels"), [("h100", True), ("cpu", False)])
def test_the_report_says_what_it_assumes_of_scans_and_towers(kind, has_kernels):
    planner = planner_for(empty_model(models.tiny_config("qwen3_5"), torch.float32), 1, kind=kind)
    ranking = rank_one(planner, ParallelConfig(), 1)
    text = report.as_text(planner, ranking, 1)
    assert "not its activations and time for images" in text
    assert ("flash-linear-attention" in text) == has_kernels
    assert report.as_data(planner, ranking)["assumptions"] == planner.assumptions()


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["falcon_h1", "gemma4"])
def test_a_hybrid_or_a_tower_is_refused_just_when_the_trainer_refuses_it(family):
    model = models.tiny_model(family)
    ranking = rank_layouts(planner_for(model, 2), 2)
    assert {"tp", "cp"} <= {axis for e in ranking.fitting for axis, size in e.config.sizes(2).items() if size > 1}
    for estimate in ranking.fitting:
        decide(model, estimate.config, 2, StepShape(estimate.setting.count))
    for config, _ in ranking.refused:
        with pytest.raises(ValueError):
            decide(model, config, 2, StepShape())


@pytest.mark.sweep
def test_sequence_parallelism_splits_a_blocks_other_inputs():
    planner = planner_for(models.tiny_model("gemma4"), 2, seq_len=64)
    whole, split = (_estimate(planner, spec).fullest for spec in ("tp=2", "tp=2,sequence_parallel=true"))
    assert split.activations < whole.activations


@pytest.mark.sweep
@pytest.mark.parametrize("name", BILLIONS)
def test_released_sizes_fit_long_rows_on_context_ranks(name):
    model = empty_model(released_config(name), torch.float32)
    assert sum(parameter.numel() for parameter in model.parameters()) / 1e9 == pytest.approx(BILLIONS[name], rel=0.03)
    planner = planner_for(model, 64, 8, LONG, "h100", 80 * 2**30, autocast=torch.bfloat16, recomputes=True)
    assert _estimate(planner, "tp=2,cp=8,dp_shard=4,sequence_parallel=true").fits
