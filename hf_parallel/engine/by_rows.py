"""Sharing out the rows of a whole global batch, each time that a loss calls the model's backbone.

A rank runs its rows, and all-gathers the outputs. If its rows are more than one micro-batch, they first run without
gradients, and again when their gradient comes back, as in GradCache.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from hf_parallel.distributed.collectives import all_gather_scatter_grad, refuse_second_order
from hf_parallel.modeling.rows import rows_if_separable, take_rows
from hf_parallel.parallelize.model import ParallelModel
from hf_parallel.utils.patching import temporarily
from hf_parallel.utils.precision import autocast_dtype
from hf_parallel.utils.pytree import map_instances, map_tensors, tensors_in
from hf_parallel.utils.rng import draw, mix, seeded

_CHANGED = (
    "The model gave other outputs when a micro-batch ran again for its gradient, so the loss has changed a weight or "
    "a setting in between. Leave the model as it is, or use no accumulation and no pp_size."
)


@dataclass
class ByRows:
    """Runs around each call of a backbone. Each data rank computes the same loss, so a gradient is a term of a sum."""

    model: ParallelModel
    microbatches: int  # on each rank
    tolerance: float
    _changes: list[Tensor] = field(default_factory=list)

    def __call__(self, backbone: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        names = list(inspect.signature(type(backbone).forward).parameters)[1:]
        inputs, data = dict(zip(names, args, strict=False), **kwargs), self.model.mesh.dp
        rows = rows_if_separable(backbone, inputs) if len(inputs) == len(args) + len(kwargs) else 0
        # A user's hook or layer may keep what it sees for the loss, compare rows, or read the batch on the side.
        is_altered = self.model.backbones.have_own_layers or self.model.hooks.are_inside_backbones()
        # A loss that takes a gradient itself needs that of all rows, and unusual router logits may not go by token.
        stays_whole = is_altered or self.model.backbones.are_differentiated or self.model.router_loss.is_unknown
        if not rows or data.size * self.microbatches == 1 or stays_whole:
            return forward(*args, **kwargs)
        size = -(-rows // (data.size * self.microbatches))
        count = -(-rows // (data.size * size))
        # All ranks run equal shapes, equally often. Rows that fill up for that are dropped again.
        device = self.model.mesh.device
        mine = (torch.arange(count * size, device=device) + data.rank * count * size) % rows
        settings = [(module, _settings_of(module)) for module in backbone.modules()]
        seed, outputs = draw(), []
        for number, chosen in enumerate(mine.split(size)):
            taken = take_rows(inputs, rows, chosen)
            call = _Call(forward, taken, settings, mix(seed, data.rank, number), device, autocast_dtype(mine))
            outputs.append(self._recomputed(call) if count > 1 and torch.is_grad_enabled() else call.run())
        columns = zip(*map(tensors_in, outputs), strict=True)

        def of_all_rows(first: Tensor) -> Tensor:
            whole = all_gather_scatter_grad(torch.cat(next(columns)), data, 0)
            return whole[: rows * (len(first) // size)]  # Router logits have a row for each token.

        return map_tensors(of_all_rows, outputs[0])

    def fault(self) -> ValueError | None:
        return ValueError(_CHANGED) if self._changes and torch.stack(self._changes).any() else None

    def _recomputed(self, call: "_Call") -> Any:
        with torch.no_grad():
            output = call.run()

        def again(*tensors: Tensor) -> list[Tensor]:
            if self.model.fsdp:
                self.model.fsdp.expect_forward()
            given = iter(tensors)
            results = tensors_in(replace(call, inputs=map_tensors(lambda _: next(given), call.inputs)).run())
            for before, now in zip(tensors_in(output), map(Tensor.detach, results), strict=True):
                self._changes.append((before - now).float().norm() > 5 * self.tolerance * before.float().norm())
            return results

        anchor = torch.zeros((), device=call.device, requires_grad=True)  # Token ids alone would give no graph.
        results = iter(_Recomputed.apply(again, tensors_in(output), anchor, *tensors_in(call.inputs)))
        return map_tensors(lambda _: next(results), output)


@dataclass(frozen=True)
class _Call:
    """Of a backbone on one micro-batch. A loss may switch adapters or dropout between calls, so each has `settings`."""

    forward: Callable[..., Any]
    inputs: dict[str, Any]
    settings: list[tuple[nn.Module, dict[str, Any]]]
    seed: int
    device: torch.device
    autocast: torch.dtype | None

    def run(self) -> Any:
        with ExitStack() as stack:
            stack.enter_context(seeded(self.seed, self.device))
            stack.enter_context(torch.autocast(self.device.type, self.autocast, self.autocast is not None, False))
            for module, values in self.settings:
                for name in (name for name, value in values.items() if vars(module).get(name, value) is not value):
                    stack.enter_context(temporarily(module, name, values[name]))
            # A cache that the model makes unasked would hold only these rows.
            return map_instances(Cache, lambda _: None, self.forward(**self.inputs))


class _Recomputed(torch.autograd.Function):
    """Torch's reentrant checkpoint would give zero gradients, and so weight decay, to a pooler that nothing uses."""

    @staticmethod
    def forward(ctx: Any, again: Any, outputs: list[Tensor], anchor: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.again = again
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        return tuple(map(Tensor.detach, outputs))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        inputs = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in ctx.saved_tensors]
        with torch.enable_grad():
            pairs = zip(ctx.again(*inputs), gradients, strict=True)
        if used := [(output, gradient) for output, gradient in pairs if output.requires_grad and gradient is not None]:
            torch.autograd.backward(*zip(*used, strict=True))
        return None, None, None, *(tensor.grad for tensor in inputs)


def _settings_of(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if type(value) in (bool, int, float, str, list)}
