"""A script's own callbacks, which take the weights and gradients to be whole, and a saved checkpoint to be there."""

import logging
from contextlib import ExitStack
from copy import copy
from functools import cache, partial
from typing import Any

from hf_parallel.checkpoint.saver import Saver
from hf_parallel.integrations.overrides import Stock, override
from hf_parallel.utils.first_call import before_any_call
from hf_parallel.weights.as_whole import AsWhole

logger = logging.getLogger("hf_parallel")
_LIBRARIES = ("transformers.", "trl.", "peft.", "accelerate.", "hf_parallel.")


@override
def add_callback(trainer: Any, stock: Stock, callback: Any) -> None:
    """The Trainer adds one itself as soon as it has a handler, and so before the first event."""
    stock(callback)
    trainer.callback_handler.call_event = partial(_call_event, trainer, trainer.callback_handler)


def _call_event(trainer: Any, handler: Any, event: str, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
    parallel, stock, saver = trainer._parallel, type(handler).call_event, trainer.accelerator.saver
    may_see_shards = parallel.weights.is_spread and not parallel.is_running
    may_look_for_files = event == "on_save" and saver.is_writing
    if not (may_look_for_files or (may_see_shards and any(_is_own(callback, event) for callback in handler.callbacks))):
        return stock(handler, event, args, state, control, **kwargs)
    for callback in handler.callbacks:
        of_one, who = copy(handler), f"{type(callback).__name__}.{event}"
        of_one.callbacks = [callback]
        with ExitStack() as stack:
            if may_see_shards and _is_own(callback, event):
                stack.enter_context(AsWhole(parallel.weights, who, trainer.optimizer))
            call = partial(stock, of_one, event, args, state, control, **kwargs)
            wait = partial(_wait_for_checkpoint, saver, who, says_so=args.should_log)
            control = before_any_call(call, wait, ("call_event", event)) if may_look_for_files else call()
    return control


def _wait_for_checkpoint(saver: Saver, who: str, *, says_so: bool) -> None:
    if says_so:
        _warn_of_waiting(who)
    saver.wait_alone()


@cache
def _warn_of_waiting(who: str) -> None:
    logger.warning("%s may use the checkpoint, so training waits until that is written, despite async_save.", who)


def _is_own(callback: Any, event: str) -> bool:
    return not str(getattr(getattr(callback, event), "__module__", "")).startswith(_LIBRARIES)
