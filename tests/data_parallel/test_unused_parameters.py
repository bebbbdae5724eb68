"""Under FSDP, ranks and micro-batches may use different parameters. One that none used keeps no gradient."""

import tempfile
from functools import partial

import pytest
import torch
import transformers
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from hf_parallel.distributed.shard_spec import index
from hf_parallel.modeling.structure import ModelStructure
from tests.support import models
from tests.support.media import media_case
from tests.support.parity import Case, assert_parity, held_blocks, plugin_for, ranks_for

# Of two data ranks, each first has a task of its own. Then one has both, and then no rank has the second.
TASKS = [0, 0, 0, 0, 1, 1, 1, 1] + [0, 0, 0, 0, 0, 1, 1, 0] + [0] * 8
DATA = [
    {**row, "task": task}
    for row, task in zip(models.samples([9, 12, 7] * 8, "SequenceClassification"), TASKS, strict=True)
]
IN_ORDER = {"train_sampling_strategy": "sequential", "weight_decay": 0.1}


def _mlp(width=8):
    return nn.Sequential(nn.Linear(24, width), nn.Tanh(), nn.Linear(width, 2))


HEADS = {
    "a dict": lambda: nn.ModuleDict({str(task): nn.Linear(24, 2) for task in range(3)}),
    "a list": lambda: nn.ModuleList(nn.Linear(24, 2) for _ in range(3)),
    "different shapes": lambda: nn.ModuleList([_mlp(8), _mlp(5), _mlp(3)]),
}


class MultiTask(nn.Module):
    """No row has the last task."""

    def __init__(self, model, heads="a dict"):
        super().__init__()
        self.body, self.heads = model.model, HEADS[heads]()

    def hidden(self, input_ids, attention_mask, task):
        return self.body(input_ids, attention_mask, use_cache=False).last_hidden_state

    def forward(self, input_ids, attention_mask, labels, task):
        pooled, logits = self.hidden(input_ids, attention_mask, task)[:, 3], torch.zeros(len(labels), 2)
        for number, head in enumerate(self.heads.children()):
            if (rows := task == number).any():
                logits[rows] = head(pooled[rows].to(next(head.parameters()).dtype)).float()
        return {"loss": cross_entropy(logits, labels), "logits": logits}


class Twice(MultiTask):
    def hidden(self, input_ids, *others):
        return super().hidden(input_ids, *others) + super().hidden(input_ids // 2, *others)


class TwiceRecomputed(MultiTask):
    def hidden(self, input_ids, *others):
        once = partial(checkpoint, super().hidden, use_reentrant=False)
        return once(input_ids, *others) + once(input_ids // 2, *others)


class EarlyExit(MultiTask):
    """Only the second task needs the last blocks."""

    def hidden(self, input_ids, attention_mask, task):
        states = self.body(input_ids, attention_mask, use_cache=False, output_hidden_states=True).hidden_states
        return torch.stack([states[4 if number else 2][row] for row, number in enumerate(task)])


class OnlyTheSecondTask(MultiTask):
    def forward(self, input_ids, attention_mask, labels, task):
        logits = self.heads["1"](self.hidden(input_ids, attention_mask, task)[:, 3])
        if not task.any():
            return {"loss": torch.zeros((), requires_grad=True), "logits": logits}
        return {"loss": (cross_entropy(logits, labels, reduction="none") * task).mean(), "logits": logits}


class Experts(nn.Module):
    """Each row goes to the expert of its task."""

    def __init__(self, batch):
        super().__init__()
        self.experts, self.batch = nn.ModuleList(nn.Linear(24, 24) for _ in range(3)), batch

    def forward(self, hidden):
        return torch.stack([self.experts[number](row) for row, number in zip(hidden, self.batch["task"], strict=True)])


class WithExperts(MultiTask):
    def __init__(self, model):
        super().__init__(model)
        self.batch = {}
        for block in self.body.layers:
            block.mlp = Experts(self.batch)

    def hidden(self, input_ids, attention_mask, task):
        self.batch["task"] = task
        return super().hidden(input_ids, attention_mask, task)


def _case(prepare, **options):
    return Case(prepare=prepare, **{"train_data": DATA, "eval_data": DATA[:7], "args": IN_ORDER, **options})


CASES = {heads: _case(partial(MultiTask, heads=heads)) for heads in HEADS}
CASES |= {kind.__name__: _case(kind) for kind in (WithExperts, Twice, TwiceRecomputed, EarlyExit)}
CASES["a constant loss"] = _case(OnlyTheSecondTask, train_data=DATA[:16])
CASES["accumulated"] = _case(WithExperts, accumulation=2)


def _in_sweep(*cases):
    return [pytest.param(*case, marks=pytest.mark.sweep) for case in cases]


@pytest.mark.parametrize(
    "name",
    [
        *("a dict", "different shapes", "WithExperts", "TwiceRecomputed", "EarlyExit"),
        *_in_sweep(["a list"], ["Twice"], ["a constant loss"], ["accumulated"]),
    ],
)
@pytest.mark.sampled(every_axis=False)
def test_ranks_may_use_different_parameters(pool, name):
    assert_parity(pool, CASES[name], "dp_shard=2")


BESIDE = ["pp=2,pp_schedule=zbv", "pp=2,pp_schedule=1f1b", "cp=2", "dp_replicate=2", "tp=2"]


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("different shapes", BESIDE[1]),
        *_in_sweep(*(("different shapes", other) for other in BESIDE if other != BESIDE[1])),
        *_in_sweep(*(("WithExperts", other) for other in BESIDE)),
        *_in_sweep(("EarlyExit", "dp_replicate=2"), ("EarlyExit", "tp=2"), ("TwiceRecomputed", "dp_replicate=2")),
    ],
)
@pytest.mark.sweep
def test_beside_another_axis(pool, name, other):
    assert_parity(pool, CASES[name], f"dp_shard=2,{other}")


