"""What a trainer needs beyond the stock one. TRL's are known by name, as TRL need not be installed."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.engine.loss_weights import Reduction
from hf_parallel.modeling.introspection import without_adapters
from hf_parallel.modeling.structure import ModelStructure
from hf_parallel.plugin import ParallelPlugin
from hf_parallel.utils.patching import temporarily

Refusals = Iterator[tuple[str, str]]  # each option that is in use and cannot be, with its remedy
_RECORDS = ("_metrics", "_total_train_tokens")  # what `compute_loss` keeps for the log


@dataclass
class TrainerAdapter:
    trainer: Any
    classes: tuple[type, ...]  # of TRL, that it derives from. With none, the adapter does nothing.

    @property
    def reduction(self) -> Reduction | None:
        """Of its loss, if that is known."""
        return None

    def refusals(self, layout: ParallelConfig) -> Refusals:
        if self.trainer.args.activation_offloading:
            yield "activation_offloading", "It expects one pass at a time. Remove it."

    def check(self, layout: ParallelConfig) -> None:
        for option, remedy in self.refusals(layout) if self.classes else ():
            name = self.classes[0].__name__
            raise ValueError(f"Under a parallel plugin, {name} cannot be used with {option}. {remedy}")

    def adapt(self, plugin: ParallelPlugin, model: Any) -> ParallelPlugin:
        """The head stays whole, since TRL multiplies by its weight itself."""
        if self.classes and plugin.tp_size > 1 and (head := (structure := ModelStructure(model)).head) is not None:
            return replace(plugin, plan={**(plugin.plan or {}), structure.names[head]: "non_parallel"})
        return plugin

    def showing_router_loss(self, model: Any) -> AbstractContextManager[None]:
        """TRL asks for a router loss in each call, and stages must know of it when they are chosen."""
        config = without_adapters(model).config.get_text_config() if self.classes else None
        weight = getattr(self.trainer.args, "router_aux_loss_coef", 0)
        weight = getattr(config, "router_aux_loss_coef", 0) if weight is None else weight
        is_asked = weight and hasattr(config, "output_router_logits")
        return temporarily(config, "output_router_logits", True) if is_asked else nullcontext()

    def share_records(self) -> None:
        """Only the last stage computes them, and a callback may act on them on every rank."""
        if (pipeline := self.trainer._parallel.pipeline) and self.classes:
            vars(self.trainer).update(pipeline.axis.broadcast_object(self._records(), source=pipeline.ranks[-1]))

    def _records(self) -> dict[str, Any]:
        return {name: getattr(self.trainer, name) for name in _RECORDS if self.classes and hasattr(self.trainer, name)}
