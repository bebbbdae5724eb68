"""Sharing out a vision or audio tower's work over the context ranks, by image or clip.

Each rank calls the model's own `get_image_features` on its images, or the tower itself if there is no such method, and
the results are all-gathered. How a family lists its images is inferred from shapes, so the first batch that has several
is also run whole, and compared.
"""

import inspect
import logging
import math
from bisect import bisect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial, update_wrapper
from itertools import accumulate, compress, pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_parallel.distributed.collectives import all_gather, all_reduce_grad
from hf_parallel.distributed.mesh import Axis
from hf_parallel.modeling.structure import ModelStructure
from hf_parallel.utils.patching import evaluating, temporarily
from hf_parallel.utils.precision import autocast_dtype
from hf_parallel.utils.pytree import instances_in, map_instances, map_tensors, tensors_in
from hf_parallel.utils.rng import draw, mix, seeded

logger = logging.getLogger("hf_parallel")
_METHODS = ("get_image_features", "get_video_features", "get_audio_features")
_BY_LAYER = ("hidden_states", "attentions")  # Any other sequence of tensors that is as long is by image.
_Edges = dict[str, list[int]]  # for each argument, where each image starts in it and where the last ends


class _Failure(Exception):
    """A rank's call has failed, or the results cannot be joined. All ranks raise it, and then run the whole batch."""


@dataclass
class _Entry:
    """A method through which images or clips reach a tower."""

    part: nn.Module
    name: str
    is_separable: bool | None = None  # until it was tried
    in_one_row: Collection[str] = ()  # its results that have all images' patches side by side, as Pixtral's do


class SharedTowers:
    def __init__(self, structure: ModelStructure, axis: Axis) -> None:
        self._entries, self._axis, self._is_inside = _entries_of(structure), axis, False
        self.is_watched: Callable[[], bool] = lambda: False  # by a hook that must see all images

    @contextmanager
    def sharing(self) -> Iterator[None]:
        with ExitStack() as stack:
            for entry in self._entries:
                own, name, method = vars(entry.part), entry.name, getattr(entry.part, entry.name)
                stack.callback(own.update, {name: own[name]} if name in own else {})
                stack.callback(own.pop, name)
                own[name] = update_wrapper(partial(self._run, entry, method), method)
            yield

    def _run(self, entry: _Entry, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_inside or entry.is_separable is False or self.is_watched():
            return method(*args, **kwargs)
        parameters = [each.name for each in inspect.signature(method).parameters.values()]
        given = dict(zip(parameters, args, strict=False), **kwargs)
        edges = _edges_of({key: given[key] for key in parameters if isinstance(given.get(key), Tensor)})
        shares = self._shares_of(given, edges) if edges else []
        with temporarily(self, "_is_inside", True):
            if edges and sum(map(bool, shares)) > 1:
                shared = partial(self._shared, entry, method, given, edges, shares)
                if entry.is_separable is None:
                    entry.is_separable = self._try(entry, partial(method, **given), shared)
                if entry.is_separable:
                    with suppress(_Failure):
                        return shared()
            return method(*args, **kwargs)

    def _shares_of(self, given: Mapping[str, Any], edges: _Edges) -> list[range]:
        first, starts = next(iter(edges.items()))
        return _shares(starts, _real_entries(given[first], len(starts) - 1), self._axis.size)

    def _try(self, entry: _Entry, whole: Callable[[], Any], shared: Callable[[], Any]) -> bool:
        with torch.no_grad(), evaluating(entry.part):
            fields, results = _fields_of(whole()), []
            entry.in_one_row = [name for name, value in fields.items() if _is_one_row(value)]
            with suppress(_Failure):
                results = tensors_in(_fields_of(shared()))
        expected = tensors_in(fields)
        agrees = len(results) == len(expected) and all(map(_is_close, results, expected))
        agrees = all(self._axis.all_gather_object(agrees))
        if not agrees and self._axis.rank == 0:
            name = f"{type(entry.part).__name__}.{entry.name}"
            logger.warning("The results of %s for parts of a batch do not join up. Each context rank runs all.", name)
        return agrees

    def _shared(
        self, entry: _Entry, method: Callable[..., Any], given: dict[str, Any], edges: _Edges, shares: list[range]
    ) -> Any:
        axis, device = self._axis, given[next(iter(edges))].device
        # A rank without an image repeats the smallest share, so that all ranks have the same graph.
        mine, output = shares[axis.rank] or min(filter(None, shares), key=len), None
        inputs = given | {name: given[name][at[mine.start] : at[mine.stop]] for name, at in edges.items()}
        # It may count on an argument that was not split.
        with seeded(mix(draw(), axis.rank), device), suppress(RuntimeError, ValueError, IndexError):
            output = method(**inputs)
        fields = _fields_of(output)
        outline = None if output is None else map_tensors(partial(_Slot.of, is_empty=not shares[axis.rank]), fields)
        if None in (outlines := axis.all_gather_object(outline)):
            raise _Failure
        joined: Any = output if isinstance(output, Mapping) else {}
        for name, value in fields.items():  # Each on its own, so that one which is not used gets no gradient.
            results = list(compress(_all_gathered(value, [each[name] for each in outlines], axis), shares))
            joined[name] = _joined(results, list(filter(None, shares)), int(name in entry.in_one_row), name)
        return joined if isinstance(output, Mapping) else joined[""]


def _entries_of(structure: ModelStructure) -> list[_Entry]:
    """The model's methods for features take in its projectors. Where it has none, as Phi-4, the towers' own."""
    parts = [part for part in structure.names if isinstance(part, PreTrainedModel)]
    bodies = dict.fromkeys(filter(None, map(structure.body, structure.towers)))
    towers = [body for body in bodies if structure.main_stacks[0] not in body.modules()]
    methods = [_Entry(part, name) for part in parts for name in _METHODS if hasattr(part, name)]
    return methods or [_Entry(tower, "forward") for tower in towers]


def _is_one_row(value: Any) -> bool:
    return all(tensor.ndim == 3 and len(tensor) == 1 for tensor in tensors_in(value))


def _fields_of(output: Any) -> dict[str, Any]:
    return dict(sorted(output.items())) if isinstance(output, Mapping) else {"": output}


def _edges_of(arguments: Mapping[str, Tensor]) -> _Edges | None:
    """An argument has an entry for each image, or for each patch or frame of them, which another one counts."""
    arguments = {name: tensor for name, tensor in arguments.items() if tensor.ndim}
    count = min(map(len, arguments.values()), default=0)
    if count < 2:
        return None
    counters = [
        x for x in arguments.values() if len(x) == count and x.ndim < 3 and x.dtype in (torch.int32, torch.int64)
    ]
    choices = [[1] * count]
    if any(len(tensor) != count for tensor in arguments.values()):
        choices += [counter.reshape(count, -1).prod(1).tolist() for counter in counters]
    by_length = {sum(sizes): [0, *accumulate(sizes)] for sizes in choices}
    if not all(len(tensor) in by_length for tensor in arguments.values()):
        return None
    return {name: by_length[len(tensor)] for name, tensor in arguments.items()}


def _real_entries(pixels: Tensor, count: int) -> list[int]:
    """Idefics lists images by row, and gives a row of text an image of zeros, which it then drops."""
    is_real = pixels.flatten(1).any(1).tolist() if pixels.ndim == 5 and len(pixels) == count else []
    return list(compress(range(count), is_real)) or list(range(count))


def _shares(edges: list[int], real: list[int], ranks: int) -> list[range]:
    """Runs of entries with about equally many patches. A `real` one goes to the rank in whose part its middle lies."""
    ends = list(accumulate(edges[entry + 1] - edges[entry] for entry in real))
    middles, starts = [(start + stop) / 2 for start, stop in pairwise([0, *ends])], [0, *real[1:], len(edges) - 1]
    return [range(*span) for span in pairwise(starts[bisect(middles, ends[-1] * r / ranks)] for r in range(ranks + 1))]


@dataclass(frozen=True, eq=False)
class _Slot:
    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor, is_empty: bool) -> Self:
        return cls((0,) if is_empty else tuple(tensor.shape), tensor.dtype)


