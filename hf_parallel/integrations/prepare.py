"""The entry to parallelizing a user's model, once, for whichever Trainer or loop comes to train it."""

import logging
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer
from transformers import PreTrainedModel

from hf_parallel.checkpoint.hf_export import save_pretrained_collectively
from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.config.step_shape import StepShape
from hf_parallel.distributed import launch, roll_call
from hf_parallel.distributed.shard_spec import local
from hf_parallel.modeling.experts import moe_layers
from hf_parallel.modeling.structure import ModelStructure
from hf_parallel.parallelize.decide import decide
from hf_parallel.parallelize.generate import allow_direct_calls
from hf_parallel.parallelize.model import ParallelModel
from hf_parallel.parallelize.unprepared import Unprepared
from hf_parallel.plans.apply import left_whole
from hf_parallel.quantization.apply import keep_from_repacking, quantized_layers_ready
from hf_parallel.utils.rng import seeded_everywhere
from hf_parallel.verify.preflight import check_if_untested
from hf_parallel.weights.as_whole import as_shards
from hf_parallel.weights.counts import count_as_whole
from hf_parallel.weights.marks import mark_parameters
from hf_parallel.weights.originals import Originals
from hf_parallel.weights.whole_state import accept_whole_state_dicts

logger = logging.getLogger("hf_parallel")
_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
_PREPARED = "_hf_parallel"  # the attribute under which a model remembers what it was turned into


def prepared(model: Any) -> ParallelModel | None:
    return getattr(model, _PREPARED, None)


def check_unsharded_or_same(model: Any, config: ParallelConfig | None) -> None:
    """Micro-batches are a matter of each step, and an adapter may have chosen them."""
    if (earlier := prepared(model)) is None:
        return
    if config is None or replace(earlier.config, num_microbatches=config.num_microbatches) != config:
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
        autocast = _AUTOCAST.get(mixed_precision)
        build = partial(ParallelModel, config=config, device=device, timeout=timeout, step=step, autocast=autocast)
        with quantized_layers_ready(model, optimizer, shards_weights=config.shards_weights):
            check_if_untested(model, config, device, timeout, step)
            parallel = _transform(model, build, optimizer=optimizer)
        if parallel.mesh.world.rank == 0 and (whole := left_whole(parallel.decisions.rules)):
            logger.warning("These layers cannot be sharded, and stay whole under tp_size:\n  %s", "\n  ".join(whole))
        roll_call.start()
    if parallel.module is not model:
        raise ValueError(
            "This model wraps one that a Trainer has prepared already. Add adapters before the first Trainer is "
            "built, or save the model and load it again."
        )
    parallel.config = config
    parallel.weights.refresh()
    return parallel


def prepare_like(model: Any, policy: ParallelModel) -> ParallelModel | None:
    """A model that is only run, on the ranks of the trained one. If that layout does not fit it, it stays whole."""
    mesh, timeout, step = policy.mesh, policy.timeout, StepShape()
    config = _layout_beside(policy, model)
    keep_from_repacking(model)
    if not (config.shards_weights or config.cp_size > 1) or not {*model.modules()}.isdisjoint(policy.module.modules()):
        return None
    with seeded_everywhere(0, mesh.device):  # The script's generators stay as they are in one process.
        try:
            with quantized_layers_ready(model, None, shards_weights=config.shards_weights):
                check_if_untested(model, config, mesh.device, timeout, step)
                decide(model, config, mesh.world.size, step)
        except ValueError as refusal:
            if mesh.world.rank == 0:
                logger.warning("Every rank holds %s whole, as it cannot be sharded: %s", type(model).__name__, refusal)
            return None
        build = partial(ParallelModel, config=config, device=mesh.device, timeout=timeout, step=step, mesh=mesh)
        return _transform(model, partial(build, autocast=policy.autocast))


def _layout_beside(policy: ParallelModel, model: Any) -> ParallelConfig:
    """A model of the same kind gets the same shards, so that one can be averaged into the other."""
    config = replace(policy.config, sequence_parallel=False, log_throughput=False, mlp_tiles=1)
    structure, assignment = ModelStructure(model), policy.decisions.assignment
    kinds = {(type(each.model), len(each.blocks)) for each in (structure, policy.structure)}
    if len(kinds) > 1:
        ep_size = config.ep_size if moe_layers(structure) else 1
        return replace(config, plan=None, pp_schedule="1f1b", pp_partition=None, ep_size=ep_size)
    if assignment is None:
        return config
    return replace(config, pp_schedule=assignment.schedule, pp_partition=[*map(len, assignment.stages)])


def _transform(model: Any, build: Callable[..., ParallelModel], **options: Any) -> ParallelModel:
    originals, unprepared = Originals(model), Unprepared(model)
    parallel = build(model, **options)
    originals.hand_over(parallel.weights)
    save_pretrained_collectively(parallel.weights)
    allow_direct_calls(parallel)
    if parallel.weights.is_spread:
        mark_parameters(parallel.weights)
        count_as_whole(parallel.weights)
        accept_whole_state_dicts(parallel.weights)
        for part in (part for part in model.modules() if isinstance(part, PreTrainedModel)):
            part.__deepcopy__ = _refuse_to_copy_a_part
    unprepared.note_changes(parallel.weights)
    model.__deepcopy__ = partial(_deepcopy, parallel, unprepared, build)
    setattr(model, _PREPARED, parallel)
    return parallel


@as_shards()
def _deepcopy(
    parallel: ParallelModel, unprepared: Unprepared, build: Callable[..., ParallelModel], memo: dict[int, Any]
) -> Any:
    """A model that is sharded like the original, or an ordinary one if each rank has all weights."""
    weights = parallel.weights
    if not weights.is_spread:
        return unprepared.copy(weights, memo)
    weights.mesh.check_all_call("copy.deepcopy(model), which AveragedModel calls too,")
    weights.refresh()
    copied = _transform(unprepared.copy(weights, memo), build, mesh=weights.mesh)
    for name, parameter in weights.parameters().items():
        local(copied.weights.attribute(name).requires_grad_(parameter.requires_grad)).copy_(local(parameter))
    for buffer, original in zip(copied.module.buffers(), parallel.module.buffers(), strict=True):
        buffer.copy_(original)
    return copied.module


def _refuse_to_copy_a_part(memo: object) -> None:
    raise ValueError(
        "This is a part of a sharded model, and cannot be copied alone. Copy the whole model, on all ranks, or copy "
        "the part before the Trainer is built."
    )
