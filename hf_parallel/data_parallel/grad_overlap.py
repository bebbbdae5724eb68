"""All-reducing the replicas' gradients while the last backward pass of a step is still running."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.distributed.tensor import DTensor

from hf_parallel.distributed.buckets import buckets, start_all_reduce
from hf_parallel.distributed.mesh import Axis
from hf_parallel.distributed.shard_spec import local
from hf_parallel.ops.linear import GradAccumulator
from hf_parallel.utils.patching import temporarily

_MOST_COPIES = 4  # Buckets of 16-bit gradients travel as fp32 copies, so few may be on their way at once.


class GradOverlap:
    """All ranks send the same buckets in the same order: each when it is ready, or else when the passes have ended.

    The first step only counts how often a pass reaches each weight: twice if two stages or checkpoints share it.
    """

    def __init__(self, axis: Axis, accumulator: GradAccumulator) -> None:
        self._axis, self._accumulator = axis, accumulator
        self._visits: dict[Tensor, int] = {}  # in one pass, at most
        self.unused: set[Tensor] = set()  # in the last step, so this rank sent zeros

    @contextmanager
    def during(self, parameters: Sequence[Tensor], passes: int, fsdp_passes: int) -> Iterator[None]:
        """`parameters` are in the order of the backward pass. FSDP reduce-scatters in `fsdp_passes` of the `passes`."""
        parameters, self.unused = parameters if self._axis.size > 1 else [], set()
        counts = {parameter: fsdp_passes if isinstance(parameter, DTensor) else passes for parameter in parameters}
        waiting, reached, sent = deque(buckets(parameters)), Counter[Tensor](), set[Tensor]()
        finishers: deque[Callable[[], None]] = deque()

        def is_ready(parameter: Tensor) -> bool:
            is_through = parameter in self._visits and reached[parameter] >= self._visits[parameter] * counts[parameter]
            return is_through and not self._accumulator.postponed[parameter]

        def send(*, only_ready: bool = True) -> None:
            while waiting and (not only_ready or all(map(is_ready, reversed(waiting[0])))):
                sent.update(bucket := waiting.popleft())
                for parameter in (parameter for parameter in bucket if parameter.grad is None):
                    self.unused.add(parameter)
                    parameter.grad = torch.zeros_like(parameter)
                finishers.append(start_all_reduce(self._axis, [local(p.grad) for p in bucket if p.grad is not None]))
                if bucket[0].itemsize == 2 and len(finishers) > _MOST_COPIES:
                    finishers.popleft()()

        def on_reached(parameter: Tensor, *_: object) -> None:
            if parameter in sent:
                raise RuntimeError("A weight got more gradient after it had been sent. Set use_reentrant=False.")
            reached[parameter] += 1
            send()

        nodes = []
        with ExitStack() as hooks, temporarily(self._accumulator, "on_added", send):
            for parameter in parameters:
                if isinstance(parameter, DTensor):
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(on_reached))
                else:  # A hook on the tensor would not hear of a gradient that a `GradAccumulator` has added.
                    nodes.append(get_gradient_edge(parameter).node)  # It lives only while it is referred to.
                    hooks.enter_context(nodes[-1].register_hook(partial(on_reached, parameter)))
            yield
        self._visits = {p: max(self._visits.get(p, 1), -(-reached[p] // count)) for p, count in counts.items()}
        send(only_ready=False)
        for finish in finishers:
            finish()
