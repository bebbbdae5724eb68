"""Finding out how far an optimizer looks when it updates a value, by stepping a copy of it on small parameters."""

import warnings
from collections.abc import Collection, Iterable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode

from hf_parallel.distributed.shard_spec import Box, index, whole
from hf_parallel.utils.optimizer_references import (
    optimizers_in,
    parameters_of,
    rebind,
    rebound,
    scratch_copy,
    state_tables,
    tables_in,
    tensors_beside_state,
)
from hf_parallel.utils.parameter_attributes import attributes_of
from hf_parallel.utils.pytree import instances_in, map_tensors, tensors_in
from hf_parallel.utils.rng import default_generators, seeded_everywhere

# Of the gradient in each step. They rise, so that clipping and trust ratios come into play.
_SCALES = (1e-3, 1e-2, 1.0, 1.0, 30.0, 1e3)
# Optimizers factor or quantize the state of large matrices only, so the largest of each group stays fairly large.
_MOST_VALUES, _MOST_VALUES_OF_LARGEST = 2**13, 2**18
# Some change their ways after a warm-up, or every so many steps. So counters jump to a late step with many divisors.
_STEPS_BEFORE_JUMP, _LATE_STEP = 3, 504_000
_TOLERANCE = 1e-4
Entry = tuple[dict[Any, Any], Any]  # a dictionary, and a key in it


class Reach(IntEnum):
    """What the update of a value depends on. Each needs more to be in one place than the one before."""

    VALUE = 0  # AdamW, Lion
    PARAMETER = 1  # Muon, Adafactor, and state that is quantized in blocks
    UNKNOWN = 2  # The trial failed.
    MODEL = 3  # Prodigy, or a global norm
    OTHER_RANKS = 4  # It runs collectives of its own.


@dataclass(frozen=True)
class Behaviour:
    reach: Reach
    needs_gradients: bool = False  # It does not pass over a parameter that has none.
    state_bytes: Mapping[str, float] = field(default_factory=dict)  # for each value of a parameter
    keeps_copies: bool = False  # outside its state, and in the shapes of this rank's shards
    draws: bool = False  # random numbers, so that two ranks would update their copies of a value differently
    keeps_figures: bool = True  # in its state, such as a step or a norm
    failure: str = ""


def try_optimizer(
    optimizer: Optimizer, names: Mapping[Any, str], shapes: Mapping[str, torch.Size], device: torch.device
) -> Behaviour:
    """`shapes` are those of the whole parameters. The optimizer itself stays as it is."""
    if not parameters_of(optimizer):
        return Behaviour(Reach.VALUE)
    shards = {name: parameter.shape for parameter, name in names.items()}
    may_keep_copies = any(tensor.shape in shards.values() for tensor in tensors_beside_state(optimizer))
    failure = ""
    for keeps_copies, tried in [(False, shapes), *[(True, shards)] * may_keep_copies]:
        try:
            with warnings.catch_warnings(action="ignore"), torch.compiler.set_stance("force_eager"):
                return _Trial(optimizer, names, tried, device, keeps_copies=keeps_copies).behaviour()
        except _Communicates:
            return Behaviour(Reach.OTHER_RANKS)
        except Exception as error:  # It is anyone's code.
            failure = failure or f"{type(error).__name__}: {error}"
    return Behaviour(Reach.UNKNOWN, failure=failure)


def is_figure(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.ndim == 0)


def is_elementwise_state(state: Any, shape: torch.Size) -> bool:
    """Whether each of its fields is a plain tensor with an entry for each value, or holds only numbers."""
    return all(
        (type(value) is Tensor and value.shape == shape) or all(tensor.numel() == 1 for tensor in tensors_in(value))
        for value in (state or {}).values()
    )


@dataclass(frozen=True)
class _Outcome:
    weights: dict[str, Tensor]  # at the start and after each step, along a new first dimension
    states: dict[str, list[Any]]
    options: list[float]  # the numbers in the groups
    draws: bool

    @property
    def has_moved(self) -> bool:
        return not all(torch.equal(weights[0], weights[-1]) for weights in self.weights.values())

    def agrees(self, other: "_Outcome", boxes: Mapping[str, Box]) -> bool:
        """Whether `other` has, for these boxes, made the same updates and counted the same numbers."""
        for name, box in boxes.items():
            ours, theirs = self.weights[name][(slice(None), *index(box))], other.weights[name]
            for step in range(1, len(ours)):
                rounding = 4 * torch.finfo().eps * ours[step].abs().max()
                update = (ours[step] - ours[step - 1]).abs().max()
                if (ours[step] - theirs[step]).abs().max() > _TOLERANCE * update + step * rounding:
                    return False
            if ours[0].ndim and not _are_close(_numbers(self.states[name]), _numbers(other.states[name])):
                return False
        return _are_close(self.options, other.options)


