"""A tiny model that is built like a large one, with weights at which a mistake shows."""

import copy
import math
import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from hf_parallel.config.parallel_config import ParallelConfig
from hf_parallel.modeling.introspection import without_adapters
from hf_parallel.plans.resolve import BLOCK_NUMBER, generic
from hf_parallel.utils.rng import mix, seeded
from hf_parallel.verify.batches import Batch
from hf_parallel.verify.reference import (
    MARGIN,
    TOLERANCE,
    BatchSplit,
    References,
    first_that_runs,
    rounding_error,
)
from hf_parallel.verify.shrink_depth import blocks_to_keep, depth_of, thin
from hf_parallel.verify.shrink_sizes import Settings, shrink

_CPU = torch.device("cpu")
_MOST_VALUES = 40_000_000  # in parameters and buffers
_GAINS = (1.0, 0.5, 0.25, 0.1)
_BEYOND_ROUNDING = 0.05


class NoTinyModel(ValueError):
    """Says why."""


class _Unsteady(NoTinyModel):
    """More blocks would not help."""


@dataclass(frozen=True)
class Original:
    """What a model is made from."""

    kind: Any
    config: Any
    adapter: Any = None  # a config of PEFT's

    @classmethod
    def of(cls, model: Any) -> "Original":
        inner = without_adapters(model)
        if not isinstance(inner, PreTrainedModel):
            raise NoTinyModel("it is not a Transformers model, and so has no config to make one from")
        adapter = getattr(model, "active_peft_config", None)
        return cls(type(inner), inner.config, None if adapter is None or adapter.is_prompt_learning else adapter)

    def build(self, settings: Settings) -> Any:
        config = type(self.config).from_dict(copy.deepcopy(settings))
        # Other kernels take no fp32, and have the masks of sdpa.
        attention = "eager" if str(self.config._attn_implementation).endswith("eager") else None
        return without_cache(self.kind._from_config(config, dtype=torch.float32, attn_implementation=attention))


@dataclass(frozen=True)
class TinyModel:
    """Plain data, from which every rank builds the same model."""

    settings: Settings
    blocks: list[int]  # the original's number for each
    gain: float = 1.0  # of each matrix but the embeddings
    training: bool = True
    has_adapter: bool = False
    batches: Mapping[str, Batch] = field(default_factory=dict)
    why_no_images: str | None = None

    def build(self, original: Original, device: torch.device) -> Any:
        with seeded(0, _CPU), _CPU:
            model = original.build(self.settings)
            model = _with_adapter(model, original.adapter) if self.has_adapter else model
            _make_sensitive(model, self.gain)
        return model.to(device).train(self.training)

    def layout(self, layout: ParallelConfig) -> ParallelConfig:
        """`layout`, for the tiny model's blocks."""
        numbers = {block: number for number, block in enumerate(self.blocks)}
        plan = {_renumbered(pattern, numbers): style for pattern, style in (layout.plan or {}).items()}
        is_whole = len(self.blocks) == depth_of(self.settings) == sum(layout.pp_partition or ())
        return replace(layout, plan=plan or None, pp_partition=layout.pp_partition if is_whole else None)

    def original_name(self, name: str) -> str:
        return _renumbered(name, dict(enumerate(self.blocks)))


def _renumbered(name: str, numbers: Mapping[int, int]) -> str:
    return BLOCK_NUMBER.sub(lambda found: str(numbers.get(int(found[0]), found[0])), name, count=1)


def find_tiny_model(
    original: Original,
    layout: ParallelConfig,
    batch_split: BatchSplit,
    device: torch.device,
    check: Callable[[TinyModel], None] = lambda tiny: None,
) -> tuple[TinyModel, References]:
    """The smallest tiny model that has every kind of layer, passes `check` and runs; and its result on each batch."""
    causes: list[Exception] = []
    try:
        with torch.device("meta"):
            wanted = _kinds_of_layer(original.build(settings_of(original.config)))
        for tiny in _drafts(original, layout):
            try:
                _check_build(original, tiny, wanted)
                check(tiny)
                return _tuned(original, tiny, batch_split, device)
            except _Unsteady:
                raise
            except Exception as cause:  # The model's own code may raise anything.
                causes.append(cause)
    except Exception as cause:
        causes.insert(0, cause)
    telling = next((cause for cause in causes if not isinstance(cause, NoTinyModel)), causes[0])
    raise NoTinyModel(describe(telling)) from telling


def settings_of(config: Any) -> Settings:
    """`to_dict` leaves out a plan that a script has put into the config."""
    settings = config.to_dict() | {name: plan for name, plan in vars(config).items() if name == "base_model_tp_plan"}
    settings.pop("quantization_config", None)
    return settings


