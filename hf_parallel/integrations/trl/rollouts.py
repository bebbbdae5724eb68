"""Sampling and scoring completions: TRL's own code, in a world that has one process for each data-parallel rank.

The ranks that share a batch all run it, as the model needs them. The first of them speaks for all in each gather, and
it alone calls the reward functions.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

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
        if len(set(counts)) > 1:
            everyone, each = (
                [x for part in data.all_gather_object(self.prompts) for x in part],
                sum(counts) // self._ranks,
            )
            self.prompts = everyone[self._index * each :][:each]

    def of_all(self, value: Any) -> list[Any]:
        """That of each data-parallel rank, in their order."""
        mine = (self._index, map_tensors(Tensor.cpu, value)) if self._speaks else None
        values = [value for _, value in sorted(filter(None, self._mesh.world.all_gather_object(mine)))]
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
            if hasattr(trainer, "reward_funcs") and not self._speaks:
                functions = [each if isinstance(each, nn.Module) else _no_reward for each in trainer.reward_funcs]
                stack.enter_context(temporarily(trainer, "reward_funcs", functions))
            if function := getattr(trainer, "rollout_func", None):
                stack.enter_context(temporarily(trainer, "rollout_func", partial(self._as_the_first, function)))
            self._take_first_stream(own=self._mesh.dp.rank)
            yield
        self._take_first_stream(own=0)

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

    def _as_the_first(self, function: Callable[..., Any], *args: Any) -> Any:
        """All call it, as it may use the model. It may also sample in a way of its own."""
        return self._mesh.model_parallel.broadcast_object(function(*args))


def _no_reward(prompts: list[Any], **_: Any) -> list[float]:
    return [0.0] * len(prompts)
