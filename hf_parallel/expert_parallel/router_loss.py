"""The load-balancing loss of the tokens of all data-parallel ranks together, as one process computes it.

It is the dot product of two means over tokens: how often each expert is chosen, and the probability that it gets. So
one all-reduce of their sums gives it. That takes the place of a model's own function once the two were seen to agree.
"""

import importlib
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial, update_wrapper
from typing import Any

import torch
from torch import Tensor

from hf_parallel.distributed.collectives import all_reduce, all_reduce_grad
from hf_parallel.distributed.mesh import Axis, Mesh
from hf_parallel.utils.patching import around_forward, layers_of, temporarily
from hf_parallel.utils.pytree import instances_in, map_instances, tensors_in
from hf_parallel.utils.torch_function import function_name

_FUNCTION = "load_balancing_loss_func"
_MIXTRAL = "transformers.models.mixtral.modeling_mixtral"  # TRL takes the function from here, for every family.
_LEAVING_THE_LOSS = ("detach", "data")


class UnknownRouterLoss(ValueError):
    """The model has computed one in another way. So the step starts again, and treats its loss like a user's."""


class RouterTerm(Tensor):
    """A router loss, or a multiple of one. Every rank has the same, so a loss that ranks add up takes only a share.

    In `loss + 0.01 * term`, the product is still whole. The sum takes 1 / ranks of it, if `loss` is such a loss.
    """

    share: Callable[[Sequence[Tensor]], Tensor | float]  # given the tensors with which it is joined

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = args, kwargs or {}
        share, others = instances_in(cls, given)[0].share, [x for x in tensors_in(given) if not isinstance(x, cls)]
        with torch._C.DisableTorchFunctionSubclass():
            factor = share(others) if others else 1.0
            scaled = (lambda x: x) if isinstance(factor, float) else (lambda x: x * factor)
            args, kwargs = map_instances(cls, lambda term: scaled(term.as_subclass(Tensor)), given)
        result = func(*args, **kwargs)
        if others or type(result) is not Tensor or function_name(func) in _LEAVING_THE_LOSS:
            return result
        return _as_term(result, share)


@dataclass
class _MicroBatch:
    has_tokens: bool  # A dummy has none that count.
    has_weight: bool
    is_summed: Callable[[Sequence[Tensor]], bool]  # whether ranks add up a loss of these terms without weights
    made: list[Tensor] = field(default_factory=list)


