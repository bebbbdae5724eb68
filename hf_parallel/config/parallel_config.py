"""The options of a layout: their defaults and validation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import chain
from typing import Self

from torch.distributed.tensor.parallel import ParallelStyle

from hf_parallel.config.parser import Spec, read_spec, suggest
from hf_parallel.distributed.parallel_dims import AXES, ParallelDims

STYLE_NAMES = ("colwise", "rowwise", "data_parallel", "non_parallel")
_SIZES = tuple(f"{axis}_size" for axis in AXES)
_CHOICES = {
    "cp_method": ("ring", "ulysses"),
    "pp_schedule": ("auto", "gpipe", "1f1b", "interleaved", "zbv", "dualpipev"),
}
# With this many micro-batches for each pipeline rank, 1F1B idles for less than a fifth of a step.
_MICROBATCHES_PER_RANK = 4


@dataclass(frozen=True, kw_only=True)
class ParallelConfig:
    tp_size: int = 1
    cp_size: int = 1
    pp_size: int = 1
    dp_shard_size: int = 1
    dp_replicate_size: int | None = None
    sequence_parallel: bool = False
    cp_method: str = "ring"
    pp_schedule: str = "auto"
    pp_partition: Sequence[int] | None = None
    num_microbatches: int | None = None
    plan: Mapping[str, str | ParallelStyle] | None = None
    verify: bool = True
    mlp_tiles: int = 1
    selective_checkpointing: bool = False
    cp_shard_weights: bool = False
    ep_size: int = 1
    log_throughput: bool = False
    shard_optimizer: bool = False
    async_save: bool = False

    def __post_init__(self) -> None:
        for name in (*_SIZES, "ep_size", "num_microbatches", "mlp_tiles"):
            value = getattr(self, name)
            automatic = value is None and name in ("dp_replicate_size", "num_microbatches")
            if not automatic and (type(value) is not int or value < 1):
                raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}.")
        for name in (field.name for field in fields(self) if field.type is bool):
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"{name} must be true or false, not {getattr(self, name)!r}.")
        for name, choices in _CHOICES.items():
            _check_choice(name, getattr(self, name), choices)
        if self.pp_partition is not None:
            sizes = self.pp_partition
            if not isinstance(sizes, list | tuple) or not sizes or any(type(n) is not int or n < 1 for n in sizes):
                raise ValueError(
                    f"pp_partition must give each stage at least 1 block, like [3, 5] or inline 3+5, not {sizes!r}."
                )
            object.__setattr__(self, "pp_partition", tuple(sizes))
        if self.plan is not None:
            check_styles(self.plan)

    @classmethod
    def from_spec(cls, text: Spec) -> Self:
        """Read fields from a YAML or JSON file, a mapping, or an inline list such as `"tp=2,pp=2,pp_schedule=zbv"`."""
        defaults = {field.name: field.default for field in fields(cls)}
        return cls(**read_spec(text, defaults, words=chain(STYLE_NAMES, *_CHOICES.values())))

    @property
    def shards_weights(self) -> bool:
        """Whether a rank lacks some of the weights."""
        return self.pp_size > 1 or self.shards_matrices

    @property
    def shards_matrices(self) -> bool:
        return self.tp_size > 1 or self.ep_size > 1 or self.uses_fsdp

    @property
    def uses_fsdp(self) -> bool:
        return self.dp_shard_size > 1 or (self.cp_shard_weights and self.cp_size > 1)

    @property
    def splits_tokens(self) -> bool:
        """Between tensor-parallel layers."""
        return self.sequence_parallel and self.tp_size > 1

    def chunks(self, batches: int, *, router_loss: bool) -> int:
        """The micro-batches that each of a step's batches is split into, if it has the rows."""
        if self.num_microbatches or self.pp_size == 1 or router_loss:  # That loss counts once for each micro-batch.
            return self.num_microbatches or 1
        return -(-_MICROBATCHES_PER_RANK * self.pp_size // batches)

    def sizes(self, world_size: int) -> dict[str, int]:
        """The degree of each axis on `world_size` ranks, outermost first."""
        return ParallelDims.of(self, world_size).degrees


def check_styles(plan: object) -> None:
    if not isinstance(plan, Mapping) or not all(isinstance(pattern, str) for pattern in plan):
        raise ValueError(f"plan must map module patterns to styles, like {{'lm_head': 'non_parallel'}}, not {plan!r}.")
    for pattern, style in plan.items():
        if not isinstance(style, ParallelStyle):
            _check_choice(f"style for {pattern!r}", style, STYLE_NAMES)


def _check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"Unknown {name}: {value!r}.{suggest(value, choices)} The choices are {', '.join(choices)}.")
