"""What the planner says of expert parallelism: the shares of real ranks, the FLOPs, and the traffic on each link."""

from dataclasses import replace
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.testing._internal.distributed.fake_pg import FakeStore

from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.config.step_shape import StepShape
from hf_parallel.distributed.shard_spec import local
from hf_parallel.estimator.empty_model import empty_model
from hf_parallel.estimator.search import rank_layouts
from hf_parallel.estimator.setting import Batching
from hf_parallel.estimator.speed import _expert
from hf_parallel.parallelize.model import ParallelModel
from tests.estimator.test_planner import CPU, ONE, planner_for
from tests.support import models

MODELS = {
    "dense layers": lambda: models.tiny_model("qwen2_moe"),
    "biases": lambda: models.tiny_model("gpt_oss", num_local_experts=5, intermediate_size=16),
    "every token": lambda: models.tiny_model("llama4_text"),
    "lora": lambda: models.with_lora(
        models.tiny_model("mixtral"), target_modules=["q_proj"], target_parameters=["gate_up_proj", "down_proj"]
    ),
}


def _estimate(planner, spec, batching=ONE):
    return planner.estimate(ParallelConfig.from_spec(spec), batching)


def _held_and_planned(kind, spec):
    estimate = _estimate(planner_for(MODELS[kind]()), spec, Batching(1, 4))
    parallel = ParallelModel(MODELS[kind](), estimate.config, CPU, timedelta(minutes=1), StepShape(4))
    stage, held = parallel.mesh.pp.rank, sum(local(value).nbytes for value in parallel.weights.parameters().values())
    return stage, held, estimate.memory[stage].weights


@pytest.mark.sweep
@pytest.mark.parametrize("spec", ["dp_shard=4,ep=2", "ep=4", "tp=2,ep=2", "pp=2,dp_shard=2,ep=2", "dp_shard=2,ep=4"])
@pytest.mark.parametrize("kind", MODELS)
def test_weights_are_those_of_the_fullest_real_rank(pool, kind, spec):
    ranks = pool.run(4, _held_and_planned, kind, spec)
    for stage, _, planned in ranks:
        assert planned == max(held for other, held, _ in ranks if other == stage)


def _deepseek_v3_as(rank, spec):
    dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=256)
    model = empty_model(transformers.DeepseekV3Config(), torch.float32)
    everything = sum(parameter.numel() for parameter in model.parameters())
    estimate = _estimate(planner_for(model, 256, seq_len=4096, kind="h100"), spec, Batching(1, 16))
    parallel = ParallelModel(model, estimate.config, torch.device("meta"), timedelta(minutes=1), StepShape(16))
    held = {name: local(parameter) for name, parameter in parallel.weights.parameters().items()}
    assert all(shard.is_meta for shard in held.values())
    experts = {name: shard.numel() for name, shard in held.items() if ".experts." in name}
    planned = estimate.memory[parallel.mesh.pp.rank].weights
    return everything, len(experts) // 2, sum(experts.values()), sum(shard.nbytes for shard in held.values()) / planned


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("rank", "spec", "ranks_in_a_stage"),
    [(0, "dp_shard=256,ep=64", 256), (201, "tp=2,pp=4,dp_shard=32,ep=16,pp_schedule=1f1b", 64)],
)
def test_deepseek_v3_builds_as_one_rank_of_256(pool, rank, spec, ranks_in_a_stage):
    ((everything, layers, experts, of_planned),) = pool.run(1, _deepseek_v3_as, rank, spec)
    assert everything == pytest.approx(671e9, rel=1e-3) and of_planned == 1
    assert layers == 58 if ranks_in_a_stage == 256 else 13 <= layers <= 16
    assert experts == layers * 256 * 3 * 7168 * 2048 / ranks_in_a_stage


@pytest.mark.parametrize("recomputes", [False, True])
def test_routed_tokens_travel_there_and_back_in_each_pass(recomputes):
    planner = planner_for(models.tiny_model("mixtral"), autocast=torch.bfloat16, recomputes=recomputes)
    routed = 4 * 3 * 16 * 2 * 24 * 2  # blocks, rows, tokens, choices, features, bytes
    assert _estimate(planner, "ep=4", Batching(3, 1)).speed.traffic.expert == (4 + 2 * recomputes) * routed * 3 / 4


def test_gradients_of_experts_are_all_reduced_only_among_their_copies():
    planner = planner_for(model := models.tiny_model("mixtral"))
    experts = sum(parameter.nbytes for name, parameter in model.named_parameters() if ".experts." in name)
    others = 2 * (sum(parameter.nbytes for parameter in model.parameters()) - experts) * 3 / 4
    assert [_estimate(planner, spec).speed.traffic.data for spec in ("ep=4", "ep=2")] == [others, others + experts / 2]


def test_all_to_alls_are_slower_across_nodes():
    def seconds(per_node, **rates):
        planner = planner_for(models.tiny_model("mixtral"), per_node=per_node)
        planner.cluster = replace(planner.cluster, device=replace(planner.cluster.device, **rates))
        estimate = _estimate(planner, "ep=4")
        return _expert(estimate.setting, estimate.setting.recomputations[0]), estimate.speed.traffic.expert

    rates = {"link_rate": 10, "network_rate": 1, "latency": 0}
    (within, sent), (across, _) = seconds(4, **rates), seconds(2, **rates)
    assert (within.seconds, across.seconds) == pytest.approx((sent / 10, sent / 3 / 10 + 2 * sent / 3))


def test_a_token_meets_only_its_experts_and_no_copy_of_them_is_kept():
    planner = planner_for(models.tiny_model("mixtral"), 12, autocast=torch.bfloat16)
    whole, even, uneven = (_estimate(planner, f"ep={size}").setting.stages[0].blocks for size in (1, 2, 3))
    routed = 4 * 16 * 2 * (2 * 3 * 24 * 40)  # blocks, tokens, choices, FLOPs of an expert
    for name in ("forward", "to_inputs", "to_weights"):
        assert getattr(even, name) == pytest.approx(getattr(whole, name), rel=0.02)
    assert uneven.forward - even.forward == pytest.approx(routed / 2, rel=0.02)  # Two of four experts, and not 4 / 3.
    assert even.casts <= 4 * (4 * 24 * 2)  # the routers'


def test_the_search_offers_the_sizes_that_work():
    def offered(family):
        sizes = set()
        rank_layouts(
            planner_for(models.tiny_model(family), 4, per_node=1), ONE, lambda layout: sizes.add(layout.ep_size)
        )
        return sizes

    assert (offered("gpt_oss"), offered("llama")) == ({1, 2}, {1})
