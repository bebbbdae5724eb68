"""Before training what no test covers: the same comparison, on a twin, on the ranks that are there."""

import logging
from datetime import timedelta
from typing import Any

import torch
from transformers import PreTrainedModel

from hf_parallel.config import ParallelConfig
from hf_parallel.modules import without_adapters
from hf_parallel.pipeline.cutting import Window
from hf_parallel.plans.families import FAMILIES
from hf_parallel.plans.registry import model_type_of, plan_for
from hf_parallel.tensor.regions import Region
from hf_parallel.verification.ranks import world
from hf_parallel.verification.twin import NoTwin, Original
from hf_parallel.verification.verdict import settled, verify_twin

logger = logging.getLogger("hf_parallel")
_passed: set[tuple[type, str]] = set()
_without_twin: set[type] = set()


def is_tested(model: Any, layout: ParallelConfig) -> bool:
    """Data parallelism needs no plan. A subclass or remote code is not the family whose name it bears."""
    if layout.tp_size * layout.cp_size * layout.pp_size == 1:
        return True
    inner, family = without_adapters(model), FAMILIES.get(model_type_of(without_adapters(model)))
    parts = [inner, *(part for part in inner.modules() if isinstance(part, PreTrainedModel))]
    if family is None or not all(type(part).__module__.startswith("transformers.models.") for part in parts):
        return False
    # The named styles are right on any layer that they accept, but a declaration is taken at its word.
    declares = plan_for(inner) is not family or any(isinstance(style, Region) for style in (layout.plan or {}).values())
    return not (layout.tp_size > 1 and declares) and (layout.cp_size == 1 or family.decoder)


def check_if_untested(
    model: Any, layout: ParallelConfig, device: torch.device, timeout: timedelta, window: Window
) -> None:
    """All ranks call this, and refuse alike. `model` is left as it is."""
    if not layout.verify or is_tested(model, layout):
        return
    inner, ranks = without_adapters(model), world()
    settings = inner.config.to_dict() if isinstance(inner, PreTrainedModel) else None
    case = type(inner), repr((settings, getattr(model, "peft_config", None), plan_for(inner), layout, ranks.size))
    if all(ranks.gather_objects(case in _passed)):
        return
    layout, name = settled(model, layout, ranks.size, window), type(inner).__name__
    try:
        fault = verify_twin(Original.of(model), layout, device, timeout).fault
    except NoTwin as cause:
        if ranks.rank == 0 and type(inner) not in _without_twin:
            logger.warning(
                "%s has no tested plan, and no tiny twin of it can be made to check this layout on: %s. Compare a few "
                "steps with one process yourself. verify=False turns this check off.",
                *(name, str(cause).rstrip(".")),
            )
        _without_twin.add(type(inner))
    else:
        if fault:
            raise ValueError(
                f"{name} has no tested plan, and under this layout a tiny twin of it does not give one process's "
                f"result. {fault.rstrip('.')}. Use dp_shard_size, or set verify=False to train without this check."
            )
        logger.info("A tiny twin of %s gives one process's loss and gradients under this layout.", name)
    _passed.add(case)
