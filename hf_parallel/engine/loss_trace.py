"""Following a user's loss from the batch and the model's outputs to its value, to see what it divides by.

That costs next to nothing, so every micro-batch is traced. It shows when a loss has changed, or treats this batch in
a way that earlier ones did not show.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from hf_parallel.engine.weight_reads import WeightWatcher
from hf_parallel.expert_parallel.router_loss import RouterTerm
from hf_parallel.parallelize.model import ParallelModel
from hf_parallel.utils.host_copy import to_host
from hf_parallel.utils.pytree import tensors_in
from hf_parallel.utils.rng import mix
from hf_parallel.utils.torch_function import METADATA, changes_in_place, function_name

Number = Any  # a float, or until `with_floats` a tensor
_SUMS = {"add", "radd", "sub", "rsub", "neg", "stack", "sum", "mean"}
_COPIES = {"to", "float", "double", "type_as", "clone", "detach", "as_subclass", "view", "reshape", "squeeze"}
_COPIES |= {"unsqueeze", "nan_to_num", "contiguous"}
_PRODUCTS, _QUOTIENTS = {"mul", "rmul"}, {"div", "truediv", "true_divide"}
_ARITHMETIC = {"add", "radd", "sub", "rsub", "rdiv", "pow", *_PRODUCTS, *_QUOTIENTS}
_SELECTIONS = {"getitem", "masked_select", "nonzero"}
_OVER_ALL = {"bincount", "unique", "histc"}
_ALONG_A_DIMENSION = {
    "sum",
    "mean",
    "std",
    "var",
    "max",
    "min",
    "amax",
    "amin",
    "median",
    "count_nonzero",
    "any",
    "all",
}
_ALONG_A_DIMENSION |= {"softmax", "cumsum", "sort", "argsort", "normalize"}


@dataclass(frozen=True)
class Trace:
    """Of the operations that lead to one micro-batch's loss."""

    value: Number
    operations: tuple[str, ...]  # the one that took each of the `scalars`, and that gave each of the `terms`
    scalars: tuple[Number, ...]  # numbers that entered: coefficients, denominators, and the counts inside means
    terms: tuple[Number, ...]  # each result of reducing outputs to one number
    is_linear: bool  # whether terms were only scaled and added, and no column of the batch mixed its rows
    class_weights: Any  # of a cross-entropy
    ignored: tuple[int, ...]  # its `ignore_index`
    branches: int  # a checksum of the weights used, the truths asked of the batch, and which selections were empty
    values_read: int  # one of the whole numbers and texts that it may have got from the batch, such as tasks
    gradient: Any = None  # in a trial, as a vector that adds up over rows


@dataclass(eq=False)
class _Operation:
    name: str
    parents: list["_Operation"]
    # What the result derives from: the model, or else another one such as a teacher, or else the batch alone.
    source: Literal["model", "teacher", "batch"] = "model"
    scalars: list[Number] = field(default_factory=list)
    terms: list[Tensor] = field(default_factory=list)
    is_linear: bool = True
    options: dict[str, Any] = field(default_factory=dict)  # of a cross-entropy


