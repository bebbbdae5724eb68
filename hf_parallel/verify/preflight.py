"""The check before training an architecture that has no tested plan: a tiny model of it, on the launched ranks."""

import logging
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
from transformers import PreTrainedModel

from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.config.step_shape import StepShape
from hf_parallel.distributed.parallel_dims import ParallelDims
from hf_parallel.modeling.introspection import without_adapters
from hf_parallel.plans.families import FAMILIES
from hf_parallel.plans.registry import model_type_of, plan_for
from hf_parallel.tensor_parallel.column_row import ColumnRow
from hf_parallel.verify.ranks import world
from hf_parallel.verify.reference import BatchSplit
from hf_parallel.verify.tiny_model import NoTinyModel, Original, settings_of
from hf_parallel.verify.verdict import settled, verify_tiny_model

logger = logging.getLogger("hf_parallel")
_passed: set[tuple[type, str]] = set()
_warned_of: set[type] = set()


def is_tested(model: Any, layout: ParallelConfig) -> bool:
    """Data parallelism needs no plan. A subclass or remote code is not the family whose name it bears."""
    if ParallelDims.of(layout).size("model_parallel", "ep") == 1:
        return True
    inner, family = without_adapters(model), FAMILIES.get(model_type_of(without_adapters(model)))
    parts = [inner, *(part for part in inner.modules() if isinstance(part, PreTrainedModel))]
    if family is None or not all(type(part).__module__.startswith("transformers.models.") for part in parts):
        return False
    # The named styles are right on any layer that they accept, but a declaration is taken at its word.
    declares = plan_for(inner) is not family or any(isinstance(s, ColumnRow) for s in (layout.plan or {}).values())
    declares |= inner.config.base_model_tp_plan != type(inner.config).base_model_tp_plan
    splits_sequences = layout.cp_size > 1 or layout.splits_tokens
    return not (layout.tp_size > 1 and declares) and (family.decoder or not splits_sequences)


def check_if_untested(
    model: Any, layout: ParallelConfig, device: torch.device, timeout: timedelta, step: StepShape
) -> None:
    """All ranks call this, and refuse alike. `model` is left as it is."""
    if not layout.verify or is_tested(model, layout):
        return
    inner, ranks = without_adapters(model), world()
    settings = settings_of(inner.config) if isinstance(inner, PreTrainedModel) else None
    case = type(inner), repr((settings, getattr(model, "peft_config", None), plan_for(inner), layout, step, ranks.size))
    if all(ranks.all_gather_object(case in _passed)):
        return
    layout = settled(model, layout if step.chunks > 1 else replace(layout, num_microbatches=1), ranks.size, step)
    try:
        warning = _check(Original.of(model), layout, device, timeout)
    except NoTinyModel as cause:
        warning = (
            f"has no tested plan, and no tiny model of it can be made to check this layout: {str(cause).rstrip('.')}. "
            "Compare a few steps with one process yourself. verify=False turns this check off."
        )
    if warning and ranks.rank == 0 and type(inner) not in _warned_of:
        _warned_of.add(type(inner))
        logger.warning("%s %s", type(inner).__name__, warning)
    _passed.add(case)


def _check(original: Original, layout: ParallelConfig, device: torch.device, timeout: timedelta) -> str | None:
    """Refuses, or returns what to warn of. As with a user's loss, only a split that nobody asked for is refused."""
    verdict = verify_tiny_model(original, layout, device, timeout)
    if not (fault := verdict.fault):
        if verdict.why_no_images:
            return (
                f"has no tested plan, and was checked on text alone: {verdict.why_no_images}. If you train on images, "
                "compare a few steps with one process yourself."
            )
        logger.info("A tiny model of %s gives one process's result under this layout.", original.kind.__name__)
        return None
    remedy = "Use dp_shard_size"
    as_asked = replace(layout, num_microbatches=layout.num_microbatches or 1)
    batch_split = replace(BatchSplit.of(as_asked, world().size), one_process_too=True)
    if not verify_tiny_model(original, as_asked, device, timeout, batch_split).fault:
        if layout.pp_size == 1 or layout.num_microbatches:
            return f"gives a result that depends on how the global batch is split, in one process too. {fault}"
        remedy = "It depends on how a batch is split: set num_microbatches=1 and fill the pipeline by accumulation"
    raise ValueError(
        f"{original.kind.__name__} has no tested plan, and under this layout a tiny model of it does not give one "
        f"process's result. {fault.rstrip('.')}. {remedy}, or set verify=False to train without this check."
    )