def _all_gathered(value: Any, outlines: Sequence[Any], axis: Axis) -> list[Any]:
    """Each rank's `value`, with one all-gather for each dtype."""
    tensors: dict[_Slot, Tensor] = {}
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors_in(value)):
        slots = [[slot for slot in instances_in(_Slot, outline) if slot.dtype == dtype] for outline in outlines]
        sizes = [sum(math.prod(slot.shape) for slot in theirs) for theirs in slots]
        flat = torch.cat([tensor.flatten() for tensor in tensors_in(value) if tensor.dtype == dtype])
        flat = all_reduce_grad(all_gather(flat[: sizes[axis.rank]], axis, 0, sizes), axis)
        in_order = [slot for theirs in slots for slot in theirs]
        parts = flat.split([math.prod(slot.shape) for slot in in_order])
        tensors |= {slot: part.view(slot.shape) for slot, part in zip(in_order, parts, strict=True)}
    return [map_instances(_Slot, tensors.__getitem__, outline) for outline in outlines]


def _joined(parts: Sequence[Any], shares: Sequence[range], dim: int, name: str = "") -> Any:
    first = parts[0]
    if isinstance(first, Tensor):
        if len({part.shape[:dim] + part.shape[dim + 1 :] for part in parts}) > 1 or first.ndim <= dim:
            raise _Failure
        return torch.cat(list(parts), dim)
    if not isinstance(first, tuple | list):
        return first
    is_by_image = all(len(part) == len(share) for part, share in zip(parts, shares, strict=True))
    if is_by_image and name not in _BY_LAYER and isinstance(first[0], Tensor):
        return type(first)(entry for part in parts for entry in part)
    if len(set(map(len, parts))) > 1:
        raise _Failure
    return type(first)(_joined(entries, shares, dim) for entries in zip(*parts, strict=True))


def _is_close(result: Tensor, expected: Tensor) -> bool:
    """A later pipeline stage has NaN for both."""
    if result.shape != expected.shape:
        return False
    tolerance = 5e-2 if autocast_dtype(expected) or expected.element_size() == 2 else 1e-3
    result, expected = result.float().nan_to_num(), expected.float().nan_to_num()
    return bool((result - expected).norm() <= tolerance * expected.norm())
