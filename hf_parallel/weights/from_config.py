"""Building a model from its config with no memory for its matrices.

The model's constructor and `_init_weights` run as usual. What they do to a matrix is noted, and each rank later draws
just its boxes. Vectors and buffers, RoPE's among them, are small and are made for real.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import initialization

from hf_parallel.distributed.shard_spec import Box, index
from hf_parallel.utils.patching import temporarily
from hf_parallel.utils.rng import seeded
from hf_parallel.utils.torch_function import function_name
from hf_parallel.weights import init
from hf_parallel.weights.lazy_tensor import LazyTensor

_FILLS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(init, name) for name in initialization.TORCH_INIT_FUNCTIONS if hasattr(init, name)},
    "zero_": init.zeros_,
    "fill_": init.constant_,
}
_ARITHMETIC = {"mul_", "div_", "add_", "sub_"}


def from_config(auto_class: Any, config: Any, seed: int, **kwargs: Any) -> Any:
    build = partial(getattr(auto_class, "from_config", None) or auto_class._from_config, config, **kwargs)
    # A matrix whose values come from its constructor, as with `torch.randn`, is made for real in a further attempt.
    real: set[int] = set()
    while True:
        model, unfilled = _attempt(build, seed, real)
        if not unfilled:
            return model
        real |= unfilled


def _attempt(build: Callable[[], nn.Module], seed: int, real: set[int]) -> tuple[nn.Module | None, set[int]]:
    """Matrices are numbered as they are made, and those in `real` stay so. Also returns those that lack values."""
    made: list[Tensor] = []

    def postponed(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if parameter.ndim < 2 or any(parameter is earlier for earlier in made):
            return parameter
        if len(made) not in real:
            lazy = LazyTensor.of(parameter.shape, parameter.dtype, _Unfilled(len(made)))
            parameter = nn.Parameter(lazy, parameter.requires_grad)
        made.append(parameter)
        return parameter

    with (
        seeded(seed, torch.device("cpu")),
        torch.device("cpu"),
        register_module_parameter_registration_hook(postponed),
        temporarily(LazyTensor, "postpone", _note),
        mock.patch.dict(initialization.TORCH_INIT_FUNCTIONS, {n: f for n, f in _FILLS.items() if hasattr(init, n)}),
    ):
        try:
            model = build()
        except _NotFilled as error:
            return None, {error.args[0]}
    used = {id(parameter) for parameter in model.parameters()}
    readers = [parameter.read for parameter in made if id(parameter) in used and isinstance(parameter, LazyTensor)]
    return model, {reader.number for reader in readers if isinstance(reader, _Unfilled)}


class _NotFilled(Exception):
    """A matrix was used with the values that its constructor gave it."""


@dataclass(frozen=True)
class _Unfilled:
    """The reader of a matrix that has not been initialised."""

    number: int

    def __call__(self, box: Box) -> Tensor:
        raise _NotFilled(self.number)


def _note(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name, kwargs = function_name(func), dict(kwargs)
    tensor, *rest = args or [kwargs.pop("tensor", None)]
    if not isinstance(tensor, LazyTensor):
        return None
    is_plain = not any(isinstance(value, Tensor) for value in (*rest, *kwargs.values()))
    if name == "detach" and not isinstance(tensor, nn.Parameter):
        return LazyTensor.of(tensor.shape, tensor.dtype, tensor.read)
    if name == "data" and not rest:
        return tensor
    if name in _FILLS and is_plain:
        return _FILLS[name](tensor, *rest, **kwargs)
    if isinstance(tensor.read, _Unfilled):
        raise _NotFilled(tensor.read.number)
    if name in _ARITHMETIC and is_plain:
        before = tensor.read
        tensor.read = lambda box: func(before(box), *rest, **kwargs)
        return tensor
    if name == "__getitem__" and type(rest[0]) is int:
        return _editable_row(tensor, rest[0] % len(tensor))
    return None


def _editable_row(matrix: LazyTensor, number: int) -> Tensor:
    """A real row. Whatever is written to it replaces that row in later reads, until the matrix is filled anew."""
    before = matrix.read
    row = before((range(number, number + 1), *map(range, matrix.shape[1:])))[0]

    def read(box: Box) -> Tensor:
        values = before(box)
        if number in box[0]:
            values[number - box[0].start] = row[index(box[1:])]
        return values

    matrix.read = read
    return row
