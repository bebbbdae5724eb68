"""What TRL's trainers need beyond the stock one. They are known by name, as TRL need not be installed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from typing import Any

from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.engine.loss_weights import Reduction
from hf_parallel.integrations.overrides import is_overridden
from hf_parallel.modeling.introspection import embedding_of, temporarily, without_adapters
from hf_parallel.plugin import ParallelPlugin

_PAIRED = ("DPOTrainer", "RewardTrainer")  # A batch holds all chosen rows, and then all rejected ones.
_RECORDS = ("_metrics", "_total_train_tokens")  # what `compute_loss` keeps for the log
# The others sort the pairs of a batch, or take a mean over its tokens.
_DPO_MEANS_OVER_PAIRS = {
    *("sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard"),
    *("apo_zero", "apo_down", "discopop"),
}


def check(trainer: Any, plugin: ParallelConfig) -> None:
    if (kind := _kind(trainer)) is None:
        return
    name, args = kind.__name__, trainer.args
    if name not in ("SFTTrainer", *_PAIRED):
        raise ValueError(
            f"TRL's {name} cannot be used with a parallel plugin. SFTTrainer, DPOTrainer and RewardTrainer can."
        )
    own_loss = name in _PAIRED and any(
        hasattr(kind, method) and is_overridden(trainer, method, but_for=(kind,))
        for method in ("compute_loss", "_compute_loss")
    )
    other_losses = sorted({*args.loss_type} - _DPO_MEANS_OVER_PAIRS) if name == "DPOTrainer" else []
    has_loss_function = trainer._parallel_notes.given.get("compute_loss_func") is not None
    refused = {
        "activation_offloading": (args.activation_offloading, "It expects one pass at a time. Remove it."),
        "precompute_ref_log_probs": (getattr(args, "precompute_ref_log_probs", False), "Remove it."),
        "sync_ref_model": (getattr(args, "sync_ref_model", False), "It would copy a rank's shards. Remove it."),
        f"loss_type {other_losses}": (other_losses, "It is not a mean over pairs. Use another, such as 'sigmoid'."),
        "a loss of a subclass's own": (own_loss, "It is not known to be a mean over pairs."),
        "label smoothing or compute_loss_func under pp_size": (
            name == "SFTTrainer" and plugin.pp_size > 1 and (args.label_smoothing_factor or has_loss_function),
            "It then runs the model twice. Use tp_size, cp_size or dp_shard_size.",
        ),
        "adapters under pp_size": (
            name == "DPOTrainer" and plugin.pp_size > 1 and hasattr(trainer.model, "peft_config"),
            "The model runs twice, once as its own reference. Use tp_size, cp_size or dp_shard_size.",
        ),
        "num_microbatches above 1": (
            name in _PAIRED and (plugin.num_microbatches or 1) > 1,
            "Cutting a batch would part its pairs. Use gradient_accumulation_steps.",
        ),
    }
    for option, (is_used, remedy) in refused.items():
        if is_used:
            raise ValueError(f"Under a parallel plugin, {name} cannot be used with {option}. {remedy}")


def suitable(trainer: Any, model: Any, plugin: ParallelPlugin) -> ParallelPlugin:
    """The layout, with batches of pairs kept whole. So is the head, since TRL multiplies by its weight itself."""
    if (kind := _kind(trainer)) is None:
        return plugin
    if kind.__name__ in _PAIRED:
        plugin = replace(plugin, num_microbatches=1)
    inner = without_adapters(model)
    if plugin.tp_size > 1 and (head := embedding_of(inner, "output")) is not None:
        name = next(name for name, module in inner.named_modules() if module is head)
        plugin = replace(plugin, plan={**(plugin.plan or {}), name: "non_parallel"})
    return plugin


@contextmanager
def showing_router_loss(trainer: Any, model: Any) -> Iterator[None]:
    """TRL asks for a router loss in each call, and stages must know of it when they are cut."""
    config = without_adapters(model).config.get_text_config() if _kind(trainer) else None
    weight = getattr(trainer.args, "router_aux_loss_coef", 0)
    weight = getattr(config, "router_aux_loss_coef", 0) if weight is None else weight
    if weight and hasattr(config, "output_router_logits"):
        with temporarily(config, "output_router_logits", True):
            yield
    else:
        yield


def reduction(trainer: Any) -> Reduction | None:
    kind = _kind(trainer)
    return Reduction("rows") if kind and kind.__name__ in _PAIRED else None


def bookmark(trainer: Any) -> Callable[[], None]:
    records = deepcopy(_records(trainer))
    return lambda: vars(trainer).update(records)


def share_records(trainer: Any) -> None:
    """Only the last stage computes them, and a callback may act on them on every rank."""
    if (pipeline := trainer._parallel.pipeline) and _kind(trainer):
        vars(trainer).update(pipeline.axis.broadcast_object(_records(trainer), source=pipeline.ranks[-1]))


def _records(trainer: Any) -> dict[str, Any]:
    return {name: getattr(trainer, name) for name in _RECORDS if hasattr(trainer, name)} if _kind(trainer) else {}


def classes(trainer: Any) -> tuple[type, ...]:
    return tuple(kind for kind in type(trainer).__mro__ if kind.__module__.startswith("trl."))


def _kind(trainer: Any) -> type | None:
    return next(iter(classes(trainer)), None)
