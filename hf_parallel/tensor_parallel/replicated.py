"""Two styles that keep a layer's weights whole on every rank. They also work with `parallelize_module` alone."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from hf_parallel.distributed.collectives import all_gather, all_reduce, all_reduce_grad, take_shard
from hf_parallel.distributed.mesh import Axis
from hf_parallel.distributed.shard_spec import balanced
from hf_parallel.modeling.introspection import parameter_slots
from hf_parallel.modeling.packing import must_stay_whole
from hf_parallel.tensor_parallel.style import Sharding, Style
from hf_parallel.utils.patching import around_forward
from hf_parallel.utils.pytree import map_tensors, tensors_in
from hf_parallel.utils.rng import draw, mix, seeded

Layouts = Placement | Sequence[Placement | None] | None


class DataParallel(Style):
    """Each rank computes its rows of the batch. Outputs are all-gathered, and weight gradients are all-reduced.

    The batch is the first dimension of the first tensor argument. Other tensors of that size are split with it, and the
    rest go whole to every rank. Nothing is split if the batch has one row, or if its size equals the sequence length
    and an argument could be indexed by either.
    """

    label = "DataParallel"

    def shard(self, module: nn.Module, sharding: Sharding) -> None:
        _ByRows(module, sharding.axis)
        sharding.uncompiled.add(module)  # Ranks tell each other the shapes of their outputs.
        sharding.parallel_inputs.add(module)

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        _ByRows(module, _replicate(module, device_mesh, self.src_data_rank))
        around_forward(module, NonParallel().converter(device_mesh))
        return module


class NonParallel(Style):
    """Each rank computes the whole layer.

    The optional arguments are those of `PrepareModuleInputOutput`: one placement for each input or output, or None to
    leave it alone. Inputs arrive as `input_layouts` and are made whole. Outputs leave as `desired_output_layouts`, or
    else as `output_layouts`. In a plan of hf_parallel the neighbouring layers are known, so none of these is needed.
    """

    label = "NonParallel"

    def __init__(
        self,
        *,
        input_layouts: Layouts = None,
        desired_input_layouts: Layouts = None,
        input_kwarg_layouts: Mapping[str, Placement] | None = None,
        desired_input_kwarg_layouts: Mapping[str, Placement] | None = None,
        output_layouts: Layouts = None,
        desired_output_layouts: Layouts = None,
        use_local_output: bool = True,
    ) -> None:
        for layout in (*_each(desired_input_layouts), *(desired_input_kwarg_layouts or {}).values()):
            if layout not in (None, Replicate()):
                raise ValueError(f"NonParallel computes on whole inputs, so it wants Replicate(), not {layout!r}.")
        self._inputs, self._keywords = _each(input_layouts), input_kwarg_layouts or {}
        self._outputs = _each(output_layouts if desired_output_layouts is None else desired_output_layouts)
        self._use_local_output = use_local_output

    def shard(self, module: nn.Module, sharding: Sharding) -> None:
        """Whatever no style claims is computed whole already."""

    def converter(self, mesh: DeviceMesh) -> Callable[..., Any]:
        def convert(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            inputs = [_made_whole(*pair, mesh) for pair in _paired(args, self._inputs, "input")]
            keywords = {name: _made_whole(value, self._keywords.get(name), mesh) for name, value in kwargs.items()}
            output = forward(*inputs, **keywords)
            if not self._outputs:
                return (
                    output
                    if self._use_local_output
                    else map_tensors(lambda x: self._laid_out(x, Replicate(), mesh), output)
                )
            values = output if isinstance(output, tuple) else (output,)
            values = tuple(self._laid_out(*pair, mesh) for pair in _paired(values, self._outputs, "output"))
            return values if isinstance(output, tuple) else values[0]

        return convert

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        _replicate(module, device_mesh, self.src_data_rank)
        around_forward(module, self.converter(device_mesh))
        return module

    def _laid_out(self, value: Any, layout: Placement | None, mesh: DeviceMesh) -> Any:
        if layout is None or not isinstance(value, Tensor):
            return value
        spread = DTensor.from_local(value, mesh, [Replicate()]).redistribute(placements=[layout])
        return spread.to_local() if self._use_local_output else spread


def _each(layouts: Layouts) -> tuple[Placement | None, ...]:
    return () if layouts is None else (layouts,) if isinstance(layouts, Placement) else tuple(layouts)


def _paired(
    values: Sequence[Any], layouts: Sequence[Placement | None], kind: str
) -> list[tuple[Any, Placement | None]]:
    if layouts and len(layouts) != len(values):
        raise ValueError(
            f"NonParallel was given {len(layouts)} {kind} layouts, but the layer has {len(values)} {kind}s."
        )
    return list(zip(values, layouts or [None] * len(values), strict=True))


def _made_whole(value: Any, layout: Placement | None, mesh: DeviceMesh) -> Any:
    axis = Axis(mesh.get_group())
    if isinstance(value, DTensor) or not isinstance(value, Tensor) or layout in (None, Replicate()):
        return map_tensors(lambda tensor: tensor.full_tensor() if isinstance(tensor, DTensor) else tensor, value)
    if isinstance(layout, Shard):  # The sizes are asked for, as a local tensor does not show an uneven split.
        return all_gather(value, axis, layout.dim, axis.all_gather_object(value.shape[layout.dim]))
    return all_reduce(value, axis)


def _replicate(module: nn.Module, mesh: DeviceMesh, source: int | None) -> Axis:
    if mesh.ndim != 1:
        raise ValueError(f"This style needs a mesh of one dimension, such as mesh['tp'], but got {mesh.ndim}.")
    for tensor in (*module.parameters(), *module.buffers()):
        if isinstance(tensor, DTensor):
            raise ValueError(f"{type(module).__name__} is sharded already, so its weights cannot be kept whole.")
        if not tensor.is_meta:
            tensor.data = tensor.data.to(mesh.device_type)
            if source is not None:
                dist.broadcast(tensor.detach(), group=mesh.get_group(), group_src=source)
    return Axis(mesh.get_group())


class _ByRows:
    def __init__(self, module: nn.Module, axis: Axis) -> None:
        self._module, self._axis, self._name = module, axis, type(module).__name__
        # On every module, so that a part which is recomputed on its own sums its gradients too.
        for part in module.modules():
            around_forward(
                part, lambda forward, *args, _part=part, **kwargs: self._shared(_part, forward, args, kwargs)
            )
        around_forward(module, self._run)

    def _shared(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        slots = [slot for slot in parameter_slots(module) if isinstance(slot[2], nn.Parameter)]
        for owner, name, parameter in slots:
            owner._parameters[name] = all_reduce_grad(parameter, self._axis)  # type: ignore[assignment]
        try:
            return forward(*args, **kwargs)
        finally:
            for owner, name, parameter in slots:
                owner._parameters[name] = parameter

    def _run(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        axis, tensors = self._axis, [tensor for tensor in tensors_in((args, kwargs)) if tensor.ndim]
        if not tensors:
            raise ValueError(f"DataParallel splits a tensor argument along the batch, but {self._name} was given none.")
        first, rows = tensors[0], len(tensors[0])
        ambiguous = (
            first.ndim > 2 and first.shape[1] == rows and any(t.ndim < first.ndim and len(t) == rows for t in tensors)
        )
        if rows == 1 or ambiguous or must_stay_whole(self._module, kwargs):
            args, kwargs = map_tensors(lambda tensor: all_reduce_grad(tensor, axis), (args, kwargs))
            return map_tensors(self._counted_once, forward(*args, **kwargs))

        sizes = [len(span) for span in balanced(rows, axis.size)]

        def my_rows(tensor: Tensor) -> Tensor:
            if tensor.ndim == 0 or len(tensor) != rows:
                return all_reduce_grad(tensor, axis)
            mine = take_shard(tensor, axis, 0, sizes)
            # A rank without rows borrows one, and drops the result: it must still take part in the backward pass.
            return mine if len(mine) else torch.cat([mine, tensor[:1].detach()])

        args, kwargs = map_tensors(my_rows, (args, kwargs))
        with seeded(mix(draw(), axis.rank), first.device):
            output = forward(*args, **kwargs)
        lengths = zip(*axis.all_gather_object([tensor.shape[:1] for tensor in tensors_in(output)]), strict=True)
        return map_tensors(lambda tensor: self._all_rows(tensor, next(lengths), sizes), output)

    def _all_rows(self, tensor: Tensor, shapes: Sequence[Sequence[int]], sizes: list[int]) -> Tensor:
        lengths = [length for shape in shapes for length in shape]
        per_row = lengths[0] // sizes[0] if lengths else 0  # More than one if tokens were flattened into rows.
        if lengths == [per_row * max(size, 1) for size in sizes]:
            return all_gather(
                tensor[: per_row * sizes[self._axis.rank]], self._axis, 0, [per_row * size for size in sizes]
            )
        if set(lengths) == {1}:
            return self._counted_once(tensor)
        raise ValueError(
            f"{self._name} returns a tensor of shape {tuple(tensor.shape)} that has no batch dimension, so "
            "DataParallel cannot gather it. Use NonParallel for this layer."
        )

    def _counted_once(self, tensor: Tensor) -> Tensor:
        """For an output that every rank computed alike: only one of them adds to the sum of gradients."""
        if not tensor.requires_grad:
            return tensor
        tensor = tensor.clone()
        tensor.register_hook(lambda gradient: gradient * (self._axis.rank == 0))
        return tensor
