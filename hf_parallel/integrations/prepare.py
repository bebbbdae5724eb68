"""The entry to parallelizing a user's model, once, for whichever Trainer or loop comes to train it."""

from datetime import timedelta
from typing import Any

import torch
from torch.optim import Optimizer

from hf_parallel.checkpoint.hf_export import save_pretrained_collectively
from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.config.step_shape import StepShape
from hf_parallel.distributed import launch
from hf_parallel.parallelize.generate import allow_direct_calls
from hf_parallel.parallelize.model import ParallelModel
from hf_parallel.verify.preflight import check_if_untested

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
_PREPARED = "_hf_parallel"  # the attribute under which a model remembers what it was turned into


def prepared(model: Any) -> ParallelModel | None:
    return getattr(model, _PREPARED, None)


def check_unsharded_or_same(model: Any, config: ParallelConfig | None) -> None:
    if (earlier := prepared(model)) and earlier.config != config:
        raise ValueError(
            f"This model is sharded already, as {earlier.mesh.dims}. "
            "Use the same plugin, or save the model and load it again."
        )


def prepare_model(
    model: Any,
    config: ParallelConfig,
    device: torch.device,
    timeout: timedelta,
    step: StepShape,
    optimizer: Optimizer | None = None,
    mixed_precision: str = "no",
) -> ParallelModel:
    check_unsharded_or_same(model, config)
    launch.set_timeout(timeout)
    if (parallel := prepared(model)) is None:
        check_if_untested(model, config, device, timeout, step)
        parallel = ParallelModel(model, config, device, timeout, step, optimizer, _AUTOCAST.get(mixed_precision))
        save_pretrained_collectively(parallel.weights)
        allow_direct_calls(parallel)
        setattr(model, _PREPARED, parallel)
    if parallel.module is not model:
        raise ValueError(
            "This model wraps one that a Trainer has prepared already. Add adapters before the first Trainer is "
            "built, or save the model and load it again."
        )
    parallel.weights.refresh()
    return parallel
