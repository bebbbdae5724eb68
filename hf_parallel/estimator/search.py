"""The search over layouts: every factorisation of the devices into axes, ranked by throughput."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product

from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.distributed.parallel_dims import ParallelDims
from hf_parallel.estimator.planner import Estimate, Planner
from hf_parallel.estimator.setting import Batching
from hf_parallel.pipeline_parallel.assignment import CANDIDATES

Check = Callable[[ParallelConfig], None]  # raises a ValueError for sizes that the caller cannot use
Choice = Callable[[Iterable[ParallelConfig]], Estimate]
_CLEARLY_FASTER = 1.01  # A later variant of a mesh must be, as an earlier one is simpler or holds less.
_TILES = (4, 16)
_EVERY_N_LAYERS = (2, 1)


@dataclass
class Ranking:
    """Each mesh is in one of the three, as its fastest variant that fits, or else its smallest."""

    fitting: list[Estimate] = field(default_factory=list)  # fastest first
    too_large: list[Estimate] = field(default_factory=list)  # smallest first
    refused: list[tuple[ParallelConfig, str]] = field(default_factory=list)

    def add(self, estimate: Estimate) -> None:
        (self.fitting if estimate.fits else self.too_large).append(estimate)


def rank_layouts(
    planner: Planner, batch: int | Batching, check: Check = lambda config: None, *, tries_checkpointing: bool = False
) -> Ranking:
    """`batch` is the global batch, to be split as suits each layout; or what each replica takes in any layout."""
    ranking, planners = Ranking(), _with_checkpointing(planner) if tries_checkpointing else [planner]
    for mesh in meshes(planner.cluster.size):
        try:
            check(mesh)
            ranking.add(_best_on(mesh, planners, batch, check))
        except ValueError as refusal:
            ranking.refused.append((mesh, str(refusal)))
    ranking.fitting.sort(key=lambda estimate: (-estimate.tokens_per_second, sum(estimate.speed.traffic)))
    ranking.too_large.sort(key=lambda estimate: estimate.fullest.peak)
    return ranking


def rank_one(
    planner: Planner, layout: ParallelConfig, global_batch: int, *, tries_checkpointing: bool = False
) -> Ranking:
    """A layout as it is given, with the batch size that suits it. Raises the ValueError that refuses it."""
    ranking, batchings = Ranking(), _batchings(layout, planner.cluster.size, global_batch)
    planners = _with_checkpointing(planner) if tries_checkpointing else [planner]
    planners = [each for each in planners if each.job.recomputes or not layout.selective_checkpointing] or planners
    ranking.add(_best([_best_of(batchings, layout, each) for each in planners]))
    return ranking


def meshes(devices: int) -> Iterator[ParallelConfig]:
    for tp in _divisors(devices):
        for cp in _divisors(devices // tp):
            for pp in _divisors(devices // (tp * cp)):
                model_parallel = ParallelConfig(tp_size=tp, cp_size=cp, pp_size=pp)
                for shard in _divisors(data := devices // (tp * cp * pp)):
                    yield replace(model_parallel, dp_shard_size=shard, dp_replicate_size=data // shard)


def _with_checkpointing(planner: Planner) -> list[Planner]:
    return [planner, *filter(None, map(planner.checkpointing, _EVERY_N_LAYERS))]


def _best_on(mesh: ParallelConfig, planners: list[Planner], batch: int | Batching, check: Check) -> Estimate:
    cluster, length = planners[0].cluster, planners[0].job.seq_len
    if not cluster.within_node(mesh.tp_size):
        raise ValueError(f"Tensor-parallel groups must stay within a node of {cluster.per_node} devices.")
    if mesh.cp_size > 1 and 2 * mesh.cp_size > length:
        raise ValueError(f"Sequences of {length} tokens are too short to give each context rank two chunks.")
    batchings = [batch] if isinstance(batch, Batching) else _batchings(mesh, cluster.size, batch)
    found: list[Estimate] = []
    for planner in reversed(planners):  # If a mesh does not fit with more checkpointing, it does not with less.
        if not found or found[0].fits:
            found.insert(0, _with_least_savings(mesh, planner, partial(_best_among, batchings, planner, check)))
    return _best(found)


def _with_least_savings(mesh: ParallelConfig, planner: Planner, best_among: Choice) -> Estimate:
    """Finds the other options with the savings that it may need, and then gives up those that it does not."""
    has_copies = ParallelDims.of(mesh, planner.cluster.size).size("replicate") > 1
    can_shard = has_copies or (mesh.pp_size > 1 and mesh.uses_fsdp)
    best = _with_best_options(mesh, planner, best_among)
    for saving in [{"shard_optimizer": True}] * can_shard + [{"mlp_tiles": _TILES[-1]}]:
        if not best.fits:
            with suppress(ValueError):  # The model may have no MLP, or the caller no use for it.
                best = _best([best, _with_best_options(leaner := replace(mesh, **saving), planner, best_among)])
                mesh = leaner
    choices = product(
        _TILES if best.config.mlp_tiles > 1 else [1],
        [False, True] if can_shard else [False],
        [False, True] if planner.job.recomputes else [False],
    )
    options = replace(best.config, num_microbatches=None)
    return best_among(
        replace(options, mlp_tiles=tiles, shard_optimizer=shards, selective_checkpointing=keeps)
        for tiles, shards, keeps in choices
    )


def _with_best_options(mesh: ParallelConfig, planner: Planner, best_among: Choice) -> Estimate:
    best = best_among(_variants(mesh, planner))
    # The expert size and the other options are chosen in turn, as there are too many pairs to try them all.
    if len(ep_sizes := planner.ep_sizes(mesh)) > 1:
        options = replace(best.config, num_microbatches=None)
        best = best_among(replace(options, ep_size=size) for size in ep_sizes)
    if best.config.ep_size > 1:
        best = best_among(_variants(replace(mesh, ep_size=best.config.ep_size), planner))
    return best


def _best_among(
    batchings: list[Batching], planner: Planner, check: Check, variants: Iterable[ParallelConfig]
) -> Estimate:
    estimates, refusals = [], []
    for variant in variants:
        try:
            check(variant)
            estimates.append(_best_of(batchings, variant, planner))
        except ValueError as refusal:
            refusals.append(refusal)
    if not estimates:
        raise refusals[0]
    return _best(estimates)


def _best(estimates: list[Estimate]) -> Estimate:
    """The first that fits, unless a later one is clearly faster. If none fits, the smallest."""
    best, *others = [e for e in estimates if e.fits] or [min(estimates, key=lambda e: e.fullest.peak)]
    for other in others:
        best = other if _is_faster(other, best) else best
    return best


def _variants(mesh: ParallelConfig, planner: Planner) -> Iterator[ParallelConfig]:
    heads = planner.heads(mesh.tp_size)
    has_even_heads = mesh.cp_size > 1 and heads is not None and len(heads.queries) % mesh.cp_size == 0
    for shards, splits, method, schedule in product(
        [False, True] if mesh.cp_size > 1 and mesh.dp_shard_size == 1 else [False],
        [False, True] if mesh.tp_size > 1 else [False],
        ["ring", "ulysses"] if has_even_heads else ["ring"],
        CANDIDATES if mesh.pp_size > 1 else ["auto"],
    ):
        yield replace(mesh, cp_shard_weights=shards, sequence_parallel=splits, cp_method=method, pp_schedule=schedule)


def _batchings(mesh: ParallelConfig, devices: int, global_batch: int) -> list[Batching]:
    rows, spare = divmod(global_batch, ParallelDims.of(mesh, devices).size("dp"))
    if spare:
        raise ValueError(f"A global batch of {global_batch} does not divide among the data-parallel ranks.")
    return [Batching(size, rows // size) for size in _divisors(rows)]


def _best_of(batchings: list[Batching], config: ParallelConfig, planner: Planner) -> Estimate:
    """Larger micro-batches are tried while they fit, and until they are slower."""
    best = planner.estimate(config, batchings[0])
    for batching in batchings[1:] if best.fits else ():
        # Each batch is one micro-batch, which a pipeline must be told if there are few accumulation steps.
        would_split = not config.num_microbatches and config.chunks(batching.accumulation, router_loss=False) > 1
        estimate = planner.estimate(replace(config, num_microbatches=1) if would_split else config, batching)
        if not estimate.fits or estimate.speed.seconds > best.speed.seconds:
            break
        best = estimate if _is_faster(estimate, best) else best
    return best


def _is_faster(estimate: Estimate, other: Estimate) -> bool:
    return estimate.tokens_per_second > _CLEARLY_FASTER * other.tokens_per_second


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