class RouterLoss:
    def __init__(self, model: Any, mesh: Mesh, defer: Callable[[ValueError], None]) -> None:
        self._model, self._defer = model, defer
        files = {kind.__module__ for part in model.modules() for kind in type(part).__mro__}
        self._files = [sys.modules[name] for name in files if _FUNCTION in vars(sys.modules.get(name, sys))]
        configs = (getattr(part, "config", None) for part in model.modules())
        if self._files or any(hasattr(config, "output_router_logits") for config in configs):
            self._files.append(importlib.import_module(_MIXTRAL))
        self._ranks = mesh.apart("dp") if self._files else Axis()
        self.is_unknown = False  # as all ranks have heard
        self._running: _MicroBatch | None = None
        if self.ranks_meet:
            around_forward(model, self._checking_output)
        if self.ranks_meet and hasattr(model, "generate"):  # Ranks would make different numbers of calls.
            model.generate = update_wrapper(partial(self._paused, model.generate), model.generate)

    @property
    def ranks_meet(self) -> bool:
        return self._ranks.size > 1

    @contextmanager
    def across_ranks(
        self, has_tokens: bool, has_weight: bool, is_summed: Callable[[Sequence[Tensor]], bool]
    ) -> Iterator[Callable[[Tensor], Tensor]]:
        """Around the loss of a micro-batch. Gives a function that ties its term to the backward pass's all-reduce."""
        running = _MicroBatch(has_tokens, has_weight, is_summed)
        with self._replaced(self._of_all_ranks), temporarily(self, "_running", running):
            yield lambda term: sum((0 * loss for loss in running.made if loss.requires_grad), term)

    @contextmanager
    def left_out(self) -> Iterator[None]:
        """For trials of whether the rest of a loss adds up."""
        with self._replaced(lambda stock, *args, **kwargs: _zero_like(stock(*args, **kwargs))):
            yield

    @contextmanager
    def _replaced(self, replacement: Callable[..., Any]) -> Iterator[None]:
        # A patched `forward`, such as Liger's, has imported the function into a file of its own.
        forwards = (*layers_of(self._model.forward), *layers_of(type(self._model).forward)) if self._files else ()
        spaces = [*map(vars, self._files), *(getattr(forward, "__globals__", {}) for forward in forwards)]
        with ExitStack() as stack:
            for names in {id(names): names for names in spaces if _FUNCTION in names}.values():
                if _is_the_usual_one(stock := names[_FUNCTION]):
                    stack.callback(names.__setitem__, _FUNCTION, stock)
                    names[_FUNCTION] = partial(_call, replacement, stock)
            yield

    def _checking_output(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        if self._running and isinstance(output, dict) and not self.is_unknown:
            losses = tensors_in([value for name, value in output.items() if name.endswith("aux_loss")])
            if not all(isinstance(loss, RouterTerm) for loss in losses):
                self._defer(UnknownRouterLoss())
        return output

    def _paused(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with temporarily(self, "_running", None):
            return function(*args, **kwargs)

    def _of_all_ranks(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if (running := self._running) is None or not self.ranks_meet:
            return _as_term(stock(*args, **kwargs), lambda _: 1.0)
        given = inspect.signature(stock).bind(*args, **kwargs)
        given.apply_defaults()
        logits, experts, top_k, mask = given.args
        sums = _sums(logits, top_k, mask) * running.has_tokens
        sums = torch.cat([sums, sums.new_full((1,), running.has_weight)])
        # Each rank's loss has the same term, so the gradient of a sum is that of all of them.
        sums, ranks = all_reduce_grad(all_reduce(sums, self._ranks), self._ranks).split([len(sums) - 1, 1])
        running.made.append(loss := _loss(sums, experts))
        share = 1 / ranks.detach()[0].clamp(min=1)
        return _as_term(loss, lambda others: share if running.is_summed(others) else 1.0)


def _call(replacement: Callable[..., Any], stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not tensors_in(args[:1] or kwargs.get("gate_logits")):
        return stock(*args, **kwargs)
    with torch._C.DisableTorchFunction():  # A tracer of the loss is to take the result as given.
        return replacement(stock, *args, **kwargs)


def _sums(logits: Sequence[Tensor], top_k: int, mask: Tensor | None) -> Tensor:
    """Over the tokens of all layers: each expert's choices, then each one's probability, and last their number."""
    totals = []
    for layer in logits:
        probabilities = layer.softmax(-1)
        is_real = layer.new_ones(len(layer), dtype=torch.float32) if mask is None else mask.flatten().float()
        chosen = probabilities.topk(top_k).indices.flatten()
        choices = is_real.new_zeros(layer.shape[-1]).scatter_add_(0, chosen, is_real.repeat_interleave(top_k))
        totals.append(torch.cat([choices, (probabilities.float() * is_real[:, None]).sum(0), is_real.sum()[None]]))
    return torch.stack(totals).sum(0)


def _loss(sums: Tensor, experts: int) -> Tensor:
    choices, probabilities = (sums[:-1] / sums[-1].clamp(min=1)).chunk(2)
    return experts * (choices * probabilities).sum()


@cache
def _is_the_usual_one(function: Callable[..., Any]) -> bool:
    generator, mask = torch.Generator().manual_seed(0), torch.tensor([[1, 1, 1], [1, 0, 0]], device="cpu")
    logits = tuple(torch.randn(6, 5, generator=generator, device="cpu") for _ in range(2))
    with suppress(Exception):  # It may take other arguments.
        return len(inspect.signature(function).parameters) == 4 and all(
            torch.allclose(function(logits, 5, 2, each), _loss(_sums(logits, 2, each), 5)) for each in (None, mask)
        )
    return False


def _as_term(loss: Any, share: Callable[[Sequence[Tensor]], Tensor | float]) -> Any:
    if isinstance(loss, Tensor):
        loss = loss.as_subclass(RouterTerm)
        loss.share = share
    return loss


def _zero_like(loss: Any) -> Any:
    return _as_term(torch.zeros_like(loss), lambda _: 1.0) if isinstance(loss, Tensor) else loss
