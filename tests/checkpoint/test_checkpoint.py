import errno
import json
import os
import pickle
import shutil
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
import transformers

import hf_parallel
from hf_parallel.checkpoint import atomic
from tests.integrations.trainer.test_trainer import with_scaler
from tests.support import models
from tests.support.media import media_case
from tests.support.parity import Case, assert_close, plugin_for, ranks_for, saved_weights
from tests.tensor_parallel.test_dropout import with_dropout

# An epoch has 3 steps, so step 4 is in the middle of the second. The large epsilon keeps Adam from magnifying rounding.
ADAMW = {"optim": "adamw_torch_fused", "learning_rate": 0.01, "lr_scheduler_type": "linear", "weight_decay": 0.1}
ADAMW |= {"adam_epsilon": 1e-3, "max_grad_norm": 1.0, "save_strategy": "steps", "save_steps": 4, "max_steps": 7}
TIED = Case(config={"tie_word_embeddings": True, "num_key_value_heads": 1}, batch=4, args=ADAMW)
STOCK, ALONE = None, "hf_parallel.Trainer without a plugin"


def _train(case, layout, folder, resume=None, **changes):
    if layout == ALONE:
        case, layout = Case(**{**vars(case), "subclass": lambda _: hf_parallel.Trainer}), None
    trainer = case.trainer(folder, layout and plugin_for(layout), **changes)
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def train(pool, case, layout, *args, **kwargs):
    return pool.run(1 if layout in (STOCK, ALONE) else ranks_for(layout), _train, case, layout, *args, **kwargs)[0]


def assert_resumes(pool, folder, case, first, second):
    expected = train(pool, case, first, folder / "first")
    assert_close(train(pool, case, second, folder / "second", str(folder / "first/checkpoint-4")), expected, "losses")
    resumed, straight = saved_weights(folder / "second"), saved_weights(folder / "first")
    assert resumed.keys() == straight.keys()
    for name in straight:
        assert_close(resumed[name], straight[name], name)


@pytest.mark.parametrize(
    "layout", ["tp=1", "tp=2,pp=2,sequence_parallel=true", "cp=2,dp_shard=2", "pp=2,pp_schedule=1f1b,dp_replicate=2"]
)
@pytest.mark.sampled
def test_two_steps_and_two_more_are_bit_equal_to_four(pool, tmp_path, layout):
    case = Case(
        "gpt2",
        config=with_dropout("gpt2", 0.1),
        batch=4,
        accumulation=2,
        args=ADAMW | {"save_steps": 2, "max_steps": 4},
    )
    expected = train(pool, case, layout, tmp_path)
    straight = saved_weights(tmp_path)
    shutil.rmtree(tmp_path / "checkpoint-4")
    assert train(pool, case, layout, tmp_path, resume=True) == expected
    torch.testing.assert_close(saved_weights(tmp_path), straight, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("tp=2,dp_shard=2", "tp=4"),
        ("tp=3", "pp=2,pp_schedule=1f1b,dp_shard=2"),
        ("pp=2,cp=2", "dp_replicate=2"),
        ("pp=2,pp_schedule=1f1b,tp=2", ALONE),
        ("dp_shard=4", "tp=1"),
        (STOCK, "tp=2,pp=2,dp_shard=2"),
    ],
)
@pytest.mark.sampled(every_axis=False)
def test_resuming_on_another_layout(pool, tmp_path, first, second):
    assert_resumes(pool, tmp_path, TIED, first, second)


@pytest.mark.parametrize("first", ["tp=2,dp_shard=2", STOCK])
@pytest.mark.parametrize(
    "case",
    [
        Case("gpt2", batch=4, args=ADAMW),
        Case("mixtral", batch=4, args=ADAMW),
        Case(batch=4, args=ADAMW, prepare=lambda model: models.with_lora(model, modules_to_save=["norm"])),
    ],
    ids=["fused", "experts", "LoRA"],
)
@pytest.mark.sweep
def test_resuming_other_models(pool, tmp_path, case, first):
    assert_resumes(pool, tmp_path, case, first, "tp=2,pp=2")


@pytest.mark.parametrize(("first", "second"), [("tp=2", "cp=2,dp_shard=2"), ("dp_shard=2", "tp=2,pp=2")])
@pytest.mark.parametrize(
    "make", [partial(Case, "nemotron_h"), partial(media_case, "qwen3_vl")], ids=["hybrid", "vision"]
)
@pytest.mark.sweep
def test_resuming_a_hybrid_and_a_vision_model(pool, tmp_path, make, first, second):
    assert_resumes(pool, tmp_path, make(batch=4, args=ADAMW), f"{first},verify=false", f"{second},verify=false")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("ep=2", "tp=2"),
        (STOCK, "dp_shard=2,ep=2"),
        ("dp_shard=4,ep=2", "ep=4"),
        ("pp=2", "tp=2,ep=2"),
        ("dp_shard=2,ep=2", "dp_shard=2"),
        ("ep=4", ALONE),
    ],
)
@pytest.mark.sweep
def test_resuming_with_experts_dealt_out_otherwise(pool, tmp_path, first, second):
    assert_resumes(pool, tmp_path, Case("mixtral", config={"num_local_experts": 5}, batch=4, args=ADAMW), first, second)


