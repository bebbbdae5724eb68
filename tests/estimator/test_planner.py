"""The planner says what the real code does: its refusals, its shares and the activations that it keeps."""

import json
import subprocess
import sys
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.flop_counter import FlopCounterMode

import hf_parallel
from hf_parallel.cli.main import main
from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.config.step_shape import StepShape
from hf_parallel.distributed.shard_spec import local
from hf_parallel.estimator.auto import choose_layout
from hf_parallel.estimator.block_profile import Job, profile, total
from hf_parallel.estimator.bubble import bubble
from hf_parallel.estimator.empty_model import empty_model
from hf_parallel.estimator.hardware import KINDS, Cluster
from hf_parallel.estimator.machine import cgroup_limit, kind_named
from hf_parallel.estimator.planner import Planner
from hf_parallel.estimator.search import rank_layouts
from hf_parallel.estimator.setting import Batching
from hf_parallel.parallelize.decide import decide
from hf_parallel.parallelize.model import ParallelModel
from hf_parallel.pipeline_parallel.partition import Cost
from hf_parallel.pipeline_parallel.schedules import SCHEDULES
from hf_parallel.pipeline_parallel.simulator import step_time
from hf_parallel.weights.lazy_tensor import LazyTensor
from tests.support import models

LLAMA_70B, LLAMA_405B = (Path(__file__).parents[2] / f"benchmarks/models/llama-{n}b.json" for n in (70, 405))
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


@pytest.mark.sampled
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
        pytest.param(
            "tp=4,cp=2,pp=4,dp_shard=8,sequence_parallel=true,pp_schedule=zbv", [0, 2, 3], marks=pytest.mark.sweep
        ),
    ],
)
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


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", {}), ("llama", {"attn_implementation": "eager"}), ("mistral", {}), ("mixtral", {}), ("bert", {})],
)
def test_activations_of_a_long_row_follow_from_short_ones(family, changes, autocast):
    model, length = models.tiny_model(family, max_position_embeddings=400, use_cache=False, **changes).train(), 400
    predicted = total(profile(model, {}, 1, False, Job(length, autocast), on_cpu=True).parts.values())
    saved, inputs = {}, torch.ones(1, length, dtype=torch.long)
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.setdefault(x.untyped_storage().data_ptr(), x), id)
    with hooks, torch.autocast("cpu", enabled=bool(autocast)):
        model(inputs, attention_mask=inputs)
    own = {parameter.data_ptr() for parameter in model.parameters()}
    kept = sum(tensor.untyped_storage().nbytes() for address, tensor in saved.items() if address not in own)
    into_the_head = length * 24 * (autocast or torch.float32).itemsize  # The chunked loss is estimated apart.
    assert predicted.kept + predicted.remade + predicted.casts + predicted.recasts + into_the_head == pytest.approx(
        kept, rel=0.02
    )


def test_rows_that_a_model_pads_are_measured_beyond_the_padding():
    model = models.tiny_model("longformer", "MaskedLM", attention_window=32, max_position_embeddings=600)
    assert (
        profile(model, {}, 1, False, Job(512), on_cpu=True).parts["longformer.encoder.layer.0"].output == 512 * 24 * 4
    )


@pytest.mark.parametrize("lora", [False, True])
def test_flops_are_those_that_torch_counts(lora):
    model = models.tiny_model(attn_implementation="eager")
    model = models.with_lora(model) if lora else model
    (predicted,) = planner_for(model, 1, seq_len=200).costs(ParallelConfig())
    with FlopCounterMode(display=False) as counter:
        model(input_ids=torch.ones(1, 200, dtype=torch.long)).logits.sum().backward()
    assert predicted.work == pytest.approx(counter.get_total_flops(), rel=1e-3)


def test_tensor_traffic_is_two_sums_for_each_block_and_pass():
    planner = planner_for(models.tiny_model(), 2)
    row = 16 * 24 * 4  # Between two ranks, each sends as much as the sum is large.
    for spec in ("tp=2", "tp=2,sequence_parallel=true"):
        sent = planner.estimate(ParallelConfig.from_spec(spec), Batching(3, 1)).speed.traffic
        assert sent.tensor == pytest.approx(3 * row * (4 * 2 * 2 + 2), rel=0.1)
        assert sent[1:] == (0, 0, 0)


@pytest.mark.parametrize("count", [3, 16, 41, 64])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_long_window_is_extrapolated_from_a_short_one(schedule, count):
    per_rank = SCHEDULES[schedule].stages_per_rank
    costs = [Cost(1, 1, 1)] * 4 * per_rank
    found = bubble(schedule, costs, count, recomputes=False)
    assert found.stretch * 3 * per_rank * count == pytest.approx(step_time(SCHEDULES[schedule], costs, count), rel=0.02)
    held = [max(sum(stage.batches for stage in moment.values()) for moment in rank) for rank in found.moments]
    if schedule in ("gpipe", "1f1b"):
        assert held == ([4, 3, 2, 1] if schedule == "1f1b" and count >= 4 else [count] * 4)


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


def _train_on_the_chosen_layout(folder):
    model = hf_parallel.ParallelPlugin().from_config(transformers.AutoModelForCausalLM, models.tiny_config())
    state, lazy = torch.get_rng_state(), [isinstance(parameter, LazyTensor) for parameter in model.parameters()]
    batch = {"per_device_batch": 2, "accumulation": 2}
    config = choose_layout(model, ranks=2, ranks_per_node=2, device=CPU, seq_len=8 + 900 * dist.get_rank(), **batch)
    assert torch.equal(torch.get_rng_state(), state)
    assert any(lazy) and lazy == [isinstance(parameter, LazyTensor) for parameter in model.parameters()]
    args = hf_parallel.TrainingArguments(
        folder, per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=1, save_strategy="no"
    )
    data = {"train_dataset": models.samples([8] * 8), "data_collator": models.collate}
    trainer = hf_parallel.Trainer(model, args, **data, parallel_plugin=hf_parallel.ParallelPlugin(**vars(config)))
    return config, trainer.train().training_loss


