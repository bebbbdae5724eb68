"""GRPO, RLOO and distillation log and save what one process does."""

import random
import statistics
from dataclasses import replace

import pytest
import torch
import trl
from accelerate.utils import gather_object

from hf_parallel.integrations.trainer.plugin_selection import plugin_from
from tests.support import models
from tests.support.parity import assert_close, installed, plugin_for, ranks_for, saved_weights
from tests.support.pool import TIME_TO_COMPILE
from tests.support.trl_runs import AXES, ONLINE, Run, assert_same, capitals, reference, texts

PLAIN = {name: Run(name) for name in ONLINE}
SAMPLING = {name: Run(name, samples=True, args={"eval_strategy": "steps", "eval_steps": 1}) for name in ONLINE}
WITH_LORA = {name: Run(name, lora={}) for name in ONLINE}
WITH_EXPERTS = {name: Run(name, family="mixtral", config={"router_aux_loss_coef": 0.3}) for name in ONLINE}


@pytest.mark.parametrize("layout", [*AXES, "pp=2,dp_shard=2", "tp=2,dp_replicate=2"])
@pytest.mark.parametrize("name", ONLINE)
@pytest.mark.sweep
def test_with_the_same_completions(pool, tmp_path, name, layout):
    assert_same(pool, tmp_path, PLAIN[name], layout)


@pytest.mark.parametrize(
    "layout", ["pp=2", "tp=2", "cp=2", "pp=2,pp_schedule=zbv,num_microbatches=3", "pp=2,tp=2,sequence_parallel=true"]
)
@pytest.mark.parametrize("name", ONLINE)
@pytest.mark.sampled(every_axis=False)
def test_one_data_rank_samples_what_one_process_does(pool, tmp_path, name, layout):
    assert_same(pool, tmp_path, SAMPLING[name], layout)


@pytest.mark.parametrize("layout", AXES)
@pytest.mark.parametrize("name", ONLINE)
@pytest.mark.sweep
def test_with_adapters(pool, tmp_path, name, layout):
    assert_same(pool, tmp_path, WITH_LORA[name], layout)


@pytest.mark.parametrize("layout", ["ep=2", "pp=2"])
@pytest.mark.parametrize("name", ONLINE)
@pytest.mark.sweep
def test_with_experts(pool, tmp_path, name, layout):
    assert_same(pool, tmp_path, WITH_EXPERTS[name], layout)


def _with_a_reward_model(folder):
    path = PLAIN["GRPO"].saved(folder / "reward", "SequenceClassification", num_labels=1)
    return {"reward_funcs": [capitals, path], "reward_processing_classes": [None, models.tiny_tokenizer()]}


def _with_a_squared_loss(trainer_class):
    class Squared(trainer_class):
        def _compute_loss(self, model, inputs):
            return (super()._compute_loss(model, inputs) + 1) ** 2

    return Squared


def _with_a_step_of_its_own(trainer_class):
    class Stepping(trainer_class):
        def training_step(self, *args):
            return super().training_step(*args)

    return Stepping


def _with_two_teachers(folder):
    teachers = {
        name: PLAIN["Distillation"].saved(folder / name, hidden_size=size) for name, size in [("a", 24), ("b", 48)]
    }
    data = texts("prompt", rows=16).add_column("teacher_id", list("aaaaaaabbbbbabab"))
    return {"teacher_model": teachers, "train_dataset": data, "eval_dataset": data.select(range(5))}


def _with_short_completions(trainer_class):
    class Short(trainer_class):
        def _generate(self, prompts):
            result = super()._generate(prompts)
            for ids in (ids for ids in result[1] if len(ids) % 2):
                ids[:] = [2] if len(ids) == 3 else [*ids, 2]
            return result

    return Short


def _above_the_mean(completions, log_metric, **_):
    rewards = capitals(completions, log_metric)
    mean = statistics.mean(gather_object(rewards))
    return [max(reward - mean, 0) for reward in rewards]


def _with_streams(folder):
    data = {"train_dataset": texts("prompt", rows=4), "eval_dataset": texts("prompt", rows=5)}
    return {name: rows.to_iterable_dataset() for name, rows in data.items()}


def _rolling_out(prompts, trainer):
    """Ranks that share a batch come to different results."""
    prompt_ids, first = trainer.processing_class(prompts)["input_ids"], trainer.accelerator.process_index * len(prompts)
    offset = trainer._parallel.mesh.model_parallel.rank if trainer._parallel else 0
    completions = [[5 + 9 * place + offset, *ids[: place % 3]] for place, ids in enumerate(prompt_ids, first)]
    completions = [[each % 60 for each in ids] for ids in completions]
    return {"prompt_ids": prompt_ids, "completion_ids": completions, "logprobs": None}


