"""Every training argument works, is refused by name, or is said to have no effect; and what else scripts do."""

import dataclasses
import logging
import signal

import numpy as np
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from hf_parallel import ParallelPlugin
from hf_parallel.integrations.trainer import argument_checks
from tests.support import models
from tests.support.parity import (
    LENGTHS,
    Case,
    assert_close,
    assert_parity,
    plugin_for,
    ranks_for,
    reference,
    saved_weights,
)

AXES = ["tp=2", "cp=2", "pp=2", "dp_shard=2", "dp_replicate=2"]
WORK = """
    output_dir per_device_train_batch_size num_train_epochs max_steps learning_rate lr_scheduler_type
    lr_scheduler_kwargs warmup_steps optim_args weight_decay adam_beta1 adam_beta2 adam_epsilon optim_target_modules
    gradient_accumulation_steps max_grad_norm label_smoothing_factor bf16 fp16 tf32 activation_checkpointing
    activation_checkpointing_kwargs gradient_checkpointing gradient_checkpointing_kwargs torch_compile
    torch_compile_backend torch_compile_mode torch_empty_cache_steps logging_strategy logging_steps logging_first_step
    log_on_each_node logging_nan_inf_filter include_num_input_tokens_seen log_level log_level_replica disable_tqdm
    report_to run_name project trackio_space_id trackio_bucket_id trackio_static_space_id eval_strategy eval_steps
    eval_delay per_device_eval_batch_size prediction_loss_only eval_on_start eval_do_concat_batches
    eval_use_gather_object eval_accumulation_steps include_for_metrics save_only_model save_strategy save_steps
    save_on_each_node save_total_limit enable_jit_checkpoint push_to_hub hub_token hub_private_repo hub_model_id
    hub_strategy hub_always_push hub_revision load_best_model_at_end metric_for_best_model greater_is_better
    ignore_data_skip restore_callback_states_from_checkpoint full_determinism seed data_seed use_cpu
    dataloader_drop_last dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers
    dataloader_prefetch_factor dataloader_multiprocessing_context remove_unused_columns label_names
    train_sampling_strategy length_column_name ddp_find_unused_parameters ddp_backend ddp_timeout skip_memory_metrics
    do_train do_eval do_predict resume_from_checkpoint local_rank sortish_sampler predict_with_generate
    generation_max_length generation_num_beams generation_config use_liger_kernel liger_kernel_config
    neftune_noise_alpha
""".split()  # noqa: SIM905
ONLY_WITH_A_REFUSED_ONE = ["fsdp_config"]
# The attributes to set, and a layout under which that is refused.
REFUSED = {
    "parallelism_config": ({"parallelism_config": object()}, {}),
    "fsdp": ({"fsdp": True}, {}),
    "deepspeed": ({"deepspeed_plugin": object()}, {}),
    "auto_find_batch_size": ({"auto_find_batch_size": True}, {}),
    "dataloader_in_order": ({"dataloader_in_order": False}, {}),
    "optim": ({"optim": transformers.training_args.OptimizerNames.LOMO}, {}),
    "use_cache": ({"use_cache": True}, {"cp_size": 2}),
    "bf16_full_eval": ({"bf16_full_eval": True}, {"pp_size": 2}),
    "fp16_full_eval": ({"fp16_full_eval": True}, {"dp_shard_size": 2}),
    "debug": ({"debug": ["underflow_overflow"]}, {"pp_size": 2}),
    "batch_eval_metrics": ({"batch_eval_metrics": True, "include_for_metrics": ["inputs"]}, {}),
}
UNUSED = {
    "average_tokens_across_devices": False,
    "ddp_static_graph": True,
    "ddp_broadcast_buffers": True,
    "ddp_bucket_cap_mb": 5,
    "accelerator_config": {"dispatch_batches": True},
}


