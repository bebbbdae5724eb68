"""Building a Trainer with a plugin: the model is transformed as soon as the Accelerator exists."""

import inspect
from datetime import timedelta
from typing import Any

import torch.distributed as dist
import transformers
from torch import nn

from hf_parallel.modules import has_router_loss
from hf_parallel.parallelize import ParallelModel
from hf_parallel.pipeline.cutting import Window
from hf_parallel.plugin import ParallelPlugin
from hf_parallel.trainer.accelerator import DataParallelAccelerator
from hf_parallel.trainer.arguments import TrainingArguments, check_arguments, choose_plugin, join_ranks
from hf_parallel.weights.export import save_pretrained_collectively

_TRANSFORMED = "_hf_parallel"  # the attribute under which a model remembers what it was turned into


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
        earlier = getattr(self.model, _TRANSFORMED, None)
        if earlier is not None and earlier.config != plugin:
            raise ValueError(
                f"This model is sharded already, as {earlier.mesh}. "
                "Use the same plugin, or save the model and load it again."
            )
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
        timeout = timedelta(seconds=self.args.ddp_timeout)
        if dist.group.WORLD is not None:
            dist.group.WORLD.set_timeout(timeout)
        if not hasattr(model, _TRANSFORMED):
            parallel = ParallelModel(
                model,
                self.parallel_plugin,
                self.args.device,
                timeout,
                self._expected_window(model),
                self._given_optimizer,
            )
            save_pretrained_collectively(parallel.weights)
            setattr(model, _TRANSFORMED, parallel)
        self._parallel = parallel = getattr(model, _TRANSFORMED)
        if parallel.module is not model:
            raise ValueError(
                "This model wraps one that a Trainer has prepared already. Add adapters before the first Trainer is "
                "built, or save the model and load it again."
            )
        parallel.weights.refresh()
        self.accelerator.weights = parallel.weights

    def _expected_window(self, model: nn.Module) -> Window:
        assert self.parallel_plugin is not None
        args, batches = self.args, self.args.gradient_accumulation_steps
        chunks = self.parallel_plugin.chunks(batches, router_loss=has_router_loss(model))
        recomputes = args.activation_checkpointing or getattr(model, "is_activation_checkpointing", False)
        return Window(batches * min(chunks, args.per_device_train_batch_size), recomputes)

    def _move_model_to_device(self, model: nn.Module, device: Any) -> None:
        if self._parallel is None:
            super()._move_model_to_device(model, device)
