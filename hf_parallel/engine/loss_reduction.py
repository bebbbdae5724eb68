"""Finding the weights with which the micro-batches of a user's loss add up to the loss of the global batch.

Weights hold for a step if two things do. In the traces of all its micro-batches, each number that enters the loss is
either the same or goes with the weight. And a trial has shown, for traces of that pattern, that the weighted losses of
two real micro-batches give their loss as one batch. If no weights hold, the loss takes the exact way.
"""

import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice, product

from torch import Tensor

from hf_parallel.context_parallel.collator import IGNORED_LABEL
from hf_parallel.engine.global_batch import Part, collator_mixes_rows, joined, part_of
from hf_parallel.engine.loss_trace import Trace
from hf_parallel.engine.loss_weights import Inputs, Reduction, Size, rows_of
from hf_parallel.engine.microbatches import MicroBatch
from hf_parallel.parallelize.model import ParallelModel

# Computes the loss of one batch as one process would, given its share of `num_items_in_batch`.
Trial = Callable[[Inputs, float], Trace]
_ROUNDING = 1e-5
_MOST_STEPS_BETWEEN_TRIALS = 50
_MOST_PAIRS = 6
_MOST_TRIED = 8  # reductions, in one step
_NOT_ADDITIVE = "The loss depends on how the batch is split, as no weights make its micro-batches add up to the whole."


class ReductionFinder:
    """Of one loss, in training or in evaluation. All ranks make the same calls, and come to the same result."""

    def __init__(self, model: ParallelModel, tolerance: float) -> None:
        self._model, self._tolerance = model, tolerance
        self.reduction = Reduction()
        self.exact_because = ""  # why the loss must be given the whole global batch, if it must
        self.hides_data_ranks = False  # whether the loss would otherwise count them
        self._confirmed: dict[Hashable, int] = {}  # each pattern, with the step of its last trial
        self._steps = 0
        self._tried: set[Hashable] = set()  # in this step

    @property
    def is_exact(self) -> bool:
        return bool(self.exact_because)

    def confirms(self, microbatches: Sequence[MicroBatch], traces: Sequence[Trace], trial: Trial) -> bool:
        """Whether the weights were right. If not, the step must run again. `traces` are those of all data ranks."""
        step = _Step(self._model, microbatches, traces, trial, self.reduction)
        before = self.reduction, self.hides_data_ranks
        last_trial = self._confirmed.get(pattern := (before, step.pattern(step.sizes)))
        # Early steps are tried more often, as a model that has just been made is unlike any later one.
        if last_trial is None or self._steps - last_trial >= min(last_trial, _MOST_STEPS_BETWEEN_TRIALS):
            if last_trial is None or step.error(self.reduction) > self._tolerance:
                self._tried.add(before)
                self._choose(step)
                if self.is_exact or (self.reduction, self.hides_data_ranks) != before:
                    return False
            self._confirmed[pattern] = self._steps
        self._steps, self._tried = self._steps + 1, set()
        return True

    def forget_trials(self) -> None:
        self._confirmed.clear()

    def _choose(self, step: "_Step") -> None:
        if any(self._model.mesh.world.all_gather_object(collator_mixes_rows(step.microbatches[0].inputs))):
            self.exact_because = "The collator makes each row's values depend on the rest of its batch."
            return
        if step.differs_in_a_trial() and not self.hides_data_ranks:
            self.hides_data_ranks = True
            return
        errors = {}
        for reduction in islice(step.candidates(), _MOST_TRIED):
            errors[reduction] = step.error(reduction)
            if errors[reduction] <= _ROUNDING:
                break
        # In 16 bits none may be that near. Then a likelier one stays, unless another is clearly better.
        bound = min(max(10 * min(errors.values(), default=0), _ROUNDING), self._tolerance)
        found = next((reduction for reduction, error in errors.items() if error <= bound), None)
        if found is None or (found != self.reduction and (found, self.hides_data_ranks) in self._tried):
            self.exact_because = _NOT_ADDITIVE
        else:
            self.reduction = found


