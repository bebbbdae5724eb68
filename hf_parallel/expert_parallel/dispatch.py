"""Sending each token to the ranks of the experts that it has chosen, and bringing the results back. None is dropped."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from hf_parallel.distributed.collectives import refuse_second_order
from hf_parallel.distributed.mesh import Axis
from hf_parallel.ops.grouped_linear import Runs
from hf_parallel.utils.profiling import phase


class Arrivals(NamedTuple):
    """The tokens for this rank's experts, sorted by expert."""

    rows: Tensor
    experts: Tensor  # of each row, counted from this rank's first
    runs: Runs


def dispatch(
    axis: Axis,
    shares: Sequence[range],
    tokens: Tensor,
    choices: Tensor,
    compute: Callable[[Arrivals], Tensor],
    meanwhile: Callable[[], None],
) -> Tensor:
    """Each rank holds its range of experts in `shares`. `meanwhile` runs while the tokens travel.

    `tokens` are [tokens, width] and `choices` [tokens, k]. Returns the chosen experts' outputs, as [tokens, k, width].
    """
    chosen, mine = choices.flatten(), len(shares[axis.rank])
    per_expert = chosen.new_zeros(shares[-1].stop).scatter_add_(0, chosen, torch.ones_like(chosen))
    with phase("expert_counts"):
        counts = _exchange_counts(axis, shares, per_expert, tokens.requires_grad)
    if counts.any_needs_gradient and not tokens.requires_grad:  # That rank's backward pass will wait for this one's.
        tokens = tokens.detach().requires_grad_()

    leaving = _Order.of(chosen)
    transfer = _Transfer(axis, counts.sent, counts.received)
    with phase("expert_dispatch"):
        rows = _Start.apply(_Reordered.apply(tokens, leaving, choices.shape[1]), transfer)
    meanwhile()
    # They arrive by rank, and from each rank by expert.
    experts = torch.arange(mine, device=chosen.device).repeat(axis.size)
    experts = experts.repeat_interleave(counts.arriving.flatten(), output_size=sum(counts.received))
    by_expert = _Order.of(experts)
    rows = _Reordered.apply(_Wait.apply(rows, transfer), by_expert, 1)

    with phase("expert_compute"):
        rows = compute(Arrivals(rows, experts[by_expert.sources], counts.runs))
    with phase("expert_combine"):
        rows, transfer = _Reordered.apply(rows, by_expert.undone(), 1), _Transfer(axis, counts.received, counts.sent)
        rows = _Wait.apply(_Start.apply(rows, transfer), transfer)
        return _Reordered.apply(rows, leaving.undone(), 1).unflatten(0, choices.shape)


class _Counts(NamedTuple):
    sent: list[int]  # rows, to each rank
    received: list[int]
    arriving: Tensor  # as [rank, this rank's expert]
    runs: Runs
    any_needs_gradient: bool


def _exchange_counts(axis: Axis, shares: Sequence[range], counts: Tensor, needs_gradient: bool) -> _Counts:
    """The host waits here, and nowhere else in the layer."""
    # Shares differ by at most one, the longer first. A last column says whether this rank's tokens need a gradient.
    most, mine = len(shares[0]), len(shares[axis.rank])
    longer = sum(len(share) == most for share in shares)
    table = counts.new_zeros(axis.size, most + 1)
    table[:longer, :most] = counts[: longer * most].view(longer, most)
    if longer < axis.size:
        table[longer:, : most - 1] = counts[longer * most :].view(-1, most - 1)
    table[:, most] = needs_gradient
    dist.all_to_all_single(theirs := torch.empty_like(table), table, group=axis.group)
    arriving, ranks = theirs[:, :mine], axis.size
    lengths = arriving.sum(0)
    figures = torch.cat([table[:, :most].sum(1), arriving.sum(1), lengths, theirs[:, most].amax(0, True)]).tolist()
    runs = Runs(lengths.cumsum(0, dtype=torch.int32), figures[2 * ranks : -1])
    return _Counts(figures[:ranks], figures[ranks : 2 * ranks], arriving, runs, bool(figures[-1]))


class _Order(NamedTuple):
    """A permutation, with its inverse."""

    sources: Tensor
    targets: Tensor

    @classmethod
    def of(cls, keys: Tensor) -> "_Order":
        sources = keys.argsort(stable=True)
        return cls(sources, torch.empty_like(sources).scatter_(0, sources, torch.arange(len(keys), device=keys.device)))

    def undone(self) -> "_Order":
        return _Order(self.targets, self.sources)


class _Reordered(torch.autograd.Function):
    """Repeats each row, and permutes all. Autograd would add the gradients atomically, in no fixed order."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: _Order, repeats: int) -> Tensor:
        ctx.targets, ctx.repeats = order.targets, repeats
        return rows.index_select(0, order.sources if repeats == 1 else order.sources // repeats)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        gradient = gradient.index_select(0, ctx.targets)
        if ctx.repeats > 1:
            gradient = gradient.unflatten(0, (len(gradient) // ctx.repeats, ctx.repeats)).sum(1)
        return gradient, None, None


@dataclass
class _Transfer:
    """One all-to-all, and in the backward pass its reverse."""

    axis: Axis
    sent: list[int]
    received: list[int]
    _running: tuple[Any, Tensor] | None = None

    def start(self, rows: Tensor, *, backwards: bool) -> Tensor:
        sent, received = (self.received, self.sent) if backwards else (self.sent, self.received)
        arrived = rows.new_empty(sum(received), rows.shape[1])
        work = dist.all_to_all_single(arrived, rows.contiguous(), received, sent, self.axis.group, async_op=True)
        self._running = work, arrived.detach()
        return arrived

    def wait(self) -> Tensor:
        assert self._running is not None
        (work, arrived), self._running = self._running, None
        with phase("expert_wait"):
            work.wait()
        return arrived


class _Start(torch.autograd.Function):
    """Autograd runs the latest node first. So what ran between this and `_Wait` does so in the backward pass too."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, transfer: _Transfer) -> Tensor:
        ctx.transfer = transfer
        return transfer.start(rows, backwards=False)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.transfer.wait(), None


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, transfer: _Transfer) -> Tensor:
        ctx.transfer = transfer
        return transfer.wait()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        refuse_second_order()
        ctx.transfer.start(gradient, backwards=True)
        return gradient, None
