"""One adapter for each of TRL's trainers."""

from dataclasses import replace
from typing import Any

from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.engine.loss_weights import Reduction
from hf_parallel.integrations.overrides import is_overridden
from hf_parallel.integrations.trl.adapter import Refusals, TrainerAdapter
from hf_parallel.modeling.introspection import patchers_of
from hf_parallel.modeling.kernels import LIGER
from hf_parallel.plugin import ParallelPlugin

_NO_PIPELINE = "Use tp_size, cp_size or dp_shard_size."
# The others sort the pairs of a batch, or take a mean over its tokens.
_DPO_MEANS_OVER_PAIRS = {
    *("sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard"),
    *("apo_zero", "apo_down", "discopop"),
}


class SFT(TrainerAdapter):
    @property
    def reduction(self) -> Reduction | None:
        trainer, model = self.trainer, self.trainer._parallel.structure.model
        is_stock = type(model).__module__.startswith("transformers.models.") and patchers_of(model) <= {"trl", LIGER}
        has_function = trainer.compute_loss_func is not None or "_loss_function" in vars(model)
        is_own = has_function or trainer.label_smoother or is_overridden(trainer, "compute_loss", self.classes[:1])
        return Reduction() if is_stock and not is_own else None


class Reward(TrainerAdapter):
    """A batch holds all chosen rows, and then all rejected ones, so it stays whole."""

    @property
    def reduction(self) -> Reduction | None:
        return Reduction("rows")

    def refusals(self, layout: ParallelConfig) -> Refusals:
        yield from super().refusals(layout)
        losses = (name for name in ("compute_loss", "_compute_loss") if hasattr(self.classes[0], name))
        if any(is_overridden(self.trainer, name, but_for=self.classes[:1]) for name in losses):
            yield "a loss of a subclass's own", "It is not known to be a mean over pairs."
        if (layout.num_microbatches or 1) > 1:
            yield "num_microbatches above 1", "Splitting a batch would part its pairs. Use gradient_accumulation_steps."

    def adapt(self, plugin: ParallelPlugin, model: Any) -> ParallelPlugin:
        return replace(super().adapt(plugin, model), num_microbatches=1)


class DPO(Reward):
    def refusals(self, layout: ParallelConfig) -> Refusals:
        yield from super().refusals(layout)
        if self.trainer.args.precompute_ref_log_probs:
            yield "precompute_ref_log_probs", "Remove it."
        if self.trainer.args.sync_ref_model:
            yield "sync_ref_model", "It would copy a rank's shards. Remove it."
        if others := sorted({*self.trainer.args.loss_type} - _DPO_MEANS_OVER_PAIRS):
            yield f"loss_type {others}", "It is not a mean over pairs. Use another, such as 'sigmoid'."
        if layout.pp_size > 1 and hasattr(self.trainer.model, "peft_config"):
            yield "adapters under pp_size", f"The model runs twice, once as its own reference. {_NO_PIPELINE}"


_ADAPTERS = {"SFTTrainer": SFT, "DPOTrainer": DPO, "RewardTrainer": Reward}


def adapter_of(trainer: Any) -> TrainerAdapter:
    classes = tuple(kind for kind in type(trainer).__mro__ if kind.__module__.startswith("trl."))
    if classes and (name := classes[0].__name__) not in _ADAPTERS:
        raise ValueError(f"TRL's {name} cannot be used with a parallel plugin. Only {', '.join(_ADAPTERS)} can.")
    return (_ADAPTERS[name] if classes else TrainerAdapter)(trainer, classes)
