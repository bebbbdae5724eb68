"""What decides the speed and the memory of expert parallelism on GPUs, counted on CPU ranks."""

import re

import pytest
import torch
import transformers

from hf_parallel.distributed.shard_spec import local
from tests.support import models
from tests.support.calls import recorded_calls
from tests.support.parity import Case, plugin_for, ranks_for
from tests.support.pretend_gpu import pretend_gpu

ROWS, LENGTH, WIDTH, TOP_K = 4, 13, 24, 2


def _trainer(folder, layout, family="mixtral", config=None, **changes):
    case = Case(family, config=config or {}, batch=ROWS, train_data=models.samples([LENGTH] * ROWS))
    return case.trainer(folder, plugin_for(layout), **changes)


def _calls(folder, family, layout):
    trainer = _trainer(folder, layout, family)
    with recorded_calls() as calls:
        trainer.train()
    return calls


@pytest.mark.parametrize("layout", ["ep=2", pytest.param("tp=2,sequence_parallel=true,ep=2", marks=pytest.mark.sweep)])
@pytest.mark.parametrize("family", ["qwen2_moe", "deepseek_v3", "llama4_text"])
def test_shared_experts_run_while_tokens_travel_both_ways(pool, tmp_path, family, layout):
    layers = sum(name.endswith(".experts") for name, _ in models.tiny_model(family).named_modules())
    for calls in pool.run(ranks_for(layout), _calls, tmp_path, family, layout):
        for backwards in (False, True):
            order = " ".join(name for name, in_backward, _ in calls if in_backward == backwards)
            assert len(re.findall("all-to-all (?:product ){2,}", order)) == layers


def _bytes_sent(folder):
    sent, stock = [], torch.distributed.all_to_all_single
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            torch.distributed, "all_to_all_single", lambda *a, **k: (sent.append(a[1].nbytes), stock(*a, **k))[1]
        )
        _trainer(folder, "ep=2", bf16=True).train()
    return sum(sent)


def test_only_the_routed_tokens_travel_and_in_16_bits(pool, tmp_path):
    routed = 4 * ROWS * LENGTH * TOP_K * WIDTH * 2  # in four layers
    assert 1 <= sum(pool.run(2, _bytes_sent, tmp_path)) / (4 * routed) <= 1.05  # there and back, in both passes


def _waits(folder, blocks):
    trainer = _trainer(folder, "ep=2", config={"num_hidden_layers": blocks}, num_train_epochs=2)

    class Reset(transformers.TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            gpu.waits.clear()

    trainer.add_callback(Reset())
    with pretend_gpu() as gpu:
        trainer.train()
    assert not gpu.mixed
    return gpu.waits.total()


def test_a_layer_makes_the_host_wait_once(pool, tmp_path):
    assert pool.run(2, lambda: _waits(tmp_path, 5) - _waits(tmp_path, 2)) == [3, 3]


def _bytes_of_experts(folder, layout):
    trainer, sizes = _trainer(folder, layout, optim="adamw_torch"), {}

    class Measuring(transformers.TrainerCallback):
        def on_optimizer_step(self, args, state, control, model, optimizer, **kwargs):
            for stack in (parameter for name, parameter in model.named_parameters() if ".experts." in name):
                tensors = stack, stack.grad, *optimizer.state[stack].values()
                storages = (local(tensor).untyped_storage() for tensor in tensors if tensor.ndim)
                sizes.update({storage.data_ptr(): storage.nbytes() for storage in storages})

    trainer.add_callback(Measuring())
    trainer.train()
    return sum(sizes.values())


@pytest.mark.parametrize(
    ("layout", "ranks"), [("ep=2", 2), ("ep=4", 4), ("dp_shard=2,ep=2", 2), ("dp_shard=4,ep=2", 4)]
)
@pytest.mark.sampled(every_axis=False)
def test_a_rank_has_its_share_of_weights_gradients_and_state(pool, tmp_path, layout, ranks):
    whole = 4 * sum(p.nbytes for name, p in models.tiny_model("mixtral").named_parameters() if ".experts." in name)
    assert pool.run(ranks_for(layout), _bytes_of_experts, tmp_path, layout) == [whole / ranks] * ranks_for(layout)
