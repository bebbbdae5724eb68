"""The single-process reference: its loss, gradients and activations, and its own rounding error."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn

from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.distributed.parallel_dims import ParallelDims
from hf_parallel.engine.loss_weights import ItemCount, Reduction, rows_of
from hf_parallel.modeling.causal_loss import shifts_labels
from hf_parallel.modeling.introspection import accepts_loss_kwargs, without_adapters
from hf_parallel.modeling.router_logits import has_router_loss
from hf_parallel.pipeline_parallel.microbatch import scatter_inputs
from hf_parallel.plans.registry import plan_for
from hf_parallel.utils.pytree import tensors_in
from hf_parallel.utils.rng import seeded
from hf_parallel.verify.batches import Batch, offers
from hf_parallel.verify.images import takes_images

TOLERANCE = 1e-4
MARGIN = 4  # between what rounding does to one process, and a difference that counts
_ROUNDING = 2e-7
_MOST_DATA_RANKS = 4  # Any others get dummy batches, so that one process can follow any number of ranks.


@dataclass(frozen=True)
class BatchSplit:
    """How a global batch is split over the data-parallel ranks."""

    ranks: int
    batches: int  # of each
    rows: int  # of each batch
    microbatches: int  # of each batch, where that changes the loss
    one_process_too: bool = False  # whether it takes the same micro-batches, and not the global batch at once

    @classmethod
    def of(cls, layout: ParallelConfig, world_size: int) -> "BatchSplit":
        """A pipeline gets a step that fills any schedule."""
        ranks = min(ParallelDims.of(layout, world_size).size("dp"), _MOST_DATA_RANKS)
        batches, rows = (2, layout.pp_size) if layout.pp_size > 1 else (1, 4)
        return cls(ranks, batches, rows, layout.chunks(batches, router_loss=True))

    @property
    def global_rows(self) -> int:
        return self.ranks * self.batches * self.rows

    def split(self, whole: Batch) -> list[Batch]:
        return scatter_inputs(whole, self.global_rows, self.ranks * self.batches)

    def joined(self, microbatches: list[Batch], number: int) -> Batch:
        """The micro-batch with this `number` on each rank. `microbatches` are those of all batches, in order."""
        chunks = len(microbatches) // (self.ranks * self.batches)
        batch, chunk = divmod(number, chunks)
        parts = microbatches[batch * self.ranks * chunks + chunk :: chunks][: self.ranks]
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


@dataclass(frozen=True)
class Reference:
    loss: float
    gradients: dict[str, Tensor]  # in the order of the backward pass
    outputs: dict[str, Tensor]  # of each module in the order in which they end, with a row for each real token
    tolerance: float = TOLERANCE

    def scales(self) -> dict[str, float]:
        """What each gradient's error is relative to. A key bias's is only rounding, and has no scale of its own."""
        largest = {name: float(gradient.abs().max()) for name, gradient in self.gradients.items()}
        floor = 1e-2 * max(largest.values())
        return {name: max(value, floor) for name, value in largest.items()}

    def distance(self, other: "Reference") -> float:
        if self.gradients.keys() != other.gradients.keys():
            return math.inf
        errors = [error(other.gradients[name], self.gradients[name], scale) for name, scale in self.scales().items()]
        return max(abs(other.loss / self.loss - 1), *errors)


References = dict[str, Reference]  # by the name of a batch


@dataclass(frozen=True)
class Samples:
    """The batches that a model runs on in one process."""

    batches: dict[str, Batch] = field(default_factory=dict)
    why_no_images: str | None = None  # if the model takes images, and no batch has any


def first_that_runs(model: Any, batch_split: BatchSplit, device: torch.device) -> tuple[Samples, References]:
    """Batches with targets that the model takes, and their references. Not every model takes all but the first."""
    causes: list[Exception] = []
    with seeded(0, device):
        for offer in offers(model, batch_split.global_rows):
            references, failures = {}, {}
            for name, batch in offer.items():
                try:
                    references[name] = one_process(model, send_to_device(batch, device), batch_split)
                except Exception as cause:
                    failures[name] = cause
                    if not references:
                        break
            if references:
                lacks_images = takes_images(without_adapters(model)) and "image" not in references
                why = _why_no_images(failures.get("image")) if lacks_images else None
                return Samples({name: offer[name] for name in references}, why), references
            causes += failures.values()
    raise causes[0]


def _why_no_images(failure: Exception | None) -> str:
    if failure is None:
        return "it takes images in no known form"
    return f"a batch with images fails in one process ({type(failure).__name__}: {' '.join(str(failure).split())})"


def one_process(model: Any, whole: Batch, batch_split: BatchSplit) -> Reference:
    """A router loss is a term of each micro-batch, so one process takes those of all data ranks together."""
    shifts = shifts_labels(model, is_known_decoder=plan_for(without_adapters(model)).decoder)
    microbatches, total = [whole], count_labels(whole, shifts)
    if batch_split.one_process_too or has_router_loss(model):
        batches, chunks = batch_split.split(whole), batch_split.microbatches
        microbatches = [part for each in batches for part in scatter_inputs(each, rows_of(each), chunks)]
    if has_router_loss(model) and not batch_split.one_process_too:
        microbatches = [
            batch_split.joined(microbatches, number) for number in range(len(microbatches) // batch_split.ranks)
        ]
    order: dict[str, Tensor] = {}
    summed = 0.0
    model.zero_grad()
    with ExitStack() as stack:
        outputs = stack.enter_context(recording(model))
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                stack.enter_context(parameter.register_post_accumulate_grad_hook(partial(order.__setitem__, name)))
        for microbatch in microbatches:
            loss = loss_of(model, total, dict(microbatch), 1.0)
            is_weighted = isinstance(loss, ItemCount)
            loss = loss.as_subclass(Tensor) if is_weighted else loss * count_labels(microbatch, shifts) / total
            loss.backward()
            summed += loss.item()
    gradients = {name: p.grad for name, p in order.items() if p.grad is not None and p.numel()}
    if not math.isfinite(summed) or not summed or not all(values.isfinite().all() for values in gradients.values()):
        raise ArithmeticError("its loss is zero or not finite in one process, or a gradient is not finite")
    return Reference(summed, gradients, _of_real_tokens(outputs, whole))


def rounding_error(model: Any, batches: Mapping[str, Batch], references: References, batch_split: BatchSplit) -> float:
    """How far one process lies from itself with another seed, once the last digit of `model`'s weights is changed."""
    with seeded(1, model.device):
        for parameter in model.parameters():
            parameter.data = parameter.data * (1 + _ROUNDING * torch.randn_like(parameter))
        others = (one_process(model, send_to_device(batch, model.device), batch_split) for batch in batches.values())
        return max(references[name].distance(other) for name, other in zip(batches, others, strict=True))


