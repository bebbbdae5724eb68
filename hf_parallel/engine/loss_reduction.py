"""Finding out how a user's loss reduces its terms, by trying it on two small batches and on both together."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hf_parallel.context_parallel.collator import IGNORED_LABEL, tokens_of
from hf_parallel.engine.loss_weights import Inputs, Reduction, Size, rows_of
from hf_parallel.engine.microbatches import MicroBatch
from hf_parallel.modeling.kernels import uses_flash
from hf_parallel.modeling.packing import has_flash_arguments, is_packed, joined_boundaries, most_microbatches
from hf_parallel.parallelize.model import ParallelModel
from hf_parallel.pipeline_parallel.microbatch import is_media, scatter_inputs
from hf_parallel.utils.patching import evaluating
from hf_parallel.utils.pytree import map_tensors

ClassWeights = tuple[float, ...] | None
# From a batch and its share of `num_items_in_batch` to the loss, and the class weights that it used.
Trial = Callable[[Inputs, float], tuple[float, ClassWeights]]
_ROUNDING = 1e-5
NOT_ADDITIVE = "The loss is no sum, nor a mean over labels, rows or a mask, so it depends on how a batch is split."


class ClassWeightWatcher(TorchFunctionMode):
    """A cross-entropy with class weights divides by the sum of its labels' weights."""

    weights: ClassWeights = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (functional.cross_entropy, functional.nll_loss) and kwargs.get("weight") is not None:
            self.weights = tuple(kwargs["weight"].tolist())
        return func(*args, **kwargs)


def learn_reduction(
    model: ParallelModel, microbatches: list[MicroBatch], loss_of: Callable[..., Any], infer: Any, tolerance: float
) -> Reduction | None:
    """All ranks try one micro-batch and see one result, so that they make the same calls."""

    def watched(microbatch: MicroBatch) -> tuple[float, ClassWeights]:
        with ClassWeightWatcher() as watcher:
            return float(loss_of(dict(microbatch.inputs), microbatch.weight)), watcher.weights

    def trial(inputs: Inputs, share: float) -> tuple[float, ClassWeights]:
        (result,) = infer([MicroBatch(dict(inputs), dict(inputs), Size(), share)], watched)
        return model.mesh.world.broadcast_object(result)

    offers = model.mesh.dp.all_gather_object(map_tensors(Tensor.cpu, [(m.size.labels, m.inputs) for m in microbatches]))
    _, fullest = max((offer for rank in offers for offer in rank), key=lambda offer: offer[0])
    with evaluating(model.module):
        inputs = map_tensors(lambda tensor: tensor.to(model.mesh.device), fullest)
        flash = uses_flash(model.module)
        return find_reduction(inputs, trial, shifts_labels=model.shifts_labels, tolerance=tolerance, flash=flash)


def find_reduction(
    inputs: Inputs, trial: Trial, *, shifts_labels: bool, tolerance: float, flash: bool = False
) -> Reduction | None:
    """None if no way of adding up the losses of the parts gives the loss of the whole."""
    rows, has_media = rows_of(inputs), "input_ids" in inputs and any(map(is_media, inputs))
    chunks = min(-(-rows // 2), most_microbatches(inputs, rows, flash=False))
    first = given = scatter_inputs(inputs, rows, 1 if has_media else chunks)[0]
    if flash and is_packed(first) and ("attention_mask" in first or not has_flash_arguments(first)):
        first = _with_padding(first)
    second = {
        name: value if has_media and name == "input_ids" else _varied(name, value) for name, value in first.items()
    }
    parts = first, second
    stacked = {name: _stacked(name, first, second) for name in first} | joined_boundaries(first, second)
    together, class_weights = trial(stacked, 1.0)
    loss_of = cache(lambda part, share: trial(parts[part], share)[0])

    def error(reduction: Reduction) -> float:
        sizes = [reduction.size(part, shifts_labels=shifts_labels) for part in parts]
        weights = [reduction.weight(size, sizes[0] + sizes[1]) for size in sizes]
        added = sum(w * loss_of(part, w if reduction.shares_count else 1.0) for part, w in enumerate(weights) if w)
        return abs(added - together) / max(abs(together), 1e-12)

    means = list(_means(given, class_weights))
    best, others = means[0], [*means[1:], Reduction("nothing"), *(replace(mean, shares_count=True) for mean in means)]
    for other in others:  # The more usual one stays, unless another is clearly better.
        if error(best) > _ROUNDING and error(other) < error(best) / 10:
            best = other
    return best if error(best) <= tolerance else None


def _with_padding(inputs: Inputs) -> dict[str, Any]:
    """Flash attention would find documents in one trial and not in another. With padding it goes by rows in all."""
    tokens, given = tokens_of(inputs), inputs.get("attention_mask")
    mask = tokens.new_ones(tokens.shape[:2], dtype=torch.long) if given is None else given.clone()
    mask[:, -1] = 0
    return {**inputs, "attention_mask": mask}


def _means(inputs: Inputs, class_weights: ClassWeights) -> Iterator[Reduction]:
    labels = inputs.get("labels")
    if class_weights and isinstance(labels, Tensor) and labels.max() < len(class_weights):
        yield Reduction(class_weights=class_weights)
    yield from (Reduction("labels"), Reduction("rows"))
    for name in (name for name, value in inputs.items() if _is_mask(name, value)):
        for positions in ((1, None), (None, None), (None, -1)):
            yield Reduction("mask", mask=name, positions=positions)


def _is_mask(name: str, value: object) -> bool:
    return "mask" in name and isinstance(value, Tensor) and value.ndim == 2


def _varied(name: str, value: Any) -> Any:
    """Other tokens and classes; and fewer labels and shorter masks, each by its own fraction, so that means differ."""
    if name == "input_ids" and isinstance(value, Tensor):
        return value.roll(1, -1)
    if _is_mask(name, value):
        is_set, kept = value != 0, 0.8 if name == "attention_mask" else 0.55
        return value.masked_fill(is_set.cumsum(1) > (kept * is_set.sum(1, keepdim=True)).ceil(), 0)
    if name not in ("labels", "shift_labels") or not isinstance(value, Tensor) or value.is_floating_point():
        return value
    labelled = value != IGNORED_LABEL
    if value.ndim == 1:
        return value.masked_fill(labelled, int((value <= 0).all()))
    return value.masked_fill(labelled.cumsum(1) <= 2 * labelled.sum(1, keepdim=True) // 3, IGNORED_LABEL)


def _stacked(name: str, first: Inputs, second: Inputs) -> Any:
    value = first[name]
    has_entries = isinstance(value, list) or (isinstance(value, Tensor) and value.ndim > 0)
    if not has_entries or not (is_media(name) or len(value) == rows_of(first)):
        return value
    return value + second[name] if isinstance(value, list) else torch.cat([value, second[name]])
