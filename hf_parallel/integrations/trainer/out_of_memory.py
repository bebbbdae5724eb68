"""Adding to an out-of-memory error a note on which layout would fit. Its type and its text stay as they are."""

import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial, wraps
from typing import Any
from weakref import WeakKeyDictionary

from hf_parallel.distributed import failures, last_word, launch
from hf_parallel.engine.dataloader import counted
from hf_parallel.estimator.advice import advice
from hf_parallel.estimator.hardware import Cluster, Device
from hf_parallel.estimator.job import Job
from hf_parallel.estimator.machine import device_like
from hf_parallel.estimator.outline import ModelOutline
from hf_parallel.estimator.setting import Batching
from hf_parallel.integrations.prepare import prepared
from hf_parallel.integrations.trainer import auto_layout

# Of each model before it was sharded. They outlast a Trainer, as the next one gets the model as it is.
_before: WeakKeyDictionary[Any, tuple[ModelOutline, Device, str]] = WeakKeyDictionary()
_MOST_SECONDS = 60
_ON_THE_HOST = (
    "It is the host's memory that ran out, and not the device's. Load the model with `plugin.from_pretrained`, so that "
    "no rank holds all of it, or lower dataloader_num_workers."
)
_IN_GENERAL = "Lower per_device_train_batch_size, turn on activation_checkpointing, or see `hf-parallel plan --help`."


def while_preparing(prepare: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    @wraps(prepare)
    def with_advice(trainer: Any, model: Any) -> None:
        args, given = trainer.args, trainer._parallel_notes.given
        if prepared(model) is None:
            with suppress(Exception):  # Advice is not worth a run.
                device = device_like(args.device, _ranks_per_node())
                _before[model] = ModelOutline(model), device, auto_layout.optimizer_name(args, given)
        with advising(trainer, model):
            prepare(trainer, model)

    return with_advice


@contextmanager
def advising(trainer: Any, model: Any) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if failures.is_out_of_memory(error):
            error.add_note(f"hf_parallel: {_note(trainer, model, error)}")
        raise


def _note(trainer: Any, model: Any, error: Exception) -> str:
    is_of_host = isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)
    if is_of_host and trainer.args.device.type != "cpu":
        return _ON_THE_HOST
    try:
        last_word.leave(failures.cause_of(error))  # The rank may be ended while it plans.
        if is_of_host:
            traceback.clear_frames(error.__traceback__)  # The planner needs some of what they hold.
        return _plan(trainer, model)
    except Exception as reason:  # It must not take the place of the error.
        return f"The planner cannot say which layout would fit ({type(reason).__name__}: {reason}). {_IN_GENERAL}"
    finally:
        last_word.take_back()  # The script may catch the error.


def _plan(trainer: Any, model: Any) -> str:
    args, notes = trainer.args, trainer._parallel_notes
    if model not in _before:
        raise ValueError("It has not seen the model before it was sharded.")
    outline, device, optimizer = _before[model]
    rows = args.per_device_train_batch_size
    # A collator may pad its rows, or pack them into one.
    loaded = [batch["input_ids"].numel() // rows for batch in map(counted, notes.loaded) if "input_ids" in batch]
    dataset = getattr(trainer, "train_dataset", notes.given.get("train_dataset"))
    length = auto_layout.longest_sequence(dataset, args, model, seen=max(loaded, default=0))

    return advice(
        outline.build(),
        Cluster(device, launch.world_size(), _ranks_per_node()),
        Job(length, quantized_bits=outline.bits, **auto_layout.job_of(args, model, optimizer)),
        trainer._parallel.config if trainer._parallel else trainer.parallel_plugin,
        Batching(rows, args.gradient_accumulation_steps),
        check=partial(auto_layout.check, trainer),
        seconds=min(_MOST_SECONDS, args.ddp_timeout / 4),  # Other ranks are waiting for this one.
    )


def _ranks_per_node() -> int:
    return min(int(os.environ.get("LOCAL_WORLD_SIZE", launch.world_size())), launch.world_size())
