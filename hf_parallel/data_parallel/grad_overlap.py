"""Summing the replicas' gradients while the last backward pass of a step is still running."""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from hf_parallel.engine.grad_sync import buckets, start_sum
from hf_parallel.weights.sharded import ShardedWeights


class OverlappedSum:
    """All ranks send the same buckets in the same order: each when it is ready, or else when the pass has ended.

    The first step only watches. A weight that is reached twice, as under reentrant checkpoints if blocks share it,
    is not ready at the first time, and then nothing is ever sent early.
    """

    def __init__(self, weights: ShardedWeights) -> None:
        self._weights, self._axis = weights, weights.mesh.copies
        self._sends_early: bool | None = None

    @staticmethod
    def suits(weights: ShardedWeights) -> bool:
        """Other axes have their own traffic in a backward pass; and sums in a wider type would need a second copy."""
        mesh = weights.mesh
        is_widened = any(mesh.copies.widened(p.new_empty(0)).dtype != p.dtype for p in _trained(weights))
        return mesh.copies.size > 1 and mesh.pp.size == mesh.cp.size == mesh.shards.size == 1 and not is_widened

    @contextmanager
    def around_last_backward(self) -> Iterator[None]:
        parameters = _trained(self._weights)[::-1]
        waiting, reached = deque(buckets(parameters)), Counter[Tensor]()
        used: dict[Tensor, bool] = {}
        finishers: list[Callable[[], None]] = []

        def send_next() -> None:
            gradients = []
            for parameter in waiting.popleft():
                used[parameter] = parameter.grad is not None
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                gradients.append(parameter.grad)
            finishers.append(start_sum(self._axis, gradients))

        def on_reached(parameter: Tensor, *_: object) -> None:
            if parameter in used:
                raise RuntimeError("A weight got more gradient after it had been sent. Set use_reentrant=False.")
            reached[parameter] += 1
            while self._sends_early and waiting and all(map(reached.get, waiting[0])):
                send_next()

        with ExitStack() as hooks:
            # A hook on the tensor would not hear of a gradient that an `Accumulator` has added.
            nodes = [get_gradient_edge(parameter).node for parameter in parameters]
            for parameter, node in zip(parameters, nodes, strict=True):
                hooks.callback(node.register_hook(partial(on_reached, parameter)).remove)
            yield
        self._sends_early = self._sends_early is not False and max(reached.values(), default=0) <= 1
        while waiting:
            send_next()
        for finish in finishers:
            finish()
        users = torch.tensor([used[parameter] for parameter in parameters], dtype=torch.int32)
        for parameter, count in zip(
            parameters, self._axis.sum_(users.to(self._weights.mesh.device)).tolist(), strict=True
        ):
            parameter.grad = parameter.grad if count else None


def _trained(weights: ShardedWeights) -> list[Tensor]:
    return [parameter for parameter in weights.parameters().values() if parameter.requires_grad]
