"""The head and the cross-entropy as one step, in chunks of tokens and over shards of the vocabulary."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hf_parallel.distributed.collectives import all_gather, all_reduce, all_reduce_grad, refuse_second_order
from hf_parallel.distributed.mesh import Axis
from hf_parallel.ops.linear import GradAccumulator
from hf_parallel.ops.onednn import add_outer_products, spare_tokens, times

# The most logits in one chunk. A GPU needs large chunks to stay busy; on a CPU they only cost memory.
_CHUNK_LOGITS = {"cpu": 2**24}
_ACCELERATOR_CHUNK_LOGITS = 2**27
_FEWEST_CHUNK_TOKENS = 128
Accumulation = tuple[GradAccumulator, Tensor]  # what adds to the gradient of the head's weight, and that parameter


@dataclass(frozen=True)
class Logits:
    """A recipe for logits: `hidden` times this rank's rows of the head, then `steps` on each value."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype  # of the matrix product
    axis: Axis
    spans: list[range]  # each rank's part of the vocabulary
    most_targets: int | None = None  # a bound on those that are not ignored
    steps: tuple[Callable[[Tensor], Tensor], ...] = ()
    accumulation: Accumulation | None = None
    repeaters: Axis = field(default_factory=Axis)  # ranks that have the same tokens, and whose gradients are summed

    @property
    def span(self) -> range:
        return self.spans[self.axis.rank]

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.hidden.shape[:-1], self.spans[-1].stop])

    def compute(self) -> Tensor:
        """All logits, on every rank."""
        bias = None if self.bias is None else self.bias.to(self.dtype)
        mine = self._finish(functional.linear(self.hidden.to(self.dtype), self.weight.to(self.dtype), bias))
        return all_gather(mine, self.axis, -1, [len(span) for span in self.spans])

    def summed_cross_entropy(self, targets: Tensor, ignore_index: int) -> Tensor:
        """Never holds more than a chunk of logits, and computes none for ignored targets."""
        if (ranks := self.repeaters).size > 1:  # They take the targets in turn.
            is_mine = (targets != ignore_index).cumsum(0) % ranks.size == ranks.rank
            mine = replace(
                self, repeaters=Axis(), most_targets=self.most_targets and -(-self.most_targets // ranks.size)
            )
            loss = mine.summed_cross_entropy(targets.where(is_mine, ignore_index), ignore_index)
            return all_reduce_grad(all_reduce(loss, ranks), ranks)
        hidden, targets = self._labelled(targets, ignore_index)

        # The gradients are found now, while each chunk is at hand, which saves computing it again.
        sources = {"hidden": hidden, "weight": self.weight, "bias": self.bias}
        wanted = {
            name: x for name, x in sources.items() if x is not None and x.requires_grad and torch.is_grad_enabled()
        }
        # With few tokens, the two factors of the weight's gradient are smaller than it. fp16 could not take the scale.
        has_few_tokens = 0 < len(targets) <= hidden.shape[-1] and self.dtype != torch.float16
        keeps_factors = "weight" in wanted and has_few_tokens and self.accumulation is not None
        with_gradient, factors = bool(wanted), []
        if keeps_factors:
            del wanted["weight"]
        gradients = {name: torch.zeros_like(source, dtype=torch.float32) for name, source in wanted.items()}
        with torch.no_grad(), torch.autocast(hidden.device.type, enabled=False):
            weight = self.weight.to(self.dtype)
            loss = hidden.new_zeros((), dtype=torch.float32)
            for chunk in self.chunks(len(targets)):
                inputs = hidden[chunk].to(self.dtype)
                chunk_loss, grad_logits = self._chunk_loss(inputs, weight, targets[chunk], with_gradient)
                loss += chunk_loss
                if "hidden" in wanted:
                    gradients["hidden"][chunk] = times(grad_logits, weight)
                if "weight" in wanted:
                    add_outer_products(gradients["weight"], grad_logits, inputs)
                elif keeps_factors:
                    factors += [grad_logits, inputs]
                if "bias" in wanted:
                    gradients["bias"] += grad_logits.sum(0, dtype=torch.float32)
        for name, source in wanted.items():
            loss = loss + _KnownGradient.apply(source, gradients[name], self.accumulation if name == "weight" else None)
        return loss + _KnownFactors.apply(self.weight, self.accumulation, *factors) if factors else loss

    def _labelled(self, targets: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
        """Counting them would wait for a GPU, so there `most_targets` are taken. Spare tokens get the target -1."""
        labelled, vocabulary = targets != ignore_index, f"the vocabulary of {self.shape[-1]} tokens"
        outside = labelled & ((targets < 0) | (targets >= self.shape[-1]))
        if targets.is_cpu:
            if outside.any():
                raise IndexError(f"Target {int(targets[outside][0])} is outside {vocabulary}.")
            hidden, targets = self.hidden[labelled], targets[labelled]
            spare = self._spare(len(targets))
            return functional.pad(hidden, (0, 0, 0, spare)), functional.pad(targets, (0, spare), value=-1)
        taken = labelled.argsort(descending=True, stable=True)[: self.most_targets]
        torch._assert_async(~outside.any(), f"A target is outside {vocabulary}.")
        torch._assert_async(
            labelled.sum() <= len(taken), "The model's loss has more targets than the batch has labels."
        )
        counts = labelled[taken]
        return self.hidden.index_select(0, taken).where(counts[:, None], 0), targets[taken].where(counts, -1)

    def _spare(self, tokens: int) -> int:
        """Tokens are cheaper to pad than their logits. But shards must agree, and may lie on unlike processors."""
        return spare_tokens(tokens, self.weight) if self.axis.size == 1 else 0

    def chunks(self, tokens: int) -> Iterator[slice]:
        # Every rank must split alike, so the widest shard decides.
        most = _CHUNK_LOGITS.get(self.hidden.device.type, _ACCELERATOR_CHUNK_LOGITS) // len(self.spans[0])
        size = max(_FEWEST_CHUNK_TOKENS, min(most, -(-tokens // 4)))
        size += self._spare(size)
        return (slice(start, start + size) for start in range(0, tokens, size))

    def _chunk_loss(
        self, inputs: Tensor, weight: Tensor, targets: Tensor, with_gradient: bool
    ) -> tuple[Tensor, Tensor]:
        raw = times(inputs, weight.T, None if self.bias is None else self.bias.to(self.dtype))
        with torch.set_grad_enabled(with_gradient):
            finished = self._finish(raw.requires_grad_(with_gradient))
        logits = finished.detach().float()

        mine = (targets >= self.span.start) & (targets < self.span.stop)
        columns = ((targets - self.span.start) * mine)[:, None]
        # Each shard's own softmax is one process's kernel, and rounds as that does. Its largest logit and its sum stay
        # apart: as one number near 100, where GPT-2's logits lie, they would lose digits.
        largest, target_logit = logits.amax(-1), logits.gather(1, columns)[:, 0].where(mine, 0)
        is_kept = finished.grad_fn is not None and logits.dtype == finished.dtype  # as a tanh keeps its output
        logs = torch.log_softmax(logits, -1, out=None if is_kept else logits)
        parts = torch.stack([largest, -logs.amax(-1), target_logit])
        all_largest, log_sums, target_logits = self.axis.all_gather(parts).unbind(1)
        top = all_largest.amax(0)
        masses = all_largest - top + log_sums
        loss = (top - target_logits.sum(0) + masses.logsumexp(0)).where(targets >= 0, 0).sum()
        if not with_gradient:
            return loss, raw

        gradient = logs.exp_().mul_((masses.softmax(0)[self.axis.rank] * (targets >= 0))[:, None])
        gradient.scatter_add_(1, columns, -mine[:, None].float())
        if finished is not raw:
            (gradient,) = torch.autograd.grad(finished, raw, gradient.to(finished.dtype))
        return loss, gradient.to(self.dtype)

    def _finish(self, logits: Tensor) -> Tensor:
        for step in self.steps:
            logits = step(logits)
        return logits


class _KnownGradient(torch.autograd.Function):
    """Adds nothing to a loss but its gradient with respect to `source`."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, gradient: Tensor, accumulation: Accumulation | None) -> Tensor:
        ctx.save_for_backward(gradient)
        ctx.accumulation = accumulation
        return gradient.new_zeros(())

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, None, None]:
        refuse_second_order()
        (gradient,) = ctx.saved_tensors
        is_needed_again = torch._C._autograd._get_current_graph_task_keep_graph()
        gradient = gradient * scale if is_needed_again else gradient.mul_(scale)
        if ctx.accumulation:
            accumulator, weight = ctx.accumulation
            gradient = accumulator.add(weight, gradient)
        return gradient, None, None


class _KnownFactors(torch.autograd.Function):
    """The same for the weight, whose gradient is a sum of products: of the logits' gradient and the inputs, in turn."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, accumulation: Accumulation, *factors: Tensor) -> Tensor:
        ctx.save_for_backward(*factors)
        ctx.accumulator, ctx.parameter = accumulation
        return weight.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        factors = ctx.saved_tensors
        terms = [
            ctx.accumulator.add_product(ctx.parameter, left, right * scale)
            for left, right in zip(factors[::2], factors[1::2], strict=True)
        ]
        return None if terms[0] is None else reduce(torch.add, terms), None, *[None] * len(factors)
