"""TRL's trainers, unedited, after `install()`."""

import json
import tempfile
from functools import cache
from pathlib import Path

import peft
import pytest
import torch
import transformers
import trl

from tests.support import models
from tests.support.launching import launch
from tests.support.parity import assert_close, installed, plugin_for, ranks_for, saved_weights
from tests.support.trl_runs import AXES, texts

LORA = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False}


def _top_tokens(result):
    return {"top": float(result.predictions.argmax(-1)[result.label_ids != -100].mean())}


# The name of the trainer, its arguments, and further options.
RUNS = {
    "completion only": ("SFT", {}, {}),
    "packing": ("SFT", {"packing": True, "max_length": 24}, {}),
    "padding free": ("SFT", {"padding_free": True, "max_length": None, "activation_checkpointing": False}, {}),
    "dft": ("SFT", {"loss_type": "dft"}, {}),
    "LoRA": ("SFT", {}, {"lora": {"modules_to_save": ["lm_head"]}}),
    "metrics": ("SFT", {}, {"compute_metrics": _top_tokens}),
    "experts without a loss": ("SFT", {"router_aux_loss_coef": 0.5}, {"family": "deepseek_v3"}),
    "experts": ("SFT", {"router_aux_loss_coef": 0.5}, {"family": "mixtral"}),
    "reward": ("Reward", {"center_rewards_coefficient": 0.1}, {"head": "SequenceClassification"}),
    "DPO": ("DPO", {}, {}),
    "DPO with LoRA": ("DPO", {}, {"lora": {}}),
}


