"""The planner says what the real code does: its refusals, its shares and its traffic."""

from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.flop_counter import FlopCounterMode

from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.config.step_shape import StepShape
from hf_parallel.distributed.shard_spec import local
from hf_parallel.estimator.empty_model import empty_model
from hf_parallel.estimator.hardware import KINDS, Cluster
from hf_parallel.estimator.job import Job
from hf_parallel.estimator.planner import Planner
from hf_parallel.estimator.search import rank_layouts
from hf_parallel.estimator.setting import Batching
from hf_parallel.parallelize.decide import decide
from hf_parallel.parallelize.model import ParallelModel
from tests.support import models

LLAMA_70B = Path(__file__).parents[2] / "benchmarks/models/llama-70b.json"
CPU, ONE = torch.device("cpu"), Batching(1, 1)
MODELS = {
    "uneven heads": lambda: models.tiny_model(),
    "one key head": lambda: models.tiny_model(num_key_value_heads=1),
    "tied": lambda: models.tiny_model("gpt2"),
    "experts": lambda: models.tiny_model("qwen2_moe"),
    "encoder": lambda: models.tiny_model("bert"),
    "two stacks": lambda: models.tiny_model("t5"),
    "lora": lambda: models.with_lora(models.tiny_model()),
}


def planner_for(model, devices=4, per_node=8, seq_len=16, kind="cpu", memory=2**30, **job):
    return Planner(model, Cluster(replace(KINDS[kind], memory=memory), devices, per_node), Job(seq_len, **job))


