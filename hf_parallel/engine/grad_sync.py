"""The all-reduce of gradients: each over the groups that its shard spec names."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from hf_parallel.data_parallel.grad_overlap import GradOverlap
from hf_parallel.distributed.buckets import buckets, start_all_reduce
from hf_parallel.distributed.mesh import Axis
from hf_parallel.distributed.shard_spec import box_shape, index, local, overlap
from hf_parallel.engine.grad_hooks import GradHooks
from hf_parallel.parallelize.model import ParallelModel
from hf_parallel.utils.patching import temporarily

Parameters = dict[str, nn.Parameter]


class GradSync:
    """Leaves on each rank the gradient of the global batch, for the values that it holds."""

    def __init__(self, model: ParallelModel) -> None:
        self._model, self._weights, self._mesh = model, model.weights, model.mesh
        groups = sorted({spec.replicate for spec in model.weights.specs.values()})
        overlap_in = partial(GradOverlap, accumulator=model.accumulator, may_wait=not model.data_ranks_meet)
        self._overlaps = {group: overlap_in(model.mesh[group], scattered=model.scattered) for group in groups}
        self._with_shared_heads = [name for name, spec in model.weights.specs.items() if any(spec.shared_boxes())]
        self._hooks = GradHooks(model.weights, model.structure.blocks)
        self._hooked: Parameters = {}  # those whose gradient has a hook on any rank

    @contextmanager
    def earlier_gradients_set_aside(self) -> Iterator[Parameters]:
        """Gradients that are there were all-reduced already. They are added to the body's at its end.

        The script's hooks run then too, unless the body has thrown its gradients away.
        """
        parameters, scattered = self._weights.parameters(), self._model.scattered
        self._hooked, on_forward = {}, partial(self._hooks.silence, parameters)  # A loss may add hooks.
        with scattered.accumulating(), _set_aside(parameters.values()):
            with self._hooks.silenced(parameters), temporarily(self._model.accumulator, "after_forward", on_forward):
                yield parameters
            with scattered.whole(self._hooked.values()):
                self._hooks.run_on_gradients(self._hooked)
            reached = {n: p for n, p in parameters.items() if p._post_accumulate_grad_hooks and p.grad is not None}
        self._hooks.run_after_accumulation(reached)

    @contextmanager
    def overlapping(self, parameters: Parameters, passes: int) -> Iterator[None]:
        """Around the backward passes of a step, in which replicas all-reduce."""
        specs, model = self._weights.specs, self._model
        root = model.fsdp.root_parameters() if model.fsdp else set()
        fsdp_passes = 1 if model.pipeline and not model.stage_reduction else passes
        with ExitStack() as stack:
            for group, each in self._overlaps.items():
                backwards = reversed(parameters.items())
                replicated = [p for name, p in backwards if p.requires_grad and specs[name].replicate == group]
                replicated = sorted(replicated, key=root.__contains__) if root else replicated
                stack.enter_context(each.during(replicated, passes, fsdp_passes))
            yield

    def finish(self, parameters: Parameters) -> None:
        """All-reduce over the other groups. FSDP has done its part."""
        mesh, specs = self._mesh, self._weights.specs
        gradients = self._gradients_that_any_rank_has(parameters)
        _all_reduce(mesh.tp, (grad for name, grad in gradients.items() if specs[name].is_partial))
        for name in self._with_shared_heads:
            if name in gradients:
                self._all_reduce_shared_heads(name, gradients[name])
        for holders in sorted({specs[name].pp_ranks for name in self._weights.parameter_names}):  # tied weights
            _all_reduce(mesh.among(holders), (g for name, g in gradients.items() if specs[name].pp_ranks == holders))
        unmanaged = {name: gradient for name, gradient in gradients.items() if not isinstance(gradient, DTensor)}
        for group in ("fsdp", "expert_fsdp"):
            _all_reduce(mesh[group], (grad for name, grad in unmanaged.items() if specs[name].fsdp == group))

    def _gradients_that_any_rank_has(self, parameters: Parameters) -> dict[str, Tensor]:
        """A parameter that only some ranks used gets zeros on the others. One that none used keeps no gradient."""
        names, mesh, fsdp = self._weights.parameter_names, self._mesh, self._model.fsdp
        only_zeros = (fsdp.take_unused() if fsdp else set()).union(*(each.unused for each in self._overlaps.values()))
        mine = [
            (p := parameters.get(name)) is not None and p.grad is not None and not (only_zeros and p in only_zeros)
            for name in names
        ]
        mine += [name in parameters and bool(parameters[name]._backward_hooks) for name in names]  # in the same call
        if mesh.world.size > 1:
            mine = mesh.world.all_reduce_(torch.tensor(mine, dtype=torch.int32, device=mesh.device)).tolist()
        users, hooks = mine[: len(names)], mine[len(names) :]
        self._hooked = {n: parameters[n] for n, count in zip(names, hooks, strict=True) if count and n in parameters}
        for parameter, count in ((parameters[n], c) for n, c in zip(names, users, strict=True) if n in parameters):
            if not count or parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter) if count else None
        return {name: parameter.grad for name, parameter in parameters.items() if parameter.grad is not None}

    def _all_reduce_shared_heads(self, name: str, gradient: Tensor) -> None:
        """A key head that several ranks hold may lie anywhere in their shards, so it gets a buffer of its own."""
        for group, box in self._weights.specs[name].shared_boxes():
            total = local(gradient).new_zeros(box_shape(box))
            mine = [block for block in self._weights.blocks(name, gradient) if all(overlap(block.box, box))]
            for block in mine:
                total[index(block.box, box)] = block.values
            self._mesh.fsdp.all_reduce_(self._mesh[group].all_reduce_(total))
            for block in mine:
                block.values.copy_(total[index(block.box, box)])


@contextmanager
def _set_aside(parameters: Iterable[nn.Parameter]) -> Iterator[None]:
    earlier = {parameter: parameter.grad for parameter in parameters if parameter.grad is not None}
    for parameter in earlier:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in earlier.items():
            parameter.grad = gradient if parameter.grad is None else gradient.add_(parameter.grad)


def _all_reduce(axis: Axis, gradients: Iterable[Tensor]) -> None:
    for bucket in buckets(map(local, gradients)) if axis.size > 1 else ():
        start_all_reduce(axis, bucket)()