@dataclass(eq=False)
class _Step:
    """The micro-batches of all data ranks are numbered through, rank by rank."""

    model: ParallelModel
    microbatches: Sequence[MicroBatch]  # of this rank
    traces: Sequence[Trace]
    trial: Trial
    reduction: Reduction  # with which they ran

    def __post_init__(self) -> None:
        self.mine = [each for each in self.microbatches if each.size.rows]
        by_rank = self.model.mesh.dp.all_gather_object([(each.size, each.weight) for each in self.mine])
        self._places = [(rank, place) for rank, theirs in enumerate(by_rank) for place in range(len(theirs))]
        self.sizes, self._weights = zip(*(entry for theirs in by_rank for entry in theirs), strict=True)
        # One without a weight was given a made-up label, and one without a term may have divided 0 by 0.
        self._usable = [n for n, weight in enumerate(self._weights) if weight and not self._is_empty(n)]
        self._sizes_by = {self.reduction: self.sizes}
        self._part, self._alone, self._together = cache(self._fetch), cache(self._run_alone), cache(self._run_together)

    def pattern(self, sizes: Sequence[Size]) -> Hashable | None:
        """How the traces go with these sizes. None if they cannot be explained by them."""
        counted = [number for number in self._usable if sizes[number].terms]
        traces, terms = [self.traces[n] for n in counted], [sizes[n].terms for n in counted]
        if len({trace.operations for trace in traces}) > 1 or not all(trace.is_linear for trace in traces):
            return None
        kinds = [_kind(values, terms) for values in zip(*(trace.scalars for trace in traces), strict=True)]
        if not all(any(kind[:3]) for kind in kinds):
            return None
        others = [_kind([getattr(sizes[n], name) for n in counted], terms)[:2] for name in ("rows", "labels")]
        zeros = frozenset(map(_zero_terms, traces))
        paths_differ = tuple(len(set(each)) > 1 for each in zip(*map(_path, traces), strict=True))
        return (
            *(trace.operations for trace in traces[:1]),
            *kinds,
            *others,
            zeros,
            paths_differ,
            len(counted) < len(sizes),
        )

    def _is_divisor(self, sizes: Sequence[Size]) -> bool:
        """Whether each micro-batch's count of terms is among the numbers that entered its loss."""
        return all(any(_is_close(x, sizes[n].terms) for x in self.traces[n].scalars) for n in self._usable)

    def differs_in_a_trial(self) -> bool:
        """Whether the loss takes other numbers when it sees no other data rank."""
        return not all(map(self._is_reproduced, self._usable[:1]))

    def candidates(self) -> Iterator[Reduction]:
        """The reductions that may explain the traces, the likeliest first. No two give this step the same weights."""
        settings = getattr(self.model.structure.model, "config", None)
        means = [self.reduction, *_means(self._part(0).batch, self.traces, getattr(settings, "pad_token_id", None))]
        shifts = self.model.shifts_labels
        mine = [[mean.size(each.whole, shifts_labels=shifts) for each in self.mine] for mean in means]
        for mean, *by_rank in zip(means, *self.model.mesh.dp.all_gather_object(mine), strict=True):
            sizes = tuple(size for theirs in by_rank for size in theirs)
            self._sizes_by |= {replace(mean, shares_count=shares): sizes for shares in (False, True)}
        fitting = [mean for mean in means if self.pattern(self._sizes_by[mean]) and min(self._terms(mean)) >= 0]
        fitting += [replace(mean, shares_count=True) for mean in fitting if mean.over != "nothing"]
        seen = set()
        for reduction in sorted(fitting, key=lambda reduction: not self._is_divisor(self._sizes_by[reduction])):
            terms = self._terms(reduction)
            shares = tuple(round(each / (max(terms) or 1), 6) for each in terms)
            if (key := (shares, reduction.over == "nothing", reduction.shares_count)) not in seen:
                seen.add(key)
                yield reduction

    def error(self, reduction: Reduction) -> float:
        """Of the weighted losses of two micro-batches, against their loss as one batch. The most unlike are tried."""
        sizes, terms = self._sizes_by[reduction], self._terms(reduction)
        *lighter, heaviest = sorted(range(len(sizes)), key=lambda n: (terms[n], sizes[n].labels, sizes[n].rows))
        path = _path(self.traces[heaviest])

        def kind_of(number: int) -> Hashable:
            """Without a weight, without a label, with other terms at zero, or on another path through the loss."""
            trace = self.traces[number]
            return not terms[number], sizes[number].is_empty, _zero_terms(trace), *map(operator.eq, _path(trace), path)

        kinds = {kind_of(number): number for number in reversed(lighter)}  # the lightest of each
        worst = 0.0
        for other in sorted(kinds.values())[:_MOST_PAIRS] or [heaviest]:
            if (worst := max(worst, self._error_of((other, heaviest), reduction))) == math.inf:
                break
        return worst

    def _error_of(self, pair: tuple[int, int], reduction: Reduction) -> float:
        sizes = self._sizes_by[reduction]
        if (together := self._together(*pair)) is None:
            return math.inf
        parts = []
        for number in pair:
            weight = reduction.weight(sizes[number], sizes[pair[0]] + sizes[pair[1]])
            if weight and number in self._usable and not self._is_reproduced(number):
                return math.inf
            alone = self._alone(number, reduction.share_of_count(weight)) if weight else None
            if alone and not (math.isnan(alone.value) and sizes[number].is_empty):
                parts.append((weight, alone))
        if not parts:  # Nothing has a label, or nothing a weight.
            return 0.0 if math.isnan(together.value) or together.value == 0 else math.inf
        if any(part.operations != together.operations for _, part in parts):
            return math.inf
        errors = [_error(together.value, [weight * part.value for weight, part in parts])]
        # A term with a small coefficient would hide in the total. Each must be a sum or a mean on its own.
        total = sum(weight for weight, _ in parts)
        for number, term in enumerate(together.terms):
            as_sum, as_mean = zip(*((p.terms[number], p.terms[number] * w / total) for w, p in parts), strict=True)
            errors.append(min(_error(term, as_sum), _error(term, as_mean)) / 10)
        if together.gradient is not None and all(part.gradient is not None for _, part in parts):
            errors.append(_gradient_error(together.gradient, [weight * part.gradient for weight, part in parts]) / 3)
        return max(errors)

    def _terms(self, reduction: Reduction) -> list[float]:
        return [size.terms for size in self._sizes_by[reduction]]

    def _is_empty(self, number: int) -> bool:
        return self.sizes[number].is_empty and math.isnan(self.traces[number].value)

    def _is_reproduced(self, number: int) -> bool:
        """A trial has no dropout, so its terms differ. One that vanishes without dropout cannot be checked."""
        ran = self.traces[number]
        tried = self._alone(number, self.reduction.share_of_count(self._weights[number]))
        if ran.operations != tried.operations:
            return False
        vanishes = any(abs(now) < 1e-4 * abs(before) for before, now in zip(ran.terms, tried.terms, strict=True))
        return not vanishes and all(map(_is_close, ran.scalars, tried.scalars))

    def _fetch(self, number: int) -> Part:
        data, (rank, place) = self.model.mesh.dp, self._places[number]
        return data.broadcast_object(part_of(self.mine[place].inputs) if rank == data.rank else None, rank)

    def _run_alone(self, number: int, share: float) -> Trace:
        return self.trial(self._part(number).batch, share)

    def _run_together(self, first: int, second: int) -> Trace | None:
        batches = joined([self._part(first), self._part(second)], [self.microbatches[0].inputs], self.model)
        return self.trial(batches[0][0], 1.0) if len(batches) == 1 else None


