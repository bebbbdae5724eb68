"""`register_plan`, and looking up the plan of a model type."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch.distributed.tensor.parallel import ParallelStyle

from hf_parallel.config.parallel_config import check_styles
from hf_parallel.plans.families import FAMILIES, RELATIVES, Plan

_plans = FAMILIES | RELATIVES


def register_plan(model_type: str, plan: Mapping[str, str | ParallelStyle]) -> None:
    """Give the models whose `config.model_type` is `model_type` a tensor-parallel plan, `{pattern: style}`.

    A pattern matches the end of a module's name, with `*` for one part. For a module without a config, `model_type` is
    the name of its class. The styles replace those that the type had.
    """
    if not isinstance(model_type, str) or not model_type:
        raise ValueError(f"model_type must be a name such as 'llama', not {model_type!r}.")
    check_styles(plan)
    _plans[model_type] = replace(_plans.get(model_type, Plan()), styles=dict(plan), every_pattern_must_match=True)


def model_type_of(model: Any) -> str:
    return getattr(getattr(model, "config", None), "model_type", None) or type(model).__name__


def plan_for(model: Any) -> Plan:
    return _plans.get(model_type_of(model), Plan())
