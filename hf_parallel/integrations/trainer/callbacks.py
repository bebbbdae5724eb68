"""A script's own callbacks, which take the weights and gradients to be whole."""

from contextlib import nullcontext
from copy import copy
from functools import partial
from typing import Any

from hf_parallel.integrations.overrides import Stock, override
from hf_parallel.weights.as_whole import AsWhole

_LIBRARIES = ("transformers.", "trl.", "peft.", "accelerate.", "hf_parallel.")


@override
def add_callback(trainer: Any, stock: Stock, callback: Any) -> None:
    """The Trainer adds one itself as soon as it has a handler, and so before the first event."""
    stock(callback)
    trainer.callback_handler.call_event = partial(_call_event, trainer, trainer.callback_handler)


def _call_event(trainer: Any, handler: Any, event: str, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
    parallel, stock = trainer._parallel, type(handler).call_event
    may_see_shards = parallel.weights.is_spread and not parallel.is_running
    if not (may_see_shards and any(_is_own(callback, event) for callback in handler.callbacks)):
        return stock(handler, event, args, state, control, **kwargs)
    for callback in handler.callbacks:
        of_one, who = copy(handler), f"{type(callback).__name__}.{event}"
        of_one.callbacks = [callback]
        with AsWhole(parallel.weights, who, trainer.optimizer) if _is_own(callback, event) else nullcontext():
            control = stock(of_one, event, args, state, control, **kwargs)
    return control


def _is_own(callback: Any, event: str) -> bool:
    return not str(getattr(getattr(callback, event), "__module__", "")).startswith(_LIBRARIES)
