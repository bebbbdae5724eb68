"""A script's hooks on parameters. In one process they see the whole gradient of the global batch, so here too."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from hf_parallel.weights.as_whole import AsWhole
from hf_parallel.weights.marks import write_back
from hf_parallel.weights.sharded import ShardedWeights

Hook = Callable[[Tensor], Tensor | None]


class GradHooks:
    """Silent during the passes of a step, and run once when the gradients have been all-reduced."""

    def __init__(self, weights: ShardedWeights, blocks: Iterable[nn.Module]) -> None:
        self._weights = weights
        in_blocks = {parameter for block in blocks for parameter in block.parameters()}
        # While a loss runs, FSDP has put all-gathered parameters of its own in the place of these.
        self._swapped = [n for n, p in weights.parameters().items() if isinstance(p, DTensor) and p not in in_blocks]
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
        for name in self._swapped:
            if (gathered := self._weights.attribute(name)) is not parameters[name]:
                _move_hooks(gathered, parameters[name])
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


def _move_hooks(source: Tensor, target: Tensor) -> None:
    registers = target.register_hook, target.register_post_accumulate_grad_hook
    for table, register in zip(_tables(source), registers, strict=True):
        for number, hook in (table or {}).items():
            if not _is_ours(hook):
                table[number] = _silent
                register(_until_removed(table, number, hook))


def _until_removed(table: dict[int, Hook], number: int, hook: Hook) -> Hook:
    return wraps(hook)(lambda tensor: hook(tensor) if number in table else None)


def _silent(_: Tensor) -> None:
    return None


def _is_ours(hook: Any) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("hf_parallel.")