class _Trial:
    def __init__(
        self,
        optimizer: Optimizer,
        names: Mapping[Any, str],
        shapes: Mapping[str, torch.Size],
        device: torch.device,
        *,
        keeps_copies: bool,
    ) -> None:
        self._optimizer, self._device, self._keeps_copies = optimizer, device, keeps_copies
        self._parameters = {names[parameter]: parameter for parameter in parameters_of(optimizer)}
        largest = {
            (number, parameter.ndim): names[parameter]
            for number, group in enumerate(optimizer.param_groups)
            for parameter in sorted(group["params"], key=lambda p: (p.requires_grad, shapes[names[p]].numel()))
        }.values()
        self._real_shapes = shapes
        self._shapes = {
            name: _shrunk(
                shapes[name], _MOST_VALUES_OF_LARGEST if name in largest and not keeps_copies else _MOST_VALUES
            )
            for name in self._parameters
        }
        self._wholes = {name: whole(shape) for name, shape in self._shapes.items()}

    def behaviour(self) -> Behaviour:
        usual = self._run(self._wholes)
        if not all(weights.isfinite().all() for weights in usual.weights.values()):
            raise ArithmeticError("its updates are not finite")
        if not usual.has_moved:
            raise ArithmeticError("it updates nothing")
        if (reach := self._reach(usual)) == Reach.VALUE:
            with suppress(ArithmeticError, LookupError, ValueError, RuntimeError):  # It may have a last step.
                reach = self._reach(self._run(self._wholes, jumps=True), jumps=True)
        if draws := usual.draws or self._draws_in_real_dtypes():
            reach = max(reach, Reach.PARAMETER)
        state_bytes = {
            name: sum(tensor.itemsize for tensor in tensors_in(usual.states[name]) if tensor.shape == shape)
            for name, shape in self._shapes.items()
            if self._parameters[name].requires_grad
        }
        states = (state for each in usual.states.values() for state in each if isinstance(state, Mapping))
        keeps_figures = any(is_figure(value) for state in states for value in state.values())
        return Behaviour(reach, self._needs_gradients(), state_bytes, self._keeps_copies, draws, keeps_figures)

    def _draws_in_real_dtypes(self) -> bool:
        """Stochastic rounding does so only for 16-bit weights."""
        dtypes = {name: p.dtype for name, p in self._parameters.items() if p.is_floating_point() and p.itemsize == 2}
        with suppress(RuntimeError):  # The state that its constructor has made may be in fp32.
            return bool(dtypes) and self._run(self._wholes, dtypes=dtypes).draws
        return False

    def _reach(self, usual: _Outcome, *, jumps: bool = False) -> Reach:
        """Does a corner get the same update without the rest? And a parameter, whatever the values of the others?"""
        wholes = self._wholes
        corners = {name: tuple(span[len(span) // 2 :] for span in box) for name, box in wholes.items()}
        if all(is_elementwise_state(state, self._shapes[name]) for name in wholes for state in usual.states[name]):
            with suppress(RuntimeError, ValueError, IndexError, AssertionError):  # It counts on the whole shape.
                if usual.agrees(self._run(corners, jumps=jumps), corners):
                    return Reach.VALUE
        louder = set(list(wholes)[1::2])
        others = {name: box for name, box in wholes.items() if name not in louder}
        return Reach.PARAMETER if usual.agrees(self._run(wholes, louder=louder, jumps=jumps), others) else Reach.MODEL

    def _needs_gradients(self) -> bool:
        try:
            idle = self._run(self._wholes, is_idle=True)
        except Exception:
            return True
        has_more_state = len(tensors_in(idle.states)) > len(tensors_in(self._states_in(self._optimizer)))
        return has_more_state or idle.has_moved

    @torch.no_grad()
    def _run(
        self,
        boxes: Mapping[str, Box],
        *,
        louder: Collection[str] = (),
        jumps: bool = False,
        is_idle: bool = False,
        dtypes: Mapping[str, torch.dtype] | None = None,
    ) -> _Outcome:
        """Steps on a box of each small parameter. Every run draws the same values, but for those that are `louder`."""
        optimizer, generator = scratch_copy(self._optimizer), torch.Generator().manual_seed(0)

        def draw(name: str) -> Tensor:
            values = _uneven_noise(self._shapes[name], generator) * (-50 if name in louder else 1)
            return values[index(boxes[name])].to(self._device, (dtypes or {}).get(name)).contiguous()

        small = {name: nn.Parameter(0.1 * draw(name)) for name in boxes}
        for name, parameter in small.items():
            vars(parameter).update(attributes_of(self._parameters[name]))
        trends, history = {name: draw(name) for name in boxes}, {name: [p.clone()] for name, p in small.items()}
        self._start_afresh(optimizer, small)
        with rebound(optimizer, {self._parameters[name]: small[name] for name in small}):
            if callable(train := getattr(optimizer, "train", None)):
                train()
            counters, draws = list[Entry](), False
            for step, scale in enumerate(_SCALES[:1] if is_idle else _SCALES):
                if jumps and step == _STEPS_BEFORE_JUMP - 1:
                    counters = _reading(step, ((table, key) for table in tables_in(optimizer) for key in table))
                if jumps and step == _STEPS_BEFORE_JUMP:
                    for table, key in _reading(step, counters):
                        table[key] += _LATE_STEP - 1 - step
                for name, parameter in () if is_idle else small.items():
                    parameter.grad = scale * (trends[name] + draw(name))
                with seeded_everywhere(step, self._device):
                    before = _random_state(self._device)
                    with nullcontext() if step else _NoCollectives():
                        optimizer.step()
                    draws |= not torch.equal(_random_state(self._device), before)
                for name, parameter in small.items():
                    history[name].append(parameter.clone())
        states = self._states_in(optimizer)
        options = _numbers([{**group, "params": None} for group in optimizer.param_groups])
        return _Outcome({name: torch.stack(steps) for name, steps in history.items()}, states, options, draws)

    def _states_in(self, optimizer: Optimizer) -> dict[str, list[Any]]:
        tables = state_tables(optimizer)
        return {name: [table.get(parameter) for table in tables] for name, parameter in self._parameters.items()}

    def _start_afresh(self, optimizer: Optimizer, small: Mapping[str, Tensor]) -> None:
        """Keeps what a constructor has noted of each parameter, as far as that can be had in another shape."""
        for each in optimizers_in(optimizer):
            for group in each.param_groups:  # A warm-up starts at 0.
                if (rate := group.get("lr")) is not None:
                    group["lr"] = torch.full_like(rate, 0.01) if isinstance(rate, Tensor) else 0.01
        if self._keeps_copies:
            by_shape = {self._real_shapes[name]: parameter for name, parameter in small.items()}
            copies = [tensor for tensor in tensors_beside_state(optimizer) if tensor.shape in by_shape]
            rebind(optimizer, {tensor: torch.full_like(by_shape[tensor.shape], 0.01) for tensor in copies})
        for table in state_tables(optimizer):
            for name, parameter in self._parameters.items():
                if parameter in table:
                    table[parameter] = self._resized(table[parameter], name, small[name])

    def _resized(self, state: Any, name: str, small: Tensor) -> Any:
        like = self._parameters[name].shape, self._real_shapes[name]

        def resized(tensor: Tensor) -> Tensor:
            if not tensor.ndim:
                return tensor
            if tensor.shape in like:
                return torch.full_like(small, 0.01)
            lengths = dict(zip(self._real_shapes[name], small.shape, strict=True))  # as of a factor for each row
            return small.new_full([lengths.get(length, length) for length in tensor.shape], 0.01)

        return map_tensors(resized, state)


class _Communicates(Exception):
    pass


class _NoCollectives(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise _Communicates
        return func(*args, **kwargs or {})


def _random_state(device: torch.device) -> Tensor:
    return torch.cat([generator.get_state() for generator in default_generators(device)])


def _reading(count: int, entries: Iterable[Entry]) -> list[Entry]:
    """Those that hold this number. One that does so for two steps in a row counts steps."""

    def reads(value: object) -> bool:
        is_number = type(value) in (int, float) or (type(value) is Tensor and not value.ndim)
        return is_number and bool(value == count)

    return [(table, key) for table, key in entries if reads(table.get(key))]


def _shrunk(shape: torch.Size, most: int) -> torch.Size:
    sizes = list(shape)
    while torch.Size(sizes).numel() > most:
        sizes[sizes.index(max(sizes))] //= 2
    return torch.Size(sizes)


def _uneven_noise(shape: torch.Size, generator: torch.Generator) -> Tensor:
    """It fades along each dimension, so that no statistic of a corner is that of the whole."""
    values = torch.randn(shape, generator=generator, device="cpu")
    for dim, size in enumerate(shape):
        values.movedim(dim, -1).mul_(torch.logspace(0, -1, size, device="cpu"))
    return values


def _numbers(tree: Any) -> list[float]:
    return [*instances_in(float, tree), *(float(tensor) for tensor in tensors_in(tree) if not tensor.ndim)]


def _are_close(first: list[float], second: list[float]) -> bool:
    ours, theirs = torch.tensor(first), torch.tensor(second)
    return ours.shape == theirs.shape and torch.allclose(ours, theirs, _TOLERANCE, 0, equal_nan=True)
