"""`log_throughput`: its figures are one process's on every layout, and measuring them changes nothing."""

import sys
import time
from dataclasses import replace
from itertools import chain
from unittest import mock

import pytest
import torch
import transformers
from torch._dynamo.utils import counters
from transformers.integrations import integration_utils

from hf_parallel.estimator.hardware import peak_flops
from hf_parallel.integrations.trainer import throughput
from hf_parallel.integrations.trainer.plugin_selection import Automatic, plugin_from
from hf_parallel.modeling.flops import ModelFlops
from hf_parallel.modeling.structure import ModelStructure
from hf_parallel.pipeline_parallel.bubble import bubble_of
from tests.support import models
from tests.support.losses import IN_ORDER, token_losses, with_loss
from tests.support.parity import LENGTHS, Case, held_blocks, plugin_for, ranks_for
from tests.support.pool import TIME_TO_COMPILE
from tests.support.pretend_gpu import pretend_gpu

ON = ",log_throughput=true"
FIGURES = {"tokens_per_second", "mfu", "peak_memory_gib", "slowest_rank", "expert_imbalance", "pipeline_bubble"}
# The second step has one row, so a data rank has only a dummy. An evaluation comes before it.
STEPS = [LENGTHS[:8], LENGTHS[8:9]]
ARGS = {**IN_ORDER, "eval_strategy": "steps", "eval_steps": 1}
MIXTRAL = Case("mixtral", train_data=models.samples([*chain(*STEPS)]), eval_data=models.samples([5, 6]), args=ARGS)
CHECKPOINTED = replace(MIXTRAL, accumulation=2, args={**ARGS, "activation_checkpointing": True})
PEAK = 1e9


def _logs(trainer):
    return [entry for entry in trainer.state.log_history if "loss" in entry]


def _logs_at_one_second_a_step(case, layout, folder):
    trainer = case.trainer(folder, plugin_for(layout + ON))

    class Clock(transformers.TrainerCallback):
        now = 0

        def tick(self, *args, **kwargs):
            Clock.now += 1

        on_step_end = on_evaluate = tick

    trainer.add_callback(Clock())
    with mock.patch.multiple(throughput, time=mock.Mock(perf_counter=lambda: Clock.now), _peak_flops=lambda *_: PEAK):
        trainer.train()
    assert not any(FIGURES & entry.keys() for entry in trainer.state.log_history if "loss" not in entry)
    return _logs(trainer)


def _imbalances_in_one_process(case, folder):
    """By hooks on the stock model, in a run of the stock Trainer."""
    trainer, steps = replace(case, args=IN_ORDER).trainer(folder), []

    def begin(model, args, kwargs):
        steps.append((kwargs["attention_mask"].flatten().bool() if "attention_mask" in kwargs else slice(None), []))

    def count(choices, experts):
        is_real, layers = steps[-1]
        counts = choices[is_real].flatten().bincount(minlength=experts).double()
        layers.append(float(counts.max() / counts.mean()))

    trainer.model.register_forward_pre_hook(begin, with_kwargs=True)
    for name, module in trainer.model.named_modules():
        if case.family == "llama4_text" and name.endswith(".router"):
            module.register_forward_hook(lambda m, _, output: count(output[0].topk(m.top_k).indices, m.num_experts))
        elif case.family != "llama4_text" and name.endswith(".experts"):
            module.register_forward_pre_hook(lambda m, args: count(args[1], m.num_experts))
    trainer.train()
    return [max(layers) for _, layers in steps]


def _assert_as_in_one_process(pool, folder, case, layout, **options):
    ranks = pool.run(ranks_for(layout), _logs_at_one_second_a_step, case, layout, folder, **options)
    imbalances, flops = _imbalances_in_one_process(case, folder), ModelFlops.of(ModelStructure(case.model()))
    for logs in ranks:
        assert [log["expert_imbalance"] for log in logs] == pytest.approx(imbalances, rel=1e-12)
        assert [log["tokens_per_second"] for log in logs] == [sum(step) for step in STEPS]
        needed = [sum(float(flops.of_tokens(torch.arange(length) + 1)) for length in step) for step in STEPS]
        assert [log["mfu"] * PEAK * len(ranks) for log in logs] == pytest.approx(needed)


