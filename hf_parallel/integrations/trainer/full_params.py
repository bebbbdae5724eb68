"""`summon_full_params`: reading and writing whole weights and gradients."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import nn

from hf_parallel.integrations.prepare import prepared
from hf_parallel.weights.as_whole import AsWhole, as_shards
from hf_parallel.weights.marks import is_marked
from hf_parallel.weights.sharded import ShardedWeights

_NAME = "summon_full_params"


@contextmanager
def summon_full_params(model: nn.Module, *, with_grads: bool = False) -> Iterator[Mapping[str, nn.Parameter]]:
    """Give a mapping from the name of each of the model's parameters to the whole parameter, under any layout or none.

    A parameter is all-gathered when it is first looked up, and kept until the block ends. Changes that were made to it
    are then written back to the shards. All ranks must look up the same names in one order, and make the same changes.

    Args:
        model: The model that was given to the Trainer or to `plugin.prepare`, or a copy of it.
        with_grads: Whether to all-gather and write back each parameter's `grad` too.
    """
    if (parallel := prepared(model)) is None or not parallel.weights.is_spread:
        if parallel is None and any(map(is_marked, model.parameters())):
            raise ValueError(f"This is a part of a sharded model. Give {_NAME} the whole model, and look up the names.")
        yield _Held(model)
        return
    if parallel.is_running:
        raise ValueError(
            f"{_NAME} cannot be used inside the model or the loss. Use it between steps, or in a callback."
        )
    full = _Gathered(parallel.weights, with_grads)
    with AsWhole(parallel.weights, f"the body of {_NAME}"):  # as scripts for FSDP go on using the model's attributes
        yield full
    full.write_back()


class _Held(dict[str, nn.Parameter]):
    """Like `named_parameters`, it lists a tied weight once. Its other names can be looked up."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model.named_parameters())
        self._under_all_names = dict(model.named_parameters(remove_duplicate=False))

    def __missing__(self, name: str) -> nn.Parameter:
        return self._under_all_names[name]


class _Gathered(Mapping[str, nn.Parameter]):
    def __init__(self, weights: ShardedWeights, with_grads: bool) -> None:
        self._weights, self._with_grads, self._shards = weights, with_grads, weights.parameters()
        self._wholes: dict[str, nn.Parameter] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights.parameter_names)

    def __len__(self) -> int:
        return len(self._weights.parameter_names)

    def __contains__(self, name: object) -> bool:
        return name in self._weights.names and self._weights.names[str(name)] in self._weights.parameter_names

    @as_shards()
    def __getitem__(self, name: str) -> nn.Parameter:
        if name not in self:
            raise KeyError(name)
        if (name := self._weights.names[name]) not in self._wholes:
            mesh, shard = self._weights.mesh, self._shards.get(name)
            mesh.check_all_call(f"{_NAME} for {name}", ("tp", "ep", "fsdp", "pp"), "Only print or log on one rank.")
            is_trained = mesh.pp.broadcast_object(shard is not None and shard.requires_grad, self._holder(name))
            whole = self._wholes[name] = nn.Parameter(self._weights.all_gather(name, shard), is_trained)
            if self._with_grads:
                whole.grad = self._weights.all_gather(name, None if shard is None else shard.grad)
        return self._wholes[name]

    @as_shards()
    def write_back(self) -> None:
        for name, whole in self._wholes.items():
            if (shard := self._shards.get(name)) is None:
                continue
            self._weights.fill(name, shard, whole)
            if self._with_grads and whole.grad is None:
                shard.grad = None
            elif self._with_grads and whole.grad is not None:
                shard.grad = torch.empty_like(shard) if shard.grad is None else shard.grad
                self._weights.fill(name, shard.grad, whole.grad)

    def _holder(self, name: str) -> int:
        return self._weights.specs[name].pp_ranks[0]
