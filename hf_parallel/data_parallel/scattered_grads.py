"""Gradients under `shard_optimizer`: each replica gets the sum of its own portion only.

Clipping and the update need no more. A script may still read `.grad`, so it finds a `_Scattered` there, whose first use
all-gathers the gradients.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from hf_parallel.data_parallel.portions import Portioned, Portions, all_gather_, start_reduce_scatter
from hf_parallel.distributed.buckets import start_all_reduce
from hf_parallel.distributed.mesh import Axis
from hf_parallel.distributed.shard_spec import local
from hf_parallel.utils.pytree import map_instances
from hf_parallel.weights.as_whole import as_shards
from hf_parallel.weights.sharded import ShardedWeights


class ScatteredGradients:
    """It does nothing for a parameter until an optimizer has given it portions."""

    def __init__(self, weights: ShardedWeights) -> None:
        self._weights = weights
        self.portions: dict[Any, Portions] = {}

    def scatter(self, portions: Mapping[Any, Portions]) -> None:
        """From the next step on. Gradients that are there in other portions become whole."""
        if changed := {
            p: each for p, each in portions.items() if each.replicas.size > 1 and self.portions.get(p) != each
        }:
            self._make_whole()
            self.portions |= changed

    def start_sum(self, replicas: Axis, parameters: Sequence[Tensor]) -> Callable[[], None]:
        """Reduce-scatter the gradients that have portions, and all-reduce the others."""
        plain = [local(p.grad) for p in parameters if p not in self.portions and p.grad is not None]
        finishers = [start_all_reduce(replicas, plain)] if plain else []
        if portioned := self._gradients(parameters):
            finishers.append(start_reduce_scatter(replicas, portioned))

        def finish() -> None:
            for each in finishers:
                each()

        return finish

    @contextmanager
    def bare(self) -> Iterator[set[str]]:
        """For code that knows of portions. Gives the names of the gradients of which it sees no more."""
        covers = self._uncover()
        try:
            yield {name for name, p in self._weights.parameters().items() if p in covers} if covers else set()
        finally:
            for parameter, cover in covers.items():
                if _stored(parameter) is cover.portion:
                    _store(parameter, cover)

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Around a step, which adds its portions to those of the gradients that are there."""
        self._keep_only_portions(self.portions.keys() - self._uncover().keys())
        try:
            yield
        finally:
            for parameter in (parameter for parameter in self.portions if parameter.grad is not None):
                _store(parameter, _Scattered(_stored(parameter), self._make_whole))

    @contextmanager
    def whole(self, parameters: Iterable[Tensor]) -> Iterator[None]:
        """Inside a step. All replicas call this."""
        all_gather_(self._gradients(parameters := list(parameters)))
        yield
        self._keep_only_portions(parameters)

    def _gradients(self, parameters: Iterable[Any]) -> Portioned:
        return [(local(p.grad), self.portions[p]) for p in parameters if p in self.portions and p.grad is not None]

    def _keep_only_portions(self, parameters: Iterable[Tensor]) -> None:
        for values, portions in self._gradients(parameters):
            portions.zero_the_others(values)

    def _covers(self) -> dict[Any, "_Scattered"]:
        return {p: stored for p in self.portions if isinstance(stored := _stored(p), _Scattered)}

    def _uncover(self) -> dict[Any, "_Scattered"]:
        for parameter, cover in (covers := self._covers()).items():
            _store(parameter, cover.portion)
        return covers

    @as_shards()
    @torch.no_grad()
    def _make_whole(self) -> None:
        if self._covers():
            what, groups = "the code that reads a gradient with shard_optimizer", ("replicate", "expert_replicate")
            self._weights.mesh.check_all_call(what, groups, "Only print or log on one rank.")
            all_gather_(self._gradients(covers := self._uncover()))
            for cover in covers.values():
                cover.make_whole = None


class _Scattered(Tensor):
    """Stands for a whole gradient. Its `portion` has that shape, and zeros where other replicas have the values."""

    portion: Tensor
    make_whole: Callable[[], None] | None  # None once it is whole

    __torch_function__ = torch.nn.Parameter.__torch_function__

    def __new__(cls, portion: Tensor, make_whole: Callable[[], None]) -> Self:
        options: dict[str, Any] = {"strides": portion.stride(), "dtype": portion.dtype, "device": portion.device}
        scattered: Any = Tensor._make_wrapper_subclass(cls, portion.shape, **options)
        scattered.portion, scattered.make_whole = portion, make_whole
        return scattered

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = map_instances(cls, cls._whole, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _whole(self) -> Tensor:
        if self.make_whole:
            self.make_whole()
        if self.make_whole:
            raise ValueError(
                "With shard_optimizer, a gradient that was kept from an earlier step is incomplete. Keep a clone."
            )
        return self.portion

    # These do not pass the dispatcher.

    @property
    def data(self) -> Tensor:
        return self._whole().data

    @data.setter
    def data(self, values: Tensor) -> None:
        self._whole().data = values

    def numpy(self, *, force: bool = False) -> Any:
        return self._whole().numpy(force=force)

    def tolist(self) -> Any:
        return self._whole().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._whole().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._whole().clone()


def _stored(parameter: Tensor) -> Any:
    gradient = parameter.grad
    return gradient._local_tensor if isinstance(gradient, DTensor) else gradient


def _store(parameter: Tensor, values: Tensor) -> None:
    if isinstance(parameter.grad, DTensor):
        parameter.grad._local_tensor = values
    else:
        parameter.grad = values
