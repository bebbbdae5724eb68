"""Hooks on modules and hidden states give one process's result, or a hook is refused by name."""

import pytest
import torch
import transformers

from tests.support import models
from tests.support.losses import AXES, token_losses, with_loss
from tests.support.parity import Case, assert_parity, plugin_for, refusal

SPLITS = [*AXES, "tp=2,sequence_parallel=true", "pp=2,cp=2", "cp=2,tp=2,sequence_parallel=true"]
VECTOR = torch.linspace(-1, 1, 24)


def steer(module, args, output):
    return output + VECTOR * (torch.arange(output.shape[1]) < 4)[:, None]


def steer_in_place(module, args, output):
    output[:, :4] += VECTOR


def steer_input(module, args):
    return (steer(module, (), args[0]), *args[1:])


def steer_through_data(module, args, output):
    output.data[:, :4] += VECTOR


def hook_the_gradient(module, args, output):
    if output.requires_grad:
        output.register_hook(lambda gradient: damp_early_gradients(module, [gradient])[0])


def center_rows(module, args, output):
    return output - output[:, :1].mean(0)


def damp_early_gradients(module, gradients):
    return (gradients[0] * (torch.arange(gradients[0].shape[1]) > 3)[:, None],)


def _hooked(name, hook, register="register_forward_hook", **options):
    def prepare(model):
        getattr(model.get_submodule(name), register)(hook)
        return model

    return Case(prepare=prepare, **options)


