"""Running a script's own code, which takes weights and gradients to be whole, on a rank's shards.

Elementwise operations stay on the shards. Any other gets the all-gathered tensor, and what it changes is written back.
Stages run such code apart from each other. So a change to another stage's weight is left to that stage, and a read of
it is refused.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import islice
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode, _get_current_function_mode

from hf_parallel.distributed.shard_spec import index, local
from hf_parallel.utils.pytree import map_tensors, tensors_in
from hf_parallel.utils.torch_function import changes_in_place, function_name
from hf_parallel.weights import operations
from hf_parallel.weights.marks import FROM, LIKE, OTHER_MODEL, SOURCES, Marks, Reduced, Source, fits, marked, source_of
from hf_parallel.weights.sharded import ShardedWeights
from hf_parallel.weights.stage_totals import StageTotals

_KNOWS_OF_SHARDS = ("hf_parallel.", "torch.distributed.")
_REMEDY = "On all ranks, take it from the mapping that `hf_parallel.summon_full_params(model)` gives."
Function = Callable[..., Any]


@contextmanager
def as_shards() -> Iterator[None]:
    """For long calls of ours, to which `AsWhole` would only add time."""
    with ExitStack() as stack:
        while isinstance(mode := _get_current_function_mode(), AsWhole):
            TorchFunctionMode.__exit__(mode, None, None, None)
            stack.callback(TorchFunctionMode.__enter__, mode)
        yield


class AsWhole(TorchFunctionMode):
    """`who` names the script's code in errors."""

    def __init__(self, weights: ShardedWeights, who: str, optimizer: Optimizer | None = None) -> None:
        super().__init__()
        self._weights, self.who, self._optimizer = weights, who, optimizer
        self._outside: set[FrameType] = set()
        self._parameters: dict[str, Any] | None = None
        self._marks, self._totals = Marks(weights), StageTotals(self._refuse_total)

    def __enter__(self) -> Any:
        self._outside, self._totals = set(_callers()), StageTotals(self._refuse_total)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        self._outside = set()
        super().__exit__(*error)

    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or not tensors_in((args, kwargs)) or self._caller_knows_of_shards():
            return func(*args, **kwargs)
        self._mark_once()
        if function_name(func).startswith("_foreach_") and isinstance(args[0], list | tuple):
            calls = [[a[n] if isinstance(a, list | tuple) else a for a in args] for n in range(len(args[0]))]
            single = partial(_on_lists_of_one, func, [isinstance(a, list | tuple) for a in args])
            return [self._apply(func, single, call, kwargs) for call in calls]
        return _like_fsdp(self._apply(func, func, args, kwargs), function_name(func), args)

    def _caller_knows_of_shards(self) -> bool:
        for frame in islice(_callers(), 2, None):
            if frame in self._outside:
                return False
            is_loading = frame.f_code is torch.nn.Module.load_state_dict.__code__  # It compares the shapes of shards.
            if is_loading or frame.f_globals.get("__name__", "").startswith(_KNOWS_OF_SHARDS):
                return True
        return False

    def _mark_once(self) -> None:
        """Not on entry, as most callbacks never touch a tensor."""
        if self._parameters is None:
            self._parameters = self._weights.parameters()
            states = self._optimizer.state if self._optimizer else {}
            for name, parameter in self._parameters.items():
                for tensor in tensors_in([parameter, parameter.grad, states.get(parameter)]):
                    if tensor.shape == parameter.shape:
                        setattr(tensor, LIKE, name)

    def _apply(self, func: Function, call: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        operation = function_name(func)
        if operation in operations.CONVERSIONS and func.__name__ != "__set__" and args:
            call, args, kwargs = partial(_with_first, call, args[1:], kwargs), args[:1], {}
        if any(tensor in self._weights.replaced for tensor in tensors_in((args, kwargs))):
            args, kwargs = map_tensors(self._weights.current, (args, kwargs))
        tensors = tensors_in((args, kwargs))
        if not (names := [name for name in map(self._marks.origin, tensors) if name]):
            is_alias = operation in ("data", "detach") and isinstance(args[0], torch.nn.Parameter)
            return marked(OTHER_MODEL, operation if is_alias else None, call(*args, **kwargs))
        if operation in operations.SIZES:
            shaped = self._marks.skeleton(tensors[0]) if self._marks.like(tensors[0]) else tensors[0]
            return call(shaped, *args[1:], **kwargs)
        if absent := next((name for name in names if not self._weights.holds(name)), None):
            return self._on_another_stage(absent, func, call, args, kwargs)
        if operations.reads_no_values(operation, is_property=func.__name__ in ("__get__", "__set__")):
            return call(*args, **kwargs)
        if operation == "data_ptr" and self._marks.is_shard(tensors[0]):
            # It tells tied weights apart. No kernel may take it for the address of `numel()` values.
            return -local(tensors[0]).untyped_storage().data_ptr() - local(tensors[0]).storage_offset()
        if self._weights.mesh.pp.size > 1:
            self._check_on_stage(operation, names, tensors, _target(func, tensors, kwargs))
        if func.__name__ == "__set__":
            return self._assign(call, operation, *args)
        if operation == "grad":
            return marked(LIKE, self._marks.like(args[0]), call(*args))
        views = {tensor: source for tensor in tensors if (source := source_of(tensor))}
        for source, view in {id(source): (source, view) for view, source in views.items()}.values():
            self._memory(view, source).copy_(self._all_gather(source.name, source.shard))
        if operation in operations.CONVERSIONS or operations.is_elementwise(operation, len(args)):
            with suppress(_NotAligned):
                return self._on_shards(call, args, kwargs, _target(func, tensors, kwargs))
        return self._on_wholes(names[0], operation, call, args, kwargs)

    def _on_shards(self, call: Function, args: Any, kwargs: Any, target: Tensor | None) -> Any:
        shard = next(filter(self._marks.is_shard, tensors_in((args, kwargs))), None)
        if shard is None:
            raise _NotAligned
        name = getattr(shard, LIKE)
        if target is not None and not self._marks.is_aligned(target, name, shard):
            raise _NotAligned
        args, kwargs = map_tensors(partial(self._aligned, name, shard), (args, kwargs))
        return marked(LIKE, name, call(*args, **kwargs))

    def _aligned(self, name: str, shard: Tensor, tensor: Tensor) -> Tensor:
        if tensor.ndim == 0 or self._marks.is_aligned(tensor, name, shard):
            return tensor
        shape = self._weights.specs[name].shape
        if self._marks.is_shard(tensor) or isinstance(tensor, DTensor) or not fits(tensor, shape):
            raise _NotAligned
        if tensor.requires_grad and torch.is_grad_enabled():
            raise _NotAligned
        return _shard_of(self._weights, name, shard, tensor.expand(shape))

    def _on_wholes(self, name: str, operation: str, call: Function, args: Any, kwargs: Any) -> Any:
        shards = list(dict.fromkeys(filter(self._marks.is_shard, tensors_in((args, kwargs)))))
        wholes = {shard: self._whole(shard) for shard in shards}
        if wholes:
            args, kwargs = map_tensors(lambda tensor: wholes.get(tensor, tensor), (args, kwargs))
        versions = {view: view._version for view in tensors_in((args, kwargs)) if source_of(view)}
        result = call(*args, **kwargs)
        for view, version in versions.items():
            if view._version != version and (source := source_of(view)):
                self._weights.fill(source.name, source.shard, self._memory(view, source))
        if any(result is whole for whole in wholes.values()):  # An operation in place returns its argument.
            return next(shard for shard, whole in wholes.items() if result is whole)
        if self._weights.mesh.pp.size == 1:
            return result
        is_followed = operation == "item" and isinstance(result, float)
        return self._totals.follow(name, result) if is_followed else marked(FROM, name, result)

    def _whole(self, shard: Tensor) -> Tensor:
        name = getattr(shard, LIKE)
        whole = _Gathered.apply(shard, self._all_gather(name, shard), partial(_shard_of, self._weights, name, shard))
        SOURCES[whole.untyped_storage()] = Source(name, shard)
        return whole

    def _all_gather(self, name: str, shard: Tensor) -> Tensor:
        spec, mesh = self._weights.specs[name], self._weights.mesh
        groups = [*spec.shards, *[spec.fsdp] * isinstance(shard, DTensor)]
        mesh.check_all_call(f"the code with which {self.who} reads {name}", groups, "Only print or log on one rank.")
        return spec.all_gather(shard, mesh)

    def _memory(self, view: Tensor, source: Source) -> Tensor:
        """The all-gathered tensor that `view` is a part of. Writing to it is not counted as a change."""
        shape = self._weights.specs[source.name].shape
        flat = torch.empty(0, dtype=source.shard.dtype, device=view.device).set_(view.untyped_storage())
        return flat[: shape.numel()].view(shape)

    def _assign(self, call: Function, attribute: str, owner: Tensor, value: Tensor | None) -> None:
        if value is not None and self._marks.is_shard(owner):
            name = getattr(owner, LIKE)
            if attribute == "data" and isinstance(owner, DTensor):
                what = name if isinstance(owner, torch.nn.Parameter) else f"a gradient or state of {name}"
                self._refuse(f"assigns to the `data` of {what}, which FSDP would not see", "Use `.data.copy_(...)`.")
            if not self._marks.is_aligned(value, name, owner):
                value = _shard_of(
                    self._weights, name, owner, self._whole(value) if self._marks.is_shard(value) else value
                )
        elif value is not None and self._marks.is_shard(value):
            value = self._whole(value)
        call(owner, value)

    def _on_another_stage(self, name: str, func: Function, call: Function, args: Any, kwargs: Any) -> Any:
        """What is computed from its weights is on the meta device, and may only flow back into them."""
        operation, tensors = function_name(func), tensors_in((args, kwargs))
        target = tensors[0] if operation == "backward" else _target(func, tensors, kwargs)
        if target is not None and (origin := self._marks.origin(target)) and not self._weights.holds(origin):
            return None if func.__name__ in ("__set__", "__setitem__") else target
        if operation == "device":
            return self._weights.mesh.device
        if operations.reads_no_values(operation, is_property=func.__name__ == "__get__"):
            return call(*args, **kwargs)
        if target is None and operation not in ("__repr__", "__format__", "__reduce_ex__"):
            args, kwargs = map_tensors(self._marks.skeleton, (args, kwargs))
            if operation == "grad":  # That stage has gradients when this one does.
                has_any = any(p.grad is not None for p in (self._parameters or {}).values())
                is_frozen = not any(p.requires_grad for p in (self._parameters or {}).values())
                return marked(FROM, name, args[0] if has_any or is_frozen else None)
            with suppress(RuntimeError, NotImplementedError, TypeError):  # It needs the values.
                return marked(FROM, name, args[0] if operation in operations.CONVERSIONS else call(*args, **kwargs))
        self._refuse(f"reads {name}, which lies on another pipeline stage")

    def _check_on_stage(self, operation: str, names: list[str], tensors: list[Tensor], target: Tensor | None) -> None:
        self._totals.check(operation, names, tensors, in_place=target is not None)
        if target is not None and self._marks.is_another_models(target):
            self._refuse(
                f"writes {names[0]} into another model, which would get only this pipeline stage's weights",
                "Copy the model after the Trainer is built, so that the copy is partitioned like it.",
            )

    def _refuse_total(self, one: str, other: str) -> NoReturn:
        self._refuse(
            f"collects values from {one} and {other}, and would miss the other pipeline stages",
            f"{_REMEDY} The norm of all gradients is `grad_norm` in the Trainer's logs.",
        )

    def _refuse(self, deed: str, remedy: str = _REMEDY) -> NoReturn:
        raise ValueError(f"Under {self._weights.mesh.dims}, {self.who} {deed}. {remedy}")


class _NotAligned(Exception):
    """The operands of an elementwise operation do not all lie like one shard."""


class _Gathered(torch.autograd.Function):
    """Ties the whole tensor to its shard, for a callback that adds the gradient of a penalty."""

    @staticmethod
    def forward(ctx: Any, shard: Tensor, whole: Tensor, take_shard: Function) -> Tensor:
        ctx.take_shard = take_shard
        return whole.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.take_shard(gradient), None, None


def _like_fsdp(result: Any, operation: str, args: Any) -> Any:
    is_number = type(result) is Tensor and result.ndim == 0 and operation != "grad"
    if is_number and any(isinstance(tensor, DTensor | Reduced) for tensor in tensors_in(args)):
        reduced = result.as_subclass(Reduced)
        vars(reduced).update(vars(result))
        return reduced
    return result


def _callers() -> Iterator[FrameType]:
    """The frames of the stack, from the one that asks outwards."""
    frame = inspect.currentframe()
    while frame and (frame := frame.f_back):
        yield frame


def _shard_of(weights: ShardedWeights, name: str, like: Tensor, whole: Tensor) -> Tensor:
    shard = torch.empty_like(like, dtype=whole.dtype)
    for block in weights.blocks(name, shard):
        block.values.copy_(whole.detach()[index(block.box)])
    return shard


def _target(func: Function, tensors: list[Tensor], kwargs: dict[str, Any]) -> Tensor | None:
    is_in_place = changes_in_place(func) or func.__name__ in ("__set__", "__ipow__", "__iand__", "__ior__")
    return tensors[0] if is_in_place else kwargs.get("out")


def _with_first(call: Function, rest: Sequence[Any], kwargs: dict[str, Any], first: Tensor) -> Any:
    return call(first, *rest, **kwargs)


def _on_lists_of_one(func: Function, are_lists: list[bool], *args: Any, **kwargs: Any) -> Any:
    results = func(*([a] if is_list else a for a, is_list in zip(args, are_lists, strict=True)), **kwargs)
    return results[0] if results else args[0]
