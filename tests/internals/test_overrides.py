"""An override that a library stops calling would raise no error, and would leave the result wrong."""

import inspect
import sys
from contextlib import ExitStack, contextmanager
from functools import wraps
from unittest import mock

import torch
import transformers
from accelerate import Accelerator
from torch.distributed.pipelining import PipelineStage

import hf_parallel
from hf_parallel.integrations.accelerate.loop_accelerator import LoopAccelerator
from hf_parallel.integrations.overrides import OVERRIDES
from hf_parallel.pipeline_parallel.schedules import _Stage
from tests.support import models
from tests.support.parity import LENGTHS, Case, plugin_for

LAYOUT = "pp=2,pp_schedule=zbv"  # It has two stages on a rank, and splits the backward pass.
LIBRARIES = ("torch.", "transformers.", "accelerate.")
# These are for a script to call, so they only have to keep their names.
CALLED_BY_SCRIPTS = {
    *("Trainer.__init__", "Trainer.train", "Trainer.predict"),
    *("Trainer.create_model_card", "Trainer.get_num_trainable_parameters"),
    "Trainer.prediction_step",  # In an evaluation it runs inside our micro-batching, which the library does call.
    *(f"Accelerator.{name}" for name in ("accumulate", "backward", "get_state_dict", "reduce", "skip_first_batches")),
    *(f"Accelerator.{name}" for name in ("save_model", "save_state", "load_state", "unscale_gradients")),
    *("Accelerator.wait_for_everyone", "Accelerator.end_training"),  # These are a hand-written loop's.
    "Accelerator.clip_grad_norm_",  # In the Trainer, our own `_clip_grad_norm` calls it.
}
FOR_OLDER_TORCH = {"PipelineStage._get_init_p2p_neighbors_ops"}


def _overrides(ours, theirs):
    for kind in ours.__mro__[: ours.__mro__.index(theirs)]:
        for name, method in vars(kind).items():
            if inspect.isfunction(method) and hasattr(theirs, name) and name != "__init__":
                yield kind, name, method


@contextmanager
def _recording():
    """Yields, for each override, whether a library has called it."""
    called = {}

    def recorded(label, function):
        @wraps(function)
        def method(*args, **kwargs):
            frame = sys._getframe(1)
            while frame.f_globals["__name__"] == "hf_parallel.integrations.overrides":
                frame = frame.f_back
            called[label] |= frame.f_globals["__name__"].startswith(LIBRARIES)
            return function(*args, **kwargs)

        called[label] = False
        return method

    with ExitStack() as patches:
        of_trainer = {name: recorded(f"Trainer.{name}", function) for name, function in OVERRIDES.items()}
        patches.enter_context(mock.patch.dict(OVERRIDES, of_trainer))
        for ours, theirs in ((LoopAccelerator, Accelerator), (_Stage, PipelineStage)):
            for kind, name, method in list(_overrides(ours, theirs)):
                patches.enter_context(mock.patch.object(kind, name, recorded(f"{theirs.__name__}.{name}", method)))
        yield called


def _train_resume_and_prepare_a_loop(folder):
    def from_model_init(trainer_class):
        return lambda model, **options: trainer_class(model_init=lambda: models.tiny_model(), **options)

    args = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "load_best_model_at_end": True}
    args |= {"max_grad_norm": 1.0, "include_num_input_tokens_seen": "all"}
    metrics = {"compute_metrics": lambda predictions: {}}
    case = Case(args=args, subclass=from_model_init, trainer_options=lambda model: metrics)
    with _recording() as called:
        case.trainer(folder, plugin_for(LAYOUT), max_steps=1).train()
        case.trainer(folder, plugin_for(LAYOUT), max_steps=2).train(resume_from_checkpoint=True)

        accelerator, model = Accelerator(cpu=True), models.tiny_model()
        plugin_for(LAYOUT).prepare(accelerator, model)
        optimizer = torch.optim.SGD(model.parameters())
        loader = torch.utils.data.DataLoader(models.samples(LENGTHS), collate_fn=models.collate)
        accelerator.prepare(optimizer, loader, torch.optim.lr_scheduler.ConstantLR(optimizer))
    return called


def test_the_libraries_call_every_override(pool, tmp_path):
    ranks = pool.run(2, _train_resume_and_prepare_a_loop, tmp_path)
    uncalled = {name for name in ranks[0] if not any(called[name] for called in ranks)}
    assert uncalled - FOR_OLDER_TORCH == CALLED_BY_SCRIPTS


def test_every_override_of_the_trainer_takes_the_stock_arguments():
    assert hf_parallel.Trainer and len(OVERRIDES) > 20
    for name, function in OVERRIDES.items():
        theirs = list(inspect.signature(getattr(transformers.Trainer, name)).parameters)[1:]
        ours = list(inspect.signature(function).parameters.values())[2:]
        named = [parameter.name for parameter in ours if parameter.kind == parameter.POSITIONAL_OR_KEYWORD]
        assert named == theirs[: len(named)], name


def test_the_accelerator_and_the_stage_override_what_they_mean_to():
    """A method whose namesake has left the base class would become one of our own, and drop out of the test above."""
    ours = {
        Accelerator: {"for_microbatch", "weights", "loss_scale", "is_full_precision", "saver"},
        PipelineStage: {"expect", "release"},
    }
    for kind, base in ((LoopAccelerator, Accelerator), (_Stage, PipelineStage)):
        members = {
            name: value for part in kind.__mro__[: kind.__mro__.index(base)] for name, value in vars(part).items()
        }
        public = {name for name, value in members.items() if inspect.isroutine(value) or isinstance(value, property)}
        assert {name for name in public if not name.startswith("_") and not hasattr(base, name)} == ours[base]
