"""Cheap activations are not kept, and no gradient shows it."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.modules.module import register_module_forward_hook
from torch.utils._python_dispatch import TorchDispatchMode

from hf_parallel.estimator.block_profile import profile
from hf_parallel.estimator.job import Job
from hf_parallel.ops.linear import GradAccumulator
from hf_parallel.utils.patching import replace_own_forward, temporarily
from hf_parallel.utils.pytree import tensors_in
from tests.support import models
from tests.support.parity import assert_close

IDS = torch.arange(3, 35)[None]


class _Alive(TorchDispatchMode):
    """Unlike hooks on saved tensors, it does not change what is kept."""

    def __init__(self):
        super().__init__()
        self._made = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for tensor in () if func.is_view else tensors_in(result):
            self._made[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
        return result

    def bytes(self):
        return sum(size for storage, size in self._made.items() if not storage.expired())


def _watched(model):
    accumulator = GradAccumulator(model)
    accumulator.recomputation.watch(model.model.layers)
    return accumulator.training()


def _loss(model):
    return model(IDS, labels=IDS, use_cache=False).loss


def _assert_stock_gradients(run, prepare=lambda model: model, **config):
    expected, model = (prepare(models.tiny_model(**config)).train() for _ in range(2))
    run(expected)
    with _watched(model):
        run(model)
    for (name, ours), theirs in zip(model.named_parameters(), expected.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad, name)


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
@pytest.mark.parametrize(("family", "share"), [("llama", 0.7), ("qwen3", 0.7), ("gemma2", 0.8)])  # which has four norms
def test_a_block_keeps_what_the_planner_says_and_far_less_than_stock(family, share, autocast):
    def kept(blocks, is_watched):
        model = models.tiny_model(family).train()
        del model.model.layers[blocks:]
        with _watched(model) if is_watched else nullcontext(), _Alive() as alive:
            with torch.autocast("cpu", enabled=bool(autocast)):
                loss = _loss(model)
            found = alive.bytes()
            loss.backward()
        return found

    ours, stock = (kept(4, is_watched) - kept(2, is_watched) for is_watched in (True, False))
    parts = profile(models.tiny_model(family), {}, 1, False, Job(IDS.numel(), autocast), on_cpu=True).parts
    assert ours == pytest.approx(parts["model.layers.2"].kept + parts["model.layers.3"].kept, rel=0.02)
    assert ours < share * stock


def test_the_backward_pass_frees_all_even_if_the_loss_lives_on():
    model = models.tiny_model().train()
    with _Alive() as alive, _watched(model):
        (loss := _loss(model)).backward()
    model.zero_grad()
    assert alive.bytes() == loss.nbytes


@pytest.mark.parametrize("activation", ["silu", "swish", "gelu", "gelu_pytorch_tanh", "gelu_new", "quick_gelu", "relu"])
def test_each_activation_gives_the_gradients_of_autograd(activation):
    _assert_stock_gradients(lambda model: _loss(model).backward(), hidden_act=activation)


def _twice(model):
    loss = _loss(model)
    loss.backward(retain_graph=True)
    loss.backward()


def _of_second_order(model):
    model.set_attn_implementation("eager")
    gradients = torch.autograd.grad(_loss(model), list(model.model.layers.parameters()), create_graph=True)
    sum(gradient.square().sum() for gradient in gradients).backward()


def _offloaded(model):
    with torch.autograd.graph.save_on_cpu():
        _loss(model).backward()


def _with_a_hook_that_is_gone_when_a_checkpoint_runs_again(model):
    model.gradient_checkpointing_enable({"use_reentrant": False})
    with model.model.layers[1].input_layernorm.register_forward_hook(lambda *_: None):
        loss = _loss(model)
    loss.backward()


def _with_a_forward_that_is_gone_when_a_checkpoint_runs_again(model):
    model.gradient_checkpointing_enable({"use_reentrant": False})
    forward = (mlp := model.model.layers[1].mlp).forward
    with temporarily(mlp, "forward", lambda hidden: forward(hidden)):
        loss = _loss(model)
    loss.backward()


@pytest.mark.parametrize(
    "run",
    [
        _twice,
        _of_second_order,
        _offloaded,
        _with_a_hook_that_is_gone_when_a_checkpoint_runs_again,
        _with_a_forward_that_is_gone_when_a_checkpoint_runs_again,
    ],
)
def test_other_backward_passes(run):
    _assert_stock_gradients(run)


def _ablate(module, inputs, output=None):
    (inputs[0] if output is None else output).data[..., :5] = 0


@pytest.mark.parametrize(
    "add_hook",
    [
        lambda block: block.mlp.act_fn.register_forward_hook(_ablate),
        lambda block: block.input_layernorm.register_forward_hook(_ablate),
        lambda block: block.mlp.down_proj.register_forward_pre_hook(_ablate),
        lambda block: block.mlp.register_forward_pre_hook(_ablate),
        lambda block: register_module_forward_hook(
            lambda *call: _ablate(*call) if call[0] is block.mlp.act_fn else None
        ),
    ],
    ids=["activation", "norm", "down_proj", "MLP", "global"],
)
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_hook_that_writes_where_autograd_does_not_look(add_hook, is_checkpointed):
    def run(model):
        if is_checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        with add_hook(model.model.layers[1]):
            _loss(model).backward()

    _assert_stock_gradients(run)


class _StraightThrough(torch.nn.Module):
    def __init__(self, before=None, after=None):
        super().__init__()
        self.before, self.after = before or torch.nn.Identity(), after or torch.nn.Identity()

    def forward(self, hidden):
        hidden = self.before(hidden)
        hidden.data.clamp_(max=0.05)
        return self.after(hidden)


def _with_a_hook_inside(activation):
    activation.register_forward_hook(_ablate)
    return torch.nn.Sequential(activation)


@pytest.mark.parametrize(
    ("name", "wrap"),
    [
        ("act_fn", _StraightThrough),
        ("act_fn", _with_a_hook_inside),
        ("act_fn", checkpoint_wrapper),
        ("down_proj", lambda layer: _StraightThrough(after=layer)),
    ],
)
def test_a_layer_of_the_user_in_an_mlp(name, wrap):
    def prepare(model):
        for block in model.model.layers:
            setattr(block.mlp, name, wrap(getattr(block.mlp, name)))
        return model

    _assert_stock_gradients(lambda model: _loss(model).backward(), prepare)


def _clamping_the_gate(mlp, hidden):
    gate = mlp.act_fn(mlp.gate_proj(hidden))
    gate.data.clamp_(max=0.05)
    return mlp.down_proj(gate * mlp.up_proj(hidden))


def _clamping_the_product(mlp, hidden):
    product = mlp.act_fn(mlp.gate_proj(hidden)) * mlp.up_proj(hidden)
    product.data.clamp_(max=0.001)
    return mlp.down_proj(product)


def _clamping_afterwards(mlp, hidden):
    output = mlp.down_proj(mlp.act_fn(mlp.gate_proj(hidden)) * (up := mlp.up_proj(hidden)))
    up.data.clamp_(max=0.05)
    return output.tanh()  # Else a checkpoint would stop running again before the write.


@pytest.mark.parametrize("forward", [_clamping_the_gate, _clamping_the_product, _clamping_afterwards])
@pytest.mark.parametrize("when", ["before the Trainer", "later", "later, with checkpoints"])
def test_a_forward_of_the_user_on_a_stock_mlp(forward, when):
    def patch(model):
        for block in model.model.layers:
            block.mlp.forward = partial(forward, block.mlp)
        return model

    def run(model):
        if when.endswith("checkpoints"):
            model.gradient_checkpointing_enable({"use_reentrant": False})
        _loss(model).backward()
        _loss(patch(model)).backward()

    _assert_stock_gradients(run, patch if when.startswith("before") else lambda model: model)


def test_a_forward_of_the_user_never_runs_again():
    def run(model):
        for block in model.model.layers:
            scales = iter(range(1, 9))
            replace_own_forward(block.input_layernorm, lambda own, scales=scales: lambda x: own(x) * next(scales))
        _offloaded(model)

    _assert_stock_gradients(run)


def test_a_layer_of_the_user_that_is_added_later():
    def run(model):
        for block in model.model.layers:
            block.mlp.down_proj = _StraightThrough(after=block.mlp.down_proj)
            block.input_layernorm = _StraightThrough(block.input_layernorm)
        _loss(model).backward()

    _assert_stock_gradients(run)


def test_a_weight_that_changes_before_the_backward_pass_is_still_an_error():
    model = models.tiny_model().train()
    with _watched(model):
        loss = _loss(model)
        model.model.layers[1].input_layernorm.weight.detach().add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
