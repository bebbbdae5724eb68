"""A script's hooks on parameters. In one process they see the whole gradient of the global batch, so here too."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hf_parallel.weights.as_whole import AsWhole, write_back
from hf_parallel.weights.sharded import ShardedWeights

Hook = Callable[[Tensor], Tensor | None]


class GradHooks:
    """Silent during the passes of a step, and run once when the gradients have been all-reduced."""

    def __init__(self, weights: ShardedWeights) -> None:
        self._weights = weights
        self._silenced: dict[int, tuple[dict[int, Hook], Hook]] = {}  # by the number of the hook's handle

    @contextmanager
    def silenced(self, parameters: Mapping[str, nn.Parameter]) -> Iterator[None]:
        self.silence(parameters)
        try:
            yield
        finally:
            while self._silenced:
                number, (table, hook) = self._silenced.popitem()
                if number in table:
                    table[number] = hook

    def silence(self, parameters: Mapping[str, nn.Parameter]) -> None:
        """Each keeps its place in torch's table, so that it can be removed meanwhile."""
        for parameter in parameters.values():
            if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
                for table in filter(None, _tables(parameter)):
                    for number, hook in table.items():
                        if not _is_ours(hook):
                            self._silenced[number], table[number] = (table, hook), _silent

    @torch.no_grad()
    def run_on_gradients(self, parameters: Mapping[str, nn.Parameter]) -> None:
        """`parameters` are those with a hook on any rank. All ranks all-gather, as one alone may have it, to log."""
        weights, mode = self._weights, AsWhole(self._weights, "")
        for name, parameter in reversed(list(parameters.items())):
            if (shard := parameter.grad) is not None:
                gradient, mode.who = weights.specs[name].all_gather(shard, weights.mesh), f"a hook on {name}"
                for hook in list((parameter._backward_hooks or {}).values()):
                    with mode:  # The hook may look at the weight too.
                        changed = hook(gradient)
                    gradient = gradient if changed is None else changed
                if gradient.shape not in (weights.specs[name].shape, shard.shape):
                    raise ValueError(f"A hook on {name} has changed the shape of its gradient.")
                write_back(weights, name, shard, gradient)

    @torch.no_grad()
    def run_after_accumulation(self, parameters: Mapping[str, nn.Parameter]) -> None:
        mode = AsWhole(self._weights, "")
        for name, parameter in reversed(list(parameters.items())):
            mode.who = f"a hook on {name}"
            for hook in list((parameter._post_accumulate_grad_hooks or {}).values()):
                with mode:
                    hook(parameter)


def _tables(parameter: Tensor) -> tuple[Any, Any]:
    return parameter._backward_hooks, parameter._post_accumulate_grad_hooks


def _silent(_: Tensor) -> None:
    return None


def _is_ours(hook: Any) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("hf_parallel.")
