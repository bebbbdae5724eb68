"""All-reducing the replicas' gradients while the last backward pass of a step is still running."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge
from torch.distributed.tensor import DTensor

from hf_parallel.data_parallel.scattered_grads import ScatteredGradients
from hf_parallel.distributed.buckets import buckets
from hf_parallel.distributed.mesh import Axis
from hf_parallel.ops.linear import GradAccumulator
from hf_parallel.utils.patching import temporarily
from hf_parallel.utils.profiling import phase

_MOST_COPIES = 4  # Buckets of 16-bit or of scattered gradients travel as copies, so few may be on their way at once.


@dataclass(slots=True)
class _Weight:
    """Its gradient's progress in a step."""

    parameter: Tensor
    node: Node | None  # which lives only while it is referred to
    visits: int = 0  # in one pass, at most; 0 until a step has shown it
    passes: int = 0
    reached: int = 0
    is_sent: bool = False


class GradOverlap:
    """All ranks send the same buckets in the same order: each when it is ready, or else when the passes have ended.

    The first step only counts how often a pass reaches each weight: twice if two stages or checkpoints share it.
    """

    def __init__(
        self, axis: Axis, accumulator: GradAccumulator, scattered: ScatteredGradients, *, may_wait: bool
    ) -> None:
        # If ranks meet in the backward pass, one that waited there for a bucket could keep its sender waiting.
        self._axis, self._accumulator, self._scattered, self._may_wait = axis, accumulator, scattered, may_wait
        self._weights: dict[int, _Weight] = {}
        self._kinds: list[tuple[int, torch.dtype]] = []  # of the parameters from which `_buckets` was made
        self._buckets: list[list[_Weight]] = []
        self._waiting: deque[list[_Weight]] = deque()
        self._finishers: deque[Callable[[], None]] = deque()
        self.unused: set[Tensor] = set()  # in the last step, so this rank sent zeros

    @contextmanager
    def during(self, parameters: Sequence[Tensor], passes: int, fsdp_passes: int) -> Iterator[None]:
        """`parameters` are in the order of the backward pass. FSDP reduce-scatters in `fsdp_passes` of the `passes`."""
        self._follow(parameters if self._axis.size > 1 else [])
        self._waiting, self._finishers, self.unused, hooks = deque(self._buckets), deque(), set(), []
        for weight in self._weights.values():
            weight.passes, weight.reached, weight.is_sent = passes if weight.node else fsdp_passes, 0, False
            # A hook on a plain tensor would not hear of a gradient that a `GradAccumulator` has added.
            register = weight.node.register_hook if weight.node else weight.parameter.register_post_accumulate_grad_hook
            hooks.append(register(partial(self._on_reached, weight)))
        try:
            with temporarily(self._accumulator, "on_added", partial(self._on_added, self._accumulator.on_added)):
                yield
        finally:
            for hook in hooks:
                hook.remove()
        for weight in self._weights.values():
            weight.visits = max(weight.visits, 1, -(-weight.reached // weight.passes))
        while self._waiting:
            self._send(self._waiting.popleft())
        while self._finishers:
            self._finish_oldest()

    def _follow(self, parameters: Sequence[Tensor]) -> None:
        """A script may freeze weights or change their dtype between steps."""
        if (kinds := [(id(parameter), parameter.dtype) for parameter in parameters]) != self._kinds:
            nodes = [None if isinstance(p, DTensor) else get_gradient_edge(p).node for p in parameters]
            self._kinds, self._weights = kinds, {id(p): _Weight(p, n) for p, n in zip(parameters, nodes, strict=True)}
            self._buckets = [[self._weights[id(p)] for p in bucket] for bucket in buckets(parameters)]

    def _on_reached(self, weight: _Weight, *_: object) -> None:
        if weight.is_sent:
            raise RuntimeError("A weight got more gradient after it had been sent. Set use_reentrant=False.")
        weight.reached += 1
        self._send_ready()

    def _on_added(self, of_other_groups: Callable[[], None]) -> None:
        of_other_groups()
        self._send_ready()

    def _send_ready(self) -> None:
        while self._waiting and all(map(self._is_ready, reversed(self._waiting[0]))):
            if self._must_wait_after(self._waiting[0]) and not self._may_wait:
                return
            self._send(self._waiting.popleft())

    def _must_wait_after(self, bucket: list[_Weight]) -> bool:
        first = bucket[0].parameter
        is_copied = first in self._scattered.portions or (self._axis.size > 2 and first.itemsize == 2)
        return is_copied and len(self._finishers) >= _MOST_COPIES

    def _is_ready(self, weight: _Weight) -> bool:
        is_through = 0 < weight.visits * weight.passes <= weight.reached
        return is_through and not (self._accumulator.postponed and self._accumulator.postponed[weight.parameter])

    def _send(self, bucket: list[_Weight]) -> None:
        must_wait = self._must_wait_after(bucket)
        for weight in bucket:
            if weight.parameter.grad is None:
                self.unused.add(weight.parameter)
                weight.parameter.grad = torch.zeros_like(weight.parameter)
            weight.is_sent = True
        with phase("grad_bucket_start"):
            self._finishers.append(self._scattered.start_sum(self._axis, [weight.parameter for weight in bucket]))
        if must_wait:
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        with phase("grad_bucket_wait"):
            self._finishers.popleft()()
