"""Fine-tune a mixture-of-experts model, with its experts spread over all ranks and its load-balancing loss.

accelerate launch --multi_gpu --num_processes 2 recipes/moe.py
accelerate launch --multi_gpu --num_processes 8 recipes/moe.py --model_name_or_path Qwen/Qwen3-30B-A3B
"""

import math
import os
from dataclasses import dataclass, field
from typing import Any

import causal_lm
import common
from causal_lm import ModelArguments, Recipe
from common import TrainingArguments, log, pad_after
from llama import blocks
from text_data import DataArguments
from transformers import AutoConfig

import hf_parallel

RECIPE = Recipe(blocks, pad_after)


@dataclass
class RouterArguments:
    router_aux_loss_coef: float | None = field(
        default=None, metadata={"help": "The weight of the load-balancing loss, or 0. By default, the model's own."}
    )

    def __post_init__(self) -> None:
        if not 0 <= (self.router_aux_loss_coef or 0) < math.inf:
            raise ValueError("--router_aux_loss_coef must be 0 or more.")


def router_settings(config: Any, weight: float | None) -> dict[str, Any]:
    """Released models come with the loss turned off. Some, such as DeepSeek-V3, have none."""
    if not (hasattr(config, "router_aux_loss_coef") and hasattr(config, "output_router_logits")):
        if weight:
            raise ValueError(f"A {config.model_type} model has no load-balancing loss. Remove --router_aux_loss_coef.")
        return {}
    weight = config.router_aux_loss_coef if weight is None else weight
    log.info("Weight of the load-balancing loss: %g", weight)
    return {"output_router_logits": True, "router_aux_loss_coef": weight} if weight else {"output_router_logits": False}


def build_trainer(
    source: ModelArguments, router: RouterArguments, data: DataArguments, args: TrainingArguments
) -> hf_parallel.Trainer:
    config = AutoConfig.from_pretrained(source.config_name or source.model_name_or_path)
    return causal_lm.build_trainer(source, data, args, RECIPE, **router_settings(config, router.router_aux_loss_coef))


if __name__ == "__main__":
    ranks = os.environ.get("WORLD_SIZE", 1)
    defaults = {
        "model_name_or_path": "ibm-granite/granite-3.1-1b-a400m-base",
        "parallel_config": os.environ.get("HF_PARALLEL_CONFIG") or f"dp_shard={ranks},ep={ranks}",
        "output_dir": "outputs/moe",
        "learning_rate": 2e-5,
    }
    common.main(build_trainer, (ModelArguments, RouterArguments, DataArguments, TrainingArguments), defaults, steps=10)