def test_no_field_is_unaccounted_for():
    """When this fails, Transformers has a new argument: find out what it does under each axis, and list it."""
    names = {field.name for field in dataclasses.fields(transformers.Seq2SeqTrainingArguments)}
    assert not names - {*WORK, *ONLY_WITH_A_REFUSED_ONE, *REFUSED, *UNUSED}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_field(tmp_path, monkeypatch, name):
    attributes, layout = REFUSED[name]
    args, plugin = transformers.TrainingArguments(tmp_path, use_cpu=True), ParallelPlugin(**layout)
    monkeypatch.setenv("WORLD_SIZE", "2")
    argument_checks.check(args, plugin)
    vars(args).update(attributes)
    with pytest.raises(ValueError, match=name):
        argument_checks.check(args, plugin)


@pytest.mark.parametrize("name", UNUSED)
def test_a_field_without_effect_says_so(tmp_path, monkeypatch, caplog, name):
    args = transformers.TrainingArguments(tmp_path, use_cpu=True, **{name: UNUSED[name]})
    monkeypatch.setenv("WORLD_SIZE", "2")
    with caplog.at_level(logging.WARNING, "hf_parallel"):
        argument_checks.warn_of_unused(args)
    assert [name.replace("accelerator_config", "dispatch_batches") in message for message in caplog.messages] == [True]


MANY = models.samples([*LENGTHS, 6, 14, 10, 19, 8, 15])
CASES = {
    "label smoothing": Case(accumulation=2, args={"label_smoothing_factor": 0.2}),
    "label smoothing of T5": Case(
        "t5", collator=lambda rows: _with_decoder_inputs(rows), args={"label_smoothing_factor": 0.2}
    ),
    "length grouping": Case(accumulation=2, train_data=MANY, args={"train_sampling_strategy": "group_by_length"}),
    "rebalancing": Case(accumulation=2, train_data=MANY, args={"train_sampling_strategy": "batch_rebalance"}),
    "gathered objects": Case(args={"eval_use_gather_object": True, "eval_accumulation_steps": 1}),
    "no label names": Case(args={"remove_unused_columns": True, "skip_memory_metrics": False, "eval_on_start": True}),
    "modules to save": Case(prepare=lambda model: models.with_lora(model, modules_to_save=["lm_head", "embed_tokens"])),
}


def _with_decoder_inputs(rows):
    batch = models.collate(rows)
    return {**batch, "decoder_input_ids": batch["labels"].roll(1, 1).clamp(min=3)}


@pytest.mark.parametrize(
    ("name", "layout"),
    [(name, axis) for name in CASES for axis in AXES if not ("T5" in name and axis == "cp=2")],
)
@pytest.mark.sampled(every_axis=False)
def test_equals_one_process(pool, name, layout):
    assert_parity(pool, CASES[name], layout)


def _stop_early(layout, folder):
    def accuracy(result):
        labelled = result.label_ids[:, 1:] != -100
        return {"accuracy": (result.predictions[:, :-1] == result.label_ids[:, 1:])[labelled].mean()}

    options = {"compute_metrics": accuracy, "preprocess_logits_for_metrics": lambda logits, _: logits.argmax(-1)}
    args = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1, "num_train_epochs": 9}
    args |= {"load_best_model_at_end": True, "save_total_limit": 1, "report_to": ["tensorboard"], "learning_rate": 0.3}
    trainer = Case(args=args, trainer_options=lambda _: options).trainer(folder, layout and plugin_for(layout))
    trainer.add_callback(transformers.EarlyStoppingCallback(2))
    trainer.train()
    metrics = trainer.evaluate()
    return [trainer.state.global_step, trainer.state.best_global_step, metrics["eval_loss"], metrics["eval_accuracy"]]


def _plotted_losses(folder):
    files = [EventAccumulator(str(path)).Reload() for path in folder.rglob("events.out.*")]
    (losses,) = (file.Scalars("train/loss") for file in files if "train/loss" in file.Tags()["scalars"])
    return [point.value for point in losses]


