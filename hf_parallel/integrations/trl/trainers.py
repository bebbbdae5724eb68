"""Which adapter a trainer gets."""

import logging
from typing import Any

from hf_parallel.distributed import launch
from hf_parallel.distributed.parallel_dims import ParallelDims
from hf_parallel.integrations.trl.adapter import TrainerAdapter
from hf_parallel.integrations.trl.offline import DPO, KTO, SFT, Reward
from hf_parallel.integrations.trl.online import GRPO, RLOO, Distillation
from hf_parallel.plugin import ParallelPlugin

logger = logging.getLogger("hf_parallel")
_ADAPTERS = {f"{kind.__name__}Trainer": kind for kind in (SFT, Reward, DPO, KTO, GRPO, RLOO, Distillation)}


class Unknown(TrainerAdapter):
    """Nothing is known of what it gathers, seeds or calls. So it gets the world that it was written for."""

    def settle(self, plugin: ParallelPlugin) -> None:
        name, dims = self.classes[0].__name__, ParallelDims.of(plugin, launch.world_size())
        if plugin.shards_weights or plugin.cp_size > 1:
            raise ValueError(
                f"TRL's {name} cannot be used under {dims}. It runs on plain replicas, as under DDP, with "
                f"dp_replicate={launch.world_size()}. These run on every axis: {', '.join(_ADAPTERS)}."
            )
        if self.trainer.args.should_log:
            logger.warning("hf_parallel does not know TRL's %s, so it runs under DDP, as without a plugin.", name)


def adapter_of(trainer: Any) -> TrainerAdapter:
    if "_parallel_adapter" not in vars(trainer):
        classes = tuple(kind for kind in type(trainer).__mro__ if kind.__module__.startswith("trl."))
        kind: Any = _ADAPTERS.get(classes[0].__name__, Unknown) if classes else TrainerAdapter
        trainer._parallel_adapter = kind(trainer, classes)
    return trainer._parallel_adapter
