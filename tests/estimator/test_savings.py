"""The planner knows each way to save memory, and takes no more of them than a layout needs."""

import tempfile
from dataclasses import replace

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.estimator import report
from hf_parallel.estimator.empty_model import empty_model
from hf_parallel.estimator.hardware import USABLE
from hf_parallel.estimator.optimizers import OPTIMIZERS, Trained, optimizer_like
from hf_parallel.estimator.quantized import as_plain, bits_with_scales
from hf_parallel.estimator.search import rank_layouts, rank_one
from hf_parallel.estimator.setting import Batching
from hf_parallel.integrations.trainer.auto_layout import _checkpointing
from hf_parallel.modeling.flops import ModelFlops
from hf_parallel.modeling.structure import ModelStructure
from tests.estimator.test_planner import ONE, planner_for
from tests.support import models
from tests.support.parity import Case, plugin_for

WIDE = {"hidden_size": 64, "intermediate_size": 256, "head_dim": 16, "num_attention_heads": 4, "num_key_value_heads": 2}
LENGTH = 128


def _estimate(spec, devices=1, model=None, **options):
    planner = planner_for(model or models.tiny_model(**WIDE), devices, seq_len=LENGTH, **options)
    return planner.estimate(ParallelConfig.from_spec(spec), ONE)


def _flops_of_a_step(spec, args):
    case = Case(config=WIDE | {"attn_implementation": "eager"}, batch=1, train_data=models.samples([LENGTH]), args=args)
    with tempfile.TemporaryDirectory() as folder:
        trainer = case.trainer(folder, plugin_for(spec))
        trainer.model_accepts_loss_kwargs = False
        trainer._parallel.accumulator.least_bytes = 0  # as for layers of a real size
        in_place = {torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * left.numel() * right[1]}
        with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
            trainer.train()
    return counter.get_total_flops()


@pytest.mark.parametrize(("tiles", "every"), [(4, None), (1, 3), (4, 2)])
@pytest.mark.sweep
def test_recomputed_flops_are_those_that_torch_counts(pool, tiles, every):
    args = {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"every_n_layers": every}}
    (plain,) = pool.run(1, _flops_of_a_step, "tp=1", {})
    (counted,) = pool.run(1, _flops_of_a_step, f"mlp_tiles={tiles}", args if every else {})
    model = models.tiny_model(**WIDE, attn_implementation="eager")
    estimate = _estimate(f"mlp_tiles={tiles}", model=model, recomputes=bool(every), every_n_layers=every or 1)
    assert estimate.setting.recomputations[0].again.forward == pytest.approx(counted - plain, rel=0.01)


def test_each_kind_of_checkpointing_keeps_what_it_should():
    planner, row = planner_for(models.tiny_model(**WIDE), 2, seq_len=LENGTH, kind="h100"), LENGTH * 64 * 4

    def estimate(spec="cp=2", **job):
        planner.job = replace(planner.job, **{"recomputes": True, "every_n_layers": 1, "offloads": False} | job)
        return planner.estimate(ParallelConfig.from_spec(spec), ONE)

    def kept(estimate):
        return estimate.setting.recomputations[0].kept

    plain, full, selective = estimate(recomputes=False), estimate(), estimate("cp=2,selective_checkpointing=true")
    assert (kept(full), kept(estimate(offloads=True))) == (4 * row, 0)
    assert kept(estimate(every_n_layers=2)) == (kept(plain) + kept(full)) / 2
    assert kept(selective) == kept(full) + 4 * (row + LENGTH * 4 * 4)
    assert selective.speed.traffic.context == plain.speed.traffic.context < full.speed.traffic.context
    assert kept(estimate("cp=2,mlp_tiles=4", recomputes=False)) == kept(plain) - 4 * (2 * 4 * row - row)
    assert estimate("cp=2,mlp_tiles=4").fullest.buffers < full.fullest.buffers


@pytest.mark.parametrize(("spec", "copies"), [("dp_replicate=4", 4), ("cp=2,dp_replicate=2", 4), ("dp_shard=2", 2)])
@pytest.mark.sampled(every_axis=False)
def test_shard_optimizer_divides_the_state_among_copies_for_the_same_traffic(spec, copies):
    planner = planner_for(models.tiny_model(**WIDE))
    whole, sharded = (planner.estimate(ParallelConfig.from_spec(f"{spec},shard_optimizer={x}"), ONE) for x in "ny")
    assert sharded.fullest.optimizer == pytest.approx(whole.fullest.optimizer / copies, abs=1)
    assert sharded.fullest[:2] == whole.fullest[:2] and sharded.speed.traffic == whole.speed.traffic


def _adamw_8bit(parameters):
    import bitsandbytes

    return bitsandbytes.optim.AdamW8bit(parameters)


