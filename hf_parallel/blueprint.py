"""All that is decided about a model before it is touched, so that a refusal leaves it as it was."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from hf_parallel import refusals
from hf_parallel.config import ParallelConfig
from hf_parallel.modules import embedding_of, without_adapters
from hf_parallel.pipeline.partition import cost_of, partition
from hf_parallel.pipeline.schedules import SCHEDULES
from hf_parallel.plans.plan import Decoder
from hf_parallel.plans.registry import plan_for
from hf_parallel.plans.resolve import Rule, resolve


@dataclass(frozen=True)
class Blueprint:
    sizes: dict[str, int]  # of the mesh
    rules: dict[str, Rule]  # the tensor-parallel style of each module that has one
    decoder: Decoder | None  # None unless an axis reaches between the blocks
    schedule: str
    stages: list[range]  # the blocks of each; empty without a pipeline


def draw_blueprint(model: nn.Module, config: ParallelConfig, world_size: int) -> Blueprint:
    inner, sizes = without_adapters(model), config.sizes(world_size)
    refusals.check_model(model, config, world_size)
    # At tp_size=1 a plan does nothing, but its mistakes are still reported.
    rules = resolve(inner, config.plan or {}, config.tp_size) if config.tp_size > 1 or config.plan else {}
    rules = rules if config.tp_size > 1 else {}
    decoder = plan_for(inner).decoder if refusals.sequence_axes(config) else None
    blocks = blocks_of(inner, decoder)
    refusals.check_rules(inner, rules, blocks, config)

    schedule = config.pp_schedule
    if schedule == "auto":
        schedule = "zbv" if len(blocks) >= 2 * config.pp_size else "1f1b"
    stages = []
    if config.pp_size > 1:
        count = config.pp_size * SCHEDULES[schedule].stages_per_rank
        if count > len(blocks):
            remedy = "pp_schedule='1f1b'" if config.pp_size <= len(blocks) else f"a pp_size of at most {len(blocks)}"
            raise ValueError(
                f"pp_size={config.pp_size} with the {schedule} schedule makes {count} stages, "
                f"but the model has only {len(blocks)} blocks. Use {remedy}."
            )
        stages = partition([cost_of(block) for block in blocks], cost_of(embedding_of(inner, "output")), count)
    return Blueprint(sizes, rules, decoder, schedule, stages)


def blocks_of(model: Any, decoder: Decoder | None) -> nn.ModuleList:
    return model.base_model.get_submodule(decoder.blocks) if decoder else nn.ModuleList()
