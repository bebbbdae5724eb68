"""Estimating one layout of a model, with a cache. What the Trainer would refuse, the same code refuses here."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self, TypeVar

import torch

from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.config.step_shape import StepShape
from hf_parallel.distributed.head_sharding import Heads
from hf_parallel.distributed.head_sharding import Share as HeadShare
from hf_parallel.distributed.parallel_dims import ParallelDims
from hf_parallel.estimator.block_profile import BlockProfile, profile, total
from hf_parallel.estimator.bubble import bubble
from hf_parallel.estimator.context import on_context_rank
from hf_parallel.estimator.experts import dealt_out
from hf_parallel.estimator.hardware import UNKNOWN, Cluster
from hf_parallel.estimator.job import Job
from hf_parallel.estimator.memory import Memory, memory_of
from hf_parallel.estimator.recomputation import Recomputation
from hf_parallel.estimator.setting import Batching, Groups, HeadSize, Setting
from hf_parallel.estimator.short_chunks import short_chunks
from hf_parallel.estimator.speed import Speed, speed_of
from hf_parallel.estimator.stages import Owners, Share, Stage, stages_of
from hf_parallel.expert_parallel.validate import check_experts
from hf_parallel.modeling.experts import moe_layers
from hf_parallel.modeling.flops import ModelFlops
from hf_parallel.modeling.kernels import uses_flash
from hf_parallel.modeling.mlps import dense_mlps, routed_experts
from hf_parallel.modeling.structure import ModelStructure
from hf_parallel.modeling.token_mixers import Scan
from hf_parallel.parallelize import validate
from hf_parallel.parallelize.decide import decide, reads_only_backwards
from hf_parallel.parallelize.mlp_tiles import Mlps
from hf_parallel.pipeline_parallel.assignment import StageAssigner, StageAssignment
from hf_parallel.pipeline_parallel.partition import Cost
from hf_parallel.plans.apply import sequence_regions
from hf_parallel.plans.resolve import Rule, resolve

T = TypeVar("T")
_HEAD_SETTINGS = ("num_attention_heads", "num_key_value_heads", "head_dim", "hidden_size")


@dataclass(frozen=True)
class Estimate:
    setting: Setting
    memory: list[Memory]  # of each pipeline rank, from the first stage's on
    row_flops: float | None  # as MFU counts them, if they are known

    @cached_property
    def speed(self) -> Speed:
        return speed_of(self.setting)

    @property
    def config(self) -> ParallelConfig:
        return self.setting.config

    @cached_property
    def fullest(self) -> Memory:
        return max(self.memory, key=lambda memory: memory.peak)

    @property
    def fits(self) -> bool:
        return self.fullest.peak <= self.setting.cluster.usable

    @property
    def global_batch(self) -> int:
        return self.setting.batching.per_device * self.setting.batching.accumulation * self.setting.groups.dp

    @property
    def tokens_per_second(self) -> float:
        return self.global_batch * self.setting.job.seq_len / self.speed.seconds

    @property
    def mfu(self) -> float | None:
        """As `log_throughput` defines it."""
        cluster = self.setting.cluster
        if not (self.row_flops and (peak := cluster.device.peak(is_half=self.setting.itemsize == 2))):
            return None
        return self.global_batch * self.row_flops / (self.speed.seconds * cluster.size * peak)


class Planner:
    """Reads no weight, and leaves the model as it is. What is slow to find out is found once, for all layouts."""

    def __init__(self, model: Any, cluster: Cluster, job: Job) -> None:
        if job.seq_len < 1:
            raise ValueError(f"The sequence length must be at least 1, not {job.seq_len}.")
        job = replace(job, offloads=False) if cluster.device.is_cpu else job  # The host's memory is its own.
        self.model, self.cluster, self.job = model, cluster, job
        self._structure = ModelStructure(model)
        self._inner = self._structure.model
        self._owners = Owners(self._structure, job, is_plain_decoder=reads_only_backwards(model))
        self._moe_layers = moe_layers(self._structure)
        self._uses_flash = uses_flash(model)
        self._known: dict[tuple[object, ...], Any] = {}
        weights = [parameter for parameter in model.parameters() if parameter.is_floating_point()]
        if not weights:
            raise ValueError(f"{type(model).__name__} has no weights to train.")
        self._stored = max(weights, key=lambda weight: weight.numel()).dtype
        self._itemsize = (job.autocast or self._stored).itemsize
        self._widening = 2 if any(weight.requires_grad and weight.dtype.itemsize == 2 for weight in weights) else 1

    def checkpointing(self, every_n_layers: int) -> Self | None:
        """The same planner with activation checkpointing, if the model has that. They share what they find out."""
        if not getattr(self._inner, "supports_gradient_checkpointing", False):
            return None
        twin = copy(self)
        twin.job = replace(self.job, recomputes=True, every_n_layers=every_n_layers)
        return twin

    def on(self, cluster: Cluster) -> Self:
        """The same planner for more or smaller devices of the same kind. It keeps what does not depend on them."""
        twin = copy(self)
        twin.cluster = cluster
        twin._known = {key: found for key, found in self._known.items() if key[0] not in ("groups", "check")}
        return twin

    def estimate(self, config: ParallelConfig, batching: Batching) -> Estimate:
        """Raises the ValueError with which the Trainer would refuse `config`."""
        groups = self._groups(config)
        splits_in_collator = self._check(config)
        if config.mlp_tiles > 1:
            self._once(("tiles",), lambda: Mlps.of(self.model, self._structure))
        step = StepShape.of(config, self._inner, batching.accumulation, batching.per_device, self.job.recomputes)
        if config.pp_size > 1 and config.pp_schedule == "auto":
            assignment = self._assigner().assign(config, step)
            config = replace(config, pp_schedule=assignment.schedule)
        schedule = config.pp_schedule if config.pp_size > 1 else "1f1b"
        count = step.microbatches
        simulate = partial(bubble, schedule, count=count, recomputes=step.recomputes)
        bubble_key = "bubble", *_pipeline_of(config), count, step.recomputes
        setting = Setting(
            *(config, groups, self.cluster, self.job, batching, step.chunks),
            stages=self._stages(config),
            recomputations=self._recomputations(config),
            shares=self.shares(config),
            expert_shares=self.shares(config, of_experts=True) if config.ep_size > 1 else [],
            bubble=self._once(bubble_key, lambda: simulate(self.costs(config))),
            head=self._head(config),
            splits_in_collator=splits_in_collator,
            itemsize=self._itemsize,
            widening=self._widening,
            narrowing=1 if self.job.quantized_bits else self._itemsize / self._stored.itemsize,
        )
        memory = [memory_of(setting, rank) for rank in range(config.pp_size)]
        return Estimate(setting, memory, self._once(("row flops",), self._row_flops))

    def assumptions(self) -> list[str]:
        """Those that this model and these devices add to what every estimate assumes."""
        notes = []
        if self.cluster.device.name == UNKNOWN.name:
            notes.append("This kind of device is not known, so rates that were not given or measured are an A100's.")
        if any(kind.has(Scan) for kind in self._structure.mixers.values()) and not self.cluster.device.is_cpu:
            notes.append(
                "Scans are counted as the kernels of flash-linear-attention or mamba-ssm. Without them they need far "
                "more."
            )
        if self._structure.towers and self._structure.main_stacks:
            notes.append(
                "A tower's weights and optimizer state are counted, but not its activations and time for images or "
                "audio."
            )
        return notes

    def ep_sizes(self, config: ParallelConfig) -> list[int]:
        """Those that leave no rank without an expert."""
        fewest = min((layer.count for layer in self._moe_layers), default=1)
        return [size for size in ParallelDims.of(config, self.cluster.size).ep_sizes() if size <= fewest]

    def shares(self, config: ParallelConfig, tp_rank: int | None = None, *, of_experts: bool = False) -> list[Share]:
        """Of each pipeline rank: the experts that are dealt out, or all else.

        They are those of the first expert-parallel rank, and by default of the tensor-parallel rank that holds most.
        """

        def find() -> list[Share]:
            assignment, found = self._assignment(config), self._profile(config)
            holders = self._once(
                ("holders", *_pipeline_of(config)),
                lambda: {name: assignment.holders(name) if assignment else (0,) for name in found.specs},
            )
            holders = {name: ranks for name, ranks in holders.items() if (name in found.experts) == of_experts}
            return self._owners.shares(found, found.rank if tp_rank is None else tp_rank, config.pp_size, holders)

        ep_size = config.ep_size if of_experts else min(config.ep_size, 2)  # The rest is the same under any but 1.
        key = "shares", config.tp_size, repr(config.plan), *_pipeline_of(config), tp_rank, of_experts, ep_size
        return self._once(key, find)

    def costs(self, config: ParallelConfig) -> list[Cost]:
        """The flops of each stage for one row, before any other axis divides them."""
        alone = replace(config, tp_size=1, cp_size=1, ep_size=1, plan=None)
        costs = [Cost(*total([stage.blocks, stage.ends])[:3]) for stage in self._stages(alone)]
        if head := self._head(alone):
            costs[-1] += Cost(forward=head.flops(self.job.seq_len))
        return costs

    def heads(self, tp_size: int) -> HeadShare | None:
        """The attention heads of the tensor-parallel rank that has most, if the model's config counts them."""
        if (heads := self._once(("heads",), lambda: _heads_of(self._inner))) is None:
            return None
        return max(heads.shares(tp_size if tp_size <= heads.queries else 1), key=lambda share: share.width)

    def _groups(self, config: ParallelConfig) -> Groups:
        def find() -> Groups:
            dims = ParallelDims.of(config, self.cluster.size)
            if config.ep_size > 1:
                check_experts(self._structure, self._moe_layers, dims)
            return Groups.of(dims)

        sizes = config.tp_size, config.cp_size, config.pp_size, config.dp_shard_size, config.dp_replicate_size
        return self._once(("groups", *sizes, config.cp_shard_weights, config.ep_size), find)

    def _check(self, config: ParallelConfig) -> bool:
        """The refusals of `decide`, with its dry runs taken apart by axis. Returns `splits_in_collator`."""
        size, axes = self.cluster.size, tuple(validate.sequence_axes(config))

        def check() -> bool:
            validate.check_model(self.model, self._structure, replace(config, cp_size=1), size)
            validate.check_rules(self._structure, self._rules(config), config)
            self._with_other_inputs(config)
            alone = ParallelConfig(cp_size=config.cp_size)
            return config.cp_size > 1 and self._dry_run(
                ("context",), lambda: decide(self.model, alone, size, StepShape()).splits_in_collator
            )

        others = config.uses_fsdp, config.ep_size > 1, (config.num_microbatches or 1) > 1
        return self._once(("check", config.tp_size, repr(config.plan), axes, others), check)

    def _with_other_inputs(self, config: ParallelConfig) -> list[str]:
        """The blocks of which sequence parallelism splits them. Raises its refusal."""
        if not config.splits_tokens:
            return []
        structure, rules = self._structure, self._rules(config)
        # Its dry run depends only on which layers are split, and that is the same under most sizes.
        regions = sequence_regions(structure, rules) if structure.main_stacks else {}
        key = "sequence", repr(config.plan), *((layer, type(style)) for layer, style in regions.items())
        blocks = self._dry_run(key, lambda: validate.check_sequence_parallel(structure, rules))
        return [structure.names[block] for block in blocks]

    def _rules(self, config: ParallelConfig) -> dict[str, Rule]:
        if config.tp_size == 1:
            return {}
        key = "rules", config.tp_size, repr(config.plan)
        return self._once(key, lambda: resolve(self._inner, config.plan or {}, config.tp_size))

    def _profile(self, config: ParallelConfig) -> BlockProfile:
        tp_size, splits, on_cpu = config.tp_size, config.splits_tokens, self.cluster.device.is_cpu
        key, dispatches = _tensor_of(config), config.ep_size > 1

        def find() -> BlockProfile:
            options: dict[str, Any] = {"dispatches": dispatches, "with_other_inputs": self._with_other_inputs(config)}
            options["mlps"] = self._once(("mlps",), self._names_of_mlps)
            return profile(self.model, self._rules(config), tp_size, splits, self.job, on_cpu, **options)

        found = self._once(("profile", *key, dispatches), find)
        if not dispatches:
            return found
        return self._once(("dealt out", *key, config.ep_size), lambda: dealt_out(found, config.ep_size))

    def _names_of_mlps(self) -> list[str]:
        structure = self._structure
        return [structure.names[mlp] for mlp in (*dense_mlps(structure), *routed_experts(structure))]

    def _recomputations(self, config: ParallelConfig) -> list[Recomputation]:
        has_sdpa = getattr(getattr(self._inner, "config", None), "_attn_implementation", None) == "sdpa"
        keeps_attention = config.selective_checkpointing and (config.cp_size > 1 or has_sdpa)
        options = self.job, config.mlp_tiles, keeps_attention, self._itemsize
        key = "recomputations", *_tensor_of(config), config.ep_size, config.cp_size, *_pipeline_of(config), *options
        return self._once(key, lambda: [Recomputation(stage, *options) for stage in self._stages(config)])

    def _row_flops(self) -> float | None:
        flops = ModelFlops.of(self._structure)
        return float(flops.of_tokens(torch.arange(self.job.seq_len, device="cpu") + 1)) if flops else None

    def _assigner(self) -> StageAssigner:
        return self._dry_run(("assigner",), lambda: StageAssigner(self._structure))

    def _assignment(self, config: ParallelConfig) -> StageAssignment | None:
        if config.pp_size == 1:
            return None
        return self._once(("assignment", *_pipeline_of(config)), lambda: self._assigner().assign(config, StepShape()))

    def _stages(self, config: ParallelConfig) -> list[Stage]:
        def split() -> BlockProfile:
            found = self._profile(config)
            is_stock = config.cp_size == 1 and not self._uses_flash
            return found if is_stock else on_context_rank(found, config.cp_size, self.job.seq_len)

        key = *_tensor_of(config), config.ep_size, config.cp_size
        return self._once(
            ("stages", *key, *_pipeline_of(config)),
            lambda: stages_of(self._once(("split", *key), split), self._assignment(config)),
        )

    def _head(self, config: ParallelConfig) -> HeadSize | None:
        if (found := self._profile(config)).head is None:
            return None
        spec = found.specs[found.head]
        rows, features = spec.shard_shape(tp=found.rank)
        return HeadSize(rows, features, spec.dtype, found.head in self._owners.trained)

    def _dry_run(self, key: tuple[object, ...], find: Callable[[], T]) -> T:
        def quickly() -> T:
            with short_chunks(self._structure):
                return find()

        return self._once(key, quickly)

    def _once(self, key: tuple[object, ...], find: Callable[[], T]) -> T:
        """A refusal is remembered too."""
        if key not in self._known:
            try:
                self._known[key] = find()
            except ValueError as refusal:
                self._known[key] = refusal
        if isinstance(known := self._known[key], ValueError):
            raise ValueError(*known.args) from known.__cause__
        return known


def _heads_of(model: Any) -> Heads | None:
    if not hasattr(getattr(model, "config", None), "get_text_config"):
        return None
    text = model.config.get_text_config()
    # Not as attributes, which raise an error where layers differ.
    settings = (vars(text).get(text.attribute_map.get(name, name)) for name in _HEAD_SETTINGS)
    queries, keys, size, width = (value if isinstance(value, int) else 0 for value in settings)
    return Heads(queries, min(keys or queries, queries), size or width // queries) if queries else None


def _tensor_of(config: ParallelConfig) -> tuple[object, ...]:
    return config.tp_size, config.splits_tokens, repr(config.plan)


def _pipeline_of(config: ParallelConfig) -> tuple[object, ...]:
    return (config.pp_size, config.pp_schedule, config.pp_partition) if config.pp_size > 1 else ()
