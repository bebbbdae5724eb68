"""Building a Trainer with a plugin: the model is transformed as soon as the Accelerator exists."""

import inspect
from datetime import timedelta
from typing import Any

import transformers
from torch import nn

from hf_parallel.modules import has_router_loss
from hf_parallel.parallelize import ParallelModel
from hf_parallel.pipeline.cutting import Window
from hf_parallel.plugin import ParallelPlugin
from hf_parallel.preparing import check_unsharded_or_same, prepare_model
from hf_parallel.trainer.accelerator import DataParallelAccelerator
from hf_parallel.trainer.arguments import TrainingArguments, check_arguments, choose_plugin, join_ranks


class ParallelBase(transformers.Trainer):
    _parallel: ParallelModel | None = None  # None without a plugin, and then every override is the stock method

    def __init__(self, *args: Any, parallel_plugin: ParallelPlugin | None = None, **kwargs: Any) -> None:
        given = dict(zip(list(inspect.signature(transformers.Trainer).parameters), args, strict=False), **kwargs)
        if given.get("args") is None and parallel_plugin is not None:
            args, kwargs = (), {**given, "args": TrainingArguments(output_dir="tmp_trainer")}
        self.parallel_plugin = parallel_plugin
        self._given_optimizer = given.get("optimizers", (None, None))[0]
        super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        self.parallel_plugin = plugin = choose_plugin(self.parallel_plugin, self.args)
        join_ranks(self.args, plugin)
        check_unsharded_or_same(self.model, plugin)
        if plugin is None:
            return super().create_accelerator_and_postprocess()
        check_arguments(self.args, plugin)
        self.args._n_gpu = min(self.args._n_gpu, 1)  # no nn.DataParallel on top
        super().create_accelerator_and_postprocess()
        self.accelerator.__class__ = DataParallelAccelerator
        self.gather_function = self.accelerator.gather_for_metrics
        if self.model is not None:
            self._transform(self.model)

    def call_model_init(self, trial: Any = None) -> nn.Module:
        model = super().call_model_init(trial)
        if self.parallel_plugin is not None:
            self._transform(model)
        return model

    def _transform(self, model: nn.Module) -> None:
        assert self.parallel_plugin is not None
        timeout, window = timedelta(seconds=self.args.ddp_timeout), self._expected_window(model)
        self._parallel = prepare_model(
            model, self.parallel_plugin, self.args.device, timeout, window, self._given_optimizer
        )
        self.accelerator.weights = self._parallel.weights

    def _expected_window(self, model: nn.Module) -> Window:
        assert self.parallel_plugin is not None
        args, batches = self.args, self.args.gradient_accumulation_steps
        chunks = self.parallel_plugin.chunks(batches, router_loss=has_router_loss(model))
        recomputes = args.activation_checkpointing or getattr(model, "is_activation_checkpointing", False)
        return Window(batches * min(chunks, args.per_device_train_batch_size), recomputes)

    def _move_model_to_device(self, model: nn.Module, device: Any) -> None:
        if self._parallel is None:
            super()._move_model_to_device(model, device)