def test_ranks_agree_on_a_layout_that_trains_and_read_no_weight_for_it(pool, tmp_path):
    first, second = pool.run(2, _train_on_the_chosen_layout, str(tmp_path))
    assert first == second and first[1] > 0


def test_choosing_passes_over_what_the_caller_cannot_use():
    def only_tensors(config):
        if config.tp_size < 2:
            raise ValueError("Not this one.")

    options = {"ranks": 2, "device": CPU, "seq_len": 8, "per_device_batch": 1, "accumulation": 1, "check": only_tensors}
    assert choose_layout(models.tiny_model(), ranks_per_node=2, **options).tp_size == 2
    with pytest.raises(ValueError, match=r"No layout is valid.*Not this one.*within a node"):
        choose_layout(models.tiny_model(), ranks_per_node=1, **options)


def test_choosing_says_what_is_short():
    options = {"ranks": 1, "ranks_per_node": 1, "device": CPU, "seq_len": 10**6, "accumulation": 1}
    with pytest.raises(ValueError, match=r"short by .* GiB.*activations .*a smaller per-device batch"):
        choose_layout(models.tiny_model(), per_device_batch=10**5, **options)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/memory.max": "4096", "job/step/memory.max": "max"}),
        ("0::/outside/the/container", {"memory.max": "4096"}),
        (
            "3:cpu:/other\n2:memory:/job",
            {"memory/job/memory.limit_in_bytes": "4096", "memory/memory.limit_in_bytes": "9999"},
        ),
    ],
)
def test_a_control_group_limits_memory(tmp_path, membership, files):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert cgroup_limit(tmp_path, tmp_path / "membership") == 4096


def test_a_gpu_is_known_by_its_product_name():
    names = ["NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-40GB", "NVIDIA L4", "NVIDIA L40S", "Unheard-of"]
    assert [kind_named(name).name for name in names] == ["h100", "a100", "l4", "l40s", "a100"]


@pytest.fixture
def plan(tmp_path, capsys):
    def run(*flags, config=None):
        (config or models.tiny_config()).save_pretrained(tmp_path)
        try:
            code = main(["plan", str(tmp_path), "--devices=4", "--seq-len=16", "--global-batch=8", *map(str, flags)])
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("name", "flags"), [("best.yaml", ["--lora", "--precision=pure-bf16"]), ("best.json", ["--checkpointing"])]
)
def test_the_best_layout_is_written_as_a_file_that_loads(plan, tmp_path, name, flags):
    code, out, _ = plan("--json", "--output", tmp_path / name, *flags)
    layouts = json.loads(out)["layouts"]
    assert code == 0 and layouts == sorted(layouts, key=lambda layout: layout["step_seconds"])
    plugin = hf_parallel.ParallelPlugin.from_spec(tmp_path / name)
    assert plugin.sizes(4) == layouts[0]["sizes"]
    assert plugin == hf_parallel.ParallelPlugin.from_spec(layouts[0]["spec"])


def test_the_table_is_labelled_and_explains_the_others(plan, tmp_path):
    code, out, _ = plan("--timeline", tmp_path / "best.png", config=models.tiny_config("t5"))
    assert code == 0 and (tmp_path / "best.png").read_bytes().startswith(b"\x89PNG")
    for words in ("estimates", "--per_device_train_batch_size", "cp_size does not work for this 't5' model"):
        assert words in out


def test_nothing_fits(plan, tmp_path):
    code, _, error = plan("--memory=20KB", "--output", tmp_path / "best.yaml")
    assert code == 1 and "memory is short by" in error and not (tmp_path / "best.yaml").exists()


@pytest.mark.parametrize(
    "flag",
    ["--memory=80", "--devices=0", "--device-kind=abacus", "--link=-1", "--timeline=a.txt", "--output=no/a.yaml"],
)
def test_a_bad_flag_gets_one_line(plan, flag):
    code, out, error = plan(flag)
    assert (code, out, error.count("\n")) == (2, "", 1) and flag.partition("=")[0] in error


def test_a_models_own_code_runs_only_when_trusted(plan, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    (tmp_path / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "print('own code ran')\n"
        "class OwnConfig(LlamaConfig): model_type = 'own'\n"
        "class Own(LlamaForCausalLM): config_class = OwnConfig\n"
    )
    kind = type("OwnConfig", (transformers.LlamaConfig,), {"model_type": "own"})
    config = kind(
        **models.CONFIGS["llama"], auto_map={"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    )
    code, out, error = plan(config=config)
    assert (code, out) == (2, "") and "--trust-remote-code" in error
    code, out, _ = plan("--trust-remote-code", config=config)
    assert code == 0 and "own code ran" in out


def test_help_does_not_wait_for_torch():
    script = "import sys; sys.modules['torch'] = None; from hf_parallel.cli.main import main; main(['plan', '--help'])"
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60, check=True)
    assert "--global-batch" in finished.stdout


@pytest.mark.sweep
def test_llama_405b_on_1024_devices(capsys):
    flags = ["--devices=1024", "--memory=80GB", "--seq-len=8192", "--global-batch=2048", "--checkpointing", "--json"]
    assert main(["plan", str(LLAMA_405B), *flags]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["parameters"] == 405_853_388_800
    for layout in found["layouts"]:
        assert layout["sizes"]["tp"] <= 8 and layout["memory"]["peak"] <= found["usable_memory"]
        assert layout["global_batch"] == 2048