@pytest.mark.parametrize(
    "layout",
    [
        *("ep=2", "dp_replicate=2", "dp_shard=2", "tp=2", "tp=2,sequence_parallel=true", "cp=2", "pp=2"),
        *("cp=2,cp_method=ulysses,ep=2", "pp=2,pp_schedule=zbv,ep=2", "tp=2,dp_shard=2,ep=2"),
    ],
)
@pytest.mark.parametrize("family", ["mixtral", "llama4_text", "deepseek_v3"])
@pytest.mark.sampled(every_axis=False)
def test_the_figures_are_those_of_one_process(pool, tmp_path, family, layout):
    _assert_as_in_one_process(pool, tmp_path, replace(CHECKPOINTED, family=family), layout)


def _mean(trainer, model, inputs):
    losses, labelled, outputs = token_losses(model, inputs)
    return (losses.sum(1) / labelled.sum(1)).mean(), outputs


def _across_rows(trainer, model, inputs):
    losses, _, outputs = token_losses(model, inputs)
    return losses.sum(1).logsumexp(0), outputs


OTHERS = {
    "packed": {"collator": transformers.DataCollatorWithFlattening()},
    "router loss": {"config": {"output_router_logits": True, "router_aux_loss_coef": 0.0}},
    "a step that starts again": {"subclass": with_loss(_mean)},
    "the exact way": {"subclass": with_loss(_across_rows)},
    "lora": {"prepare": lambda model: models.with_lora(model, target_modules=["q_proj"])},
}


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("packed", "cp=2"),
        *(("router loss", layout) for layout in ("cp=2", "pp=2", "ep=2")),
        *(("a step that starts again", layout) for layout in ("ep=2", "pp=2")),
        *(("the exact way", layout) for layout in ("ep=2", "pp=2")),
        ("lora", "ep=2"),
    ],
)
@pytest.mark.sweep
def test_so_they_are_with_other_batches_and_losses(pool, tmp_path, name, layout):
    _assert_as_in_one_process(pool, tmp_path, replace(MIXTRAL, **OTHERS[name]), layout)


def _graphs_and_imbalances(family, layout, folder):
    torch.compiler.reset()
    counters.clear()
    trainer = replace(CHECKPOINTED, family=family).trainer(
        folder, plugin_for(layout), torch_compile_backend="aot_eager"
    )
    trainer.train()
    graphs = counters["stats"]["unique_graphs"], counters["graph_break"].total()
    return graphs, [log.get("expert_imbalance") for log in _logs(trainer)]


@pytest.mark.parametrize(("family", "layout"), [("mixtral", "tp=2"), ("mixtral", "ep=2"), ("llama4_text", "pp=2")])
@pytest.mark.sweep
def test_compiled_blocks_count_too_in_no_more_graphs(pool, tmp_path, family, layout):
    (without, _), (graphs, imbalances) = (
        pool.run(2, _graphs_and_imbalances, family, spec, tmp_path, time_limit=TIME_TO_COMPILE)[0]
        for spec in (layout, layout + ON)
    )
    assert graphs == without
    assert imbalances == pytest.approx(_imbalances_in_one_process(replace(MIXTRAL, family=family), tmp_path), rel=1e-12)


def _off_and_on(layout, folder):
    runs = []
    for spec in (layout, layout + ON):
        case = replace(MIXTRAL, config={"attention_dropout": 0.1}, args=IN_ORDER)
        trainer = case.trainer(folder, plugin_for(spec))
        trainer.train()
        wrapped = sum(("forward" in vars(each)) + len(each._forward_pre_hooks) for each in trainer.model.modules())
        runs.append((held_blocks(trainer), FIGURES & _logs(trainer)[0].keys(), wrapped))
    return runs


