"""A hand-written Accelerate loop: `plugin.prepare` returns a `Loop`, which runs the passes of each step."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import islice
from typing import Any

import torch
from accelerate import Accelerator, DistributedType
from accelerate.utils import InitProcessGroupKwargs, send_to_device
from torch import Tensor
from torch.distributed.constants import default_pg_timeout
from torch.optim import Optimizer
from transformers.trainer_pt_utils import nested_concat

from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.config.step_shape import StepShape
from hf_parallel.distributed import launch
from hf_parallel.engine.dataloader import (
    DummyBatch,
    agree_on_batches,
    counted,
    is_sharded_loader,
    keeping_samples,
    marked_like,
    with_samples,
)
from hf_parallel.engine.loss_weights import Reduction, rows_of, watched_count
from hf_parallel.engine.step import Engine
from hf_parallel.integrations.accelerate.loop_accelerator import LoopAccelerator
from hf_parallel.integrations.prepare import prepare_model
from hf_parallel.integrations.summary import announce
from hf_parallel.modeling.introspection import accepts_loss_kwargs
from hf_parallel.utils.host_copy import to_host
from hf_parallel.utils.profiling import phase
from hf_parallel.utils.rng import draw, mix

Inputs = Mapping[str, Any]
LossFunction = Callable[[dict[str, Any]], Tensor]


class Loop:
    """Runs the forward and backward passes of a hand-written training loop."""

    def __init__(self, config: ParallelConfig, accelerator: Any, model: Any, optimizer: Optimizer | None) -> None:
        _check(accelerator)
        self._accumulation_steps = batches = accelerator.gradient_accumulation_steps
        step = StepShape.of(config, model, batches, recomputes=getattr(model, "is_activation_checkpointing", False))
        timeout = (accelerator.init_handler or InitProcessGroupKwargs()).timeout or default_pg_timeout
        self._model = parallel = prepare_model(
            model, config, accelerator.device, timeout, step, optimizer, accelerator.mixed_precision
        )
        accelerator.__class__, accelerator.parallel = LoopAccelerator, parallel
        accelerator.batches_per_step = batches
        self._accelerator: LoopAccelerator = accelerator
        accelerator.prepare_model(model)

        self._takes_count, self._has_started = accepts_loss_kwargs(model), False
        self._window: list[Any] = []  # the last that `windows` gave
        self._engines: dict[object, Engine] = {}
        self._seeds = _Seeds(parallel.mesh.world.broadcast_object(draw()))
        accelerator.register_for_checkpointing(self._seeds)

    def windows(self, loader: Iterable[Any]) -> Iterator[list[Any]]:
        """Yield each optimizer step's batches, in lists of `gradient_accumulation_steps`. The last may be short."""
        if self._model.mesh.world.size > 1 and not is_sharded_loader(loader):
            raise ValueError("This loader does not know which ranks share a batch. Give it to accelerator.prepare.")
        batches = iter(loader)

        def next_window() -> list[Any]:
            # Until a step has run, it is not known whose loss it takes.
            wanted = not self._engines or any(engine.custom_loss for engine in self._engines.values())
            with phase("load_batches"), keeping_samples(loader, wanted=wanted):
                return [with_samples(batch, loader) for batch in islice(batches, self._accumulation_steps)]

        while window := next_window():
            self._window = list(window)
            yield window
        self._window = []

    def backward(self, batches: Sequence[Inputs], loss_function: LossFunction | None = None) -> Tensor:
        """Run one step's batches, add the global batch's gradients to the parameters' `.grad`, and return its loss.

        `loss_function` takes a batch, calls the model, and returns the loss. By default it is the model's.
        """
        if isinstance(batches, Mapping) or not batches:
            raise ValueError(
                "backward takes a list of batches: those of one step, such as `loop.windows(loader)` gives."
            )
        model, accelerator = self._model, self._accelerator
        accelerator.saver.poll()
        batches = self._agreed(batches, self._window)
        if not self._has_started:
            self._has_started = True
            announce(model, [rows_of(counted(batch)) for batch in batches])
        count = self._count(batches)
        split = model.splitting_collator(dict, stock_loss=loss_function is None and count is not None)
        batches = [marked_like(batch, split(batch)) for batch in batches]

        def loss_of(microbatch: dict[str, Any], share: float) -> Tensor:
            with accelerator.for_microbatch(microbatch):
                return loss_function(microbatch) if loss_function else self._outputs(microbatch, count, share)["loss"]

        return self._engine(loss_function).train(batches, loss_of, self._seeds.next(), accelerator.loss_scale)

    def evaluate(self, batch: Inputs, *, with_logits: bool = False) -> tuple[Tensor | None, Tensor | None]:
        """Return the loss over the batches of all data-parallel ranks, and this rank's logits if `with_logits`."""
        (batch,) = self._agreed([batch], [])
        count = self._count([batch])

        def predict(microbatch: dict[str, Any], share: float) -> tuple[Tensor | None, Any]:
            outputs = self._outputs(microbatch, count, share)
            return outputs.get("loss"), outputs["logits"].detach() if with_logits else None

        loss, parts = self._engine(None).evaluate(batch, predict)
        return loss, reduce(nested_concat, parts) if with_logits else None

    def _agreed(self, batches: Sequence[Inputs], loaded: list[Any]) -> list[Any]:
        """The script may have copied what was `loaded`, or what a loader has just given."""
        if len(loaded) == len(batches):
            batches = list(map(marked_like, loaded, batches))
        elif self._accelerator.real_rows == 0:
            batches = [*batches[:-1], DummyBatch(batches[-1])]
        return agree_on_batches(send_to_device(list(batches), self._model.mesh.device), self._model.mesh)

    def _count(self, batches: Sequence[Inputs]) -> Tensor | None:
        if not (self._takes_count and "labels" in batches[0]):
            return None
        wholes = to_host([dict(counted(batch)) for batch in batches])
        mine = sum(Reduction().size(whole, shifts_labels=self._model.shifts_labels).labels for whole in wholes)
        return self._model.mesh.dp.all_reduce_(torch.tensor(mine, device=self._model.mesh.device))

    def _outputs(self, microbatch: dict[str, Any], count: Tensor | None, share: float) -> Any:
        extra: dict[str, Any] = {} if count is None else {"num_items_in_batch": watched_count(count, share)}
        if hasattr(getattr(self._model.module, "config", None), "use_cache") and self._takes_count:
            extra["use_cache"] = False
        return self._model.module(**{**microbatch, **extra})

    def _engine(self, loss_function: LossFunction | None) -> Engine:
        """Each loss has its own, which learns how it reduces. A lambda that is made anew for each step is one loss."""
        model, key = self._model, getattr(loss_function, "__code__", getattr(loss_function, "func", loss_function))
        custom = loss_function is not None or model.has_own_loss
        if key not in self._engines or self._engines[key].custom_loss != custom:
            self._engines[key] = Engine(model, custom_loss=custom, full_precision=self._accelerator.is_full_precision)
        return self._engines[key]


class _Seeds:
    """One for each step's dropout, and saved with the state."""

    def __init__(self, seed: int) -> None:
        self._state = {"seed": seed, "step": 0}

    def next(self) -> int:
        self._state["step"] += 1
        return mix(self._state["seed"], self._state["step"])

    def state_dict(self) -> dict[str, int]:
        return dict(self._state)

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._state = dict(state)


def _check(accelerator: Accelerator) -> None:
    backends = (DistributedType.FSDP, DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM)
    if accelerator.state.num_processes != launch.world_size():
        raise ValueError("This Accelerator sees one process, though several were launched. Make the plugin before it.")
    if accelerator.parallelism_config is not None or accelerator.distributed_type in backends:
        raise ValueError(
            "This Accelerator is set up for FSDP, DeepSpeed, Megatron or a parallelism_config. "
            "Remove that, and give its sizes to the plugin, as in ParallelPlugin(tp_size=2, dp_shard_size=2)."
        )
    if accelerator.split_batches:
        raise ValueError("This Accelerator has split_batches. Remove it, and give the batch size of one replica.")
    if accelerator._models or accelerator._optimizers or accelerator._dataloaders:
        raise ValueError("This Accelerator has prepared something already. Call plugin.prepare first, and only once.")
