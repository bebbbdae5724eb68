"""Callbacks that touch weights or gradients give one process's result, or are refused by name."""

import io
import math

import pytest
import torch
import transformers

import hf_parallel
from tests.engine.test_grad_hooks import AXES, LAYOUTS
from tests.support import models
from tests.support.parity import Case, assert_close, assert_parity, plugin_for, ranks_for


class Mine(transformers.TrainerCallback):
    def __init__(self, action):
        self.action = action

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.action(model)


def _case(callback_for, **options):
    return Case(trainer_options=lambda model: {"callbacks": [callback_for(model)]}, **options)


class _Surgery(transformers.TrainerCallback):
    """It is built before the Trainer, and so holds a parameter that a shard will replace."""

    def __init__(self, model):
        self.embedding = model.get_input_embeddings().weight
        self.saved = self.embedding[:40].detach().clone()

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.embedding.grad[:40] = 0
        model.model.layers[1].mlp.up_proj.weight.grad[10:30].mul_(2)
        model.model.layers[3].mlp.down_proj.weight.grad *= torch.arange(41) % 2
        queries = model.model.layers[2].self_attn.q_proj.weight
        queries.grad = queries.grad.flip(0)
        for parameter in model.parameters():
            parameter.grad.clamp_(-0.1, 0.1)
            if parameter.grad.norm() > 0.5:
                parameter.grad.div_(2 * parameter.grad.norm())
        (0.01 * model.model.layers[0].mlp.gate_proj.weight.norm()).backward()

    @torch.no_grad()
    def on_step_end(self, args, state, control, model, **kwargs):
        head = model.lm_head.weight
        head.div_(head.norm(dim=1, keepdim=True))
        rows = head.data[30 : len(head) - 1]
        head.mul_(0.9)
        rows += 0.01
        self.embedding.data[:40] = self.saved
        torch._foreach_mul_(list(model.parameters()), 0.99)


SURGERY = [_case(_Surgery), _case(_Surgery, config={"tie_word_embeddings": True})]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("tied", [0, 1])
@pytest.mark.sampled(every_axis=False)
def test_changes_to_weights_and_gradients(pool, layout, tied):
    assert_parity(pool, SURGERY[tied], layout)


class _Average(transformers.TrainerCallback):
    def __init__(self, model):
        self.shadow = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}

    def on_step_end(self, args, state, control, model, **kwargs):
        for name, parameter in model.named_parameters():
            self.shadow[name].mul_(0.5).add_(parameter.data, alpha=0.5)
            assert self.shadow[name].shape == parameter.shape

    def on_train_end(self, args, state, control, model, **kwargs):
        for name, parameter in model.named_parameters():
            parameter.data.copy_(self.shadow[name])


def _averaging(trainer_class):
    def build(**options):
        trainer = trainer_class(**options)
        trainer.add_callback(_Average(trainer.model))
        return trainer

    return build


@pytest.mark.parametrize("layout", ["tp=2", "pp=2", "dp_shard=2", "tp=2,dp_shard=2"])
@pytest.mark.sampled(every_axis=False)
def test_an_average_over_shards(pool, layout):
    assert_parity(pool, Case(subclass=_averaging), layout)


def _figures(layout, folder, look):
    figures = []
    trainer = Case().trainer(folder, layout and plugin_for(layout))
    trainer.add_callback(Mine(lambda model: figures.extend(look(trainer, model))))
    trainer.train()
    return figures


def _assert_same_figures(pool, layout, folder, look):
    expected = _figures(None, folder, look)
    for figures in pool.run(ranks_for(layout), _figures, layout, folder, look):
        for actual, wanted in zip(figures, expected, strict=True):
            assert_close(actual, wanted, "figure")


def _norms(trainer, model):
    norm = model.lm_head.weight.norm()
    return [
        float(f"{getattr(norm, 'full_tensor', norm.clone)():.6f}"),
        sum(parameter.grad.norm().item() ** 2 for parameter in model.parameters()),
        torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()]).item(),
        sum(parameter.numel() for parameter in model.parameters()),
        model.lm_head.weight.detach().cpu().numpy()[50, 3].item(),
    ]


@pytest.mark.parametrize("layout", ["tp=2", "dp_shard=2", pytest.param("tp=2,dp_shard=2", marks=pytest.mark.sweep)])
def test_logging_norms(pool, tmp_path, layout):
    _assert_same_figures(pool, layout, tmp_path, _norms)


def _moments_and_files(trainer, model):
    weight, file = model.lm_head.weight, io.BytesIO()
    torch.save(model.state_dict(), file)
    saved = torch.load(io.BytesIO(file.getvalue()))["model.layers.0.mlp.down_proj.weight"]
    momentum = trainer.optimizer.state[weight].setdefault("exp_avg", torch.ones_like(weight))
    return [saved.tolist(), (momentum * weight).sum(1).tolist(), torch.where(weight > 0, weight, 0).std().item()]


