"""QLoRA on each axis gives the result of the stock Trainer with the same quantization."""

import copy
from contextlib import nullcontext
from functools import partial

import datasets
import peft
import pytest
import torch

from tests.support import models
from tests.support.parity import assert_close, assert_parity, installed, plugin_for, ranks_for, reference, saved_weights
from tests.support.quantized import SIZES, Quantized, assert_as_close_as_one_process

AXES = ["dp_shard=2", "tp=2", "pp=2", "cp=2", "dp_replicate=2"]
sweep = pytest.mark.sweep


def _kept(cases, *kept):
    return [pytest.param(case, marks=() if case in kept else sweep) for case in cases]


@pytest.mark.parametrize("layout", _kept(AXES, "dp_shard=2"))
@pytest.mark.parametrize("format", _kept(["nf4-double", "int8", "ao-int8"], "nf4-double"))
def test_each_axis(pool, tmp_path, format, layout):
    assert_parity(pool, Quantized(format=format).write(tmp_path), layout)


@sweep
@pytest.mark.parametrize(
    ("format", "how", "layout"),
    [
        ("nf4-double", "stored", "tp=2,dp_shard=2"),
        ("nf4-double", "stored", "cp=2"),
        ("nf4-double", "whole", "tp=2,pp=2,sequence_parallel=true"),
        ("nf4-double", "loading", "cp=2,cp_shard_weights=true"),
        ("nf4-double", "loading", "pp=2,dp_shard=2"),
        ("fp4", "loading", "tp=3"),
        ("nf4-float-storage", "stored", "dp_shard=2"),
        ("int8", "stored", "pp=2"),
        ("int8", "whole", "dp_shard=2"),
        ("int8-outliers", "loading", "tp=2"),
        ("ao-int8", "stored", "tp=2"),
        ("ao-int8", "stored", "dp_replicate=2"),
        ("ao-int8-groups", "whole", "tp=2"),
        ("ao-float8", "loading", "tp=2,dp_shard=2"),
        ("ao-float8", "stored", "pp=2"),
        ("ao-intx", "by hand", "tp=2"),
        ("ao-nf4", "by hand", "tp=2,dp_shard=2"),
        ("ao-nf4", "by hand", "pp=2"),
        ("ao-nf4", "by hand", "cp=2"),
    ],
)
def test_formats_and_ways_to_load_them(pool, tmp_path, format, how, layout):
    sizes = SIZES | ({"intermediate_size": 256, "num_key_value_heads": 4} if format == "ao-nf4" else {})
    assert_parity(pool, Quantized(config=sizes, format=format, how=how).write(tmp_path), layout)


@sweep
@pytest.mark.parametrize(
    ("family", "config", "layout"),
    [
        ("qwen2", {"intermediate_size": 42}, "tp=2"),  # biases, and rows that start anywhere in a run
        ("gpt2", {}, "tp=2"),  # transposed and fused weights
        ("qwen3_5_text", {}, "tp=2"),  # a token mixer
        ("qwen3_5_text", {}, "cp=2,dp_shard=2"),
        ("gemma3_text", {}, "pp=2"),  # tied embeddings
        ("mixtral", {}, "dp_shard=2,ep=2"),
    ],
)
def test_other_families(pool, tmp_path, family, config, layout):
    targets = ["q_proj", "o_proj"] if family == "mixtral" else "all-linear"
    prepare = partial(models.with_lora, target_modules=targets, bias="all" if family == "qwen2" else "none")
    assert_parity(pool, Quantized(family, config=config, prepare=prepare).write(tmp_path), layout)


def _sft(case, layout, folder):
    """TRL adds the adapters itself."""
    import trl

    plugin, rows = layout and plugin_for(layout), 2 if layout == "dp_shard=2" else 4
    options = {"max_steps": 2, "optim": "sgd", "learning_rate": 0.1, "logging_steps": 1, "save_strategy": "no"}
    options |= {"use_cpu": True, "bf16": False, "disable_tqdm": True, "report_to": []}
    with installed(plugin) if plugin else nullcontext():
        args = trl.SFTConfig(str(folder), per_device_train_batch_size=rows, **options)
        model = case.load(plugin)
        torch.manual_seed(0)
        trainer = trl.SFTTrainer(
            model,
            args,
            train_dataset=datasets.Dataset.from_dict({"text": ["abcdefghijklmnop"[n:] for n in range(8)]}),
            processing_class=models.tiny_tokenizer(),
            peft_config=peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"),
        )
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@sweep
@pytest.mark.parametrize("layout", ["dp_shard=2", "tp=2"])
def test_trls_trainer(pool, tmp_path, layout):
    case = Quantized(format="ao-int8").write(tmp_path)
    expected = _sft(case, None, tmp_path)
    for losses in pool.run(2, _sft, case, layout, tmp_path):
        assert_close(losses, expected, "losses")