def _trainer(folder, run, layout, batch, accumulation, **changes):
    name, args, options = RUNS[run]
    options, ranks = dict(options), ranks_for(layout) // _sharing(layout) if layout else 1
    family, head = options.pop("family", "llama"), options.pop("head", None)
    model = models.tiny_model(family, head, **({"num_labels": 1} if head else {}))
    if "lora" in options:
        options["peft_config"] = peft.LoraConfig(**LORA, **options.pop("lora"), task_type="CAUSAL_LM")
    elif name == "DPO":
        options["ref_model"] = models.tiny_model(initializer_range=0.1)
    config = getattr(trl, f"{name}Config")(
        folder,
        **{"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation // ranks}
        | {"per_device_eval_batch_size": 4 // ranks, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0}
        | {"num_train_epochs": 1, "logging_steps": 1, "logging_nan_inf_filter": False, "save_strategy": "no"}
        | {"use_cpu": True, "bf16": False, "disable_tqdm": True, "report_to": [], **args, **changes},
    )
    columns = ("prompt", "completion") if name == "SFT" else ("prompt", "chosen", "rejected")
    data = {"train_dataset": texts(*columns, rows=13), "eval_dataset": texts(*columns, rows=5)}
    trainer = getattr(trl, f"{name}Trainer")(
        model=model,
        args=config,
        processing_class=models.tiny_tokenizer(),
        **data | options | ({"parallel_plugin": plugin_for(layout)} if layout else {}),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def _sharing(layout):
    plugin = plugin_for(layout)
    return plugin.tp_size * plugin.cp_size * plugin.pp_size


def _run(folder, run, layout, batch, accumulation, **changes):
    with installed():
        trainer = _trainer(folder, run, layout, batch, accumulation, **changes)
        trainer.train()
        steps = [entry for entry in trainer.state.log_history if "loss" in entry]
        evaluation = trainer.evaluate()
        trainer.save_model()
    return steps, evaluation


@cache
def _reference(run, batch, accumulation):
    with tempfile.TemporaryDirectory() as folder:
        return *_run(folder, run, None, batch, accumulation), saved_weights(folder)


def _assert_same(pool, folder, run, layout, names=("loss", "grad_norm", "num_tokens"), reference=(8, 1), split=(4, 2)):
    steps, evaluation, saved = _reference(run, *reference)
    ranks = pool.run(ranks_for(layout), _run, str(folder), run, layout, *split)
    for their_steps, their_evaluation in ranks:
        for name in names:
            assert_close([step[name] for step in their_steps], [step[name] for step in steps], name)
        assert their_steps[0].keys() == steps[0].keys()
        assert their_evaluation.keys() == evaluation.keys()
        for name in evaluation.keys() & {"eval_loss", "eval_top"}:
            assert_close(their_evaluation[name], evaluation[name], name)
    assert saved_weights(folder).keys() == saved.keys()
    for name, tensor in saved_weights(folder).items():
        assert_close(tensor, saved[name], f"saved {name}")


@pytest.mark.parametrize("layout", ["tp=2", "cp=2", "pp=2,dp_shard=2"])
@pytest.mark.sweep
def test_sft_with_packing_and_completion_only_loss(pool, tmp_path, layout):
    _assert_same(pool, tmp_path, "packing", layout)


@pytest.mark.parametrize("layout", [*AXES, "tp=2,sequence_parallel=true"])
@pytest.mark.parametrize("run", ["completion only", "padding free", "dft", "LoRA", "metrics"])
@pytest.mark.sampled("run")
def test_sft(pool, tmp_path, run, layout):
    _assert_same(pool, tmp_path, run, layout)


@pytest.mark.sampled
@pytest.mark.parametrize("layout", ["tp=2", "cp=2", "pp=2"])
def test_its_own_metrics_equal_one_process_with_the_same_accumulation(pool, tmp_path, layout):
    _assert_same(pool, tmp_path, "completion only", layout, ("entropy", "mean_token_accuracy"), reference=(4, 2))


@pytest.mark.sampled(every_axis=False)
@pytest.mark.parametrize("layout", ["ep=2", *AXES])
@pytest.mark.parametrize("run", ["experts", "experts without a loss"])
def test_its_router_loss_equals_one_process_with_the_same_accumulation(pool, tmp_path, run, layout):
    ranks, names = ranks_for(layout) // _sharing(layout), ("loss", "grad_norm", "aux_loss")
    _assert_same(pool, tmp_path, run, layout, names, reference=(4, 2), split=(4 // ranks, 2 * ranks))


@pytest.mark.sampled(every_axis=False)
@pytest.mark.parametrize("layout", AXES)
def test_a_reward_model(pool, tmp_path, layout):
    _assert_same(pool, tmp_path, "reward", layout)


@pytest.mark.sampled
@pytest.mark.parametrize("layout", AXES)
def test_dpo(pool, tmp_path, layout):
    _assert_same(pool, tmp_path, "DPO", layout)


@pytest.mark.sweep
@pytest.mark.parametrize("layout", AXES)
def test_dpo_with_the_base_model_as_its_reference(pool, tmp_path, layout):
    _assert_same(pool, tmp_path, "DPO with LoRA", layout)


def test_pairs_are_not_split_into_microbatches(pool, tmp_path):
    assert "part its pairs" in pool.refusal(2, _run, str(tmp_path), "reward", "pp=2,num_microbatches=2", 4, 2)


def _script_losses(folder, *flags, ranks):
    script = Path(trl.__file__).parent / "scripts" / "sft.py"
    (data := folder / "data").mkdir(exist_ok=True)
    facts = [f"The number after {number} is {number + 1}." + " So it is." * (number % 4) for number in range(12)]
    (data / "train.jsonl").write_text("\n".join(json.dumps({"text": fact}) for fact in facts))
    code, output = launch(
        *["-m", "hf_parallel"] * (ranks > 1),
        *(script, "--model_name_or_path", "HuggingFaceTB/SmolLM2-135M", "--dataset_name", data, "--use_cpu"),
        *("--output_dir", folder / "out", "--bf16", "false", "--per_device_train_batch_size", 4, "--max_steps", 3),
        *("--logging_steps", 1, "--save_only_model", "--report_to", "none", "--lora_dropout", 0, *flags),
        ranks=ranks,
    )
    assert code == 0, output
    state = json.loads((folder / "out" / "checkpoint-3" / "trainer_state.json").read_text())
    return torch.tensor([[step["loss"], step["num_tokens"]] for step in state["log_history"]])


@pytest.mark.pretrained
@pytest.mark.parametrize("flags", [(), ("--use_peft", "--learning_rate", "1e-3")], ids=["full", "peft"])
def test_the_installed_script_logs_the_losses_of_one_process(tmp_path, flags):
    expected = _script_losses(tmp_path, *flags, ranks=1)
    for layout in ("pp=2", "tp=2", "cp=2"):
        actual = _script_losses(tmp_path, *flags, "--parallel_config", layout, ranks=2)
        print(layout, actual[:, 0].tolist(), expected[:, 0].tolist())
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)
