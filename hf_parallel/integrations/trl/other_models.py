"""Reference, reward and teacher models: loaded a share at a time, and sharded like the policy."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any
from weakref import WeakSet

import torch
from torch import nn

from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.distributed.shard_spec import local
from hf_parallel.engine.loss_weights import Inputs, Size
from hf_parallel.engine.microbatches import MicroBatch
from hf_parallel.engine.passes import Passes
from hf_parallel.integrations.accelerate.accelerator import DataParallelAccelerator
from hf_parallel.integrations.prepare import prepare_like, prepared
from hf_parallel.integrations.trl import fused_head
from hf_parallel.modeling.introspection import patchers_of
from hf_parallel.parallelize.generate import score
from hf_parallel.parallelize.model import ParallelModel
from hf_parallel.pipeline_parallel.lockstep import NeedsLockstep
from hf_parallel.quantization.loading import from_pretrained_quantized
from hf_parallel.utils.patching import around_forward, temporarily
from hf_parallel.utils.rng import mix
from hf_parallel.weights.lazy_tensor import realise
from hf_parallel.weights.materialize import checksum

_in_lockstep = WeakSet[ParallelModel]()  # whose batches could not pass from stage to stage


def load_lazily(layout: ParallelConfig, load: Callable[..., Any], name: str, *args: Any, **kwargs: Any) -> Any:
    loader = SimpleNamespace(from_pretrained=lambda name, **kwargs: load(name, *args, **kwargs))
    return from_pretrained_quantized(loader, name, kwargs | {"device_map": None}, packs=layout.shards_weights)


def loading_reward_models_lazily(layout: ParallelConfig, file: Any) -> AbstractContextManager[None]:
    """`file` is that of a trainer."""
    if (auto_class := vars(file).get(name := "AutoModelForSequenceClassification")) is None:
        return nullcontext()
    stock = auto_class.from_pretrained
    return temporarily(file, name, type(name, (auto_class,), {"from_pretrained": partial(load_lazily, layout, stock)}))


@contextmanager
def sharding() -> Iterator[None]:
    """In the body, a model that is prepared beside the trained one is sharded."""
    stock = DataParallelAccelerator.prepare_model

    def prepare_model(accelerator: Any, model: Any, device_placement: Any = None, evaluation_mode: bool = False) -> Any:
        if model is not accelerator.parallel.module:
            _shard(model, accelerator.parallel)
        return stock(accelerator, model, device_placement, evaluation_mode)

    with temporarily(DataParallelAccelerator, "prepare_model", prepare_model):
        yield


def _shard(model: nn.Module, policy: ParallelModel) -> None:
    is_new = prepared(model) is None
    if (parallel := prepared(model) or prepare_like(model, policy)) is None:
        for weight in model.parameters():
            realise(weight)
    elif is_new and "trl" in patchers_of(parallel.structure.model):
        fused_head.attach(parallel)
    elif parallel.structure.head is None:
        around_forward(parallel.structure.model, partial(_reward, parallel))
        parallel.wrappers.note()


@torch.inference_mode(False)  # FSDP could not gather into its tensors again.
@torch.no_grad()
def _reward(model: ParallelModel, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return score(model, partial(forward, *args, **kwargs))


def map_batches(model: nn.Module, function: Callable[[Inputs], Any], batches: Sequence[Inputs]) -> list[Any]:
    """`function` calls the model once, without gradients. In a pipeline the batches follow each other as they are.

    In groups of rows they would be rounded otherwise, and a reference that equals the policy would not seem to.
    """
    parallel = prepared(model)
    if parallel and parallel.stages and not (parallel.rope.needed or parallel.hooks.first_in_a_block()):
        try:
            if parallel not in _in_lockstep:
                return _through_stages(parallel, function, batches)
        except NeedsLockstep:  # With the adapters off, a stage may need a weight that it does not hold.
            _in_lockstep.add(parallel)
    return list(map(function, batches))


def _through_stages(parallel: ParallelModel, function: Callable[[Inputs], Any], batches: Sequence[Inputs]) -> list[Any]:
    passes, config = Passes(parallel, True, False, math.inf), parallel.structure.model.config.get_text_config()
    microbatches = [MicroBatch(dict(batch), dict(batch), Size()) for batch in batches]
    # Stages that were chosen for a router loss send its logits.
    with temporarily(config, "output_router_logits", True) if parallel.has_router_loss else nullcontext():
        results = passes.infer(microbatches, lambda each: function(each.inputs), in_lockstep=False)
    passes.all_reduce_loss([])
    return results


def fingerprint(model: nn.Module, policy: ParallelModel) -> str:
    """Of the weights of all ranks."""
    return str(mix(policy.mesh.world.all_gather_object([checksum(local(weight)) for weight in model.parameters()])))


def whole_head(teacher: Any) -> nn.Module:
    """On all ranks."""
    model, layer = prepared(teacher), teacher.get_output_embeddings()
    assert model is not None
    if not model.weights.is_spread:
        return layer
    head = nn.Linear(1, 1, bias=False, device="meta")
    for slot in ("weight", "bias") if layer.bias is not None else ("weight",):
        name = model.weights.names[f"{model.structure.names[layer]}.{slot}"]
        setattr(head, slot, nn.Parameter(model.weights.whole(name), requires_grad=False))
    return head
