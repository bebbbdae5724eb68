"""Running a case on ranks and in one process with the stock Trainer, and comparing all that comes out."""

import math
import tempfile
import weakref
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

import hf_parallel
from hf_parallel.distributed.parallel_dims import ParallelDims
from hf_parallel.distributed.shard_spec import index, local
from hf_parallel.integrations.trainer.install import uninstall
from hf_parallel.weights.as_whole import as_shards
from tests.support import models
from tests.support.pool import TIME_LIMIT

TOLERANCE = 1e-4
LENGTHS = (16, 9, 23, 16, 13, 7, 12, 20, 5, 11, 18)


@dataclass(eq=False)
class Case:
    """By default two steps, the second short, and an evaluation whose last batch is short too."""

    family: str = "llama"
    head: str | None = None
    config: dict = field(default_factory=dict)
    batch: int = 8  # global
    accumulation: int = 1
    eval_batch: int = 4  # global
    args: dict = field(default_factory=dict)
    train_data: object = None
    eval_data: object = None
    collator: Callable = models.collate
    prepare: Callable = lambda model: model
    subclass: Callable = lambda trainer_class: trainer_class
    trainer_options: Callable = lambda model: {}
    reference_accumulation: int = 1  # only for what is not additive over micro-batches
    predict: bool = False
    arguments_class: type = transformers.TrainingArguments

    def model(self):
        return self.prepare(models.tiny_model(self.family, self.head, **self.config))

    def data(self, lengths, seed):
        return models.samples(lengths, self.head or models.ENCODERS.get(self.family, "CausalLM"), seed)

    def trainer(self, folder, plugin=None, model=None, **changes):
        ranks = data_ranks(plugin, torch.distributed.get_world_size()) if plugin else 1
        accumulation = self.accumulation if plugin else self.reference_accumulation
        assert self.batch % (ranks * accumulation) == self.eval_batch % ranks == 0
        options = {
            "per_device_train_batch_size": self.batch // (ranks * accumulation),
            "per_device_eval_batch_size": self.eval_batch // ranks,
            "gradient_accumulation_steps": accumulation,
            **{"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0},
            **{"num_train_epochs": 1, "logging_steps": 1, "logging_nan_inf_filter": False, "save_strategy": "no"},
            **{"use_cpu": not on_gpus(), "disable_tqdm": True, "report_to": [], "remove_unused_columns": False},
        }
        args = self.arguments_class(str(folder), **{**options, **self.args, **changes})
        model = self.model() if model is None else model
        trainer = self.subclass(hf_parallel.Trainer if plugin else transformers.Trainer)(
            model=model,
            args=args,
            train_dataset=self.data(LENGTHS, 0) if self.train_data is None else self.train_data,
            eval_dataset=self.data(LENGTHS[:7], 1) if self.eval_data is None else self.eval_data,
            data_collator=self.collator,
            **self.trainer_options(model),
            **({"parallel_plugin": plugin} if plugin else {}),
        )
        trainer.remove_callback(transformers.PrinterCallback)
        return trainer


@contextmanager
def installed(plugin=None):
    uninstall()
    hf_parallel.install(plugin)
    try:
        yield
    finally:
        uninstall()


def on_gpus():
    """Whether this is a rank of a pool of GPUs. The reference always runs on the CPU."""
    return torch.distributed.is_initialized() and torch.distributed.get_backend() == "nccl"


def plugin_for(layout):
    return (
        hf_parallel.ParallelPlugin.from_spec(layout)
        if isinstance(layout, str)
        else hf_parallel.ParallelPlugin(**layout)
    )


def ranks_for(layout):
    return ParallelDims.of(plugin_for(layout)).size("world")


def data_ranks(plugin, world_size):
    return world_size // (plugin.tp_size * plugin.cp_size * plugin.pp_size)


@as_shards()  # A callback would see whole tensors.
def held_blocks(trainer, of=lambda parameter: parameter):
    """For each parameter, this rank's boxes of it and their values."""
    tensors = trainer._parallel.weights.parameters() if is_parallel(trainer) else dict(trainer.model.named_parameters())
    tensors = {name: of(parameter) for name, parameter in tensors.items() if of(parameter) is not None}
    if not is_parallel(trainer):
        return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
    blocks = trainer._parallel.weights.blocks
    return {
        name: [(block.box, block.values.to("cpu", copy=True)) for block in blocks(name, tensor)]
        for name, tensor in tensors.items()
    }


def is_parallel(trainer):
    return getattr(trainer, "parallel_plugin", None) is not None


def run_case(case, layout, folder):
    trainer = case.trainer(folder, plugin_for(layout) if layout else None)
    gradients = []

    class Recorder(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *args, **kwargs):
            gradients.append(held_blocks(trainer, lambda parameter: parameter.grad))

    trainer.add_callback(Recorder())
    trainer.train()
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    result = {
        "loss": [step["loss"] for step in steps],
        "grad_norm": [step["grad_norm"] for step in steps],
        "eval_loss": [trainer.evaluate()["eval_loss"]],
        "gradients": gradients,
        "parameters": sum(local(parameter).numel() for parameter in trainer.model.parameters()),
        "shapes": {name: tuple(local(parameter).shape) for name, parameter in trainer.model.named_parameters()},
        "prediction": trainer.predict(trainer.eval_dataset) if case.predict else None,
        "state": trainer.state,
    }
    trainer.save_model()
    return result


_references = weakref.WeakKeyDictionary()


def reference(case):
    if case not in _references:
        with tempfile.TemporaryDirectory() as folder:
            _references[case] = {**run_case(case, None, folder), "saved": saved_weights(folder)}
    return _references[case]


def saved_weights(folder):
    return {name: t.clone() for path in Path(folder).glob("*.safetensors") for name, t in load_file(path).items()}


def assert_close(actual, expected, what, scale=None, tolerance=TOLERANCE):
    """Relative to the largest expected value, so that values near zero are not held to more digits than they have."""
    actual, expected = torch.as_tensor(actual), torch.as_tensor(expected)
    assert actual.shape == expected.shape, f"{what}: shape {actual.shape}, not {expected.shape}"
    error = (actual - expected).abs().max()
    assert error <= tolerance * (scale or expected.abs().max()), f"{what}: off by {error} of {expected.abs().max()}"


def assert_blocks_match(ranks, expected, what):
    """Every rank's blocks equal the reference, and together they cover it."""
    assert {name for blocks in ranks for name in blocks} == set(expected)
    # A key bias has no effect on attention, so its gradient is rounding noise with no scale of its own.
    floor = 1e-2 * max(tensor.abs().max() for tensor in expected.values())
    for name, tensor in expected.items():
        covered = torch.zeros_like(tensor, dtype=torch.bool)
        for box, values in (block for blocks in ranks for block in blocks.get(name, ())):
            assert_close(values, tensor[index(box)], f"{what} of {name}", scale=max(tensor.abs().max(), floor))
            covered[index(box)] = True
        assert covered.all(), f"No rank holds a part of {name}."


def assert_parity(pool, case, layout, time_limit=TIME_LIMIT):
    """Returns each rank's result."""
    expected = reference(case)
    with tempfile.TemporaryDirectory() as folder:
        ranks = pool.run(ranks_for(layout), run_case, case, layout, folder, time_limit=time_limit)
        saved = saved_weights(folder)
    for step, gradients in enumerate(expected["gradients"]):
        assert_blocks_match([rank["gradients"][step] for rank in ranks], gradients, f"gradient in step {step}")
    for rank in ranks:
        for name in ("loss", "grad_norm", "eval_loss"):
            for actual, wanted in zip(rank[name], expected[name], strict=True):
                assert math.isclose(actual, wanted, rel_tol=TOLERANCE), f"{name}: {rank[name]}, not {expected[name]}"
        if case.predict:
            assert_close(rank["prediction"].label_ids, expected["prediction"].label_ids, "labels", tolerance=0)
            assert_predictions_match(rank["prediction"].predictions, expected["prediction"].predictions)
    assert saved.keys() == expected["saved"].keys()
    for name, tensor in expected["saved"].items():
        assert_close(saved[name], tensor, f"saved {name}")
    return ranks


def assert_predictions_match(actual, expected):
    for pair in zip(actual, expected, strict=True) if isinstance(expected, tuple) else [(actual, expected)]:
        assert_close(*pair, "predictions")


def largest_share(ranks, case):
    """The most parameters that a rank holds, as a fraction of the model's."""
    return max(rank["parameters"] for rank in ranks) / reference(case)["parameters"]


def refusal(pool, case, layout):
    with tempfile.TemporaryDirectory() as folder:
        return pool.refusal(ranks_for(layout), run_case, case, layout, folder)
