"""Each block's FLOPs, activations and traffic for one row, counted in the model's own `forward`.

A hollow copy of the model gets the real styles, and runs on three short rows. Each count is at most quadratic in the
length, so the three give it at any length.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from hf_parallel.distributed.mesh import Axis
from hf_parallel.distributed.shard_spec import ShardSpec
from hf_parallel.estimator.job import Job
from hf_parallel.estimator.mixers import MixerCounter, Mixing
from hf_parallel.estimator.op_counter import FakeGroup, OpCounter, hollow, hollow_copy, storage_of
from hf_parallel.expert_parallel.apply import ExpertParallel
from hf_parallel.modeling.dry_run import example_inputs
from hf_parallel.modeling.experts import MoeLayer, moe_layers
from hf_parallel.modeling.introspection import without_adapters
from hf_parallel.modeling.kernels import stock_functions
from hf_parallel.modeling.structure import ModelStructure, kind_of
from hf_parallel.modeling.token_mixers import CausalConvolution, Scan
from hf_parallel.ops import grouped_linear
from hf_parallel.ops.linear import is_product
from hf_parallel.ops.recompute import Recomputation
from hf_parallel.plans.apply import apply_rules, attach_head
from hf_parallel.plans.resolve import Rule
from hf_parallel.tensor_parallel.sequence import SequenceParallel
from hf_parallel.tensor_parallel.style import Sharding
from hf_parallel.utils.patching import around_forward, on_output, temporarily
from hf_parallel.utils.pytree import tensors_in
from hf_parallel.utils.rng import seeded

BEFORE, AFTER = "before the blocks", "after the blocks"
_ROUTED, _MLPS = "experts of ", "MLPs of "  # before the name of a part
_STEPS = (2, 3, 4)  # the lengths of the short rows
_QUADRATIC = ("forward", "to_inputs", "touched", "kept")  # the counts that attention adds to
_STEP = 8  # tokens
_CHUNK = 64  # tokens, in the recurrent layers whose config does not say


class Part(NamedTuple):
    """Flops and bytes of a stretch of the model. Those down to `output` are for one row, the rest for a micro-batch."""

    forward: float = 0
    to_inputs: float = 0
    to_weights: float = 0
    attention: float = 0  # the part of `forward` that grows with the square of the length
    attention_back: float = 0  # and that of `to_inputs`
    touched: float = 0  # by the operations of the forward pass that are not products
    sent: float = 0  # to tensor-parallel ranks in the forward pass
    resent: float = 0  # in the backward pass on top of that, to all-gather a sequence shard again
    dispatched: float = 0  # to the experts and back in the forward pass, also to those of this rank
    kept: float = 0  # for the backward pass
    remade: float = 0  # what `ops.recompute` spares, which is kept only under checkpointing
    scores: float = 0  # the part of `kept` that grows with the square of the length
    joints: float = 0  # inputs and outputs of trained linear layers: what a split backward pass keeps halfway
    widest: float = 0
    output: float = 0
    casts: float = 0  # copies of weights, kept for the backward pass
    recasts: float = 0  # those of linear layers, which are made again instead
    operations: float = 0
    hops: float = 0
    all_to_alls: float = 0


def total(parts: Iterable[Part]) -> Part:
    return Part(*map(sum, zip(*parts, strict=True)))


@dataclass(frozen=True)
class BlockProfile:
    specs: dict[str, ShardSpec]  # of each parameter
    rank: int  # the tensor-parallel rank that holds the most
    parts: dict[str, Part]  # by the name of a block, in the order in which they run; and BEFORE and AFTER
    head: str | None  # the name of its weight, if the loss is computed from it in chunks and so is not in AFTER
    routed: dict[str, Part]  # what `parts` leave out if tokens are dispatched: the experts, as if one rank had all
    mlps: dict[str, Part]  # of each block, what `mlp_tiles` would recompute
    experts: dict[str, int]  # how many each of their parameters stacks
    mixings: dict[str, tuple[Mixing, ...]]  # the token mixers that each block calls


def profile(
    model: Any,
    rules: Mapping[str, Rule],
    tp_size: int,
    splits_tokens: bool,
    job: Job,
    on_cpu: bool,
    *,
    dispatches: bool = False,
    with_other_inputs: Collection[str] = (),
    mlps: Collection[str] = (),
) -> BlockProfile:
    """If it `dispatches`, experts run as they do under any `ep_size` but 1.

    `with_other_inputs` names the blocks whose other inputs are split with their hidden states. `mlps` names the
    modules that are also counted apart.
    """
    walk_of = partial(_Walk, model, rules, job, on_cpu, splits_tokens, with_other_inputs, dispatches, mlps)
    try:
        walk = walk_of(FakeGroup(0, tp_size))
        step = _step(walk.structure, job.seq_len, tp_size)
        held = [sum(s.shard_shape(tp=rank, ep=0).numel() for s in walk.specs.values()) for rank in range(tp_size)]
        if fullest := held.index(max(held)):
            walk = walk_of(FakeGroup(fullest, tp_size))
        while True:
            first, second, third = (walk.run(steps * step) for steps in _STEPS)
            grows = any(first[name]["output"] < second[name]["output"] < third[name]["output"] for name in third)
            if grows or not walk.reads_text or 2 * step * _STEPS[-1] > job.seq_len:
                break
            step *= 2  # The model pads its rows, as Longformer does to its window.
    except Exception as error:  # The model's own code may raise anything.
        cause = f"{type(error).__name__}: {error}"
        raise ValueError(f"{type(model).__name__} cannot be run without its weights ({cause}).") from error
    parts = {name: _extended(first[name], second[name], third[name], job.seq_len / step) for name in third}
    routed = {name.removeprefix(_ROUTED): parts.pop(name) for name in third if name.startswith(_ROUTED)}
    of_mlps = {name.removeprefix(_MLPS): parts.pop(name) for name in third if name.startswith(_MLPS)}
    return BlockProfile(walk.specs, fullest, parts, walk.head, routed, of_mlps, walk.experts, walk.mixings)


def _step(structure: ModelStructure, seq_len: int, tp_size: int) -> int:
    """Short rows must hide no padding: to tensor-parallel shards, or to the chunks of an unknown recurrent layer."""
    step, settings = _STEP, [entry for config in _configs(structure.model) for entry in vars(config).items()]
    layers = structure.names.keys() - structure.optional_modules()
    is_known = any(kind.has(Scan) or kind.has(CausalConvolution) for kind in structure.mixers.values())
    is_linear = any(name == "layer_types" and "linear_attention" in (kinds or ()) for name, kinds in settings)
    if not is_known and (is_linear or any(isinstance(layer, nn.Conv1d) for layer in layers)):
        named = [size for name, size in settings if name.endswith(("chunk_size", "block_size"))]
        step = max(size for size in (_CHUNK, *named) if isinstance(size, int))
    return tp_size * max(min(step, seq_len // _STEPS[-1]) // tp_size, 1)


def _extended(first: Counter[str], second: Counter[str], third: Counter[str], steps: float) -> Part:
    """The counts for a row of so many steps, on the parabola through those for `_STEPS`."""
    ahead = steps - _STEPS[-1]
    squared = {name: max(third[name] - 2 * second[name] + first[name], 0) / 2 for name in _QUADRATIC}
    counts = {
        name: max(third[name] + ahead * (third[name] - second[name] + squared.get(name, 0) * (ahead + 1)), 0)
        for name in third
    }
    attention, back, scores = (squared[name] * steps**2 for name in ("forward", "to_inputs", "kept"))
    counts |= {"casts": third["casts"], "recasts": third["recasts"]}
    return Part(**counts, attention=attention, attention_back=back, scores=scores)


class _Block(NamedTuple):
    """What running one has shown."""

    counts: Counter[str]
    routed: Counter[str]
    mlps: Counter[str]
    mixings: tuple[Mixing, ...]
    output: Any


class _Walk:
    """One tensor-parallel rank's hollow model. Of blocks that are alike, only the first is run."""

    def __init__(
        self,
        model: Any,
        rules: Mapping[str, Rule],
        job: Job,
        on_cpu: bool,
        splits_tokens: bool,
        with_other_inputs: Collection[str],
        dispatches: bool,
        mlps: Collection[str],
        group: FakeGroup,
    ) -> None:
        self._model = copy = hollow_copy(without_adapters(model)).train()
        self._group, axis, structure = group, Axis(group), ModelStructure(copy)
        self.structure, self._job, self._on_cpu = structure, job, on_cpu
        stacks, names = structure.stacks, structure.names
        self._mixers = MixerCounter(structure, job.seq_len, on_cpu)
        self.mixings: dict[str, tuple[Mixing, ...]] = {}
        self._last_inputs: torch.Tensor | None = None  # of a linear layer, which the next may share
        self._windows = [(config, vars(config).get("sliding_window")) for config in _configs(copy)]
        self.reads_text = bool(stacks) and "input_ids" in example_inputs(copy, 1, 1, 1)
        for module in names:
            switches = [name for name in vars(module) if name.endswith(("_checkpointing", "layerdrop"))]
            vars(module).update(dict.fromkeys(switches, False))
        for block in structure.blocks:
            styles = (type(rules[names[layer]].style) for layer in block.modules() if names[layer] in rules)
            around_forward(block, partial(self._run_block, names[block], hash((kind_of(block), *styles))))
        if any(adapter.is_prompt_learning for adapter in getattr(model, "peft_config", {}).values()):
            on_output(copy.get_input_embeddings(), lambda embedded: embedded.requires_grad_())

        head = attach_head(structure, rules, axis)
        for linear in filter(is_product, copy.modules()):
            around_forward(linear, partial(self._run_product, linear))
        sequence = SequenceParallel(axis, set(map(copy.get_submodule, with_other_inputs))) if splits_tokens else None
        sharding = apply_rules(structure, rules, Sharding(axis), sequence)
        self._regions = sharding.regions
        self._ep = FakeGroup(0, 1)
        layers = moe_layers(structure) if dispatches else []
        experts = ExpertParallel(structure, layers, Axis(self._ep), overlaps=False)  # or shared ones would count too
        for layer in layers:
            around_forward(layer.outermost, partial(self._run_experts, layer))
        for name in mlps:
            around_forward(copy.get_submodule(name), self._run_mlp)
        stacked = {parameter: layer.count for layer in layers for parameter in layer.outermost.parameters()}
        self.experts: dict[str, int] = {}
        self.specs, self.head, self._recomputation = {}, None, Recomputation()
        self._recomputation.watch(structure.blocks)
        self._recomputation.on_cheap_factors = lambda size: self._counter.counts.update(kept=-size, remade=size)
        for name, parameter in copy.named_parameters():
            self.specs[name] = spec = experts.spec_of(parameter, sharding.spec_of(parameter))
            parameter.data = hollow(spec.shard_shape(tp=axis.rank, ep=0), spec.dtype)
            if "ep" in spec.shards:
                self.experts[name] = stacked[parameter]
            if head and parameter is getattr(structure.head, "weight", None):
                self.head, head.is_lazy = name, True

    def run(self, length: int) -> dict[str, Counter[str]]:
        job = self._job
        for config, window in self._windows:
            _set_present(config, use_cache=False, output_router_logits=False, layerdrop=0)
            if window and window < job.seq_len:  # It needs a mask only if the window is shorter than the row.
                _set_present(config, sliding_window=min(window, 2))
        self._counter = self._group.counter = self._ep.counter = self._mixers.counter = counter = OpCounter(self._model)
        self._counts: dict[str, Counter[str]] = defaultdict(Counter, {BEFORE: counter.counts, AFTER: Counter()})
        self._seen: dict[object, _Block] = {}
        self._routed: Counter[str] = Counter()
        self._mlps: Counter[str] = Counter()
        inputs = example_inputs(self._model, 1, length, length)
        cpu = torch.device("cpu")
        with (
            stock_functions(self._model),
            temporarily(grouped_linear, "has_grouped_kernel", lambda rows: True),  # The counter knows only that form.
            seeded(0, cpu),
            counter.running(job.autocast, as_on_cpu=self._on_cpu),
        ):
            output = self._model(**inputs)
        if self._routed:  # Some experts lie in no block.
            self._counts[_ROUTED + AFTER] = self._routed
        if not self.head and (logits := getattr(output, "logits", None)) is not None:
            # The stock loss holds them in fp32, and their log-softmax.
            self._counts[AFTER].update(kept=2 * 4 * logits.numel())
        return self._counts

    def _run_product(self, layer: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        counts, (inputs, *_) = self._counter.counts, tensors_in((args, kwargs))
        source = self._regions[layer].source_of(inputs) if layer in self._regions else inputs
        is_remade = self._recomputation.recipe_for(source)[0] is not None
        before, output = counts.copy(), forward(*args, **kwargs)
        if source.numel() < inputs.numel():
            of_other_ranks = (counts["kept"] - before["kept"]) * (self._group.size() - 1) // self._group.size()
            counts.update(kept=-of_other_ranks, resent=of_other_ranks)
        for kept, spared in [("casts", "recasts"), *[("kept", "remade")] * is_remade]:
            counts[kept], counts[spared] = before[kept], counts[spared] + counts[kept] - before[kept]
        if layer.weight.requires_grad and type(output) is torch.Tensor:
            counts["joints"] += output.nbytes + inputs.nbytes * (inputs is not self._last_inputs)
        self._last_inputs = inputs
        return output

    def _run_mlp(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        before, output = self._counter.counts.copy(), forward(*args, **kwargs)
        self._mlps += self._counter.counts - before
        return output

    def _run_experts(self, layer: MoeLayer, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with temporarily(self._counter, "counts", self._routed):
            output = forward(*args, **kwargs)
        # The grouped product casts a weight where autograd does not look, so the counter takes it for a frozen one.
        is_trained = any(parameter.requires_grad for parameter in layer.outermost.parameters())
        self._routed["to_weights"] = self._routed["forward"] * is_trained
        return output

    def _run_block(self, name: str, kind: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        counter, (hidden, *others) = self._counter, tensors_in((args, kwargs))
        key = kind, *((tensor.shape, tensor.dtype, tensor.requires_grad) for tensor in (hidden, *others))
        if key not in self._seen:
            counter.counts, counter.not_owned = Counter(), set(map(storage_of, others)) - {storage_of(hidden)}
            self._mlps = Counter()
            with temporarily(self, "_routed", Counter()), temporarily(self._mixers, "found", []):
                output = forward(*args, **kwargs)
                self._seen[key] = _Block(counter.counts, self._routed, self._mlps, tuple(self._mixers.found), output)
            counter.counts["output"] = tensors_in(output)[0].nbytes
        counts, routed, mlps, self.mixings[name], output = self._seen[key]
        self._counts[name].update(counts)
        self._counts[_MLPS + name].update(mlps)
        if routed:
            self._counts[_ROUTED + name].update(routed)
        counter.counts, counter.not_owned = self._counts[AFTER], set()
        return output


def _configs(model: nn.Module) -> list[Any]:
    configs = (vars(module).get("config") for module in model.modules())
    return list({id(config): config for config in configs if config is not None}.values())


def _set_present(config: Any, **values: object) -> None:
    vars(config).update({name: value for name, value in values.items() if name in vars(config)})
