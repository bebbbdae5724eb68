"""Balancing stages: the estimated work and memory of each block, and the partition that evens them out."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise
from typing import Any

from torch import Tensor, nn

from hf_parallel.modeling.quantized import matrix_shapes
from hf_parallel.pipeline_parallel.tracer import Dataflow

# A stage may hold this many times an even share of the memory before that counts against it as work does.
_MEMORY_ALLOWANCE = 1.25


@dataclass(frozen=True)
class Cost:
    """Multiplications for each token in each pass, and the values that training keeps."""

    forward: float = 0
    to_inputs: float = 0
    to_weights: float = 0
    memory: float = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(*(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))

    @property
    def work(self) -> float:
        return self.forward + self.to_inputs + self.to_weights


def costs_of(model: nn.Module, flow: Dataflow, users: Mapping[Tensor, set[int]], stages_per_rank: int) -> list[Cost]:
    """Of each block, with what must run beside it: an embedding or tower before it, the head after the last."""
    last = len(flow.blocks) - 1
    trained_from = min((min(places) for parameter, places in users.items() if parameter.requires_grad), default=0)
    inside = {parameter for block in flow.blocks for parameter in block.module.parameters()}
    costs = [Cost()] * len(flow.blocks)
    for parameter, products in products_of(model).items():
        places = {min(place, last) for place in users[parameter]}
        # A frozen start of the model has no backward pass, and a frozen weight no gradient or optimizer state.
        has_backward = max(places) >= trained_from
        costs[max(places)] += Cost(products, products * has_backward, products * parameter.requires_grad)
        memory = parameter.numel() * (4 if parameter.requires_grad else 1)
        for place in places:  # The other stages of a rank can make room for an embedding or a head.
            costs[place] += Cost(memory=memory if parameter in inside else memory / stages_per_rank**2)
    return costs


def partition(costs: Sequence[Cost], stages: int, forbidden: Collection[int] = ()) -> list[range] | None:
    """Consecutive, non-empty ranges that make the heaviest stage lightest, and among such the most even ones.

    No stage starts at a `forbidden` place. None if that leaves too few places.
    """
    before = [Cost(), *accumulate(costs)]

    @cache
    def load(start: int, stop: int) -> float:
        work = (before[stop].work - before[start].work) / before[-1].work
        memory = (before[stop].memory - before[start].memory) / before[-1].memory
        return round(max(work, memory / _MEMORY_ALLOWANCE), 9)

    # For each number of leading blocks: the heaviest stage, the sum of squared loads, and where stages start.
    best: dict[int, tuple[float, float, tuple[int, ...]]] = {0: (0, 0, (0,))}
    for _ in range(stages):
        earlier, best = best, {}
        for stop in (place for place in range(1, len(costs) + 1) if place not in forbidden or place == len(costs)):
            options = [
                (max(heaviest, weight := load(start, stop)), squares + weight**2, (*starts, stop))
                for start, (heaviest, squares, starts) in earlier.items()
                if start < stop
            ]
            if options:
                best[stop] = min(options)
    return [range(*edges) for edges in pairwise(best[len(costs)][2])] if len(costs) in best else None


def products_of(model: nn.Module) -> dict[nn.Parameter, float]:
    """One for each weight, but none for a lookup, and a token meets only some of the stacked experts."""
    products: dict[nn.Parameter, float] = {}
    shapes = matrix_shapes(model)
    module: Any
    for module in model.modules():
        share = float(not isinstance(module, nn.Embedding))
        if hasattr(module, "is_concatenated"):
            share = getattr(module.config, "num_experts_per_tok", module.num_experts) / module.num_experts
        for parameter in module.parameters(recurse=False):
            count = shapes.get(parameter, parameter.shape).numel()
            products[parameter] = max(products.get(parameter, 0), share * count)
    return products