def _assert_share(planner, config, parallel):
    """This rank's parameters are those that the planner gives it, and take the memory that it says."""
    mesh, inner = parallel.mesh, getattr(parallel.module, "get_base_model", lambda: parallel.module)()
    share = planner.shares(config, mesh.tp.rank)[mesh.pp.rank]
    prefix = "" if inner is parallel.module else "base_model.model."
    held = {name.removeprefix(prefix): value for name, value in parallel.weights.parameters().items()}
    assert {name: value.shape for name, value in held.items()} == share.shapes
    # FSDP pads each shard to the first one's size.
    stored = [(p, -(-len(p) // mesh.fsdp.size) * p[:1].nbytes) for p in map(_shell, held.values())]
    assert all(local(value).nbytes <= size for value, (_, size) in zip(held.values(), stored, strict=True))
    trained = sum(size for value, (_, size) in zip(held.values(), stored, strict=True) if value.requires_grad)
    assert share.sharded(mesh.fsdp.size) == (sum(size for _, size in stored), trained)
    return mesh.pp.rank, sum(local(value).nbytes for value in held.values())


def _shell(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _share_of_a_real_rank(kind, spec):
    config, model = ParallelConfig.from_spec(spec), MODELS[kind]()
    planner = planner_for(MODELS[kind]())
    estimate = planner.estimate(config, Batching(1, 4))
    stage, held = _assert_share(
        planner, estimate.config, ParallelModel(model, config, CPU, timedelta(minutes=1), StepShape(4))
    )
    return stage, held, estimate.memory[stage].weights


@pytest.mark.sweep
@pytest.mark.parametrize("spec", ["tp=4", "tp=2,pp=2", "pp=2,dp_shard=2,pp_schedule=1f1b", "tp=2,dp_shard=2"])
@pytest.mark.parametrize("kind", MODELS)
def test_shares_are_those_of_real_ranks(pool, kind, spec):
    ranks = pool.run(4, _share_of_a_real_rank, kind, spec)
    for stage, _, predicted in ranks:
        assert predicted == max(held for other, held, _ in ranks if other == stage)


def _shares_among_512(spec, ranks):
    config, architecture = ParallelConfig.from_spec(spec), transformers.AutoConfig.from_pretrained(LLAMA_70B)
    planner = planner_for(empty_model(architecture, torch.float32), 512, seq_len=8192, kind="h100")
    estimate, found = planner.estimate(config, Batching(1, 16)), []
    for rank in ranks:
        dist.destroy_process_group()
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=512)
        model = empty_model(architecture, torch.float32)
        parallel = ParallelModel(model, config, torch.device("meta"), timedelta(minutes=1), StepShape(16))
        assert all(local(parameter).is_meta for parameter in model.parameters())
        stage, held = _assert_share(planner, config, parallel)
        assert held == estimate.memory[stage].weights
        found.append(stage)
    copies = config.tp_size * config.dp_shard_size * config.cp_size
    return found, copies * sum(memory.weights for memory in estimate.memory) / 4


@pytest.mark.parametrize(
    ("spec", "stages"),
    [
        ("tp=8,pp=8,dp_shard=8,pp_schedule=1f1b", [7, 3, 0]),
        ("tp=4,cp=2,pp=4,dp_shard=8,sequence_parallel=true,pp_schedule=zbv", [0, 2, 3]),
    ],
)
@pytest.mark.sweep
def test_llama_70b_on_512_ranks_has_the_planned_shares(pool, spec, stages):
    ((found, parameters),) = pool.run(1, _shares_among_512, spec, [0, 299, 511])
    assert found == stages
    assert parameters == pytest.approx(70_553_706_496, rel=2e-4)  # Tensor-parallel ranks each hold the norms.


@pytest.mark.parametrize("kind", [pytest.param(k, marks=[pytest.mark.sweep] * (k != "two stacks")) for k in MODELS])
def test_a_layout_is_refused_just_when_the_trainer_refuses_it(kind):
    model = MODELS[kind]()
    ranking = rank_layouts(planner_for(model, 6), 12)
    assert ranking.fitting
    for estimate in ranking.fitting:
        decide(model, estimate.config, 6, StepShape(estimate.setting.count))
    for config, reason in ranking.refused:
        with pytest.raises(ValueError) as refusal:
            decide(model, config, 6, StepShape())
        assert str(refusal.value) == reason


@pytest.mark.parametrize("lora", [False, True])
def test_flops_are_those_that_torch_counts(lora):
    model = models.tiny_model(attn_implementation="eager")
    model = models.with_lora(model) if lora else model
    (predicted,) = planner_for(model, 1, seq_len=200).costs(ParallelConfig())
    with FlopCounterMode(display=False) as counter:
        model(input_ids=torch.ones(1, 200, dtype=torch.long)).logits.sum().backward()
    assert predicted.work == pytest.approx(counter.get_total_flops(), rel=1e-3)


def test_tensor_traffic_is_two_all_reduces_for_each_block_and_pass():
    planner = planner_for(models.tiny_model(), 2)
    row = 16 * 24 * 4  # Between two ranks, each sends as much as the sum is large.
    for spec, in_a_block in (("tp=2", 4), ("tp=2,sequence_parallel=true", 5)):  # It all-gathers two inputs again.
        sent = planner.estimate(ParallelConfig.from_spec(spec), Batching(3, 1)).speed.traffic
        assert sent.tensor == pytest.approx(3 * row * (4 * in_a_block + 2), rel=0.1)
        assert sent[1:] == (0, 0, 0, 0)


def test_sequence_parallelism_divides_the_activations_that_blocks_keep():
    planner = planner_for(models.tiny_model(hidden_size=32, num_attention_heads=4, num_key_value_heads=4), seq_len=64)
    whole, split = (
        planner.estimate(ParallelConfig.from_spec(spec), ONE).setting.stages[0].blocks.kept
        for spec in ("tp=1", "tp=4,sequence_parallel=true")
    )
    assert 4 * split == pytest.approx(whole, rel=0.1)


def test_weights_are_sharded_over_context_ranks_where_they_would_not_fit_whole():
    def on_cp_4(memory):
        ranking = rank_layouts(planner_for(models.tiny_model(), memory=memory), ONE)
        return next(estimate for estimate in ranking.fitting if estimate.config.cp_size == 4)

    roomy = on_cp_4(2**30)
    assert not roomy.config.cp_shard_weights
    assert on_cp_4(roomy.fullest.peak).config.cp_shard_weights  # A tenth of the memory stays free.


def test_tensor_groups_stay_within_a_node():
    ranking = rank_layouts(planner_for(models.tiny_model(), 6, per_node=3), 6)
    assert {estimate.config.tp_size for estimate in ranking.fitting} == {1, 3}
    assert {estimate.global_batch for estimate in ranking.fitting} == {6}


def test_checkpointing_and_lora_save_what_they_should():
    def estimate(model, **job):
        return planner_for(model, 1, seq_len=256, **job).estimate(ParallelConfig(), ONE)

    plain, recomputed = estimate(models.tiny_model()), estimate(models.tiny_model(), recomputes=True)
    assert recomputed.fullest.activations < plain.fullest.activations / 4
    assert recomputed.speed.seconds > plain.speed.seconds
    adapters = sum(parameter.nbytes for parameter in MODELS["lora"]().parameters() if parameter.requires_grad)
    assert estimate(MODELS["lora"]()).fullest[:3] == (plain.fullest.weights + adapters, adapters, 2 * adapters)


@pytest.mark.parametrize("kind", ["uneven heads", "tied", "encoder"])
def test_the_ends_count_as_gathered_in_turn_just_where_fsdp_makes_units_of_them(pool, kind):
    config = ParallelConfig(dp_shard_size=2)

    def smaller_unit():
        parallel = ParallelModel(MODELS[kind](), config, CPU, timedelta(minutes=1), StepShape())
        return min((sum(weight.nbytes for weight in end.parameters()) for end in parallel.fsdp._root.ends), default=0)

    (share,) = planner_for(MODELS[kind](), 2).shares(config)
    assert pool.run(2, smaller_unit) == [share.idle_end] * 2
    assert bool(share.idle_end) == (kind == "uneven heads")
