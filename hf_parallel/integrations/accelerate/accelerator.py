"""An `Accelerator` that sees only the data-parallel ranks, so that loaders, counts and gathers come out right."""

from collections.abc import Container, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from functools import cached_property, partial
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import DynamoBackend, recursively_apply
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from transformers.trainer_utils import seed_worker

from hf_parallel.checkpoint.saver import Saver
from hf_parallel.data_parallel.sharded_optimizer import shard_optimizer
from hf_parallel.distributed.collectives import all_gather
from hf_parallel.distributed.mesh import Axis
from hf_parallel.engine.dataloader import DummyBatch, is_sharded_loader, shard_loader
from hf_parallel.engine.grad_norm import allow_torch_clipping, gradient_norm, gradients_of, scale_gradients
from hf_parallel.integrations.prepare import prepared
from hf_parallel.parallelize import validate
from hf_parallel.parallelize.compile import compile_blocks
from hf_parallel.parallelize.model import ParallelModel
from hf_parallel.utils.optimizer_references import parameters_of
from hf_parallel.utils.padding import pad
from hf_parallel.utils.patching import temporarily
from hf_parallel.utils.profiling import phase
from hf_parallel.weights.sharded import ShardedWeights


class DataParallelAccelerator(Accelerator):
    parallel: ParallelModel
    batches_per_step = 1  # of the loader that is being prepared
    real_rows: int | None = None  # of the evaluation batch that is being gathered

    @property
    def weights(self) -> ShardedWeights:
        return self.parallel.weights

    @cached_property
    def saver(self) -> Saver:
        return Saver()

    @property
    def loss_scale(self) -> float:
        return 1.0 if self.scaler is None else float(self.scaler.scale(torch.ones((), device=self.device)))

    @property
    def is_full_precision(self) -> bool:
        has_half_weights = any(spec.dtype.itemsize == 2 for spec in self.weights.specs.values())
        return self.mixed_precision == "no" and not has_half_weights

    @property
    def _data_ranks(self) -> Axis:
        return self.parallel.one_process.data_ranks

    @property
    def num_processes(self) -> int:
        return self._data_ranks.size

    @property
    def process_index(self) -> int:
        return self._data_ranks.rank

    def prepare_model(self, model: Any, device_placement: bool | None = None, evaluation_mode: bool = False) -> Any:
        """Mixed precision and compiling only: the model is on its device, and the step reduces its gradients."""
        if prepared(model) is None:  # such as a script's teacher, which every rank holds whole
            return super().prepare_model(model, device_placement, evaluation_mode=True)
        if (dynamo := self.state.dynamo_plugin).backend != DynamoBackend.NO and model is self.parallel.module:
            compile_blocks(self.parallel, **dynamo.to_kwargs())
        with temporarily(dynamo, "backend", DynamoBackend.NO):
            return super().prepare_model(model, device_placement=False, evaluation_mode=True)

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
        bare = _bare(optimizer)
        validate.check_optimizer(bare, self.parallel.module.parameters())
        shard_optimizer(bare, self.weights, self.parallel.config, self.parallel.scattered)
        bare.register_step_post_hook(_after_update)
        return super().prepare_optimizer(optimizer, device_placement)

    def prepare_data_loader(self, data_loader: DataLoader[Any], *args: Any, **kwargs: Any) -> DataLoader[Any]:
        if is_sharded_loader(data_loader):
            return data_loader
        seeding = data_loader.worker_init_fn
        if isinstance(seeding, partial) and seeding.func is seed_worker:
            seeding = partial(seeding, rank=self.process_index)
        loader = prepare_data_loader(
            shard_loader(data_loader, self.weights.mesh, self.batches_per_step, worker_init_fn=seeding),
            self.device,
            num_processes=1,
            process_index=0,
            put_on_device=True,
            dispatch_batches=False,
            use_seedable_sampler=self.use_seedable_sampler,
            data_seed=self.dataloader_config.data_seed,
            non_blocking=self.non_blocking,
        )
        self._dataloaders.append(loader)
        return loader

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        raise ValueError(
            "Under a parallel plugin, training_step runs the backward pass, and gradients from any other would not be "
            "weighted or reduced. Override compute_loss instead, or call super().training_step."
        )

    def clip_grad_norm_(self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Tensor:
        """Clip by the norm of the whole model, whichever parameters are named."""
        if norm_type != 2:
            raise ValueError(f"A parallel plugin clips by the 2-norm, not by norm_type={norm_type}.")
        with phase("grad_norm"), self.parallel.scattered.bare() as scattered:
            gradients = gradients_of(self.weights)
            norm = self._norm(gradients, scattered, self._optimizers)
            if max_norm != float("inf"):
                scale_gradients(gradients, (max_norm / (norm + 1e-6)).clamp(max=1))
        return norm

    def unscale_gradients(self, optimizer: Any = None) -> None:
        optimizers = (
            optimizer if isinstance(optimizer, list | tuple) else [optimizer] if optimizer else self._optimizers
        )
        for each in optimizers if self.scaler is not None else ():
            with self.parallel.scattered.bare() as scattered:
                own = set(parameters_of(each))
                gradients = {n: p.grad for n, p in self.weights.parameters().items() if p in own and p.grad is not None}
                self._norm(gradients, scattered, [each])

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        if self.weights.is_spread and model is self.parallel.module:
            raise ValueError("This rank's state dict holds only shards. Call save_model on all ranks.")
        return super().get_state_dict(model, unwrap)

    def gather(self, tensor: Any) -> Any:
        self.parallel.one_process.note_gather()
        return recursively_apply(partial(all_gather_rows, self._data_ranks), tensor, error_on_other_type=True)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        real, ranks = slice(self.real_rows), self.parallel.one_process.metric_ranks
        if not use_gather_object:
            with suppress(TypeError):  # It holds more than tensors.
                tensors = recursively_apply(lambda t: torch.atleast_1d(t)[real], input_data, error_on_other_type=True)
                return recursively_apply(partial(all_gather_rows, ranks), tensors)
        return [entry for part in ranks.all_gather_object(input_data[real]) for entry in part]

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        def reduced(value: Tensor) -> Tensor:
            stacked = self._data_ranks.all_gather(value.detach())
            total = stacked.amax(0) if reduction == "max" else stacked.sum(0)
            total = total / self.num_processes if reduction == "mean" else total
            return total if scale == 1 else total * scale

        return recursively_apply(reduced, tensor, error_on_other_type=True)

    def pad_across_processes(self, tensor: Any, dim: int = 0, pad_index: int = 0, pad_first: bool = False) -> Any:
        def padded(value: Tensor) -> Tensor:
            if not -value.ndim <= dim < value.ndim:
                return value
            longest = max(self._data_ranks.all_gather_object(value.shape[dim]))
            extended = pad(value, dim, longest, pad_index)
            return extended.roll(longest - value.shape[dim], dim) if pad_first else extended

        return recursively_apply(padded, tensor, error_on_other_type=True)

    def for_microbatch(self, microbatch: Mapping[str, Any]) -> AbstractContextManager[None]:
        """While a loss is computed. What it gathers for metrics must leave out a dummy batch."""
        return temporarily(self, "real_rows", 0 if isinstance(microbatch, DummyBatch) else None)

    def _norm(self, gradients: Mapping[str, Tensor], scattered: Container[str], optimizers: list[Any]) -> Tensor:
        """It unscales too. A scaler sees only this rank's gradients, but shown the global norm all decide alike."""
        norm = gradient_norm(self.weights, gradients, scattered)
        if self.scaler is None:
            return norm
        witness = nn.Parameter(torch.zeros_like(norm))
        witness.grad = norm.clone()
        for optimizer in optimizers:
            with temporarily(optimizer, "param_groups", [*optimizer.param_groups, {"params": [witness]}]):
                self.scaler.unscale_(_bare(optimizer))
        return witness.grad


def _bare(optimizer: Optimizer) -> Optimizer:
    return optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer


def all_gather_rows(ranks: Axis, tensor: Tensor) -> Tensor:
    tensor = torch.atleast_1d(tensor.detach())
    lengths = ranks.all_gather_object(len(tensor))
    return all_gather(tensor, ranks, 0, lengths) if any(lengths) else tensor


def _after_update(optimizer: Optimizer, *_: object) -> None:
    allow_torch_clipping(parameters_of(optimizer))
