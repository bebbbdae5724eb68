"""ZeRO-1: one process's result, for no more traffic, whatever a script does with the gradients."""

from collections import Counter
from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from torch.distributed.fsdp import FSDPModule
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from hf_parallel.data_parallel import portions
from hf_parallel.distributed.shard_spec import local
from hf_parallel.utils.pytree import tensors_in
from tests.checkpoint.test_checkpoint import train
from tests.data_parallel.test_optimizers import MUON, STEPS, TIED, ZERO, sweep
from tests.integrations.trainer.test_trainer import with_scaler
from tests.support import models, optimizers
from tests.support.parity import (
    LENGTHS,
    Case,
    assert_blocks_match,
    assert_close,
    assert_parity,
    data_ranks,
    held_blocks,
    plugin_for,
    ranks_for,
    run_case,
    saved_weights,
)
from tests.support.pool import RankFailure

ADAMW = STEPS | {"optim": "adamw_torch_fused", "learning_rate": 0.01, "adam_epsilon": 1e-3, "weight_decay": 0.1}
SGD, ADAM = Case(config=TIED, accumulation=2), Case(config=TIED, batch=4, args=ADAMW)
MOE = Case("mixtral", batch=4, args=ADAMW)


def _with_hook(model):
    model.lm_head.weight.register_hook(lambda gradient: gradient / gradient.norm())
    return model


def _own_step(trainer_class):
    class OwnStep(trainer_class):
        def training_step(self, *args):
            return super().training_step(*args)

    return OwnStep


def _assigning_to_data(trainer_class):
    class Halving(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
            for gradient in [parameter.grad for parameter in model.parameters()]:
                gradient.data = gradient.data / 2

    return partial(trainer_class, callbacks=[Halving()])


@pytest.mark.parametrize(
    ("case", "layout"),
    [
        (ADAM, "dp_replicate=2"),
        sweep(Case(subclass=_assigning_to_data), "dp_replicate=2"),
        *(sweep(SGD, layout) for layout in ("dp_replicate=2", "cp=3", "tp=2,dp_replicate=2", "pp=2,cp=2")),
        *(sweep(ADAM, layout) for layout in ("cp=2,dp_replicate=2", "dp_shard=2,dp_replicate=2", "tp=2,cp=2", "tp=2")),
        *(sweep(MOE, layout) for layout in ("ep=2", "dp_replicate=4,ep=2", "dp_shard=2,dp_replicate=2,ep=2")),
        sweep(Case("vit"), "dp_replicate=2"),
        sweep(Case(prepare=models.with_lora), "tp=2,sequence_parallel=true,dp_replicate=2"),
        sweep(Case(prepare=_with_hook), "dp_replicate=2"),
        sweep(Case(subclass=_own_step, accumulation=2), "dp_replicate=2"),
        sweep(Case(subclass=_own_step, accumulation=2), "dp_shard=2,dp_replicate=2"),
    ],
)
def test_parity(pool, case, layout):
    assert_parity(pool, case, layout + ZERO)


@pytest.mark.parametrize(
    ("case", "layout"),
    [
        *((SGD, f"pp=2,dp_shard=2,pp_schedule={schedule}") for schedule in ("1f1b", "interleaved", "zbv", "gpipe")),
        (MOE, "pp=2,dp_shard=2,ep=2"),
        (Case(prepare=models.with_lora), "pp=2,dp_shard=2"),
        (Case(args={"activation_checkpointing": True}), "pp=2,cp=2,cp_shard_weights=true"),
        (Case(batch=4, args={"max_steps": 3}), "pp=2,dp_shard=2,dp_replicate=2"),
    ],
)
@pytest.mark.sweep
def test_parity_of_a_pipeline_with_fsdp(pool, case, layout):
    assert_parity(pool, case, layout + ZERO)


@pytest.mark.parametrize("optim", ["adamw_torch", "adafactor"])
@pytest.mark.sweep
def test_with_weights_in_bf16_it_is_bit_equal_to_two_replicas(pool, tmp_path, optim):
    case = Case(batch=4, args={"optim": optim, "learning_rate": 0.01}, prepare=lambda model: model.bfloat16())
    train(pool, case, "dp_replicate=2", tmp_path / "plain")
    train(pool, case, "dp_replicate=2" + ZERO, tmp_path)
    torch.testing.assert_close(saved_weights(tmp_path), saved_weights(tmp_path / "plain"), rtol=0, atol=0)


def _most_blocks_with_whole_gradients(layout, folder):
    trainer, counts = Case().trainer(folder, plugin_for(layout)), []
    blocks = [block for block in trainer.model.modules() if isinstance(block, FSDPModule)]

    def count(gradient):
        counts.append(sum(any(type(p.grad) is torch.Tensor for p in block.parameters()) for block in blocks))

    def watch(module, args, output):
        if output.requires_grad:
            output.register_hook(count)

    for block in blocks:
        block.post_attention_layernorm.register_forward_hook(watch)
    trainer.train()
    return max(counts)


@pytest.mark.sweep
def test_a_pipeline_with_fsdp_holds_the_whole_gradients_of_one_block(pool, tmp_path):
    layout = "pp=2,pp_schedule=1f1b,pp_partition=2+2,dp_shard=2"
    assert pool.run(4, _most_blocks_with_whole_gradients, layout, tmp_path) == [2] * 4
    assert pool.run(4, _most_blocks_with_whole_gradients, layout + ZERO, tmp_path) == [1] * 4


class _Traffic(TorchDispatchMode):
    """The bytes that this rank sends. Broadcasts and reductions count as chains, and the others as rings."""

    def __init__(self):
        super().__init__()
        self.sent = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d" and (name := func.overloadpacket.__name__) != "barrier":
            group = dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject)))
            tensors, share = tensors_in(args), 1 - 1 / group.size()
            if name == "alltoall_base_":
                self.sent[name] += (sum(args[4]) - args[4][group.rank()]) * args[1].itemsize
            else:
                factor = {"allreduce_": 2 * share, "send": 1, "recv_": 0}.get(name, share)
                self.sent[name] += factor * max(tensor.nbytes for tensor in tensors)
        return func(*args, **kwargs or {})