@pytest.mark.parametrize(
    "build",
    [torch.optim.AdamW, transformers.Adafactor, torch.optim.Muon, pytest.param(_adamw_8bit, marks=pytest.mark.sweep)],
)
def test_optimizer_state_is_that_of_the_real_one(build):
    weight = torch.nn.Parameter(torch.randn(96, 128))
    weight.grad, optimizer = torch.randn_like(weight), build([weight])
    optimizer.step()
    own = (value for name, value in optimizer.state[weight].items() if not name.startswith("qmap"))
    held = sum(value.nbytes for value in own if torch.is_tensor(value) and value.ndim)
    assert OPTIMIZERS[optimizer_like(type(optimizer).__name__)].state(Trained(weight.shape, 4, True, False)) == held


@pytest.mark.parametrize(
    "options",
    [{"load_in_4bit": True, "bnb_4bit_use_double_quant": True}, {"load_in_4bit": True}, {"load_in_8bit": True}],
)
@pytest.mark.sweep
def test_a_quantized_model_is_planned_with_the_bytes_that_it_has(tmp_path, options):
    models.tiny_model(hidden_size=480, intermediate_size=1024, num_hidden_layers=1).save_pretrained(tmp_path)
    quantization = transformers.BitsAndBytesConfig(**options)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=quantization)
    model = models.with_lora(model)
    scales = [tensor for name, tensor in model.state_dict().items() if name.endswith(("absmax", "SCB"))]
    twin, bits = as_plain(model)
    memory = _estimate("tp=1", model=twin, quantized_bits=bits).fullest
    assert memory.weights == pytest.approx(sum(tensor.nbytes for tensor in (*model.parameters(), *scales)), rel=0.01)
    assert memory.gradients == sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)


def test_4_bits_with_their_scales_are_qloras_4_127():
    assert bits_with_scales(4) == pytest.approx(4.127, abs=1e-3)


def test_the_search_saves_no_more_than_it_must():
    planner, taken = planner_for(models.tiny_model(**WIDE), 1, seq_len=512), []
    while (ranking := rank_layouts(planner, ONE, tries_checkpointing=True)).fitting:
        (best,) = ranking.fitting
        taken.append((best.setting.job.recomputes, best.config.mlp_tiles > 1, best.speed.seconds))
        device = replace(planner.cluster.device, memory=(best.fullest.peak - 1) / USABLE)
        planner.cluster = replace(planner.cluster, device=device)
    assert (taken[0][:2], taken[-1][:2]) == ((False, False), (True, True))
    assert taken[0][2] == min(seconds for *_, seconds in taken)


def test_the_optimizer_is_sharded_where_it_would_not_fit_whole():
    def on_replicas(memory):
        planner = planner_for(models.tiny_model(**WIDE), 2, kind="h100", memory=memory)
        return next(each for each in rank_layouts(planner, ONE).fitting if each.config.dp_replicate_size == 2)

    roomy = on_replicas(2**30)
    assert not roomy.config.shard_optimizer and on_replicas(roomy.fullest.peak).config.shard_optimizer


def test_mfu_is_that_of_the_logs_and_is_left_out_for_an_unknown_card():
    model = models.tiny_model(**WIDE)
    estimate = _estimate("tp=1", model=model, kind="h100", autocast=torch.bfloat16)
    flops = ModelFlops.of(ModelStructure(model)).of_tokens(torch.arange(LENGTH) + 1)
    assert estimate.mfu == pytest.approx(float(flops) / estimate.speed.seconds / 989e12)
    planner = planner_for(model, 1, kind="unknown")
    ranking = rank_one(planner, ParallelConfig(), 1)
    assert ranking.fitting[0].mfu is None and "is not known" in report.as_text(planner, ranking, 1)


def test_rows_that_are_nearly_the_same_are_folded():
    planner = planner_for(empty_model(models.tiny_config(**WIDE), torch.float32), 1)
    ranking = rank_one(planner, ParallelConfig(), 1)
    ranking.fitting += [ranking.fitting[0], planner.estimate(ParallelConfig(), Batching(64, 1))]
    text = report.as_text(planner, ranking, 1)
    assert "The fastest 2 of 3" in text and "(and 1 alike)" in text


def test_auto_reads_the_kind_of_checkpointing_from_the_arguments_or_the_model(tmp_path):
    model, options = models.tiny_model(), {"every_n_layers": 2, "offload": True}
    args = transformers.TrainingArguments(
        tmp_path, activation_checkpointing=True, activation_checkpointing_kwargs=options
    )
    assert _checkpointing(args, model) == {"recomputes": True, "every_n_layers": 2, "offloads": True}
    model.activation_checkpointing_enable(every_n_layers=2)
    assert _checkpointing(transformers.TrainingArguments(tmp_path), model) == {"recomputes": True, "every_n_layers": 2}
