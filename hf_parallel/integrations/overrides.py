"""How a function takes the place of one of the Trainer's methods: in our subclass, or in the stock class itself.

An override has the name of the method, and takes the trainer, then the method that it replaces, then the arguments.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakSet

import transformers
from torch import Tensor

from hf_parallel.engine.in_turn import BatchesInTurn
from hf_parallel.engine.step import Engine

Stock = Callable[..., Any]
Override = TypeVar("Override", bound=Callable[..., Any])

OVERRIDES: dict[str, Callable[..., Any]] = {}
_methods: WeakSet[Callable[..., Any]] = WeakSet()


@dataclass
class Run:
    """What one call of `train` knows of its checkpoints."""

    names: list[str] = field(default_factory=list)  # by which it knows its own after a restart
    start: Path | None = None  # the one that it has chosen to go on from, and verified
    damaged: list[Path] = field(default_factory=list)
    had_ended: bool = False  # before the launcher restarted it
    is_preempted: bool = False


@dataclass
class Notes:
    """What the overrides keep about one trainer, as its `_parallel_notes`."""

    given: Mapping[str, Any]  # to `Trainer.__init__`
    is_automatic: bool = False  # whether `auto` chose the layout
    engine: Engine | None = None
    loaded: list[Any] = field(default_factory=list)  # the batches of this step, as the loader gave them
    place: int = 0  # among those, of the one that is being trained on
    collected: list[Any] = field(default_factory=list)  # by `training_step`, and not run yet
    in_turn: BatchesInTurn | None = None  # if a subclass's `training_step` needs each run at once
    step_was_run: bool = False
    # While a micro-batch is evaluated, the items of its global batch.
    predicting: tuple[Tensor | None] | None = None
    evaluated_rows: int = 0
    run: Run = field(default_factory=Run)
    throughput: Mapping[str, float] = field(default_factory=dict)  # for the training log that is being written


def always_override(function: Override) -> Override:
    assert function.__name__ not in OVERRIDES, "A second override would take the place of the first."
    OVERRIDES[function.__name__] = function
    return function


def override(function: Override) -> Override:
    """Only for a trainer that has a plugin. Any other gets the stock method, untouched."""

    @wraps(function)
    def with_a_plugin(trainer: Any, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        is_parallel = getattr(trainer, "_parallel", None) is not None
        return function(trainer, stock, *args, **kwargs) if is_parallel else stock(*args, **kwargs)

    always_override(with_a_plugin)
    return function


def method_of_stock_class(name: str) -> Callable[..., Any]:
    original = getattr(transformers.Trainer, name)

    @wraps(original)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return OVERRIDES[name](self, original.__get__(self), *args, **kwargs)

    _methods.add(method)
    return method


def method_of_subclass(owner: type, name: str) -> Callable[..., Any]:
    @wraps(getattr(transformers.Trainer, name))
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        inherited = getattr(super(owner, self), name)
        if getattr(transformers.Trainer, name) in _methods:  # It is installed, and must not run twice.
            return inherited(*args, **kwargs)
        return OVERRIDES[name](self, inherited, *args, **kwargs)

    _methods.add(method)
    return method


def is_overridden(trainer: Any, name: str, but_for: tuple[type, ...] = ()) -> bool:
    """Whether anyone but us, and the classes `but_for`, has a method of this name in front of the stock one."""
    known = [*_methods, *(vars(kind).get(name) for kind in (transformers.Trainer, *but_for))]
    bound = getattr(trainer, name)
    inherited = [vars(kind)[name] for kind in type(trainer).__mro__ if name in vars(kind)]
    return any(method not in known for method in (getattr(bound, "__func__", bound), *inherited))
