"""Our phases have names in torch's profiler, which changes no result and no graph."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch._dynamo.utils import counters

from hf_parallel.utils.profiling import phase
from tests.support import models
from tests.support.losses import token_losses, with_loss
from tests.support.parity import Case, held_blocks, plugin_for, ranks_for
from tests.support.pool import TIME_TO_COMPILE

PREFIX = "hf_parallel::"
EVERY_STEP = {"load_batches", "rebalance", "make_microbatches", "loss_all_reduce", "grad_all_reduce", "grad_norm"}
ONE_STEP = Case(train_data=models.samples([12] * 8), accumulation=2)


def _profile():
    return torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])


def _names(profile):
    events = profile.profiler.kineto_results.events()  # `profile.events()` would take seconds to build their tree.
    return Counter(event.name().removeprefix(PREFIX) for event in events if event.name().startswith(PREFIX))


def _phases(case, layout, folder):
    plain, profiled = (case.trainer(folder, plugin_for(layout)) for _ in range(2))
    plain.train()
    with _profile() as profile:
        profiled.train()
    expected, weights = held_blocks(plain), held_blocks(profiled)
    assert all(torch.equal(weights[name][0][1], expected[name][0][1]) for name in expected)
    return _names(profile)


def _passes(count):
    return {"forward": count, "backward": count}


def _root(trainer, model, inputs):
    losses, labelled, outputs = token_losses(model, inputs)
    return (losses.sum() / labelled.sum()).sqrt(), outputs


def _slow(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


@pytest.mark.parametrize(
    ("layout", "changes", "counts", "others"),
    [
        ("pp=2,pp_schedule=zbv", {}, _passes(16), {"pipeline_wait", "backward_weights"}),
        (
            "cp=2,ep=2,shard_optimizer=true",
            {"family": "mixtral"},
            {**_passes(2), "ring_step": 32, "expert_dispatch": 8, "expert_compute": 8, "expert_wait": 32},
            {"ring_wait", "expert_counts", "expert_combine", "optimizer_collect", "optimizer_all_gather"},
        ),
        _slow("pp=2,pp_schedule=1f1b", {}, _passes(8), {"pipeline_wait"}),
        _slow("pp=2,dp_shard=2", {}, {"grad_reduce_scatter": 1}, set()),
        _slow("dp_replicate=2", {}, _passes(2), {"grad_bucket_start", "grad_bucket_wait"}),
        _slow("cp=2,cp_method=ulysses", {}, {"ulysses_all_to_all": 16}, set()),
        _slow("tp=2", {"subclass": with_loss(_root)}, {"exact_forward": 1}, {"loss_check", "exact_backward"}),
    ],
)
def test_a_step_has_its_phases_and_the_same_result(pool, tmp_path, layout, changes, counts, others):
    for names in pool.run(ranks_for(layout), _phases, replace(ONE_STEP, **changes), layout, tmp_path):
        assert EVERY_STEP | others <= names.keys()
        assert {name: names[name] for name in counts} == counts


def test_without_a_profiler_nothing_is_made():
    assert phase("one") is phase("another")


def _graphs_of_a_function():
    graphs = []

    @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True)
    def doubled(tensor):
        with phase("doubling"):
            return 2 * tensor

    doubled(torch.ones(1))
    with _profile():
        doubled(torch.ones(1))
    return len(graphs)


def test_it_breaks_no_graph_and_a_profiler_compiles_nothing_again(pool):
    assert pool.run(1, _graphs_of_a_function, time_limit=TIME_TO_COMPILE) == [1]


def _graphs_of_blocks(layout, folder):
    torch.compiler.reset()
    counters.clear()
    trainer = ONE_STEP.trainer(folder, plugin_for(layout), torch_compile_backend="aot_eager")
    trainer.train()
    before = counters["stats"]["unique_graphs"]
    with _profile() as profile:
        trainer.train()
    return counters["graph_break"].total(), counters["stats"]["unique_graphs"] - before, _names(profile)["forward"]


@pytest.mark.parametrize("layout", ["cp=2", "cp=2,cp_method=ulysses"])
@pytest.mark.sweep
def test_nor_in_a_block(pool, tmp_path, layout):
    assert pool.run(2, _graphs_of_blocks, layout, tmp_path, time_limit=TIME_TO_COMPILE) == [(0, 0, 2)] * 2