def test_it_changes_no_weight_and_is_not_there_unless_asked_for(pool, tmp_path):
    for (expected, none, fewer), (weights, figures, more) in pool.run(2, _off_and_on, "dp_replicate=2", tmp_path):
        assert all(torch.equal(weights[name][0][1], expected[name][0][1]) for name in expected)
        assert not none
        assert figures == FIGURES - {"mfu", "pipeline_bubble"}  # A CPU has no known peak.
        assert fewer < more


def _waits_between_logs(spec, folder):
    trainer = replace(MIXTRAL, args=IN_ORDER).trainer(folder, plugin_for(spec), logging_steps=10)

    class Counting(transformers.TrainerCallback):
        def on_epoch_begin(self, *args, **kwargs):
            gpu.waits.clear()

        def on_epoch_end(self, *args, **kwargs):
            self.waits = gpu.waits.copy()

    trainer.add_callback(counting := Counting())
    with pretend_gpu() as gpu:
        trainer.train()
    assert not gpu.mixed
    return counting.waits


@pytest.mark.parametrize("layout", ["cp=2", "ep=2", "pp=2,pp_schedule=zbv"])
@pytest.mark.sweep
def test_the_host_waits_only_to_write_a_log(pool, tmp_path, layout):
    assert pool.run(2, _waits_between_logs, layout + ON, tmp_path) == pool.run(2, _waits_between_logs, layout, tmp_path)


def _slowest(layout, slow, part, folder):
    def dawdle(*args):
        time.sleep(0.3 * (torch.distributed.get_rank() == slow))

    case = Case(collator=lambda rows: (part == "loader" and dawdle(), models.collate(rows))[1])
    trainer = case.trainer(folder, plugin_for(layout + ON), max_steps=1)
    if part == "block":
        trainer.model.model.layers[0].mlp.register_forward_pre_hook(dawdle)
    trainer.train()
    return _logs(trainer)[0]["slowest_rank"]


@pytest.mark.parametrize("slow", [0, 1])
@pytest.mark.parametrize(("layout", "part"), [("dp_shard=2", "block"), ("tp=2", "loader")])
@pytest.mark.sweep
def test_the_slowest_rank_is_the_one_that_others_wait_for(pool, tmp_path, layout, slow, part):
    assert pool.run(2, _slowest, layout, slow, part, tmp_path) == [slow, slow]


def _bubble(layout, folder):
    """The passes of a block take so long that all else hardly counts."""
    case = Case(train_data=models.samples([12] * 16), config={"num_hidden_layers": 2})
    trainer = case.trainer(folder, plugin_for(layout + ON))
    forward = transformers.models.llama.modeling_llama.LlamaMLP.forward

    def slowly(mlp, hidden):
        time.sleep(0.3)
        hidden.register_hook(lambda _: time.sleep(0.3))
        return forward(mlp, hidden)

    with mock.patch.object(transformers.models.llama.modeling_llama.LlamaMLP, "forward", slowly):
        trainer.train()
    return _logs(trainer)[-1]["pipeline_bubble"]


@pytest.mark.parametrize(("schedule", "count"), [("gpipe", 1), ("1f1b", 4)])
@pytest.mark.sweep
def test_the_bubble_is_that_of_the_textbook(pool, tmp_path, schedule, count):
    first, second = pool.run(2, _bubble, f"pp=2,pp_schedule={schedule},num_microbatches={count}", tmp_path)
    assert first == second == pytest.approx(1 / (count + 1), abs=0.05)


def test_a_rank_that_ends_early_is_idle_and_each_pipeline_has_its_own_time():
    assert bubble_of(schedules=[3, 8, 4, 6], passes=[2, 4, 2, 4], pp_size=2) == 1 / 2
    assert bubble_of([0, 0], [0, 0], pp_size=2) is None