def _with_another_head(model):
    model.classifier = torch.nn.Sequential(torch.nn.Linear(24, 5), torch.nn.Linear(5, 2))
    return model


def _with_added_adapter(model):
    model.add_adapter(peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False))
    return model


def _backwards(model):
    return {"optimizers": (torch.optim.AdamW([*model.parameters()][::-1], 0.01, eps=1e-3), None)}


UNUSUAL = {
    "a replaced head": Case("bert", "SequenceClassification", batch=4, args=ADAMW, prepare=_with_another_head),
    "DoRA": Case(batch=4, args=ADAMW, prepare=lambda model: models.with_lora(model, use_dora=True)),
    "add_adapter": Case(batch=4, args=ADAMW, prepare=_with_added_adapter),
    "another order": Case(batch=4, args=ADAMW, trainer_options=_backwards),
}


@pytest.mark.parametrize("name", UNUSUAL)
@pytest.mark.sweep
def test_resuming_unusual_stock_checkpoints(pool, tmp_path, name):
    assert_resumes(pool, tmp_path, UNUSUAL[name], STOCK, "tp=2")


@pytest.mark.sweep
def test_new_rows_of_a_frozen_embedding_come_back(pool, tmp_path):
    models.tiny_model().save_pretrained(tmp_path / "base")

    def case(seed):
        def resized(_):
            model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
            torch.manual_seed(seed)
            model.resize_token_embeddings(90, mean_resizing=False)
            return models.with_lora(model)

        return Case(batch=4, args=ADAMW, prepare=resized)

    expected = train(pool, case(0), "tp=2", tmp_path / "first")
    assert train(pool, case(1), "tp=2", tmp_path / "second", str(tmp_path / "first/checkpoint-4")) == expected


def test_a_checkpoint_of_format_1_still_resumes(pool, tmp_path):
    """The folder was written by the first release, on tp=2,dp_shard=2, and must never be written again."""
    case = Case(config={"num_hidden_layers": 1, "tie_word_embeddings": True}, batch=4, args=ADAMW)
    stored = Path(__file__).parents[1] / "data" / "checkpoint-format-1"
    expected = train(pool, case, STOCK, tmp_path / "straight")
    assert_close(train(pool, case, "tp=2", tmp_path / "resumed", str(stored)), expected, "losses")


def test_the_scaler_and_random_state_come_back(pool, tmp_path):
    def state_at_step_5(resume):
        trainer, seen = with_scaler(TIED.trainer(tmp_path, plugin_for("tp=2"))), {}
        trainer.accelerator.scaler.set_growth_interval(2)

        class Watcher(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **kwargs):
                seen[state.global_step] = trainer.accelerator.scaler.get_scale(), torch.rand(()).item()

        trainer.add_callback(Watcher())
        trainer.train(resume_from_checkpoint=resume)
        return seen[5]

    straight = pool.run(2, state_at_step_5, None)
    assert straight[0][0] == 2.0**18
    assert pool.run(2, state_at_step_5, str(tmp_path / "checkpoint-4")) == straight


@pytest.mark.parametrize("only_model", [False, pytest.param(True, marks=pytest.mark.sweep)])
@pytest.mark.sweep
def test_limits_and_the_best_model(pool, tmp_path, only_model):
    options = {"save_steps": 1, "eval_strategy": "steps", "eval_steps": 1, "save_total_limit": 2}
    options |= {"load_best_model_at_end": True, "greater_is_better": True, "save_only_model": only_model}
    for name, layout in (("stock", STOCK), ("ours", "tp=2,pp=2")):
        train(pool, TIED, layout, tmp_path / name, **options)
    kept = [sorted(path.name for path in (tmp_path / name).iterdir() if path.is_dir()) for name in ("stock", "ours")]
    assert kept[0] == kept[1]
    assert len(kept[1]) == 2
    best = Path(json.loads((tmp_path / "ours/checkpoint-7/trainer_state.json").read_text())["best_model_checkpoint"])
    assert best != tmp_path / "ours/checkpoint-7"
    assert (best / "parallel_state").exists() != only_model
    torch.testing.assert_close(saved_weights(tmp_path / "ours"), saved_weights(best), rtol=0, atol=0)