def _added_by_a_callback(model):
    class Adding(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 1:
                model.model.layers[1].register_forward_hook(steer)

    return {"callbacks": [Adding()]}


def _keeping(trainer, model, inputs):
    seen = []
    with model.model.layers[1].register_forward_hook(lambda *call: seen.append(call[-1])):
        losses, labelled, outputs = token_losses(model, inputs)
    return (losses + seen[0][:, 1:].square().mean(-1) * labelled).sum() / labelled.sum(), outputs


def _with_adapters(model):
    block = model.model.layers[1]
    block.adapter = torch.nn.Sequential(torch.nn.Linear(24, 5), torch.nn.Tanh(), torch.nn.Linear(5, 24))
    block.shift, model.model.shift = torch.nn.Parameter(VECTOR.clone()), torch.nn.Parameter(VECTOR.clone())
    block.mlp.register_forward_hook(lambda _, args, out: out + block.adapter(out) * block.shift + model.model.shift)
    return model


def _with_outer_weight(model):
    model.model.shift = torch.nn.Parameter(VECTOR.clone())
    model.model.layers[1].register_forward_hook(lambda _, args, output: output + model.model.shift)
    return model


HOOKS = {
    "a block": _hooked("model.layers.1", steer),
    "the last block": _hooked("model.layers.3", steer),
    "in place": _hooked("model.layers.1", steer_in_place),
    "through data": _hooked("model.layers.1", steer_through_data),
    "a tensor's gradient": _hooked("model.layers.1", hook_the_gradient),
    "an input": _hooked("model.layers.2", steer_input, "register_forward_pre_hook"),
    "the first input": _hooked("model.layers.0", steer_input, "register_forward_pre_hook"),
    "the embedding": _hooked("model.embed_tokens", steer),
    "an MLP, recomputed": _hooked("model.layers.1.mlp", steer, args={"activation_checkpointing": True}),
    "a row-parallel layer": _hooked("model.layers.1.self_attn.o_proj", steer),
    "all values alike": _hooked("model.layers.1.mlp.up_proj", lambda module, args, output: 0.5 * output.tanh()),
    "across rows": _hooked("model.layers.1", center_rows),
    "a gradient": _hooked("model.layers.1", damp_early_gradients, "register_full_backward_pre_hook"),
    "added later": Case(trainer_options=_added_by_a_callback),
    "kept for the loss": Case(subclass=with_loss(_keeping)),
}


@pytest.mark.parametrize("layout", SPLITS)
@pytest.mark.parametrize("name", HOOKS)
@pytest.mark.sampled(every_axis=False)
def test_a_hook(pool, name, layout):
    assert_parity(pool, HOOKS[name], layout)


@pytest.mark.parametrize("layout", ["tp=2,sequence_parallel=true", "cp=2", "tp=2", "dp_shard=2"])
@pytest.mark.parametrize("prepare", [_with_adapters, _with_outer_weight])
@pytest.mark.sampled("prepare", every_axis=False)
def test_a_hook_with_weights_of_its_own(pool, prepare, layout):
    assert_parity(pool, Case(prepare=prepare), layout)


def test_a_hook_with_a_weight_of_another_stage_is_refused(pool):
    assert "lies on another stage" in refusal(
        pool, Case(prepare=_with_outer_weight), {"pp_size": 2, "pp_schedule": "1f1b", "pp_partition": [1, 3]}
    )


def test_a_hook_that_picks_among_split_features_is_refused_by_name(pool, tmp_path):
    def ablate(module, args, output):
        return output * (torch.arange(output.shape[-1]) > 3)

    def train():
        trainer = Case().trainer(tmp_path, plugin_for("tp=2"))
        trainer.model.model.layers[1].mlp.up_proj.register_forward_hook(ablate)
        trainer.train()

    assert "ablate on model.layers.1.mlp.up_proj" in pool.refusal(2, train)


def _calls_seen_by_the_first_rank(case, folder):
    trainer, seen = case.trainer(folder, plugin_for("cp=2")), []
    if trainer.is_world_process_zero():
        trainer.model.model.layers[1].register_forward_hook(lambda *call: seen.append(call[-1].norm().item()))
    trainer.train()
    return len(seen)


@pytest.mark.parametrize("case", [Case(), Case(subclass=with_loss(lambda _, model, x: (model(**x).loss, None)))])
def test_a_hook_that_only_looks_may_be_on_one_rank_and_costs_no_pass(pool, tmp_path, case):
    assert pool.run(2, _calls_seen_by_the_first_rank, case, tmp_path) == [2, 0]


def _on_hidden_states(choose):
    def loss(trainer, model, inputs):
        losses, labelled, outputs = token_losses(model, inputs, output_hidden_states=True)
        penalty = sum(state[:, 1:].square().mean(-1) for state in choose(outputs.hidden_states))
        return (losses + penalty * labelled).sum() / labelled.sum(), {"logits": outputs.logits}

    return {"subclass": with_loss(loss)}


STATES = {
    "the last": lambda states: states[-1:],
    "all": lambda states: states,
    "one, detached": lambda states: [states[-1] * states[1].detach()],
}


@pytest.mark.parametrize("layout", [*SPLITS, "pp=2,pp_schedule=zbv"])
@pytest.mark.parametrize("name", STATES)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.sampled(every_axis=False)
def test_a_loss_on_hidden_states(pool, family, name, layout):
    assert_parity(pool, Case(family, **_on_hidden_states(STATES[name])), layout)


def _last_two(logits, labels):
    return logits[1][-2] + logits[1][1]


@pytest.mark.parametrize("layout", ["cp=2", "pp=2", "tp=2,sequence_parallel=true"])
@pytest.mark.sampled(every_axis=False)
def test_predictions_hold_whole_hidden_states(pool, layout):
    options = {
        "eval_data": models.samples([13] * 7),
        "trainer_options": lambda _: {"preprocess_logits_for_metrics": _last_two},
    }
    assert_parity(pool, Case(config={"output_hidden_states": True}, predict=True, **options), layout)


def _losses_with_noise(layout, folder):
    trainer = Case().trainer(folder, plugin_for(layout), neftune_noise_alpha=15)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def test_neftune_draws_the_same_noise_under_context_parallelism(pool, tmp_path):
    (expected,) = pool.run(1, _losses_with_noise, "dp_replicate=1", tmp_path)
    assert pool.run(2, _losses_with_noise, "cp=2", tmp_path)[0] == pytest.approx(expected, rel=1e-4)


def _with_hooks_that_work_together(model):
    kept = {}
    model.model.layers[0].register_forward_hook(lambda _, args, output: kept.update(mean=output.mean(1, keepdim=True)))
    model.model.layers[1].register_forward_hook(lambda _, args, output: output + kept["mean"] + 5 / output.shape[1])
    return model


@pytest.mark.parametrize("layout", ["cp=2", "tp=2,sequence_parallel=true"])
@pytest.mark.sweep
def test_a_hook_that_treats_all_values_alike_may_still_need_all_tokens(pool, layout):
    assert_parity(pool, Case(prepare=_with_hooks_that_work_together), layout)


def _with_a_replaced_forward(model):
    stock = model.model.layers[1].forward

    def forward(*args, **kwargs):
        output = stock(*args, **kwargs).clone()
        output[:, :4] += 0.5
        return output

    model.model.layers[1].forward = forward
    return model


@pytest.mark.parametrize("layout", ["cp=2", "tp=2,sequence_parallel=true"])
@pytest.mark.sweep
def test_a_replaced_forward_that_counts_positions_is_refused(pool, layout):
    assert "model.layers.1 mixes tokens, or counts them" in refusal(
        pool, Case(prepare=_with_a_replaced_forward), layout
    )