def loss_of(model: Any, count: int, inputs: dict[str, Any], share: float) -> Tensor:
    """As the Trainer calls a model."""
    if accepts_loss_kwargs(model) and "labels" in inputs:
        items = torch.tensor(count * share, device=inputs["labels"].device)
        inputs = {**inputs, "num_items_in_batch": items.as_subclass(ItemCount)}
    output = model(**inputs)
    return output["loss"] if isinstance(output, dict) else output[0]


def count_labels(batch: Batch, shifts: bool) -> int:
    return Reduction().size(batch, shifts_labels=shifts).labels


def error(actual: Tensor, expected: Tensor, scale: float) -> float:
    difference = float((actual - expected).abs().max())
    return math.inf if math.isnan(difference) else difference / scale


@contextmanager
def recording(model: nn.Module) -> Iterator[dict[str, list[Tensor]]]:
    """The hidden states that each module returns."""
    outputs: dict[str, list[Tensor]] = defaultdict(list)

    def note(name: str, module: nn.Module, args: object, output: Any) -> None:
        hidden = next(iter(tensors_in(output)), None)
        if type(hidden) is Tensor and hidden.ndim == 3 and hidden.is_floating_point():
            outputs[name].append(hidden.detach().clone())

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if name and not isinstance(module, nn.Dropout):  # Styles swap those.
                hooks.enter_context(module.register_forward_hook(partial(note, name)))
        yield outputs


def _of_real_tokens(outputs: dict[str, list[Tensor]], whole: Batch) -> dict[str, Tensor]:
    if "input_ids" not in whole:
        return {}
    real = whole.get("attention_mask", torch.ones_like(whole["input_ids"])).bool()
    per_token = {name: torch.cat(parts) for name, parts in outputs.items() if len({p.shape[1:] for p in parts}) == 1}
    return {name: hidden[real] for name, hidden in per_token.items() if hidden.shape[:2] == real.shape}