@pytest.fixture(scope="module")
def saved_run(pool, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train(pool, TIED, "tp=2", folder)
    shutil.rmtree(folder / "checkpoint-7")
    return folder


@pytest.fixture
def run(saved_run, tmp_path):
    return shutil.copytree(saved_run, tmp_path / "run")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def _edit_manifest(checkpoint, **changes):
    path = checkpoint / "parallel_checkpoint.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def _same_size(name, write):
    """A checksum is no defence against whoever wrote the manifest, and the first release wrote none."""

    def damage(checkpoint):
        path, size = checkpoint / name, (checkpoint / name).stat().st_size
        write(path, Payload(checkpoint / "ran"))
        files = json.loads((checkpoint / "parallel_checkpoint.json").read_text())["files"]
        _edit_manifest(checkpoint, files={**files, name: path.stat().st_size or size}, checksums={})

    return damage


SHARD = "parallel_state/__1_0.distcp"
DAMAGE = {
    "__1_0.distcp is missing": lambda checkpoint: (checkpoint / SHARD).unlink(),
    "trainer_state.json is cut short": lambda checkpoint: os.truncate(checkpoint / "trainer_state.json", 50),
    "__1_0.distcp is truncated": lambda checkpoint: os.truncate(checkpoint / SHARD, 1000),
    "__1_0.distcp is damaged": _same_size(SHARD, lambda path, _: path.write_bytes(bytes(path.stat().st_size))),
    "parallel_checkpoint.json: it has format version 2": lambda checkpoint: _edit_manifest(
        checkpoint, format_version=2
    ),
    "parallel_checkpoint.json: [Errno 2]": lambda checkpoint: (checkpoint / "parallel_checkpoint.json").unlink(),
    ".metadata: it holds posix.mkdir": _same_size(
        "parallel_state/.metadata", lambda path, code: path.write_bytes(pickle.dumps(code))
    ),
    "optimizer.pt: it is missing, cut short, or holds more": _same_size(
        "parallel_state/optimizer.pt", lambda path, code: torch.save(code, path)
    ),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_bad_checkpoint_is_named_and_nothing_is_run_or_changed(pool, run, message):
    DAMAGE[message](run / "checkpoint-4")
    before = contents(run)
    assert message in pool.refusal(2, _train, TIED, "dp_shard=2", run, True)
    assert contents(run) == before
    assert not (run / "checkpoint-4/ran").exists()


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case("gpt2", batch=4, args=ADAMW), "is a checkpoint of LlamaForCausalLM, not of GPT2LMHeadModel"),
        (
            Case(config={**TIED.config, "intermediate_size": 8}, batch=4, args=ADAMW),
            "is (24, 41) there, and (24, 8) in this one",
        ),
        (Case(config=TIED.config, batch=8, args=ADAMW), "global batch of 4, and this run has 8"),
        (Case(config=TIED.config, batch=4, args=ADAMW | {"optim": "sgd"}), "state of AdamW, but this run uses SGD"),
    ],
)
def test_a_checkpoint_of_another_run_is_refused(pool, run, case, message):
    assert message in pool.refusal(2, _train, case, "tp=2", run, True)


def test_a_stock_checkpoint_of_another_model_is_refused(pool, tmp_path):
    train(pool, Case("gpt2", batch=4, args=ADAMW), STOCK, tmp_path)
    assert "checkpoint-7" in pool.refusal(2, _train, TIED, "tp=2", tmp_path, True)


def test_a_checkpoint_of_weights_alone_with_more_layers_is_refused(pool, tmp_path):
    train(pool, Case(config={**TIED.config, "num_hidden_layers": 5}, batch=4, args=ADAMW), STOCK, tmp_path)
    assert "model.layers.4" in pool.refusal(2, _train, TIED, "tp=2", tmp_path, True)


def test_the_stock_trainer_does_not_resume_without_the_optimizer_state(pool, run):
    assert "parameter groups" in pool.refusal(1, _train, TIED, STOCK, run, True)


def _resume_on_a_full_disk(folder, rank, name):
    """Writing fails on one rank, as soon as it opens a file whose name has `name` in it."""
    stock_open = Path.open

    def failing_open(path, mode="r", *args, **kwargs):
        if dist.get_rank() == rank and name in path.name and mode != "r" and mode != "rb":
            path = Path("/dev/full")
        return stock_open(path, mode, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="No space left") as caught:
        patch.setattr(Path, "open", failing_open)
        _train(TIED, "tp=2", folder, True, save_total_limit=1)
    return caught.value.errno


@pytest.mark.parametrize(
    ("rank", "name"),
    [(0, "model.safetensors"), (1, ".distcp"), (0, ".metadata"), (0, "scheduler"), (0, "parallel_checkpoint")],
)
@pytest.mark.sampled
def test_a_full_disk_stops_all_ranks_and_leaves_the_last_checkpoint(pool, run, rank, name):
    before = contents(run)
    assert pool.run(2, _resume_on_a_full_disk, run, rank, name, time_limit=30) == [errno.ENOSPC] * 2
    assert contents(run) == before


def test_a_checkpoint_that_was_being_replaced_is_found(pool, run):
    (run / "checkpoint-4").rename(run / ".replaced-checkpoint-4")
    (run / atomic.STAGING / "checkpoint-4").mkdir(parents=True)
    assert len(train(pool, TIED, "tp=2", run, resume=True)) == 7
    assert sorted(path.name for path in run.iterdir() if path.is_dir()) == ["checkpoint-4", "checkpoint-7"]
