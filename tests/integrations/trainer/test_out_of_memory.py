"""Out of memory says which layout would fit. The allocator really fails, under a limit on the process."""

import re
import resource
import shlex
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate.utils.memory import should_reduce_batch_size

import hf_parallel
from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.estimator.advice import advice
from hf_parallel.estimator.empty_model import empty_model
from hf_parallel.estimator.hardware import KINDS, Cluster
from hf_parallel.estimator.job import Job
from hf_parallel.estimator.outline import ModelOutline
from hf_parallel.estimator.planner import Planner
from hf_parallel.estimator.setting import Batching
from hf_parallel.integrations.trainer import out_of_memory
from tests.support import models
from tests.support.endings import ending
from tests.support.launching import ROOT
from tests.support.parity import Case, plugin_for

sweep = pytest.mark.sweep
MIB = 2**20
WIDE = {"intermediate_size": 4096, "num_hidden_layers": 2}  # 128 rows of 128 tokens make activations of 256 MiB each.
LARGE = {"hidden_size": 1020, "intermediate_size": 8192, "num_hidden_layers": 4}  # 390 MiB of weights


def _limit(mebibytes):
    limit = psutil.Process().memory_info().data + mebibytes * MIB
    resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.RLIM_INFINITY))


def _train(folder, flags, limited=(0, 1), room=700, config=WIDE, rows=256):
    parser = transformers.HfArgumentParser(hf_parallel.TrainingArguments)
    usual = f"--output_dir {folder} --max_steps 1 --save_strategy no --report_to none --disable_tqdm true"
    (args,) = parser.parse_args_into_dataclasses(shlex.split(f"{usual} {flags}"))
    model = hf_parallel.ParallelPlugin().from_config(transformers.AutoModelForCausalLM, models.tiny_config(**config))
    if dist.get_rank() in limited:
        _limit(room)
    hf_parallel.Trainer(model, args, models.collate, models.samples([128] * rows)).train()


TOO_MUCH = "--parallel_config dp_replicate=2 --per_device_train_batch_size 128"


def test_one_rank_says_alone_what_would_fit(pool, tmp_path):
    end = ending(pool, 2, _train, tmp_path, TOO_MUCH, [1])
    assert end.count("can't allocate memory") == 1 and "can't allocate memory" in end.last, end
    assert "rows of 128 tokens and a global batch of 256" in end.last and not end.count("Traceback"), end
    assert re.search(r"On these 2 devices, this should fit.*\n +--parallel_config \S+ --per_device", end.last), end


@sweep
@pytest.mark.parametrize("layout", ["dp_replicate=2", "dp_shard=2", "tp=2", "cp=2", "pp=2,num_microbatches=1"])
def test_what_it_says_does_fit(pool, tmp_path, layout):
    end = ending(pool, 2, _train, tmp_path, f"--parallel_config {layout} --per_device_train_batch_size 128")
    assert end.count("should fit") == 1, end
    second = ending(pool, 2, _train, tmp_path, end.last.splitlines()[-1])
    assert not second.report, (end, second)


def _train_with_room_to_plan(*arguments):
    """Weights fill the limit to within one tensor. On a GPU, the planner has the host's memory to itself."""
    plan = out_of_memory._plan
    with mock.patch.object(out_of_memory, "_plan", lambda *given: (_limit(500), plan(*given))[1]):
        _train(*arguments)


@sweep
def test_while_the_trainer_is_built_it_says_how_many_devices_would_do(pool, tmp_path):
    end = ending(
        pool, 2, _train_with_room_to_plan, tmp_path, "--parallel_config dp_replicate=2", (0, 1), 330, LARGE, 16
    )
    assert "No layout fits" in end.last and re.search(r"On (8|16) devices.* should fit", end.last), end