@pytest.mark.parametrize("layout", ["tp=2", "dp_shard=2"])
def test_the_optimizers_state_and_a_saved_state_dict_are_whole(pool, tmp_path, layout):
    _assert_same_figures(pool, layout, tmp_path, _moments_and_files)


def _using_the_model(trainer, model):
    prompt = torch.tensor([[5, 6, 7]])
    with torch.no_grad():
        logits = model(prompt).logits
    tokens = model.generate(prompt, max_new_tokens=2, do_sample=False)
    trainer.save_model()
    model.load_state_dict(model.state_dict())
    return [logits, tokens, trainer.evaluate()["eval_loss"]]


@pytest.mark.parametrize("layout", ["tp=2", "pp=2", "dp_shard=2"])
@pytest.mark.sampled(every_axis=False)
def test_a_callback_may_call_generate_evaluate_and_save(pool, tmp_path, layout):
    _assert_same_figures(pool, layout, tmp_path, _using_the_model)


def _ratio(model):
    return float(model.lm_head.weight.norm() / model.model.embed_tokens.weight.norm())


def _dividing_by_a_total(model):
    total = math.fsum(parameter.grad.norm().item() for parameter in model.parameters())
    for parameter in model.parameters():
        parameter.grad /= total


def _into_a_whole_copy(model):
    average = dict(models.tiny_model().named_parameters())
    for name, parameter in model.named_parameters():
        average[name].data.mul_(0.5).add_(parameter.data, alpha=0.5)


def _assign(model):
    model.lm_head.weight.data = model.lm_head.weight.data * 2


@pytest.mark.parametrize(
    ("layout", "action", "words"),
    [
        ("pp=2", lambda model: sum(p.grad.norm().item() for p in model.parameters()), "collects values from model."),
        ("pp=2", lambda model: [p.grad.norm().item() for p in model.parameters()], "collects values from model."),
        ("pp=2", lambda model: max(p.grad.max().item() for p in model.parameters()), "collects values from model."),
        ("pp=2", _dividing_by_a_total, "collects values from model."),
        ("pp=2", lambda model: torch.stack([p.norm() for p in model.parameters()]), "collects values from model."),
        ("pp=2,pp_schedule=1f1b", _ratio, "reads .*, which lies on another pipeline stage"),
        ("pp=2", _into_a_whole_copy, "writes .* into another model"),
        ("dp_shard=2", _assign, "assigns to the `data` of lm_head.weight"),
    ],
)
def test_what_cannot_be_right_is_refused_by_name(pool, tmp_path, layout, action, words):
    def run():
        with pytest.raises(ValueError, match=f"Mine.on_pre_optimizer_step {words}"):
            _case(lambda model: Mine(action)).trainer(tmp_path, plugin_for(layout)).train()

    pool.run(2, run)


def _clipping_each_once(model):
    seen = set()
    for _, parameter in model.named_parameters(remove_duplicate=False):
        if parameter.data_ptr() not in seen and (norm := parameter.grad.norm().item()) > 0.3:
            parameter.grad.mul_(0.3 / (norm + 1))
        seen.add(parameter.data_ptr())


CLIPPING_EACH = _case(lambda model: Mine(_clipping_each_once), config={"tie_word_embeddings": True})


@pytest.mark.parametrize("layout", ["pp=2", "tp=2", "dp_shard=2", "tp=2,pp=2", "dp_shard=4"])
@pytest.mark.sweep
def test_python_numbers_and_addresses_of_single_parameters(pool, layout):
    assert_parity(pool, CLIPPING_EACH, layout)


def _summoning(model):
    with hf_parallel.summon_full_params(model, with_grads=True) as full, torch.no_grad():
        norm = sum(parameter.grad.square().sum() for parameter in full.values()).sqrt()
        full["lm_head.weight"].grad[:40] /= norm
        full["model.layers.3.self_attn.k_proj.weight"].copy_(full["model.layers.0.self_attn.k_proj.weight"].flip(0))
        assert full["lm_head.weight"].shape == (models.VOCABULARY, 24) and "model.norm.weight" in full
    with hf_parallel.summon_full_params(model):
        model.model.layers[1].mlp.up_proj.weight.data[:30] *= 0.5


SUMMONING = _case(lambda model: Mine(_summoning), config={"tie_word_embeddings": True})


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.sampled(every_axis=False)
def test_summon_full_params(pool, layout):
    assert_parity(pool, SUMMONING, layout)


def test_it_takes_the_whole_model(pool, tmp_path):
    def run():
        with hf_parallel.summon_full_params(Case().trainer(tmp_path, plugin_for(AXES[0])).model.lm_head):
            pass

    assert "a part of a sharded model" in pool.refusal(2, run)
