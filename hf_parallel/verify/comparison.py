"""One parallel step, whose loss and gradient shards are compared with one process's."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from itertools import accumulate, groupby
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import send_to_device
from torch import Tensor

from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.config.step_shape import StepShape
from hf_parallel.distributed.mesh import Axis
from hf_parallel.distributed.shard_spec import index
from hf_parallel.engine.dataloader import DummyBatch
from hf_parallel.engine.grad_norm import allow_torch_clipping
from hf_parallel.engine.step import Engine
from hf_parallel.parallelize.model import ParallelModel
from hf_parallel.verify.batches import Batch
from hf_parallel.verify.ranks import on_groups_of_its_own
from hf_parallel.verify.reference import BatchSplit, Reference, count_labels, error, loss_of, recording
from hf_parallel.weights.sharded import ShardedWeights

Named = Mapping[str, Tensor]
Outputs = Mapping[str, list[Tensor]]  # of each module, for each of its calls
_VALUES_AT_A_TIME = 2**24


@dataclass(frozen=True)
class Comparison:
    """Of one batch. Errors are relative."""

    batch: str
    loss: float
    expected_loss: float
    gradient_errors: dict[str, float]  # in the order of the backward pass
    tolerance: float
    first_wrong_output: str | None = None

    @property
    def loss_error(self) -> float:
        return math.inf if math.isnan(self.loss) else abs(self.loss / self.expected_loss - 1)

    @property
    def agrees(self) -> bool:
        return max(self.loss_error, *self.gradient_errors.values()) <= self.tolerance

    def first_difference(self) -> tuple[str, str]:
        """The module, and what of it differs. An error spreads forward through outputs, and back through gradients."""
        if self.first_wrong_output:
            return self.first_wrong_output, "its output"
        for name, size in self.gradient_errors.items():
            if size > self.tolerance:
                module, _, parameter = name.rpartition(".")
                return module or "the model", f"the gradient of its {parameter}, by {size:.1e}"
        return "the loss", f"its value, by {self.loss_error:.1e}"


def compare(
    model: Any,
    layout: ParallelConfig,
    batch_split: BatchSplit,
    batches: Mapping[str, Batch],
    references: Mapping[str, Reference],
    device: torch.device,
    timeout: timedelta,
) -> list[Comparison]:
    """Shards `model`. All ranks call this and get the same, or raise `Stopped`; only the first needs `references`."""
    with on_groups_of_its_own(device):
        parallel = ParallelModel(model, layout, device, timeout, StepShape(batch_split.batches, batch_split.rows))
        parallel.accumulator.least_bytes = 0  # A tiny model must take the way of the one that it stands for.
        engine = Engine(parallel, custom_loss=parallel.has_own_loss, full_precision=True, is_silent=True)
        comparisons = []
        for name, batch in batches.items():
            mine = _my_batches(parallel, send_to_device(batch, device), batch_split)
            model.zero_grad()
            with recording(model) as outputs:
                loss = engine.train(mine, partial(loss_of, model, count_labels(batch, parallel.shifts_labels)), seed=0)
            comparisons.append(_compare(name, parallel, float(loss), outputs, references.get(name)))
    model.zero_grad()
    allow_torch_clipping(model.parameters())
    return comparisons


def _my_batches(parallel: ParallelModel, whole: Batch, batch_split: BatchSplit) -> list[Any]:
    data, split = parallel.mesh.dp, parallel.splitting_collator(dict, stock_loss=True)
    batches = [split(batch) for batch in batch_split.split(whole)[data.rank % batch_split.ranks :: batch_split.ranks]]
    return batches if data.rank < batch_split.ranks else [DummyBatch(batch) for batch in batches]


def _compare(
    batch: str, parallel: ParallelModel, loss: float, outputs: Outputs, reference: Reference | None
) -> Comparison:
    ranks = parallel.mesh.world
    summary = reference and (reference.loss, reference.scales(), reference.tolerance)
    expected_loss, scales, tolerance = ranks.broadcast_object(summary)
    errors = _gradient_errors(parallel, scales, reference.gradients if reference else {})
    losses = ranks.all_gather_object(loss)
    loss = max(losses, key=lambda each: math.inf if math.isnan(each) else abs(each - expected_loss))
    comparison = Comparison(batch, loss, expected_loss, errors, tolerance)
    if comparison.agrees:
        return comparison
    expected = ranks.broadcast_object(reference and {name: rows.cpu() for name, rows in reference.outputs.items()})
    return replace(comparison, first_wrong_output=_first_wrong_output(ranks, outputs, expected, tolerance))


def _gradient_errors(parallel: ParallelModel, scales: Mapping[str, float], gradients: Named) -> dict[str, float]:
    """Every copy of every block is checked, and the blocks must cover each parameter."""
    weights, parameters, least = parallel.weights, parallel.weights.parameters(), min(scales.values())
    names = [*scales, *(name for name in weights.parameter_names if name not in scales)]
    errors, covered = dict.fromkeys(names, 0.0), dict.fromkeys(names, 0)
    for name, expected in _from_first_rank(weights, names, gradients):
        if (parameter := parameters.get(name)) is not None:
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            for block in weights.blocks(name, gradient):
                size = error(block.values, expected[index(block.box)], scales.get(name, least))
                errors[name] = max(errors[name], size)
                covered[name] += block.values.numel() * block.primary
    everyone = weights.mesh.world.all_gather_object((errors, covered))
    is_whole = {name: sum(each[name] for _, each in everyone) == weights.specs[name].shape.numel() for name in names}
    worst = {name: max(each[name] for each, _ in everyone) if is_whole[name] else math.inf for name in names}
    return {name: size for name, size in worst.items() if name in scales or size}


def _from_first_rank(weights: ShardedWeights, names: list[str], gradients: Named) -> Iterator[tuple[str, Tensor]]:
    """A few at a time, as real ones are large. One that one process does not have is zero."""
    mesh, shapes = weights.mesh, {name: weights.specs[name].shape for name in names}
    ends = dict(zip(names, accumulate(shape.numel() for shape in shapes.values()), strict=True))
    for _, group in groupby(names, lambda name: ends[name] // _VALUES_AT_A_TIME):
        sizes = {name: shapes[name].numel() for name in group}
        flat = torch.zeros(sum(sizes.values()), device=mesh.device)
        parts = {name: part.view(shapes[name]) for name, part in zip(sizes, flat.split([*sizes.values()]), strict=True)}
        for name in parts.keys() & gradients.keys():
            parts[name].copy_(gradients[name])
        if mesh.world.size > 1:
            dist.broadcast(flat, group=mesh.world.group, group_src=0)
        yield from parts.items()


def _first_wrong_output(ranks: Axis, outputs: Outputs, expected: Named, tolerance: float) -> str | None:
    """However rows and tokens were split, each token's vector must turn up on some rank, unless it is sharded."""
    nearest = {}
    for name, vectors in expected.items():
        whole = [part.flatten(0, 1).cpu() for part in outputs.get(name, ()) if part.shape[-1] == vectors.shape[-1]]
        if len(mine := torch.cat([*whole, vectors[:0]]).nan_to_num(math.inf)):
            nearest[name] = torch.cdist(vectors, mine, math.inf).amin(1)
    everyone = ranks.all_gather_object(nearest)
    for name, vectors in expected.items():
        distances = [each[name] for each in everyone if name in each]
        if distances and torch.stack(distances).amin(0).max() > tolerance * vectors.abs().max():
            return name
    return None