def _sent_to_services(folder):
    """W&B's own callback, with a stand-in for its client."""
    wandb, errors = mock.MagicMock(), mock.Mock(ConfigError=KeyError)
    modules = {"wandb": wandb, "wandb.sdk.lib.config_util": errors}
    trainer = replace(MIXTRAL, args=IN_ORDER).trainer(folder, plugin_for("pp=2" + ON), report_to=["tensorboard"])
    with (
        mock.patch.object(integration_utils, "is_wandb_available", lambda: True),
        mock.patch.object(throughput, "_peak_flops", lambda *_: PEAK),
    ):
        sys.modules.update(modules)
        try:
            trainer.add_callback(integration_utils.WandbCallback())
            trainer.train()
        finally:
            for name in modules:
                del sys.modules[name]
    settings = dict(call.args for call in wandb.config.__setitem__.call_args_list)
    return _logs(trainer), [call.args[0] for call in wandb.log.call_args_list], settings


@pytest.mark.sweep
def test_the_figures_reach_tensorboard_and_wandb(pool, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    (logs, sent, settings), (_, of_the_other, _) = pool.run(2, _sent_to_services, tmp_path)
    (file,) = tmp_path.rglob("events.out.*")
    board = EventAccumulator(str(file)).Reload()
    for name in FIGURES:
        expected = [log[name] for log in logs]
        assert [event.value for event in board.Scalars(f"train/{name}")] == pytest.approx(expected)
        assert [entry[f"train/{name}"] for entry in sent if "train/loss" in entry] == expected
    assert settings["model/num_parameters"] == MIXTRAL.model().num_parameters()
    assert not of_the_other


def _logging_alone(folder):
    def subclass(kind):
        class Chatty(kind):
            def training_step(self, *args):
                if self.is_world_process_zero():
                    self.log({"loss": 0.0})
                return super().training_step(*args)

        return Chatty

    trainer = Case(subclass=subclass).trainer(folder, plugin_for("dp_replicate=2" + ON))
    trainer.train()
    return ["tokens_per_second" in log for log in _logs(trainer)]


@pytest.mark.sweep
def test_a_script_may_log_on_one_rank(pool, tmp_path):
    assert pool.run(2, _logging_alone, tmp_path) == [[False, True] * 2, [True] * 2]


def test_only_the_active_weights_of_qwen3_30b_a3b_count():
    config = transformers.Qwen3MoeConfig(num_hidden_layers=48, head_dim=128)
    with torch.device("meta"):
        model = transformers.Qwen3MoeForCausalLM(config)
    flops, layer = ModelFlops.of(ModelStructure(model)), 2048 * (2 * (32 + 4) * 128 + 128 + 8 * 3 * 768)
    weights, attention = 48 * layer + 2048 * 151936, 12 * 48 * 32 * 128
    assert flops.of_tokens(torch.tensor([1, 2, 3, 0])) == 3 * 6 * weights + (1 + 2 + 3) * attention


def test_flops_of_blocks_whose_heads_differ():
    config = transformers.Gemma4TextConfig(num_hidden_layers=6, num_attention_heads=8, head_dim=256, sliding_window=512)
    with torch.device("meta"):
        model = transformers.Gemma4ForCausalLM(config)
    assert ModelFlops.of(ModelStructure(model)).of_pair == {512: 5 * 12 * 8 * 256, None: 12 * 8 * 512}


@pytest.mark.parametrize(
    ("product", "tflops"),
    [("NVIDIA H100 80GB HBM3", 989), ("NVIDIA A100-PCIE-40GB", 312), ("NVIDIA H100 PCIe", 756), ("Tesla T4", None)],
)
def test_a_peak_is_known_or_left_out(product, tflops):
    assert peak_flops(product, is_half=True) == (tflops and pytest.approx(tflops * 1e12))


def test_nothing_else_may_follow_auto():
    assert plugin_from("auto, log_throughput=yes") == Automatic(log_throughput=True)
    with pytest.raises(ValueError, match="only async_save and log_throughput may follow it"):
        plugin_from("auto,tp=2")