OPTIONS = {
    "a mean over tokens": Run("GRPO", {"loss_type": "bnpo", "scale_rewards": "batch"}),
    "a mean over rows": Run("GRPO", {"loss_type": "grpo", "importance_sampling_level": "sequence"}),
    "several steps from one generation": Run("GRPO", {"generation_batch_size": 16, "num_iterations": 2}),
    "several generations in one step": Run("GRPO", {"steps_per_generation": 1}),
    "the most uncertain tokens": Run("GRPO", {"top_entropy_quantile": 0.5}),
    "an adaptive entropy bonus": Run("GRPO", {"use_adaptive_entropy": True, "entropy_coef": 0.1, "entropy_target": 9}),
    "a reference that follows": Run("GRPO", {"sync_ref_model": True, "ref_model_sync_steps": 1}),
    "a reward model": Run("GRPO", options=_with_a_reward_model),
    "a loss of its own": Run("GRPO", subclass=_with_a_squared_loss, config={"tie_word_embeddings": True}),
    "a step of its own": Run("RLOO", subclass=_with_a_step_of_its_own),
    "two teachers": Run("Distillation", options=_with_two_teachers),
    "capped logits": Run("GRPO", {"temperature": 0.7, "cast_lm_head_to_fp32": True}, family="gemma2"),
    "learned positions": Run("GRPO", {"num_iterations": 2}, family="gpt2"),
    "truncated completions": Run("GRPO", {"mask_truncated_completions": True}, subclass=_with_short_completions),
    "a reward that gathers": Run("GRPO", options=lambda _: {"reward_funcs": _above_the_mean}, evaluates=False),
    "a stream": Run("GRPO", {"max_steps": 2}, options=_with_streams),
    "a rollout function": Run("GRPO", options=lambda _: {"rollout_func": _rolling_out}),
    "a hybrid": Run("GRPO", family="lfm2"),
}


@pytest.mark.parametrize("layout", ["dp_shard=2", "pp=2,num_microbatches=2", "tp=2"])
@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.sampled(every_axis=False)
def test_an_option(pool, tmp_path, name, layout):
    assert_same(pool, tmp_path, OPTIONS[name], layout)


@pytest.mark.parametrize("layout", ["dp_shard=3", "dp_replicate=3"])
@pytest.mark.sweep
def test_a_group_may_span_data_ranks(pool, tmp_path, layout):
    assert_same(pool, tmp_path, Run("GRPO", batch=6, rows=6, evaluates=False), layout)


@pytest.mark.parametrize("layout", ["tp=2", "pp=2", "dp_shard=2"])
@pytest.mark.sweep
def test_with_compiled_blocks(pool, tmp_path, layout):
    assert_same(pool, tmp_path, PLAIN["GRPO"], layout, torch_compile_backend="aot_eager", time_limit=TIME_TO_COMPILE)


def _first_step_under_auto(name, folder):
    with installed(plugin_from("auto")):
        return Run(name, samples=True).build(folder, None, max_steps=1).train().global_step


@pytest.mark.parametrize("name", ["GRPO", "DPO", "KTO"])
@pytest.mark.sweep
def test_auto_finds_a_layout(pool, tmp_path, name):
    assert pool.run(2, _first_step_under_auto, name, tmp_path) == [1, 1]


def _shuffling(trainer_class):
    class Shuffling(trainer_class):
        def _generate_and_score_completions(self, inputs):
            scored, order = (
                super()._generate_and_score_completions(inputs),
                random.sample(range(len(inputs)), len(inputs)),
            )
            return {name: value[order] if value.ndim else value for name, value in scored.items()}

    return Shuffling


@pytest.mark.parametrize("layout", ["pp=2", "tp=2"])
@pytest.mark.sweep
def test_ranks_that_share_a_batch_share_the_draws_of_a_subclass(pool, tmp_path, layout):
    assert_same(pool, tmp_path, Run("GRPO", subclass=_shuffling), layout)


def _norm_after_sft(folder, layout):
    with installed(plugin_for(layout) if layout else None):
        args = trl.SFTConfig(
            folder, max_steps=1, use_cpu=True, bf16=False, optim="sgd", learning_rate=0.1, report_to=[]
        )
        first = trl.SFTTrainer(models.tiny_model(), args, None, texts("text", rows=8), None, models.tiny_tokenizer())
        first.train()
        second = Run("GRPO", {"beta": 0, "max_steps": 1}, options=lambda _: {"model": first.model}).build(
            folder, layout
        )
        second.train()
    return second.state.log_history[0]["grad_norm"]


@pytest.mark.parametrize("layout", ["pp=2", "tp=2"])
@pytest.mark.sweep
def test_grpo_goes_on_with_the_model_of_sft(pool, tmp_path, layout):
    ours = pool.run(2, _norm_after_sft, str(tmp_path), layout)[0]
    assert_close(ours, pool.run(1, _norm_after_sft, str(tmp_path), None)[0], "gradient norm")


