"""Building a Trainer with a plugin: the model is transformed as soon as the Accelerator exists."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from datetime import timedelta
from functools import wraps
from typing import Any

import transformers.trainer
from torch import nn

from hf_parallel.config.step_shape import StepShape
from hf_parallel.estimator.formatting import spec_of
from hf_parallel.integrations.accelerate.accelerator import DataParallelAccelerator
from hf_parallel.integrations.overrides import Notes, Stock, always_override, override
from hf_parallel.integrations.prepare import check_unsharded_or_same, prepare_model, prepared
from hf_parallel.integrations.trainer import argument_checks, auto_layout, out_of_memory
from hf_parallel.integrations.trainer.arguments import join_ranks
from hf_parallel.integrations.trainer.first_batch import showing_columns
from hf_parallel.integrations.trainer.plugin_selection import Automatic, choose_plugin
from hf_parallel.integrations.trainer.preemption import checkpoint_together
from hf_parallel.integrations.trainer.throughput import Throughput
from hf_parallel.integrations.trl.trainers import adapter_of
from hf_parallel.utils.patching import temporarily
from hf_parallel.weights.as_whole import AsWhole


def taking_a_plugin(own: Callable[..., None], *, is_trls: bool) -> Callable[..., None]:
    """A subclass's constructor, which then also takes `parallel_plugin`."""

    @wraps(own)
    def __init__(self: Any, /, *args: Any, parallel_plugin: Any = None, **kwargs: Any) -> None:
        if parallel_plugin is not None:
            self.parallel_plugin = parallel_plugin
        adapter = adapter_of(self)
        if not is_trls or adapter.was_begun:
            return own(self, *args, **kwargs)
        given = (each for each in (*args, *kwargs.values()) if isinstance(each, transformers.TrainingArguments))
        plugin, adapter.was_begun = choose_plugin(vars(self).get("parallel_plugin"), next(given, None)), True
        with adapter.constructing(plugin) if plugin else nullcontext():
            own(self, *args, **kwargs)

    return __init__


@always_override
def __init__(trainer: Any, stock: Stock, *args: Any, parallel_plugin: Any = None, **kwargs: Any) -> None:
    # A subclass that does not pass the plugin on has left it on the trainer.
    trainer.parallel_plugin = parallel_plugin or vars(trainer).get("parallel_plugin")
    given = dict(zip(inspect.signature(stock).parameters, args, strict=False), **kwargs)
    trainer._parallel, trainer._parallel_notes = None, Notes(given)
    stock(*args, **kwargs)
    trainer._parallel_notes.given = {}
    if trainer._parallel is not None:
        checkpoint_together(trainer)
        if trainer._parallel.meters:
            trainer.add_callback(Throughput(trainer))


@always_override
def create_accelerator_and_postprocess(trainer: Any, stock: Stock) -> None:
    args = trainer.args
    plugin = choose_plugin(trainer.parallel_plugin, args)
    join_ranks(args, has_plugin=plugin is not None)
    trainer.parallel_plugin = plugin = plugin and adapter_of(trainer).settle(plugin)
    if plugin is None:
        check_unsharded_or_same(trainer.model, None)
        return stock()
    adapter_of(trainer).check(plugin)
    argument_checks.check(args, plugin)
    argument_checks.warn_of_unused(args)
    args._n_gpu = min(args._n_gpu, 1)  # no nn.DataParallel on top
    stock()
    trainer.accelerator.__class__ = DataParallelAccelerator
    # It gathers tensors as tensors and all else as objects, which is what `eval_use_gather_object` gives one process.
    trainer.gather_function = trainer.accelerator.gather_for_metrics
    if trainer.model is not None:
        with showing_columns(trainer, trainer.model):
            _transform(trainer, trainer.model)


@always_override
def call_model_init(trainer: Any, stock: Stock, trial: Any = None) -> nn.Module:
    model = stock(trial)
    if getattr(trainer, "parallel_plugin", None) is not None:
        with showing_columns(trainer, model):
            _transform(trainer, model)
    return model


@override
def _move_model_to_device(trainer: Any, stock: Stock, model: nn.Module, device: Any) -> None:
    if model is not trainer._parallel.module:
        stock(model, device)


@override
def create_optimizer(trainer: Any, stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """A constructor sees whole parameters. Groups for experts would tie a checkpoint to its layout."""
    parallel = trainer._parallel
    with ExitStack() as stack:
        if parallel.experts:
            stack.enter_context(temporarily(transformers.trainer, "has_mixed_dtensor", lambda parameters: False))
        if parallel.config.shards_matrices and trainer.optimizer is None and trainer.optimizer_cls_and_kwargs:
            stack.enter_context(AsWhole(parallel.weights, "the optimizer's constructor"))
        return stock(*args, **kwargs)


def _transform(trainer: Any, model: nn.Module) -> None:
    if not isinstance(trainer.parallel_plugin, Automatic):
        return _prepare(trainer, model)
    earlier, trainer._parallel_notes.is_automatic = prepared(model), True
    trainer.parallel_plugin = earlier.config if earlier else auto_layout.choose(trainer, model)
    try:
        _prepare(trainer, model)
    except ValueError as refusal:
        chosen = spec_of(trainer.parallel_plugin)
        raise ValueError(f"`auto` chose {chosen}; give a layout yourself. {refusal}") from None


@out_of_memory.while_preparing
def _prepare(trainer: Any, model: nn.Module) -> None:
    args, plugin = trainer.args, adapter_of(trainer).adapt(trainer.parallel_plugin)
    optimizer = trainer._parallel_notes.given.get("optimizers", (None, None))[0]
    with adapter_of(trainer).showing_router_loss(model):
        batching = args.gradient_accumulation_steps, args.per_device_train_batch_size
        recomputes = args.activation_checkpointing or getattr(model, "is_activation_checkpointing", False)
        argument_checks.warn_of_nothing_to_select(args, plugin, recomputes)
        step = StepShape.of(plugin, model, *batching, recomputes)
        timeout = timedelta(seconds=args.ddp_timeout)
        trainer._parallel = prepare_model(
            model, plugin, args.device, timeout, step, optimizer, trainer.accelerator.mixed_precision
        )
    trainer.accelerator.parallel = trainer._parallel
    if args.use_liger_kernel:
        # The Trainer applies Liger when training starts. Its losses need whole logits, or a whole head and sequence.
        is_whole = not plugin.shards_weights and plugin.cp_size == 1
        ours = {"cross_entropy": False} | ({} if is_whole else {"fused_linear_cross_entropy": False})
        args.liger_kernel_config = {**(args.liger_kernel_config or {}), **ours}
