"""Sampling and scoring completions: TRL's own code, in a world that has one process for each data-parallel rank.

The ranks that share a batch all run it, as the model needs them. The first of them speaks for all in each gather, and
it alone calls the reward functions.
"""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import numpy
import torch
from accelerate.utils import operations, recursively_apply
from torch import Tensor, nn

from hf_parallel.distributed.mesh import Mesh
from hf_parallel.integrations.trl.view import AcceleratorView
from hf_parallel.utils.patching import temporarily
from hf_parallel.utils.pytree import checksum, map_tensors
from hf_parallel.utils.rng import default_generators, mix


class Rollout:
    """Of one batch of prompts. All ranks make it.

    TRL wants equally many prompts on each process. So a short batch goes to fewer ranks, and the others are spare: they
    run the first one's prompts, for nothing.
    """

    def __init__(self, prompts: list[Any], mesh: Mesh) -> None:
        self._mesh, data = mesh, mesh.dp
        self.prompts = mesh.model_parallel.broadcast_object(prompts)
        counts = data.all_gather_object(len(self.prompts))
        self._ranks = max(ranks for ranks in range(1, data.size + 1) if sum(counts) % ranks == 0)
        self.is_spare = data.rank >= self._ranks
        self._index = 0 if self.is_spare else data.rank
        self._speaks = mesh.model_parallel.rank == 0 and not self.is_spare
        self._is_rewarding = False
        if len(set(counts)) > 1:
            everyone = [prompt for part in data.all_gather_object(self.prompts) for prompt in part]
            each = len(everyone) // self._ranks
            self.prompts = everyone[self._index * each :][:each]

    def of_all(self, value: Any) -> list[Any]:
        """That of each data-parallel rank, in their order."""
        mine = (self._index, map_tensors(Tensor.cpu, value)) if self._speaks else None
        if self._is_rewarding and self._ranks < self._mesh.dp.size:
            raise ValueError(
                "A reward function gathers from all ranks, but some have no prompts in this short batch. Give the "
                "evaluation a number of completions that the data-parallel ranks divide."
            )
        ranks = self._mesh.dp if self._is_rewarding else self._mesh.world
        values = [value for _, value in sorted(filter(None, ranks.all_gather_object(mine)))]
        return map_tensors(lambda tensor: tensor.to(self._mesh.device), values)

    @contextmanager
    def running(self, trainer: Any) -> Iterator[None]:
        shown = {"num_processes": self._ranks, "process_index": self._index, "gather": self._gather}
        view = AcceleratorView(trainer.accelerator, **shown)
        with ExitStack() as stack:
            for owner in filter(None, (trainer, getattr(trainer, "vllm_generation", None))):
                stack.enter_context(temporarily(owner, "accelerator", view))
            # Behind Accelerate's functions, which a subclass's file has imported too.
            stack.enter_context(temporarily(operations, "_gpu_gather", self._gather))
            stack.enter_context(temporarily(operations, "_gpu_gather_object", self._gather_object))
            if hasattr(trainer, "reward_funcs"):
                stack.enter_context(temporarily(trainer, "reward_funcs", list(map(self._mine, trainer.reward_funcs))))
            generate = partial(self._generate_together, trainer, stack, trainer._generate)
            stack.enter_context(mock.patch.object(trainer, "_generate", generate))
            self._share_host_streams()
            self._take_first_stream(own=self._mesh.dp.rank)
            yield
        self._take_first_stream(own=0)

    def _share_host_streams(self) -> None:
        """TRL seeds them for each process, and a subclass may draw from them."""
        python, of_numpy = self._mesh.model_parallel.broadcast_object((random.getstate(), numpy.random.get_state()))
        random.setstate(python)
        numpy.random.set_state(of_numpy)

    def _take_first_stream(self, own: int) -> None:
        """Rank 0 draws what one process would. Other data ranks sample from their `own` streams, derived from that."""
        generators = default_generators(self._mesh.device)
        states = self._mesh.world.broadcast_object([generator.get_state() for generator in generators])
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
            if own:
                generator.manual_seed(mix(checksum(states), own))

    def _gather(self, tensors: Any) -> Any:
        return recursively_apply(lambda x: torch.cat(self.of_all(torch.atleast_1d(x.detach().clone()))), tensors)

    def _gather_object(self, entries: Any) -> list[Any]:
        return [entry for part in self.of_all(entries) for entry in part]

    def _generate_together(
        self, trainer: Any, stack: ExitStack, stock: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """The first rank's result counts, as a `rollout_func` may sample in a way of its own.

        From here on TRL pads as for the rows of all ranks. It gives no positions, so left padding changes them.
        """
        result = stock(*args, **kwargs)
        theirs = self._mesh.model_parallel.broadcast_object(map_tensors(Tensor.cpu, result))
        result = result if self._mesh.model_parallel.rank == 0 else theirs
        if self._mesh.dp.size == 1:
            return result
        longest = map(max, zip(*self.of_all([max(map(len, rows)) for rows in result[:2]]), strict=True))
        multiple, stock_pad = trainer.pad_to_multiple_of or 1, _trl_utils().pad
        left, right = (-(-length // multiple) * multiple for length in longest)

        def pad(*args: Any, **kwargs: Any) -> Tensor:
            if "pad_to_multiple_of" in kwargs:
                kwargs["pad_to_multiple_of"] = left if kwargs.get("padding_side") == "left" else right
            return stock_pad(*args, **kwargs)

        # Only with a multiple does TRL pad token types like the prompts.
        stack.enter_context(temporarily(trainer, "pad_to_multiple_of", multiple))
        for file in (sys.modules.get(kind.__module__) for kind in type(trainer).__mro__):
            if getattr(file, "pad", None) is stock_pad:
                stack.enter_context(temporarily(file, "pad", pad))
        return result

    def _mine(self, reward: Any) -> Any:
        if isinstance(reward, nn.Module) or (self._speaks and _trl_utils().is_async_callable(reward)):
            return reward
        return partial(self._rewarding, reward) if self._speaks else _no_reward

    def _rewarding(self, function: Callable[..., Any], **kwargs: Any) -> Any:
        """Its own gathers are among the ranks that call it."""
        with temporarily(self, "_is_rewarding", True):
            return function(**kwargs)


def _trl_utils() -> Any:
    return sys.modules["trl.trainer.utils"]


def _no_reward(prompts: list[Any], **_: Any) -> list[float]:
    return [0.0] * len(prompts)