class LossTracer(WeightWatcher):
    """If it `may_silence`, setting `is_silenced` gives the model zeros for a gradient, even if the loss is 0 / 0.

    A model's own router loss is a term of each micro-batch, as in the stock Trainer, and so is not traced.
    """

    def __init__(self, model: ParallelModel, inputs: Any, *, may_silence: bool = False) -> None:
        super().__init__(model)
        self._made_by = WeakTensorKeyDictionary()
        self._made_by.update(dict.fromkeys(tensors_in(dict(inputs)), _Operation("column", [], "batch")))
        self._may_silence, self.is_silenced = may_silence, False
        self._branches: list[bool] = []
        self._values_read: list[Any] = [sorted({*x}) for x in inputs.values() if _is_text(x)]
        self.differentiates = False  # whether the loss takes gradients itself
        self.operation_failed = False
        self.weights: dict[Tensor, None] = {}  # that the loss has used outside the model's parts
        self.outputs: list[Tensor] = []  # of the model's parts: an empty slice of each, which has its graph

    def passing_over(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = super().passing_over(forward, *args, **kwargs)
        if not self._is_paused:
            made, operation = tensors_in(output), _Operation("model", self._parents(tensors_in((args, kwargs))))
            self.outputs += [x[:0].clone() for x in made[:1] if type(x) is Tensor and x.ndim]
            # Never silenced, since a micro-batch without labels still has its part in the router loss.
            self._made_by.update(dict.fromkeys(tensors_in(getattr(output, "router_logits", None)), operation))
            self._mark([tensor for tensor in made if self._made_by.get(tensor) is not operation], operation)
        return output

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        try:
            result, name = super().__torch_function__(func, types, args, kwargs), function_name(func).strip("_")
        except RuntimeError:
            self.operation_failed = True
            raise
        if self._is_paused or name in METADATA:
            return result
        self.differentiates |= func in (torch.autograd.grad, Tensor.backward)
        given = tensors_in((args, kwargs))
        made = given[:1] if changes_in_place(func) else tensors_in(result)
        weights = [tensor for tensor in given if isinstance(tensor, nn.Parameter) and tensor.requires_grad]
        is_layer = weights and any(tensor.ndim and not isinstance(tensor, nn.Parameter) for tensor in given)
        self.weights |= dict.fromkeys(weights if is_layer else ())
        if self._parents(given):
            self._note_control_flow(name, given, result)
        if made and (is_layer or any(map(self._is_output, given))):
            self._mark(made, self._operation(name, args, kwargs, given, made[0]))
        elif made and self._parents(given):
            self._mark(made, self._operation_on_columns(name, args, kwargs, given, made[0]))
        return result

    def trace(self, loss: Tensor) -> Trace:
        """What was computed on the side, such as a metric, is left out."""
        operations, waiting = dict[_Operation, None](), self._parents([loss])
        while waiting:
            if (operation := waiting.pop()) not in operations:
                operations[operation] = None
                waiting += operation.parents
        options = [operation.options for operation in operations if operation.options]
        return Trace(
            _number(loss.reshape(())),
            tuple(operation.name for operation in operations for _ in (*operation.scalars, *operation.terms)),
            tuple(scalar for operation in operations for scalar in operation.scalars),
            tuple(term for operation in operations for term in operation.terms),
            all(operation.is_linear for operation in operations),
            next((each["weight"] for each in options if each["weight"] is not None), None),
            tuple(each["ignore_index"] for each in options),
            mix(*self._branches, *(self._names.get(id(weight), "") for weight in self.weights)),
            mix(repr(self._values_read)),
        )

    def _note_control_flow(self, name: str, given: list[Tensor], result: Any) -> None:
        """Micro-batches that each hold one task leave equal traces, though together they would leave another."""
        if name == "bool" and isinstance(result, bool):
            self._branches.append(result)
        elif name in ("item", "tolist", "int", "index") and not given[0].is_floating_point():
            self._values_read.append(result)
        elif name in _SELECTIONS and isinstance(result, Tensor) and given[-1].dtype == torch.bool:
            self._branches.append(result.numel() > 0)

    def _is_output(self, tensor: Tensor) -> bool:
        return tensor in self._made_by and self._made_by[tensor].source == "model"

    def _parents(self, given: Sequence[Tensor]) -> list[_Operation]:
        return [self._made_by[tensor] for tensor in given if tensor in self._made_by]

    def _mark(self, made: Sequence[Tensor], operation: _Operation) -> None:
        for tensor in made:
            self._made_by[tensor] = operation
            if self._may_silence and tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(self._silenced)

    def _silenced(self, gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
        return tuple(torch.zeros_like(each) if self.is_silenced and each is not None else each for each in gradients)

    def _operation(self, name: str, args: Any, kwargs: dict[str, Any], given: list[Tensor], made: Tensor) -> _Operation:
        operation = _Operation(name, self._parents(given), scalars=self._numbers_in(name, args, kwargs))
        outputs = list(filter(self._is_output, given))
        if name in ("cross_entropy", "nll_loss"):
            operation.options = {"weight": None, "ignore_index": -100} | kwargs
        if name == "mean":
            operation.scalars.append(given[0].numel() / max(made.numel(), 1))
        elif name == "nanmean":
            operation.scalars.append(_number((~given[0].isnan()).sum()) / max(made.numel(), 1))
        elif (reduction := kwargs.get("reduction")) in ("mean", "batchmean"):
            operation.scalars.append(len(given[0]) if reduction == "batchmean" else _count(given, operation.options))
        if terms := [tensor for tensor in outputs if not tensor.ndim]:
            scales = len(outputs) == 1 and (name in _PRODUCTS or (name in _QUOTIENTS and terms[0] is given[0]))
            operation.is_linear = scales or (name in _SUMS | _COPIES and len(terms) == len(outputs))
        elif not made.ndim and not name.startswith("new"):
            operation.terms.append(_number(made))
        return operation

    def _operation_on_columns(self, name: str, args: Any, kwargs: Any, given: list[Tensor], made: Tensor) -> _Operation:
        """A statistic of the batch counts as it is made, since a clamp may hide it by the time that it is used."""
        parents = self._parents(given)
        in_teacher = any(p.source == "teacher" for p in parents) or any(isinstance(x, nn.Parameter) for x in given)
        operation = _Operation(name, parents, "teacher" if in_teacher else "batch")
        if not made.ndim:
            if given[0].ndim and (name in ("sum", "mean") or not (in_teacher or name.startswith("new"))):
                operation.scalars.append(_number(made))
        elif not in_teacher:
            operation.scalars = self._numbers_in(name, args, kwargs)
            operation.is_linear = not _mixes_rows(name, given[0], args, kwargs)
        return operation

    def _numbers_in(self, name: str, args: Any, kwargs: dict[str, Any]) -> list[Number]:
        """A vector from elsewhere, such as class weights that were counted in Python, stands for two."""
        numbers = []
        for value in (*args, *kwargs.values()):
            if type(value) in (int, float) and name in _ARITHMETIC:
                numbers.append(value)
            elif not isinstance(value, Tensor) or isinstance(value, RouterTerm) or self._is_output(value):
                continue
            elif not value.ndim:
                numbers.append(_number(value))
            elif value.ndim == 1 and type(value) is Tensor and value.is_floating_point() and value not in self._made_by:
                numbers += [] if value.requires_grad else [value.mean(), value.square().mean()]
        return numbers


def with_floats(traces: Sequence[Trace]) -> list[Trace]:
    """For one wait in all."""
    numbers = to_host([(trace.value, trace.scalars, trace.terms, trace.class_weights) for trace in traces])
    return [
        replace(
            trace,
            value=float(value),
            scalars=tuple(map(float, scalars)),
            terms=tuple(map(float, terms)),
            class_weights=None if class_weights is None else tuple(class_weights.tolist()),
        )
        for trace, (value, scalars, terms, class_weights) in zip(traces, numbers, strict=True)
    ]


def _mixes_rows(name: str, tensor: Tensor, args: Any, kwargs: dict[str, Any]) -> bool:
    dims = kwargs.get("dim", args[1] if len(args) > 1 else -1)
    dims = dims if isinstance(dims, tuple | list) else [dims]
    return name in _OVER_ALL or (
        name in _ALONG_A_DIMENSION and any(type(d) is int and d in (0, -tensor.ndim) for d in dims)
    )


def _is_text(column: Any) -> bool:
    return isinstance(column, list) and all(isinstance(entry, str) for entry in column)


def _number(tensor: Tensor) -> Tensor:
    return tensor.as_subclass(Tensor).detach().clone()


def _count(given: Sequence[Tensor], options: dict[str, Any]) -> Number:
    """What one of torch's loss functions divides by."""
    inputs, targets = given[:2]
    if not options:
        return inputs.numel()
    if targets.is_floating_point():
        return inputs.numel() / inputs.shape[min(1, inputs.ndim - 1)]
    is_counted = targets != options["ignore_index"]
    weights = 1 if options["weight"] is None else options["weight"].detach().float()[targets * is_counted]
    return _number((is_counted * weights).sum())
