"""What the Trainer says about a run. It takes each rank for a replica, with all parameters and a batch of its own."""

import math
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import transformers.modelcard
import transformers.trainer
from torch import nn

from hf_parallel.integrations import summary
from hf_parallel.integrations.overrides import Stock, override
from hf_parallel.utils.patching import temporarily
from hf_parallel.weights.counts import whole_shapes

_NOT_OF_THE_LAYOUT = ("verify", "log_throughput", "async_save", "plan", "pp_schedule", "pp_partition")


def announcing(trainer: Any) -> AbstractContextManager[None]:
    """Around the training loop: the summary, and the Trainer's own count of parameters."""
    parallel, given = trainer._parallel, trainer.args
    rows = [given.train_batch_size] * given.gradient_accumulation_steps
    is_silent = given.log_level in ("error", "critical")
    summary.announce(parallel, rows, is_automatic=trainer._parallel_notes.is_automatic, is_silent=is_silent)

    def count(stock_count: Stock, model: nn.Module, *args: Any, **kwargs: Any) -> int:
        if model is not parallel.module:
            return stock_count(model, *args, **kwargs)
        with whole_shapes(parallel.weights, model):
            return stock_count(model, *args, **kwargs)

    counter = partial(count, transformers.trainer.get_model_param_count)
    return temporarily(transformers.trainer, "get_model_param_count", counter)


@override
def get_num_trainable_parameters(trainer: Any, stock: Stock) -> int:
    with whole_shapes(trainer._parallel.weights, trainer.model):
        return stock()


@override
def create_model_card(trainer: Any, stock: Stock, *args: Any, **kwargs: Any) -> None:
    extract = partial(_hyperparameters, transformers.modelcard.extract_hyperparameters_from_trainer)
    with temporarily(transformers.modelcard, "extract_hyperparameters_from_trainer", extract):
        return stock(*args, **kwargs)


@override
def predict(trainer: Any, stock: Stock, *args: Any, **kwargs: Any) -> Any:
    with counting_global_batches(trainer):
        return stock(*args, **kwargs)


def counting_global_batches(trainer: Any) -> AbstractContextManager[None]:
    """Around an evaluation, for its `steps_per_second`."""
    stock = transformers.trainer.speed_metrics

    def speed_metrics(*args: Any, **counts: Any) -> dict[str, float]:
        if counts.get("num_steps") and counts.get("num_samples"):
            counts["num_steps"] = math.ceil(counts["num_samples"] / _global_eval_batch(trainer))
        return stock(*args, **counts)

    return temporarily(transformers.trainer, "speed_metrics", speed_metrics)


def _global_eval_batch(trainer: Any) -> int:
    return trainer.args.eval_batch_size * trainer._parallel.mesh.dp.size


def _hyperparameters(stock: Stock, trainer: Any) -> dict[str, Any]:
    """Of the model card, in which the layout follows the number of devices."""
    mesh, card = trainer._parallel.mesh, {}
    for name, value in stock(trainer).items():
        card[name] = value
        card |= {"parallel_config": _spec(trainer._parallel)} if name == "num_devices" else {}
    corrected = {
        "total_train_batch_size": trainer.get_total_train_batch_size(trainer.args),
        "total_eval_batch_size": _global_eval_batch(trainer),
        **({"distributed_type": "multi-CPU"} if mesh.device.type == "cpu" else {}),
    }
    return {name: corrected.get(name, value) for name, value in card.items()}


def _spec(parallel: Any) -> str:
    """As `--parallel_config` takes it, with all that was chosen automatically. A plan does not fit on a line."""
    dims, assignment = parallel.mesh.dims, parallel.decisions.assignment
    options = {axis: size for axis, size in (dims.degrees | {"ep": dims.ep}).items() if size > 1}
    if assignment:
        blocks = "+".join(str(len(stage)) for stage in assignment.stages)
        options |= {"pp_schedule": assignment.schedule, "pp_partition": blocks}
    options |= {k: v for k, v in summary.changed_options(parallel.config).items() if k not in _NOT_OF_THE_LAYOUT}
    return ",".join(f"{name}={str(value).lower()}" for name, value in options.items())