def _for_kbit_training(model, reentrant=False):
    options = {"use_reentrant": reentrant}
    return models.with_lora(peft.prepare_model_for_kbit_training(model, activation_checkpointing_kwargs=options))


@sweep
@pytest.mark.parametrize(
    ("layout", "reentrant"),
    [("dp_shard=2", False), ("dp_shard=2", True), ("tp=2", True), ("pp=2", False), ("cp=2", False)],
)
def test_prepare_model_for_kbit_training(pool, tmp_path, layout, reentrant):
    case = Quantized(prepare=partial(_for_kbit_training, reentrant=reentrant), dtype=torch.float16)
    assert_parity(pool, case.write(tmp_path), layout)


@sweep
@pytest.mark.parametrize("layout", ["dp_shard=2", "tp=2", "pp=2", "cp=2"])
def test_bf16(pool, tmp_path, layout):
    options = {"dtype": torch.bfloat16, "prepare": _for_kbit_training}
    exact = Quantized(**options).write(tmp_path)
    case = Quantized(format="nf4-bf16", args={"bf16": True}, **options).write(tmp_path)
    assert_as_close_as_one_process(pool, case, exact, layout)


@sweep
@pytest.mark.parametrize("layout", ["dp_shard=2", "pp=2", "tp=2"])
def test_dora(pool, tmp_path, layout):
    prepare = partial(models.with_lora, use_dora=True, target_modules=["q_proj", "down_proj"])
    assert_parity(pool, Quantized(prepare=prepare).write(tmp_path), layout)


def _train(case, layout, folder, checkpoint=None):
    """Three steps, each with an evaluation and then a checkpoint."""
    often = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    options = {"max_steps": 3, "optim": "adamw_torch", "learning_rate": 1e-3, "adam_epsilon": 1e-3, **often}
    trainer = case.trainer(folder, layout and plugin_for(layout), **options)
    trainer.train(checkpoint and str(checkpoint))
    trainer.save_model()
    return [entry[key] for entry in trainer.state.log_history for key in ("loss", "eval_loss") if key in entry]


@pytest.mark.parametrize(
    ("format", "first", "second"),
    [
        ("nf4-double", "dp_replicate=2", "tp=2"),  # The library's own layers would repack in the evaluation.
        pytest.param("nf4-double", "dp_shard=2", "pp=2", marks=sweep),
        pytest.param("nf4-double", "tp=2", "cp=2", marks=sweep),
        pytest.param("nf4-double", None, "dp_shard=2", marks=sweep),
        pytest.param("int8", "pp=2", "dp_shard=2", marks=sweep),
        pytest.param("ao-int8", "cp=2", "tp=2", marks=sweep),
    ],
)
def test_resuming_on_another_layout(pool, tmp_path, format, first, second):
    case = Quantized(format=format, how="whole" if first == "dp_replicate=2" else "loading").write(tmp_path)
    expected, start = _train(case, None, tmp_path / "stock"), tmp_path / ("first" if first else "stock")
    runs = pool.run(ranks_for(first), _train, case, first, start) if first else []
    runs += pool.run(ranks_for(second), _train, case, second, tmp_path / "second", start / "checkpoint-1")
    for losses in runs:
        assert_close(losses, expected, "losses")
    saved, wanted = saved_weights(tmp_path / "second"), saved_weights(tmp_path / "stock")
    assert saved.keys() == wanted.keys()
    for name, tensor in wanted.items():
        assert_close(saved[name], tensor, name)


def _generate_with_a_copy(case, layout, folder):
    model = copy.deepcopy(case.trainer(folder, layout and plugin_for(layout)).model).eval()
    return model.generate(input_ids=torch.tensor([[5, 9, 20, 7]]), max_new_tokens=4, do_sample=False).tolist()


@sweep
@pytest.mark.parametrize("layout", ["dp_shard=2", "tp=2", "pp=2"])
def test_a_copy_generates(pool, tmp_path, layout):
    case = Quantized(format="ao-int8").write(tmp_path)
    assert (
        pool.run(2, _generate_with_a_copy, case, layout, tmp_path) == [_generate_with_a_copy(case, None, tmp_path)] * 2
    )


@sweep
def test_an_optimizer_that_was_built_on_the_librarys_weights(pool, tmp_path):
    def options(model):
        return {"optimizers": (torch.optim.SGD(model.parameters(), lr=0.1), None)}

    assert_parity(pool, Quantized(how="whole", trainer_options=options).write(tmp_path), "tp=2")


@sweep
@pytest.mark.parametrize("layout", ["dp_shard=2", "tp=2"])
def test_compiled(pool, tmp_path, layout):
    case = Quantized().write(tmp_path)
    expected = reference(case)
    for losses in pool.run(2, _compiled_losses, case, layout, tmp_path, time_limit=200):
        assert_close(losses, expected["loss"], "losses")


def _compiled_losses(case, layout, folder):
    trainer = case.trainer(folder, plugin_for(layout), torch_compile=True, torch_compile_backend="aot_eager")
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