def _seen_by_the_reward(folder, layout):
    seen = []

    def noting(completions, log_metric, **_):
        seen.extend(completions)
        log_metric("length", sum(map(len, completions)))
        return capitals(completions, log_metric)

    run = Run("GRPO", samples=True, options=lambda _: {"reward_funcs": noting})
    logs, _ = run.results(folder, f"{layout},log_throughput=true")
    assert logs[0]["length"] > 0 and logs[0]["peak_memory_gib"] > 0
    return seen


@pytest.mark.sweep
def test_a_reward_function_sees_each_completion_once_and_data_ranks_sample_apart(pool, tmp_path):
    seen = pool.run(4, _seen_by_the_reward, tmp_path, "tp=2,dp_replicate=2")
    assert seen[1] == seen[3] == []
    assert len(seen[0] + seen[2]) == len({*seen[0], *seen[2]}) == 4 * 4 + 5 * 2


@pytest.mark.parametrize("layout", ["dp_shard=2", "pp=2"])
@pytest.mark.sweep
def test_a_resumed_run_samples_what_it_would_have(pool, tmp_path, layout):
    run = replace(SAMPLING["GRPO"], args={"save_strategy": "steps", "save_steps": 1}, rows=6, evaluates=False)
    logs, completions = pool.run(2, run.results, tmp_path, layout)[0]
    resumed_logs, resumed = pool.run(2, run.results, tmp_path, layout, str(tmp_path / "out" / "checkpoint-1"))[0]
    assert resumed == completions
    assert resumed_logs[:3] == logs[:3]


def _with_fixed_completions(trainer_class):
    class Fixed(trainer_class):
        def _generate_single_turn(self, prompt_ids, *args, **kwargs):
            result = super()._generate_single_turn(prompt_ids, *args, **kwargs)
            for ids, prompt in zip(result[0] if isinstance(result, tuple) else result, prompt_ids, strict=True):
                ids[:] = (prompt * 3)[:6]
            return result

    return Fixed


ONE_STEP = {
    name: [
        Run(trainer, {"max_steps": 1, "bf16": bf16}, lora=lora, subclass=_with_fixed_completions, evaluates=False)
        for bf16 in (False, True)
    ]
    for name, trainer, lora in [
        ("GRPO", "GRPO", None),
        ("with LoRA", "GRPO", {}),
        ("distillation", "Distillation", None),
    ]
}


@pytest.mark.parametrize("layout", [*AXES[:4], "tp=2,dp_shard=2"])
@pytest.mark.parametrize("name", ONE_STEP)
@pytest.mark.sweep
def test_in_bf16_the_gradient_is_at_most_twice_as_far_off_as_in_one_process(pool, tmp_path, name, layout):
    exact, stock = (reference(run)[-1] for run in ONE_STEP[name])
    pool.run(ranks_for(layout), ONE_STEP[name][1].results, tmp_path, layout)

    def distance(weights):
        return torch.cat([(weights[key] - exact[key]).flatten() for key in exact]).norm()

    assert distance(saved_weights(tmp_path / "out")) <= 2 * distance(stock)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_vllm": True, "vllm_mode": "colocate"}, "vllm_mode='colocate' under tp=2"),
        ({"per_device_train_batch_size": 2, "gradient_accumulation_steps": 1}, "multiple of num_generations (4)"),
    ],
)
def test_refusals(pool, tmp_path, changes, message):
    assert message in pool.refusal(2, PLAIN["GRPO"].results, tmp_path, "tp=2", **changes)


def _sizes(folder, **given):
    with installed(plugin_for("tp=2")):
        config = trl.GRPOConfig(folder, per_device_train_batch_size=8, use_cpu=True, bf16=False, **given)
    return config.generation_batch_size, config.steps_per_generation


def test_a_config_counts_only_data_ranks(pool, tmp_path):
    assert pool.run(2, _sizes, str(tmp_path), generation_batch_size=8) == [(8, 1)] * 2
    assert pool.run(2, _sizes, str(tmp_path), steps_per_generation=3) == [(24, 3)] * 2


def _modes_in_the_first_rollout(folder):
    with installed():
        trainer, modes = WITH_LORA["GRPO"].build(folder, "cp=2", max_steps=1), set()
        roll_out = trainer._generate_and_score_completions

        def noting_modes(prompts):
            modes.update(module.training for module in trainer.model.modules())
            return roll_out(prompts)

        trainer._generate_and_score_completions = noting_modes
        trainer.train()
    return modes


def test_loaded_layers_under_new_adapters_are_in_training_mode_from_the_first_rollout(pool, tmp_path):
    assert pool.run(2, _modes_in_the_first_rollout, tmp_path) == [{True}] * 2
