"""Verifying a layout from start to end: on a tiny model, or on a model with its own weights."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from typing import Any

import torch

from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.config.step_shape import StepShape
from hf_parallel.parallelize.decide import decide
from hf_parallel.utils.rng import seeded
from hf_parallel.verify.comparison import Comparison, compare
from hf_parallel.verify.ranks import Stopped, as_a_trial, world
from hf_parallel.verify.reference import MARGIN, TOLERANCE, BatchSplit, References, first_that_runs, rounding_error
from hf_parallel.verify.tiny_model import NoTinyModel, Original, TinyModel, describe, find_tiny_model, without_cache
from hf_parallel.weights.lazy_tensor import realise

_MOST_NOISE = 2e-3


@dataclass(frozen=True)
class Verdict:
    comparisons: list[Comparison]
    tiny: TinyModel | None = None
    stopped: Stopped | None = None
    why_no_images: str | None = None  # if the model takes images, and was compared on text alone

    @property
    def fault(self) -> str | None:
        """A sentence on what went wrong, if anything did."""
        if self.stopped:
            return self.stopped.text if self.stopped.is_refusal else f"A rank fails with {self.stopped.text}"
        for comparison in self.comparisons:
            if not comparison.agrees:
                module, what = comparison.first_difference()
                module = self.tiny.original_name(module) if self.tiny else module
                return f"On the {comparison.batch} batch, the first to differ from one process is {module}: {what}."
        return None


def settled(model: Any, layout: ParallelConfig, world_size: int, step: StepShape) -> ParallelConfig:
    """`layout` with the schedule that `model` will get. Raises what `model` will be refused for."""
    assignment = decide(model, layout, world_size, step).assignment
    return replace(layout, pp_schedule=assignment.schedule) if assignment else layout


def verify_tiny_model(
    original: Original,
    layout: ParallelConfig,
    device: torch.device,
    timeout: timedelta,
    batch_split: BatchSplit | None = None,
) -> Verdict:
    """All ranks call this, and get the same verdict or raise `NoTinyModel`."""
    with as_a_trial(device):
        check = partial(_check_fit, original, layout)
        batch_split = batch_split or BatchSplit.of(layout, world().size)
        tiny, references = prepared_once(partial(find_tiny_model, original, layout, batch_split, device, check))
        return judge_tiny_model(original, tiny, references, layout, batch_split, device, timeout)


def judge_tiny_model(
    original: Original,
    tiny: TinyModel,
    references: References,
    layout: ParallelConfig,
    batch_split: BatchSplit,
    device: torch.device,
    timeout: timedelta,
) -> Verdict:
    model = tiny.build(original, torch.device("cpu"))
    try:
        comparisons = compare(model, tiny.layout(layout), batch_split, tiny.batches, references, device, timeout)
        return Verdict(comparisons, tiny, why_no_images=tiny.why_no_images)
    except Stopped as stopped:
        if not (stopped.is_refusal and "image" in tiny.batches):
            return Verdict([], tiny, stopped)
        why = f"a batch with images is refused ({stopped.text.rstrip('.')})"
    # It may still train on text, as Mllama does in a pipeline.
    text = {name: batch for name, batch in tiny.batches.items() if name != "image"}
    tiny = replace(tiny, batches=text, why_no_images=why)
    return judge_tiny_model(original, tiny, references, layout, batch_split, device, timeout)


def verify_weights(
    load: Callable[[], Any], layout: ParallelConfig, device: torch.device, timeout: timedelta
) -> Verdict:
    """`load` gives the model in fp32. The first rank holds all of it, and three sets of gradients."""
    batch_split = BatchSplit.of(layout, world().size)

    def loaded() -> Any:
        with seeded(0, torch.device("cpu")):  # for weights that the files lack
            return without_cache(load()).eval()

    def alone() -> Any:
        try:
            model = loaded()
            for parameter in model.parameters():
                realise(parameter)
            samples, references = first_that_runs(model.to(device), batch_split, device)
            noise = rounding_error(model, samples.batches, references, batch_split)
        except Exception as cause:  # The model's own code may raise anything.
            raise ValueError(f"The model does not run in one process: {describe(cause)}") from None
        if noise > _MOST_NOISE:
            raise ValueError(f"In one process, rounding or chance moves gradients by {noise:.0e}. Use a tiny model.")
        # Real weights cannot be tamed as a tiny model's are, and one process may know fewer digits than we ask for.
        tolerance = max(TOLERANCE, MARGIN * noise)
        return samples, {name: replace(reference, tolerance=tolerance) for name, reference in references.items()}

    with as_a_trial(device):
        samples, references = prepared_once(alone)
        try:
            comparisons = compare(loaded(), layout, batch_split, samples.batches, references, device, timeout)
            return Verdict(comparisons, why_no_images=samples.why_no_images)
        except Stopped as stopped:
            return Verdict([], stopped=stopped)


def prepared_once(function: Callable[[], tuple[Any, References]]) -> tuple[Any, References]:
    """The first rank calls `function`, and broadcasts its first result. The references stay where they are."""
    shared, references = world().on_first_rank(function) or (None, {})
    return world().broadcast_object(shared), references


def _check_fit(original: Original, layout: ParallelConfig, tiny: TinyModel) -> None:
    """A tiny model may lack a block that a plan names, or stage boundaries. That says nothing against the original."""
    if layout.plan or layout.pp_size > 1:
        without_context = replace(tiny.layout(layout), cp_size=1, dp_replicate_size=None)
        try:
            decide(tiny.build(original, torch.device("cpu")), without_context, world().size, StepShape())
        except ValueError as refusal:
            raise NoTinyModel(f"the layout does not fit it ({refusal})") from None