def without_cache(model: Any) -> Any:
    """As the Trainer runs a model."""
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and hasattr(part.config, "use_cache"):
            part.config.use_cache = False
    return model


def describe(cause: BaseException) -> str:
    text = " ".join(str(cause).split())
    return text if isinstance(cause, NoTinyModel | ArithmeticError) else f"{type(cause).__name__}: {text}"


def _drafts(original: Original, layout: ParallelConfig) -> Iterator[TinyModel]:
    settings = settings_of(original.config)
    if settings.get("pad_token_id") is None and "SequenceClassification" in original.kind.__name__:
        settings["pad_token_id"] = 0  # Without one it takes only single rows.
    ranks = layout.tp_size * (layout.cp_size if layout.cp_method == "ulysses" else 1)
    named = [int(found[0]) for pattern in layout.plan or () if (found := BLOCK_NUMBER.search(pattern))]
    least, tried = max(4, 2 * layout.pp_size), []
    if not original.kind.__module__.startswith("transformers.models."):  # Its blocks may act on their numbers.
        least = max(least, depth_of(settings))
    for count, head_size in ((least, 8), (3 * least, 8), (least, 32), (depth_of(settings), 8)):
        if (blocks := blocks_to_keep(settings, count, named), head_size) not in tried:
            tried.append((blocks, head_size))
            yield TinyModel(shrink(thin(settings, blocks), max(ranks, 2), head_size, layout.ep_size), blocks)


def _check_build(original: Original, tiny: TinyModel, wanted: set[tuple[str, str]]) -> None:
    pickle.dumps(tiny)  # as it will be sent to the other ranks
    with torch.device("meta"):
        model = original.build(tiny.settings)
    if (values := sum(tensor.numel() for tensor in (*model.parameters(), *model.buffers()))) > _MOST_VALUES:
        raise NoTinyModel(f"with all known sizes made small it still has {values:,} weights")
    if missing := wanted - _kinds_of_layer(model):
        raise NoTinyModel(f"it would lack {min(missing)[0]}")


def _kinds_of_layer(model: nn.Module) -> set[tuple[str, str]]:
    return {(generic(name), type(module).__name__) for name, module in model.named_modules()}


def _tuned(
    original: Original, draft: TinyModel, batch_split: BatchSplit, device: torch.device
) -> tuple[TinyModel, References]:
    """A tiny model whose result hangs on neither chance nor rounding, so that a difference is the layout's."""
    if original.adapter is not None:
        with suppress(Exception):  # It may name layers by number, or need data or files.
            replace(draft, has_adapter=True).build(original, _CPU)
            draft = replace(draft, has_adapter=True)
    for training in (True, False):  # Some models route at random while they train.
        for gain in _GAINS:
            tiny = replace(draft, gain=gain, training=training)
            samples, references = first_that_runs(tiny.build(original, device), batch_split, device)
            distance = rounding_error(tiny.build(original, device), samples.batches, references, batch_split)
            if distance * MARGIN < TOLERANCE:
                return replace(tiny, batches=samples.batches, why_no_images=samples.why_no_images), references
            if training and distance > _BEYOND_ROUNDING:
                break
    raise _Unsteady("in one process its gradients change with the seed, or with the last digit of its weights")


def _with_adapter(model: Any, adapter: Any) -> Any:
    from peft import get_peft_model

    adapter = copy.deepcopy(adapter)
    vars(adapter).update({name: 0.0 for name in vars(adapter) if name.endswith("dropout")})
    vars(adapter).update({name: True for name in vars(adapter) if name == "init_lora_weights"})
    return get_peft_model(model, adapter)


@torch.no_grad()
def _make_sensitive(model: nn.Module, gain: float) -> None:
    """The usual small matrices would hide positions and masks, and zero biases their being added twice."""
    biases = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("_bias") and buffer.ndim == 1]
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    for name, tensor in (*model.named_parameters(), *biases):
        if tensor.is_floating_point() and tensor.numel():
            generator = torch.Generator().manual_seed(mix(name))
            values = torch.randn(tensor.shape, generator=generator)
            is_matrix = sum(size > 1 for size in tensor.shape) > 1
            inputs = math.prod(tensor.shape[1:]) if tensor.ndim > 3 else tensor.shape[-1] if is_matrix else 1
            spread = 0.5 if tensor in tables else gain / math.sqrt(inputs)
            tensor.copy_(values * spread if is_matrix else tensor + 0.2 * values)
            if name.endswith("q_norm.weight"):  # The norm would undo the gain of the queries.
                tensor.mul_(gain)
