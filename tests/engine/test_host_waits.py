"""What would make the host wait for a GPU, or mix devices, counted on CPU ranks that pretend to have one."""

from collections import Counter
from contextlib import nullcontext

import pytest
import torch
import transformers

from hf_parallel.context_parallel.zigzag import merge_sequence
from hf_parallel.utils.host_copy import to_device, to_host
from hf_parallel.utils.padding import pad
from tests.support import models
from tests.support.parity import Case, assert_parity, plugin_for, ranks_for
from tests.support.pretend_gpu import pretend_gpu

PACKED = {"collator": transformers.DataCollatorWithFlattening()}


def _counts_of_a_step(layout, folder, blocks, batches, options):
    """Of the second step, as the first may set things up."""
    case = Case(
        **{**options, "config": {"num_hidden_layers": blocks}},
        batch=4 * batches,
        accumulation=batches,
        train_data=models.samples([16, 9, 13, 7] * 2 * batches),
        args={"max_grad_norm": 1.0, "train_sampling_strategy": "sequential"},
    )
    trainer = case.trainer(folder, plugin_for(layout))

    class Reset(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 1:
                gpu.waits.clear()

    trainer.add_callback(Reset())
    with pretend_gpu() as gpu:
        trainer.train()
    return gpu.waits, gpu.mixed


def _counts_at_two_sizes(layout, folder, options, batches):
    return [_counts_of_a_step(layout, folder, *size, options) for size in ((4, 1), (6, batches))]


def _assert_no_growth(pool, folder, layout, options, batches):
    for (small, mixed), (large, _) in pool.run(
        ranks_for(layout), _counts_at_two_sizes, layout, folder, options, batches
    ):
        assert small, "A step has to wait at least for its loss."
        assert not large - small
        assert not mixed


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("cp=2", PACKED),
        ("pp=2,pp_schedule=zbv,num_microbatches=2", {}),
        *(
            pytest.param(layout, {}, marks=pytest.mark.sweep)
            for layout in ("tp=2,sequence_parallel=true", "cp=2,cp_method=ulysses", "dp_shard=2", "dp_replicate=2")
        ),
        pytest.param("tp=2,pp=2,pp_schedule=1f1b", {}, marks=pytest.mark.sweep),
        pytest.param("cp=2,pp=2", {"family": "mistral"}, marks=pytest.mark.sweep),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_waits_grow_neither_with_layers_nor_with_micro_batches(pool, tmp_path, layout, options):
    _assert_no_growth(pool, tmp_path, layout, options, batches=2)


@pytest.mark.sweep
def test_a_model_that_makes_its_own_masks_waits_for_them_but_not_in_each_layer(pool, tmp_path):
    _assert_no_growth(pool, tmp_path, "cp=2", {"family": "opt"}, batches=1)


def _mixed_in_a_whole_run(case, layout, folder):
    trainer = case.trainer(folder, plugin_for(layout), optim="adamw_torch", save_strategy="steps", save_steps=1)
    with pretend_gpu() as gpu:
        trainer.train()
        trainer.predict(trainer.eval_dataset)
        trainer.train(resume_from_checkpoint=str(folder / "checkpoint-1"))
    return gpu.mixed


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("layout", "family"),
    [
        ("tp=2", "llama"),
        ("cp=2", "gemma2"),
        ("cp=2,cp_method=ulysses", "bert"),
        ("pp=2", "t5"),
        ("dp_shard=2", "mixtral"),
    ],
)
def test_no_tensor_is_left_on_the_host_in_training_predicting_saving_or_resuming(pool, tmp_path, layout, family):
    assert not sum(pool.run(2, _mixed_in_a_whole_run, Case(family), layout, tmp_path), Counter())


def _own_loss(outputs, labels, num_items_in_batch):
    return transformers.loss.loss_utils.ForCausalLMLoss(outputs.logits, labels, models.VOCABULARY, num_items_in_batch)


def _pretending(trainer_class):
    class Pretending(trainer_class):
        def train(self):
            with pretend_gpu() if self.args.world_size > 1 else nullcontext():
                return super().train()

    return Pretending


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("tp=2", {"family": "gemma2"}),
        ("cp=2", {}),
        ("pp=2", {"family": "bert"}),
        ("dp_shard=2", {"family": "t5"}),
        ("dp_replicate=2", {"trainer_options": lambda model: {"compute_loss_func": _own_loss}}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
@pytest.mark.sweep
def test_the_path_that_does_not_wait_equals_one_process(pool, layout, options):
    assert_parity(pool, Case(subclass=_pretending, **options), layout)


def test_the_pretence_sees_waits_and_mixed_devices():
    device, values = torch.device("cpu"), torch.ones(3)
    with pretend_gpu() as gpu:
        on_host = to_host([values, values])[0]
        assert on_host.is_cpu
        assert not to_device(on_host, device).is_cpu
        pad(on_host, 0, 5)
        assert (gpu.waits.total(), gpu.mixed.total()) == (1, 0)
        merge_sequence([on_host[:2], values[:2]])
        assert gpu.mixed.total() == 1


def test_the_pretence_goes_on_in_a_backward_pass():
    weight, seen = torch.ones(3, requires_grad=True), []
    weight.register_hook(lambda gradient: seen.append(weight.is_cpu))
    with pretend_gpu():
        weight.sum().backward()
    assert seen == [False]