def _gradients(case, layout, **changes):
    with tempfile.TemporaryDirectory() as folder:
        trainer, steps = case.trainer(folder, plugin_for(layout) if layout else None, learning_rate=0, **changes), []

        class Recorder(transformers.TrainerCallback):
            def on_pre_optimizer_step(self, *args, **kwargs):
                steps.append(held_blocks(trainer, lambda parameter: parameter.grad))

        trainer.add_callback(Recorder())
        trainer.train()
    return steps


def _distance(steps, exact):
    errors = [step[name] - true[name] for step, true in zip(steps, exact, strict=True) for name in true]
    return torch.cat([error.flatten() for error in errors]).norm()


def assert_near_in_bf16(pool, case, layout, *, ours=None, theirs=None):
    """The gradients are at most twice as far from fp32 as those of the stock Trainer. Either may train a variant."""
    exact, ranks = _gradients(case, None), pool.run(ranks_for(layout), _gradients, ours or case, layout, bf16=True)
    joined = [{name: torch.full_like(tensor, torch.nan) for name, tensor in step.items()} for step in exact]
    for whole, *parts in zip(joined, *ranks, strict=True):
        assert {name for part in parts for name in part} == whole.keys()
        for name, blocks in (entry for part in parts for entry in part.items()):
            for box, values in blocks:
                whole[name][index(box)] = values
    assert _distance(joined, exact) <= 2 * _distance(_gradients(theirs or case, None, bf16=True), exact)


@pytest.mark.parametrize(
    "layout", ["dp_shard=2", *_in_sweep(["dp_shard=2,pp=2,pp_schedule=zbv"], ["dp_shard=2,pp=2,pp_schedule=1f1b"])]
)
@pytest.mark.sweep
def test_in_bf16(pool, layout):
    assert_near_in_bf16(pool, CASES["WithExperts"], layout)


@pytest.mark.sweep
def test_heads_may_have_more_digits_than_the_body(pool):
    mixed = _case(lambda model: MultiTask(model.bfloat16(), "a list"))
    assert_near_in_bf16(pool, CASES["a list"], "dp_shard=2", ours=mixed, theirs=mixed)


def _with_two_adapters(model):
    model = models.with_lora(model, target_modules=["q_proj"])
    model.add_adapter("other", type(model.active_peft_config)(r=2, target_modules=["v_proj"], init_lora_weights=False))
    model.base_model.set_adapter(["default", "other"])
    return model


def _switching_adapters(kind):
    class Switching(kind):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss, tasks = 0, inputs.pop("task")
            for task in tasks.unique():
                model.set_adapter("other" if task else "default")  # It freezes the one that is not named.
                rows = {name: column[tasks == task] for name, column in inputs.items()}
                term, outputs = super().compute_loss(model, rows, True, num_items_in_batch)
                loss = loss + term
            if len(tasks.unique()) > 1:
                model.base_model.set_adapter(["default", "other"])
            return (loss, outputs) if return_outputs else loss

    return Switching


@pytest.mark.sweep
def test_each_rank_may_switch_to_an_adapter_of_its_own(pool):
    data = [
        {**row, "task": task} for row, task in zip(models.samples([9] * 16), [0, 0, 1, 1] * 2 + [0] * 8, strict=True)
    ]
    options = {"subclass": _switching_adapters, "accumulation": 2}
    assert_parity(pool, _case(_with_two_adapters, train_data=data, eval_data=data[8:15], **options), "dp_shard=2")


class Around(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.inner = model

    def forward(self, input_ids, attention_mask, labels, pixel_values=None):
        return {"loss": self.inner(input_ids, pixel_values, attention_mask, labels=labels).loss}


@pytest.mark.sweep
def test_a_rank_may_skip_the_tower_of_a_wrapped_model(pool):
    options = {"batch": 2, "eval_batch": 2, "args": {**IN_ORDER, "max_steps": 3}}
    assert_parity(pool, media_case("llava", [1, 0, 0, 0, 0], prepare=Around, **options), "dp_shard=2")


def test_heads_are_told_from_blocks():
    model = MultiTask(models.tiny_model(), "different shapes")
    model.more = nn.ModuleList(nn.TransformerEncoderLayer(24, 2, 8) for _ in range(2))
    structure = ModelStructure(model)
    assert structure.stacks == [model.body.layers, model.more]
    assert structure.optional_modules() == set(model.heads.modules())