def _caught(folder, case, planner_fails):
    def fail(*args):
        torch.empty(2**50)

    trainer = case.trainer(folder, plugin_for("tp=2"))
    trainer.model.register_forward_pre_hook(fail)
    broken = mock.patch.object(Planner, "estimate", side_effect=KeyError("broken"))
    with broken if planner_fails else mock.patch.dict({}), pytest.raises(RuntimeError) as caught:
        trainer.train()
    assert type(caught.value) is RuntimeError and should_reduce_batch_size(caught.value)
    assert "hf_parallel" not in str(caught.value)
    (note,) = caught.value.__notes__
    return note


@pytest.mark.parametrize(
    ("case", "planner_fails", "expected"),
    [
        (Case(), True, "The planner cannot say which layout would fit (KeyError: 'broken')"),
        pytest.param(Case(), False, "That should have fitted", marks=sweep),
        pytest.param(Case(prepare=models.with_lora), False, "That should have fitted", marks=sweep),
        pytest.param(Case("t5"), False, "That should have fitted", marks=sweep),
        pytest.param(Case("mixtral"), False, "That should have fitted", marks=sweep),
    ],
)
def test_a_handler_gets_the_error_as_it_was(pool, tmp_path, case, planner_fails, expected):
    assert expected in pool.run(2, _caught, tmp_path, case, planner_fails)[0]


@sweep
def test_the_hosts_memory_is_not_planned_for_on_an_accelerator():
    trainer = SimpleNamespace(args=SimpleNamespace(device=torch.device("cuda")))
    with pytest.raises(RuntimeError) as caught, out_of_memory.advising(trainer, None):
        torch.empty(2**50)
    assert "host's memory" in caught.value.__notes__[0]


@sweep
def test_the_error_of_a_gpu_stays_what_it_is(tmp_path):
    def fail(*args):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    args = hf_parallel.TrainingArguments(str(tmp_path), parallel_config="num_microbatches=2", report_to=[])
    trainer = hf_parallel.Trainer(models.tiny_model(), args, models.collate, models.samples([128] * 8))
    trainer.model.register_forward_pre_hook(fail)
    with pytest.raises(torch.OutOfMemoryError) as caught:
        trainer.train()
    assert should_reduce_batch_size(caught.value) and "On this device, this should fit" in caught.value.__notes__[0]


def _llama(size):
    config = transformers.AutoConfig.from_pretrained(ROOT / "benchmarks" / "models" / f"llama-{size}.json")
    return empty_model(config, torch.float32)


@sweep
def test_a_layout_that_the_planner_had_trusted_is_not_offered_again():
    model, cluster, job = _llama("8b"), Cluster(KINDS["h100"], 8, 8), Job(2048, torch.bfloat16)
    text = advice(model, cluster, job, ParallelConfig(dp_shard_size=8), Batching(1, 1))
    failed, offered = map(float, re.search(r"need ([\d.]+) GiB.* in ([\d.]+) GiB", text, re.DOTALL).groups())
    assert "That should have fitted" in text and offered <= 0.75 * failed + 0.1


@sweep
def test_a_model_too_large_for_a_node_is_given_more_and_time_is_kept():
    question = _llama("70b"), Cluster(KINDS["h100"], 8, 8), Job(4096, torch.bfloat16), ParallelConfig(tp_size=8)
    text = advice(*question, Batching(1, 32))
    assert "On these 8 devices: No layout fits" in text and re.search("On (16|32) devices, 8 to a node", text)
    with pytest.raises(TimeoutError):
        advice(*question, Batching(1, 32), seconds=0)


@pytest.mark.parametrize("prepare", [lambda model: model, pytest.param(models.with_lora, marks=sweep)])
def test_an_outline_has_the_shapes_and_the_frozen_weights(prepare):
    def facts(model):
        return {name: (weight.shape, weight.requires_grad) for name, weight in model.named_parameters()}

    model = prepare(models.tiny_model())
    model.get_input_embeddings().requires_grad_(False)
    assert facts(ModelOutline(model).build()) == facts(model)


def test_a_model_that_its_config_does_not_describe_has_no_twin():
    model = models.tiny_model()
    model.extra = torch.nn.Linear(100, 100)
    with pytest.raises(ValueError, match="but its config gives"):
        ModelOutline(model).build()
