"""Sharded data parallelism (ZeRO-3), on FSDP2."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard

from hf_parallel.data_parallel.towers import TowersTogether
from hf_parallel.data_parallel.unused_parameters import UnusedParameters
from hf_parallel.distributed.mesh import Axis, Mesh
from hf_parallel.modeling.introspection import has_layerdrop, parameter_slots
from hf_parallel.modeling.structure import ModelStructure, is_like_a_transformer_block
from hf_parallel.utils.patching import around_forward, packages_behind, replace_own_forward, temporarily
from hf_parallel.utils.profiling import phase
from hf_parallel.utils.pytree import map_input, tensors_in


class _Root(nn.Module):
    """Owns all that no other unit does. It runs a whole loss function, which may use the model in any way."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.ends = model, nn.ModuleList()

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


class _Holder(nn.Module):
    """Makes a unit of the embedding or the head. Calling it gathers the weights, however they are then used."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, hidden: Tensor | None = None) -> Tensor | None:
        return None if hidden is None else hidden.clone()  # FSDP warns of views.


class FullySharded:
    """Gradients are summed, not averaged: the losses are weighted already.

    Blocks are all-gathered in the dtype of `autocast`, and gradients are reduce-scattered in fp32.
    `experts` has the modules whose experts are dealt out, each with those parameters. They are units over other ranks.
    """

    def __init__(
        self,
        model: nn.Module,
        structure: ModelStructure,
        mesh: Mesh,
        autocast: torch.dtype | None = None,
        *,
        is_plain_decoder: bool = False,
        experts: Mapping[nn.Module, set[nn.Parameter]],
    ) -> None:
        kind = "cpu" if mesh.device.type == "meta" else mesh.device.type  # FSDP shards meta weights for a real device.
        ranks, dealt_out = _device_mesh(mesh.fsdp, kind, "dp_shard"), set[nn.Parameter]().union(*experts.values())
        is_narrow = any(parameter.requires_grad and parameter.itemsize == 2 for parameter in model.parameters())

        def policy(dtype: torch.dtype | None) -> MixedPrecisionPolicy:
            return MixedPrecisionPolicy(dtype, torch.float32 if dtype or is_narrow else None, None, False)

        def shard(unit: nn.Module, dtype: torch.dtype | None = None, *, reshards: bool = False) -> Any:
            ignored = _left_out(unit, dealt_out)
            return fully_shard(
                unit, mesh=ranks, mp_policy=policy(dtype), ignored_params=ignored, reshard_after_forward=reshards
            )

        for module, stacks in experts.items() if mesh.expert_fsdp.size > 1 else ():
            fully_shard(
                module,
                mesh=_device_mesh(mesh.expert_fsdp, kind, "expert_dp_shard"),
                mp_policy=policy(autocast),
                ignored_params=_left_out(module, set(module.parameters()) - stacks),
                reshard_after_forward=mesh.pp.size == 1,
                shard_placement_fn=partial(_even_placement, mesh.expert_fsdp.size),
            )

        self._device, self._running, self._frees_ends = mesh.device, False, False
        self._in_pipeline, self._gathered_itemsize = mesh.pp.size > 1, (autocast or torch.float64).itemsize
        self.may_gather_once = True  # for a whole call of `generate`, if there is room
        self._root: Any = _Root(model)
        optional = structure.optional_modules()  # A rank that skipped a unit would leave the others waiting for it.
        self.towers = None
        if mesh.pp.size == 1 and (towers := _towers_of(structure)):  # A pipeline keeps all weights gathered anyway.
            text_model = structure.body(structure.main_stacks[0])
            meeting = ranks_that_meet(mesh)
            self.towers = TowersTogether(list(towers), text_model, optional, meeting, mesh.device)
            optional -= {module for stack in towers.values() for module in stack.modules()}
        self.blocks: list[Any] = [block for block in _blocks(model) if block not in optional]
        for block in (blocks := self.blocks):
            dtype = autocast if block in structure.blocks and not _needs_fp32(block, structure) else None
            shard(block, dtype, reshards=mesh.pp.size == 1)
            # FSDP has made a subclass, and Transformers checkpoints only in the `forward` of a block's present class.
            replace_own_forward(block, partial(_of_present_class, block))
            if dtype:
                around_forward(block, partial(_run_in, dtype))
        if is_plain_decoder and mesh.pp.size == 1 and blocks and (ends := untied_ends(structure)):
            self._root.ends.extend(shard(_Holder(end)) for end in ends)
            around_forward(ends[0], self._run_embedding)
            around_forward(structure.body(structure.stacks[0]), self._run_body)
        self._root_names = {name for name, value in self._root.named_parameters() if not isinstance(value, DTensor)}
        shard(self._root)
        for unit in self._units():
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
        if mesh.pp.size == 1:  # A pipeline gathers once in a step. The backward pass prefetches by itself.
            for stack in (stack for stack in structure.stacks if set(stack) <= set(blocks)):
                for unit, following in pairwise([*stack, *self._root.ends[1:]]):
                    unit.set_modules_to_forward_prefetch(_units_in(following))
        if self._root.ends:  # By default the first block would prefetch the embedding. The root is gathered anyway.
            blocks[0].set_modules_to_backward_prefetch([self._root])
        self._unused = UnusedParameters(self._units())
        around_forward(structure.model, self._called_directly)

    def run(self, function: Callable[[], Any], *, stock_loss: bool = False, around: Any = None) -> Any:
        """Any but the stock loss may read the embedding and the head at any time, so they stay gathered for it.

        `around` takes a function that runs all blocks, and calls it.
        """
        _check_outside_backward()
        if self.towers:
            function = partial(self.towers.run, function, stock_loss=stock_loss)
        if around:
            function = partial(around, function)

        def with_ends() -> Any:
            for end in () if stock_loss else self._root.ends:
                end()
            return function()

        self._unused.note_trained(earlier_too=not stock_loss)
        with temporarily(self, "_running", True), temporarily(self, "_frees_ends", stock_loss):
            return self._root(with_ends)

    def _run_embedding(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """FSDP reduces its gradient when the whole backward pass ends."""
        if not self._frees_ends:
            return forward(*args, **kwargs)
        holder = self._root.ends[0]
        holder()
        output = forward(*args, **kwargs)
        if _is_lookup(holder.layer):
            holder.reshard()
        return output

    def _run_body(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The head is gathered from here on, and reduced as soon as the backward pass is back here."""
        output = forward(*args, **kwargs)
        if self._frees_ends and isinstance(output, tuple):
            return self._root.ends[1](output[0]), *output[1:]
        if self._frees_ends:
            output["last_hidden_state"] = self._root.ends[1](output["last_hidden_state"])
        return output

    def root_parameters(self) -> set[Tensor]:
        """Those that are reduce-scattered only when the backward pass ends."""
        return set(map(self._root.get_parameter, self._root_names))

    def take_unused(self) -> set[Tensor]:
        """The parameters that this rank did not use since the last call. It sent zeros for them."""
        return self._unused.take()

    def reshard(self) -> None:
        """After forward passes with no backward pass, which would have done it."""
        for unit in self._units():
            unit.reshard()

    @contextmanager
    def gathering_once(self) -> Iterator[None]:
        """In the body, weights stay gathered from their first forward pass on. `reshard` frees them."""
        resharding = [] if self._in_pipeline else [unit for block in self.blocks for unit in _units_in(block)]
        for unit in resharding:
            unit.set_reshard_after_forward(False, recurse=False)
        try:
            yield
        finally:
            for unit in resharding:
                unit.set_reshard_after_forward(True, recurse=False)

    def gathered_bytes(self) -> int:
        """Of all blocks together."""
        weights = (weight for block in self.blocks for weight in block.parameters() if isinstance(weight, DTensor))
        return sum(weight.numel() * min(weight.itemsize, self._gathered_itemsize) for weight in weights)

    def expect_forward(self) -> None:
        """Inside a backward pass. FSDP would take a block's next forward for the recomputation of its last."""
        for state in (unit._get_fsdp_state() for unit in self._units() if unit is not self._root):
            state._training_state = type(state._training_state).IDLE

    @contextmanager
    def one_reduction(self) -> Iterator[None]:
        """Keep weights gathered and gradients local through the body, where a pipeline interleaves its passes."""
        self._set_reducing(False)
        yield
        self._set_reducing(True)
        # When the root's backward ends, FSDP deals with whatever gradients are outstanding.
        with phase("grad_reduce_scatter"):
            self._root(lambda: torch.zeros((), device=self._device, requires_grad=True).clone()).backward()

    def _set_reducing(self, reducing: bool) -> None:
        self._root.set_requires_gradient_sync(reducing)
        self._root.set_reshard_after_backward(reducing)
        self._root.set_is_last_backward(reducing)

    def _units(self) -> list[FSDPModule]:
        return _units_in(self._root)

    def _called_directly(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._running:
            return forward(*args, **kwargs)
        try:
            return self.run(lambda: forward(*args, **kwargs))
        finally:
            self.reshard()


def _check_outside_backward() -> None:
    is_recomputed = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None  # by a checkpoint
    if torch._C._current_graph_task_id() != -1 and torch.is_grad_enabled() and not is_recomputed:
        raise ValueError(
            "The loss runs the model again inside its backward pass, as sentence-transformers' Cached losses do, and "
            "FSDP cannot follow that. Use the plain loss with accumulation, or another axis than dp_shard_size."
        )


def ranks_that_meet(mesh: Mesh) -> Axis:
    """The data ranks that talk inside the model, and so must run the same blocks."""
    return mesh.apart("dp_cp") if mesh.ep.size > 1 else mesh.fsdp


def _towers_of(structure: ModelStructure) -> dict[nn.Module, nn.ModuleList]:
    """Those that are models of their own beside one text model, each with the blocks that every call of it runs."""
    if len(structure.main_stacks) != 1 or structure.body(structure.main_stacks[0]) is None:
        return {}
    towers: dict[nn.Module, nn.ModuleList] = {}
    for stack in sorted(structure.towers, key=len):  # The longest stays, as others may lie in a projector.
        body = structure.body(stack)
        if body is not None and structure.main_stacks[0] not in body.modules() and is_like_a_transformer_block(stack):
            towers |= {} if has_layerdrop(body) else {body: stack}
    return towers


def _device_mesh(axis: Axis, kind: str, name: str) -> DeviceMesh:
    assert axis.group is not None
    return DeviceMesh.from_group(axis.group, kind, mesh_dim_names=(name,))


def _units_in(module: nn.Module) -> list[FSDPModule]:
    return [part for part in module.modules() if isinstance(part, FSDPModule)]


def _even_placement(ranks: int, stack: nn.Parameter) -> Shard:
    """A rank may have too few experts to shard them by their number."""
    return Shard(next((dim for dim, size in enumerate(stack.shape) if size % ranks == 0), 0))


def _of_present_class(block: nn.Module, forward: Any) -> Any:
    is_inherited = getattr(forward, "__func__", None) in (kind.forward for kind in type(block).__bases__[1:])  # type: ignore[attr-defined]
    return type(block).forward.__get__(block) if is_inherited else forward


def _run_in(dtype: torch.dtype, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Hidden states match the weights, while rotary tables keep their digits. Also if the caller has no autocast."""
    args, kwargs = map_input(lambda hidden: hidden.to(dtype), args, kwargs)
    with torch.autocast(tensors_in((args, kwargs))[0].device.type, dtype):
        return forward(*args, **kwargs)


def _needs_fp32(block: nn.Module, structure: ModelStructure) -> bool:
    """Whether Transformers says of one of its weights that 16 bits are too few."""
    lists = ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
    marked = [name for listing in lists for name in getattr(structure.model, listing, None) or ()]
    return any(f".{mark}." in f".{name}." for name, _ in block.named_parameters() for mark in marked)


def _is_lookup(embedding: nn.Module) -> bool:
    """Then its backward pass needs no weights. That of an adapter does."""
    return isinstance(embedding, nn.Embedding) and packages_behind(type(embedding).forward) <= {"torch", "transformers"}


def _left_out(unit: nn.Module, others: set[nn.Parameter]) -> set[nn.Parameter]:
    """Those of other units, and those that FSDP cannot shard: it wants a dimension, and one dtype for all it trains."""
    free = [p for p in unit.parameters() if p.ndim and not isinstance(p, DTensor) and p not in others]
    largest = max((p for p in free if p.requires_grad), key=Tensor.numel, default=None)
    return set(unit.parameters()) - {
        p for p in free if largest is None or not p.requires_grad or p.dtype == largest.dtype
    }


def untied_ends(structure: ModelStructure) -> list[nn.Module]:
    """The embedding and the head, if there are both and their weights are theirs alone."""
    ends = [end for end in (structure.embedding, structure.head) if end is not None]
    uses = Counter(parameter for _, _, parameter in parameter_slots(structure.model))
    return ends if len(ends) == 2 and all(uses[p] == 1 for end in ends for p in end.parameters()) else []


def _blocks(model: nn.Module) -> list[nn.Module]:
    """The entries of the outermost module lists, if their parameters are theirs alone."""
    uses = Counter(parameter for _, _, parameter in parameter_slots(model))

    def below(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            own = Counter(parameter for _, _, parameter in parameter_slots(child))
            is_entry = isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList | nn.ModuleDict)
            if is_entry and own and all(uses[parameter] == count for parameter, count in own.items()):
                yield child
            else:
                yield from below(child)

    return list(dict.fromkeys(below(model)))
