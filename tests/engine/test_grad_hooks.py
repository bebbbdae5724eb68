"""Hooks on parameters see the whole gradient of the global batch, once, whenever they were added."""

import pytest
import torch
import transformers
from accelerate import Accelerator
from torch.nn.utils import clip_grad, clip_grad_norm_

import hf_parallel
from tests.support import models
from tests.support.parity import Case, assert_close, assert_parity, plugin_for

AXES = ["tp=2", "cp=2", "pp=2", "dp_shard=2", "dp_replicate=2"]
MIXED = ["tp=2,dp_shard=2", "pp=2,tp=2", "pp=2,dp_shard=2", "pp=3", "pp=2,dp_replicate=2,pp_schedule=zbv", "tp=4"]
LAYOUTS = [*AXES, *(pytest.param(layout, marks=pytest.mark.sweep) for layout in MIXED)]


def _add_hooks(model):
    mask, calls = (torch.arange(models.VOCABULARY) >= 40)[:, None], []
    first, last = model.model.layers[0], model.model.layers[-1]
    model.get_input_embeddings().weight.register_hook(lambda gradient: gradient * mask)
    first.mlp.down_proj.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    first.mlp.down_proj.weight.register_hook(lambda gradient: gradient / gradient.norm(dim=1, keepdim=True))
    first.input_layernorm.weight.register_hook(lambda gradient: calls.append(1) or gradient.sign() * len(calls) / 10)
    keys = last.self_attn.k_proj.weight
    keys.register_hook(lambda gradient: gradient + 0.1 * keys.detach())
    last.mlp.up_proj.weight.register_hook(lambda gradient: 100 * gradient).remove()

    def centre(parameter):
        parameter.grad -= parameter.grad.mean(0)
        parameter.grad[:5] = 0

    last.mlp.gate_proj.weight.register_post_accumulate_grad_hook(centre)
    handle = last.self_attn.o_proj.weight.register_hook(lambda gradient: handle.remove() or 3 * gradient)
    return model


def _after_building(action):
    def subclass(trainer_class):
        def build(**options):
            action(trainer := trainer_class(**options))
            return trainer

        return build

    return subclass


class _Hooking(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step == 1:
            _add_hooks(model)


TIED = {"tie_word_embeddings": True}
CASES = {
    "before": Case(prepare=_add_hooks, config=TIED, accumulation=2),
    "after": Case(subclass=_after_building(lambda trainer: _add_hooks(trainer.model))),
    "in a callback": Case(config=TIED, trainer_options=lambda model: {"callbacks": [_Hooking()]}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("when", CASES)
@pytest.mark.sampled(every_axis=False)
def test_hooks_give_one_processs_result(pool, layout, when):
    assert_parity(pool, CASES[when], layout)


def _mean_over_rows(outputs, labels, num_items_in_batch=None):
    losses = torch.nn.functional.cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], reduction="none")
    return losses.sum(1).mean()


def test_they_do_not_see_a_step_that_is_run_again(pool):
    case = Case(prepare=_add_hooks, trainer_options=lambda model: {"compute_loss_func": _mean_over_rows})
    assert_parity(pool, case, "dp_shard=2")


def _hooking_in_the_loss(trainer_class):
    class Hooking(trainer_class):
        handle = None

        def compute_loss(self, model, *args, **kwargs):
            self.handle = self.handle or model.lm_head.weight.register_hook(lambda gradient: gradient.cumsum(0).tanh())
            return super().compute_loss(model, *args, **kwargs)

    return Hooking


@pytest.mark.parametrize("layout", ["tp=2", "pp=2", "dp_shard=2"])
@pytest.mark.sampled(every_axis=False)
def test_a_hook_that_the_loss_adds(pool, layout):
    assert_parity(pool, Case(subclass=_hooking_in_the_loss, accumulation=2), layout)


def _logged_by_the_main_process(layout, folder):
    model, norms = models.tiny_model(), []
    weight = model.lm_head.weight
    trainer = Case().trainer(folder, layout and plugin_for(layout), model)
    if trainer.is_world_process_zero():
        weight.register_hook(lambda gradient: norms.append(gradient.norm().item()))
    trainer.train()
    return norms


@pytest.mark.parametrize("layout", ["tp=2", "dp_shard=2"])
def test_one_rank_may_watch_a_gradient_alone_and_through_the_original(pool, tmp_path, layout):
    norms = pool.run(2, _logged_by_the_main_process, layout, tmp_path)[0]
    assert_close(norms, _logged_by_the_main_process(None, tmp_path), "norms")


def _norm_after_the_update(layout):
    accelerator, model = Accelerator(), models.tiny_model()
    loop = plugin_for(layout).prepare(accelerator, model)
    optimizer = accelerator.prepare(torch.optim.SGD(model.parameters(), 0.1))
    for _ in range(2):
        loop.backward([models.collate(models.samples([5, 7]))])
        optimizer.step()
        with pytest.raises(ValueError, match="one rank's share"):
            clip_grad_norm_(model.parameters(), float("inf"))
        optimizer.zero_grad()
    return clip_grad._clip_grads_with_norm_.__module__


@pytest.mark.parametrize("layout", ["tp=2", "pp=2"])
def test_torchs_clipping_is_refused_for_as_long_as_there_are_gradients(pool, layout):
    pool.close()  # Earlier cases have left gradients that no optimizer has used.
    assert pool.run(2, _norm_after_the_update, layout) == [clip_grad.__name__] * 2


def _halve_some_rows(weight):
    weight.grad[:40] *= 0.5


def _in_a_loop(layout):
    """The model is lazy, and the second backward pass adds to the gradients of the first."""
    plugin, accelerator, batch = plugin_for(layout), Accelerator(), models.collate(models.samples([5, 7]))
    model = plugin.from_config(transformers.AutoModelForCausalLM, models.tiny_config())
    model.lm_head.weight.register_hook(lambda gradient: gradient / gradient.norm())
    model.lm_head.weight.register_post_accumulate_grad_hook(_halve_some_rows)
    loop = plugin.prepare(accelerator, model)
    loop.backward([batch])
    loop.backward([batch])
    with hf_parallel.summon_full_params(model, with_grads=True) as full:
        return full["lm_head.weight"].grad


@pytest.mark.parametrize("layout", ["tp=2", "pp=2", "dp_shard=2"])
@pytest.mark.sampled(every_axis=False)
def test_in_a_hand_written_loop(pool, layout):
    (expected,) = pool.run(1, _in_a_loop, "tp=1")
    for gradient in pool.run(2, _in_a_loop, layout):
        assert_close(gradient, expected, "gradient")
    assert_close((expected[:40] / 0.75).square().sum() + (expected[40:] / 2).square().sum(), 1.0, "norm")