def _means(inputs: Inputs, traces: Sequence[Trace], padding: int | None) -> Iterator[Reduction]:
    """All that a loss may divide by, and that is known before it runs."""
    yield from (Reduction("labels"), Reduction("rows"), Reduction("nothing"))
    rows, class_weights = rows_of(inputs), next((trace.class_weights for trace in traces if trace.class_weights), None)
    columns = {k: v for k, v in inputs.items() if isinstance(v, Tensor) and v.ndim in (1, 2) and len(v) == rows}
    ignorable = dict.fromkeys([IGNORED_LABEL, *(index for trace in traces for index in trace.ignored), padding, None])
    for name, values in columns.items():
        slices = [(None, None), (1, None), (None, -1)][: 3 if values.ndim == 2 else 1]
        for positions, ignored in product(slices, [None] if values.is_floating_point() else ignorable):
            mean = Reduction("column", name, positions, ignored)
            if class_weights and ignored is not None:
                yield replace(mean, class_weights=class_weights)
            yield mean
            for other, factors in columns.items():
                if factors.is_floating_point() and other != name and factors.shape in (values.shape, (rows,)):
                    yield replace(mean, factors=other)


def _kind(values: Sequence[float], terms: Sequence[float]) -> tuple[bool, ...]:
    """Whether a number is the same in all micro-batches, grows or falls with their terms, equals them, or is zero."""
    series = ([value * count**power for value, count in zip(values, terms, strict=True)] for power in (0, -1, 1))
    constant = (all(_is_close(value, each[0]) for value in each) for each in series)
    return *constant, all(map(_is_close, values, terms)), not any(values)


def _path(trace: Trace) -> tuple[Hashable, ...]:
    return trace.branches, trace.values_read


def _zero_terms(trace: Trace) -> tuple[bool, ...]:
    return tuple(term == 0 for term in trace.terms)


def _is_close(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=_ROUNDING)


def _gradient_error(whole: Tensor, parts: Sequence[Tensor]) -> float:
    if any(part.shape != whole.shape for part in parts):
        return math.inf
    scale = max(sum(float(part.norm()) for part in parts), float(whole.norm()), 1e-30)
    error = float((whole - sum(parts)).norm()) / scale
    return math.inf if math.isnan(error) else error


def _error(whole: float, parts: Sequence[float]) -> float:
    error = abs(whole - sum(parts)) / max(sum(map(abs, parts)), abs(whole), 1e-30)
    return math.inf if math.isnan(error) else error
