"""The head and loss in chunks."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode

from hf_parallel.distributed.mesh import Axis
from hf_parallel.distributed.shard_spec import balanced
from hf_parallel.ops.cross_entropy import Logits
from hf_parallel.ops.lazy_logits import LazyLogits
from hf_parallel.utils.pytree import tensors_in
from tests.support import models
from tests.support.parity import Case, assert_close, plugin_for, ranks_for

TARGETS = torch.randint(-20, 67, (2, 300), generator=torch.Generator().manual_seed(1))
TARGETS[TARGETS < 0] = -100


class Squared(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        ctx.save_for_backward(logits)
        return logits.square().mean()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2 * ctx.saved_tensors[0] / ctx.saved_tensors[0].numel()


def _flat_loss(logits, **options):
    return cross_entropy(logits.view(-1, 67), TARGETS.flatten(), **options)


def _changed_in_place(logits):
    flat = logits.view(-1, 67)
    logits[..., 0] = -5.0
    return cross_entropy(flat, TARGETS.flatten())


def _looked_at_without_gradient(logits):
    with torch.no_grad():
        logits.argmax(-1)
    return _flat_loss(logits)


IN_CHUNKS = {
    "mean": _flat_loss,
    "sum": lambda logits: _flat_loss(logits.float(), reduction="sum"),
    "soft cap": lambda logits: _flat_loss(torch.tanh(logits / 2) * 2),
    "fixed bias": lambda logits: _flat_loss(logits + torch.linspace(0, 1, 67)[None]),
    "shifted": lambda logits: cross_entropy(logits[..., :-1, :].contiguous().flatten(0, 1), TARGETS[:, 1:].flatten()),
    "selected": lambda logits: cross_entropy(logits[TARGETS > 5], TARGETS[TARGETS > 5]),
}
WHOLE = {
    "smoothed": lambda logits: _flat_loss(logits, label_smoothing=0.1),
    "class weights": lambda logits: _flat_loss(logits, weight=torch.linspace(1, 2, 67)),
    "part of the vocabulary": lambda logits: logits[..., :5].exp().mean() + _flat_loss(logits),
    "changed in place": _changed_in_place,
    "looked at without gradient": _looked_at_without_gradient,
    "custom autograd function": Squared.apply,
}


def _losses_and_gradients(names):
    axis = Axis(dist.group.WORLD)
    spans = balanced(67, axis.size)
    mine = slice(spans[axis.rank].start, spans[axis.rank].stop)
    for name in names:
        torch.manual_seed(0)
        sources = hidden, weight, bias = [
            torch.randn(shape, requires_grad=True) for shape in ((2, 300, 8), (67, 8), 67)
        ]
        loss_of = {**IN_CHUNKS, **WHOLE}[name]
        expected = loss_of(hidden @ weight.T + bias)
        logits = LazyLogits.of(Logits(hidden, weight[mine], bias[mine], torch.float32, axis, spans))
        actual = loss_of(logits)
        assert bool(logits._looked_at) == (name in WHOLE), name
        assert_close(actual, expected, name)
        for ours, theirs in zip(
            torch.autograd.grad(actual, sources), torch.autograd.grad(expected, sources), strict=True
        ):
            assert_close(axis.all_reduce_(ours), theirs, name)


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("name", [*IN_CHUNKS, *WHOLE])
def test_deferred_logits_act_like_real_ones(pool, name, ranks):
    pool.run(ranks, _losses_and_gradients, [name])


def test_a_target_outside_the_vocabulary_is_an_error():
    logits = Logits(torch.ones(2, 8), torch.ones(67, 8), None, torch.float32, Axis(), [range(67)])
    with pytest.raises(IndexError, match="Target 67"):
        logits.summed_cross_entropy(torch.tensor([1, 67]), -100)


class LogitRows(TorchDispatchMode):
    """Notes the rows of every matrix product that is as wide as a shard of the vocabulary."""

    def __init__(self):
        super().__init__()
        self.rows = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.__name__.startswith(("mm", "addmm", "bmm")):
            self.rows += [t.numel() // t.shape[-1] for t in tensors_in(result) if t.shape[-1] in (4000, 2000)]
        return result


def _logit_rows(family, layout, folder):
    rows = [{**row, "labels": [-100] * 51 + row["input_ids"][51:]} for row in models.samples([251] * 4)]
    case = Case(family, config={"vocab_size": 4000}, batch=4, train_data=rows, eval_data=rows)
    trainer = case.trainer(folder, plugin_for(layout))
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):  # So all processors make the same calls.
        with LogitRows() as training:
            trainer.train()
        with LogitRows() as evaluation:
            trainer.evaluate()
    return training.rows, evaluation.rows


@pytest.mark.parametrize("layout", ["tp=1", "tp=2"])
@pytest.mark.parametrize("family", ["llama", "gemma2", "granite", "t5"])
def test_only_labelled_tokens_get_logits_and_only_a_chunk_at_a_time(pool, tmp_path, family, layout):
    for training, evaluation in pool.run(ranks_for(layout), _logit_rows, family, layout, tmp_path):
        assert training == evaluation == [200] * 4
