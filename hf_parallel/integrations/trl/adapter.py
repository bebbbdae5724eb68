"""What a trainer needs beyond the stock one. TRL's are known by name, as TRL need not be installed."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial, update_wrapper
from typing import Any

from torch import Tensor

from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.engine.dataloader import DummyBatch
from hf_parallel.engine.loss_weights import Reduction
from hf_parallel.engine.rounds import RoundLoss, Turn
from hf_parallel.integrations.overrides import is_overridden
from hf_parallel.integrations.prepare import prepared
from hf_parallel.integrations.trl import fused_head, offloading, other_models
from hf_parallel.integrations.trl.metrics import RoundMetrics
from hf_parallel.modeling.introspection import without_adapters
from hf_parallel.parallelize.model import ParallelModel
from hf_parallel.plugin import ParallelPlugin
from hf_parallel.utils.patching import temporarily

Refusals = Iterator[tuple[str, str]]  # each option that is in use and cannot be, with its remedy
# What `compute_loss` keeps for the log, and for later steps.
_RECORDS = ("_metrics", "_total_train_tokens", "entropy_coef", "_last_world_entropy")


class TrainerAdapter:
    """That of a trainer which is not TRL's. It does nothing."""

    def __init__(self, trainer: Any, classes: tuple[Any, ...] = ()) -> None:
        self.trainer, self.classes = trainer, classes  # TRL's that it derives from
        self.was_begun = False  # whether the outermost of their constructors was

    @property
    def parallel(self) -> ParallelModel:
        return self.trainer._parallel

    @property
    def known_loss(self) -> Reduction | RoundLoss | None:
        return None

    def constructing(self, plugin: ParallelPlugin) -> AbstractContextManager[None]:
        """Around the trainer's own constructor, which does much before and after the stock one."""
        return nullcontext()

    def settle(self, plugin: ParallelPlugin) -> ParallelPlugin | None:
        """The plugin that the trainer gets, or None if it is to run as under DDP."""
        return plugin

    def refusals(self, layout: ParallelConfig) -> Refusals:
        yield from ()

    def check(self, layout: ParallelConfig) -> None:
        for option, remedy in self.refusals(layout):
            name = self.classes[0].__name__
            raise ValueError(f"Under a parallel plugin, {name} cannot be used with {option}. {remedy}")

    def adapt(self, plugin: ParallelPlugin) -> ParallelPlugin:
        """Just before the model is transformed."""
        return plugin

    def showing_router_loss(self, model: Any) -> AbstractContextManager[None]:
        return nullcontext()

    def computing_loss(self, microbatch: dict[str, Any], turn: Turn | None) -> AbstractContextManager[None]:
        return nullcontext()

    def running_passes(self) -> AbstractContextManager[None]:
        """Around a step, or an evaluation."""
        return nullcontext()

    def term_of_step(self, loss: Tensor) -> Tensor:
        return loss

    def share_records(self) -> None:
        pass


class TrlAdapter(TrainerAdapter):
    """What TRL's trainers have in common."""

    def __init__(self, trainer: Any, classes: tuple[Any, ...]) -> None:
        super().__init__(trainer, classes)
        self._metrics = RoundMetrics(trainer)

    @property
    def has_stock_loss(self) -> bool:
        names = (name for name in ("compute_loss", "_compute_loss") if hasattr(self.classes[0], name))
        return not any(is_overridden(self.trainer, name, but_for=self.classes) for name in names)

    def around(self, name: str, wrapper: Callable[..., Any]) -> None:
        """From now on the trainer's method calls `wrapper(method, ...)`. That is outside a subclass's override."""
        method = getattr(self.trainer, name)
        setattr(self.trainer, name, update_wrapper(partial(wrapper, method), method))

    @contextmanager
    def constructing(self, plugin: ParallelPlugin) -> Iterator[None]:
        wrappers: dict[str, Any] = {
            "create_model_from_path": partial(other_models.load_lazily, plugin),
            "add_fused_lm_head": self._add_fused_head,
            "get_act_offloading_ctx_manager": lambda *_, **__: offloading.ToHost(),
        }
        with ExitStack() as stack:
            for file in (sys.modules[kind.__module__] for kind in self.classes):
                for name in wrappers.keys() & vars(file).keys():
                    stack.enter_context(temporarily(file, name, partial(wrappers[name], getattr(file, name))))
                stack.enter_context(other_models.loading_reward_models_lazily(plugin, file))
            stack.enter_context(other_models.sharding())
            yield

    def showing_router_loss(self, model: Any) -> AbstractContextManager[None]:
        """TRL asks for a router loss in each call, and stages must know of it when they are chosen."""
        config = without_adapters(model).config.get_text_config()
        weight = getattr(self.trainer.args, "router_aux_loss_coef", 0)
        weight = getattr(config, "router_aux_loss_coef", 0) if weight is None else weight
        is_asked = weight and hasattr(config, "output_router_logits")
        return temporarily(config, "output_router_logits", True) if is_asked else nullcontext()

    def computing_loss(self, microbatch: dict[str, Any], turn: Turn | None) -> AbstractContextManager[None]:
        return self._metrics.of(turn, is_real=not isinstance(microbatch, DummyBatch)) if turn else nullcontext()

    def term_of_step(self, loss: Tensor) -> Tensor:
        """As in the stock Trainer, unless the engine takes a mean over the step."""
        trainer = self.trainer
        is_whole = trainer._parallel_notes.engine.sums_rounds and not trainer.loss_is_scaled_for_ga
        return loss / trainer.current_gradient_accumulation_steps if is_whole else loss

    def share_records(self) -> None:
        """Only the last stage computes them, and a callback may act on them on every rank."""
        if pipeline := self.parallel.pipeline:
            records = {name: getattr(self.trainer, name) for name in _RECORDS if hasattr(self.trainer, name)}
            vars(self.trainer).update(pipeline.axis.broadcast_object(records, source=pipeline.ranks[-1]))

    def _add_fused_head(self, stock: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
        stock(model, *args, **kwargs)
        if parallel := self.parallel if model is self.parallel.structure.model else prepared(model):
            fused_head.attach(parallel)
