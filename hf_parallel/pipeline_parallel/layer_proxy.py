"""Stand-ins for the blocks in a model's lists, through which a pipeline decides what each call of a block does."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

from hf_parallel.pipeline_parallel.tracer import Block
from hf_parallel.utils.patching import temporarily

Lists = Mapping[nn.ModuleList, Mapping[str, Any]]  # what each list of blocks is to hold, by key


class LayerProxies:
    """A stand-in calls `call` with its block's place, and then its own arguments."""

    def __init__(self, blocks: Sequence[Block], call: Callable[..., Any]) -> None:
        self._blocks, self._call = blocks, call
        self.original: Lists = {block.stack: dict(block.stack._modules) for block in blocks}

    def lists(self, held: Collection[int]) -> Lists:
        """Only the blocks at the places `held` count as modules of the model."""
        proxies = {
            block.module: LayerProxy(block.module, partial(self._call, place), holds=place in held)
            for place, block in enumerate(self._blocks)
        }
        return {
            stack: {key: proxies[block] for key, block in blocks.items() if block in proxies}
            for stack, blocks in self.original.items()
        }

    def drop_all_but(self, held: Collection[int]) -> None:
        for stack, proxies in self.lists(held).items():
            stack._modules.update({key: proxy for key, proxy in proxies.items() if not proxy._modules})


@contextmanager
def holding(lists: Lists) -> Iterator[None]:
    with ExitStack() as swaps:
        for stack, blocks in lists.items():
            swaps.enter_context(temporarily(stack, "_modules", {**stack._modules, **blocks}))
        yield


class LayerProxy(nn.Module):
    """Models read attributes of their blocks, and get those of the real one."""

    def __init__(self, block: nn.Module, forward: Callable[..., Any], *, holds: bool) -> None:
        super().__init__()
        self.forward = forward
        (self._modules if holds else vars(self))["block"] = block

    def __getattr__(self, name: str) -> Any:
        return self._modules["block"] if name == "block" else getattr(self.block, name)