def _as_on_gpus(patch):
    patch.setattr(portions, "_sends_whole_sums", lambda terms: False)


def _traffic_of_the_second_step(case, layout, folder, as_on_gpus):
    traffic = _Traffic()

    class Counting(transformers.TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            traffic.sent.clear()
            traffic.__enter__()

        def on_pre_optimizer_step(self, *args, **kwargs):
            """A callback that leaves the gradients alone costs nothing."""

        def on_step_end(self, *args, **kwargs):
            traffic.__exit__(None, None, None)

    trainer = case.trainer(folder, plugin_for(layout), max_steps=2)
    trainer.add_callback(Counting())
    with pytest.MonkeyPatch.context() as patch:
        if as_on_gpus:
            _as_on_gpus(patch)
        trainer.train()
    return sum(traffic.sent.values()), sum(local(parameter).nbytes for parameter in trainer.model.parameters())


@pytest.mark.parametrize(
    ("case", "layout", "as_on_gpus"),
    [
        (ADAM, "dp_replicate=2", False),
        sweep(ADAM, "dp_replicate=4", True),
        sweep(ADAM, "cp=3", False),
        sweep(ADAM, "dp_shard=2,dp_replicate=2", False),
        sweep(MUON, "dp_replicate=2", False),
        sweep(MUON, "dp_replicate=4", True),
    ],
)
def test_it_sends_no_more_than_the_all_reduce(pool, tmp_path, case, layout, as_on_gpus):
    plain, sharded = (
        pool.run(ranks_for(layout), _traffic_of_the_second_step, case, each, tmp_path, as_on_gpus)
        for each in (layout, layout + ZERO)
    )
    assert plain[0][1] <= sum(sent for sent, _ in sharded) <= sum(sent for sent, _ in plain) + 1e-6


@pytest.mark.parametrize("case", [Case(config={"vocab_size": 68, "intermediate_size": 40}), MUON])
@pytest.mark.sweep
def test_the_collectives_that_gpus_use(pool, tmp_path, case):
    def run():
        with pytest.MonkeyPatch.context() as patch:
            _as_on_gpus(patch)
            return run_case(case, "dp_replicate=4" + ZERO, tmp_path)["gradients"][-1]

    assert_blocks_match(pool.run(4, run), run_case(case, None, tmp_path)["gradients"][-1], "gradient")


@pytest.mark.sweep
def test_a_gradient_that_only_one_rank_reads_is_refused(pool, tmp_path):
    class OnRankZero(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
            if state.is_world_process_zero:
                model.lm_head.weight.grad.norm()

    case = Case(trainer_options=lambda _: {"callbacks": [OnRankZero()]})
    with pytest.raises(RankFailure, match="reads a gradient with shard_optimizer must be called on every rank"):
        train(pool, case, "dp_replicate=2" + ZERO, tmp_path)


def _overflowing(case, layout, folder):
    """In the first step, and in values that only one rank has."""
    trainer = with_scaler(case.trainer(folder, layout and plugin_for(layout)))
    stock_step = trainer.training_step

    def training_step(*args):
        loss = stock_step(*args)
        gradient = local(trainer.model.model.layers[0].mlp.up_proj.weight.grad).view(-1)
        if trainer.state.global_step == 0:
            gradient[-1] = torch.inf
        return loss

    trainer.training_step = training_step
    trainer.train()
    return held_blocks(trainer), trainer.accelerator.scaler.get_scale()


@pytest.mark.parametrize(
    ("case", "layout"), [(ADAM, "dp_replicate=2" + ZERO), (MUON, "cp=2" + ZERO), (MUON, "tp=2"), (MUON, "dp_shard=2")]
)
@pytest.mark.sweep
def test_an_overflow_makes_all_ranks_skip_the_step(pool, tmp_path, case, layout):
    ((expected, scale),) = pool.run(1, _overflowing, case, None, tmp_path)
    weights, scales = zip(*pool.run(2, _overflowing, case, layout, tmp_path), strict=True)
    assert set(scales) == {scale} == {2.0**15}
    assert_blocks_match(weights, expected, "weight")


def _two_optimizers(model, *, overlap):
    matrices, others = ([p for p in model.parameters() if (p.ndim == 2) == wanted] for wanted in (True, False))
    others += matrices if overlap else []
    both = optimizers.Muon(matrices), torch.optim.AdamW(others, 0.01, eps=1e-3)
    return both, [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in both]


def _loop(layout, folder, habit):
    model, rows = models.tiny_model().train(), models.samples([*LENGTHS, *LENGTHS[:5]])
    accelerator = Accelerator()
    accelerator.scaler = torch.amp.GradScaler("cpu") if habit == "scaler" else None
    plugin = layout and plugin_for(layout)
    loop = plugin and plugin.prepare(accelerator, model)
    both, schedulers = _two_optimizers(model, overlap=habit == "takes turns")
    loader = DataLoader(
        rows, 4 // (data_ranks(plugin, dist.get_world_size()) if plugin else 1), collate_fn=models.collate
    )
    *both, loader = accelerator.prepare(*both, loader)
    for step, batch in enumerate(loader):
        loop.backward([batch]) if loop else accelerator.backward(model(**batch).loss)
        if habit == "scaler" and step == 1 and (not plugin or dist.get_rank() == 1 or plugin.shard_optimizer):
            local(model.lm_head.weight.grad).view(-1)[-1] = torch.inf
        if habit == "accumulates" and step % 2 == 0:
            continue
        if habit != "scaler":
            clip = torch.nn.utils.clip_grad_norm_ if habit == "torch's clipping" else accelerator.clip_grad_norm_
            clip(model.parameters(), 1.0)
        pairs = [*zip(both, schedulers, strict=True)]
        for optimizer, scheduler in [pairs[step < 2]] if habit == "takes turns" else reversed(pairs):
            optimizer.step(), scheduler.step(), optimizer.zero_grad(set_to_none=habit != "accumulates")
        if habit == "takes turns":
            model.zero_grad()
        if habit == "resumes" and plugin and step == 1:
            accelerator.save_state(folder / "state")
            for optimizer in both:
                optimizer.state.clear()
            accelerator.load_state(folder / "state")
    accelerator.save_model(model, folder) if plugin else model.save_pretrained(folder)


@pytest.mark.parametrize(
    ("layout", "habit"),
    [
        *((layout, "scaler") for layout in ("tp=2", "dp_shard=2", "dp_replicate=2" + ZERO)),
        *((layout, "accumulates") for layout in ("tp=2", "dp_replicate=2" + ZERO, "dp_shard=2,dp_replicate=2" + ZERO)),
        *((layout, "resumes") for layout in ("tp=2", "dp_replicate=2" + ZERO)),
        ("dp_replicate=2" + ZERO, "takes turns"),
        ("dp_replicate=2" + ZERO, "torch's clipping"),
        ("dp_shard=2,dp_replicate=2" + ZERO, "torch's clipping"),
    ],
)
@pytest.mark.sweep
def test_a_loop_with_two_optimizers(pool, tmp_path, layout, habit):
    pool.run(1, _loop, None, tmp_path / "stock", habit)
    pool.run(ranks_for(layout), _loop, layout, tmp_path, habit)
    ours = saved_weights(tmp_path)
    for name, expected in saved_weights(tmp_path / "stock").items():
        assert_close(ours[name], expected, name)