@pytest.mark.sweep
@pytest.mark.parametrize("layout", AXES)
def test_metrics_early_stopping_the_best_model_and_tensorboard(pool, tmp_path, layout):
    expected = _stop_early(None, tmp_path / "stock")
    assert expected[1] < expected[0] < 18
    for actual in pool.run(2, _stop_early, layout, tmp_path / "ours"):
        assert actual == pytest.approx(expected, rel=1e-4)
    assert_close(_plotted_losses(tmp_path / "ours"), _plotted_losses(tmp_path / "stock"), "TensorBoard")


def _own_prediction_step(kind):
    class Twice(kind):
        def prediction_step(self, model, inputs, prediction_loss_only, ignore_keys=None):
            with torch.no_grad():
                loss = model(**inputs).loss
                if prediction_loss_only:
                    return loss, None, None
                return loss, model(inputs["input_ids"].flip(1)).logits, inputs["labels"]

    return Twice


@pytest.mark.sampled(every_axis=False)
@pytest.mark.parametrize("layout", AXES)
def test_a_prediction_step_that_never_calls_the_stock_one(pool, layout):
    assert_parity(pool, Case(eval_data=models.samples([13] * 5), subclass=_own_prediction_step, predict=True), layout)


def test_a_signal_to_one_rank_saves_a_checkpoint_and_stops_all(pool, tmp_path):
    def train():
        trainer = Case(args={"enable_jit_checkpoint": True}).trainer(tmp_path, plugin_for("pp=2"))
        signal.getsignal(signal.SIGTERM).__self__.is_checkpoint_requested = dist.get_rank() == 1
        stopped_at = trainer.train().global_step
        trainer = Case().trainer(tmp_path, plugin_for("tp=2"))
        trainer.train(resume_from_checkpoint=True)
        trainer.save_model()
        return stopped_at

    assert pool.run(2, train) == [1, 1]
    for name, tensor in reference(Case())["saved"].items():
        assert_close(saved_weights(tmp_path)[name], tensor, name)


def test_where_weights_are_whole_the_main_process_may_save_alone(pool, tmp_path):
    def save():
        trainer = Case().trainer(tmp_path, plugin_for("cp=2"))
        trainer.save_model(tmp_path / "together")
        seen = len(saved_weights(tmp_path / "together"))
        if trainer.is_world_process_zero():
            trainer.save_model(tmp_path / "alone")
        return seen

    assert pool.run(2, save) == [len(saved_weights(tmp_path / "alone"))] * 2 != [0, 0]


@pytest.mark.sweep
@pytest.mark.parametrize("layout", [*AXES, "tp=2,dp_shard=2"])
def test_an_adapter_resumes_and_loads_in_plain_peft(pool, tmp_path, layout):
    def train(layout, folder, resume=None):
        args = {"optim": "adamw_torch", "learning_rate": 1e-3, "save_strategy": "steps", "save_steps": 1}
        case = Case(prepare=lambda model: models.with_lora(model, modules_to_save=["lm_head"]), args=args)
        trainer = case.trainer(folder, layout and plugin_for(layout))
        trainer.train(resume)
        trainer.save_model()

    def logits(folder):
        return peft.PeftModel.from_pretrained(models.tiny_model(), folder)(torch.tensor([[5, 6, 7]])).logits.detach()

    train(None, tmp_path / "stock")
    pool.run(ranks_for(layout), train, layout, tmp_path / "first")
    pool.run(2, train, "pp=2", tmp_path / "resumed", str(tmp_path / "first" / "checkpoint-1"))
    assert not np.allclose(logits(tmp_path / "stock"), logits(tmp_path / "stock" / "checkpoint-1"), atol=1e-3)
    for folder in ("first", "resumed"):
        assert_close(logits(tmp_path / folder), logits(tmp_path / "stock"), folder)
