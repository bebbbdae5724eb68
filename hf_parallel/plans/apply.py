"""Applying a resolved plan to a model, as `parallelize_module` does, and describing it."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial

from torch import nn

from hf_parallel.distributed.mesh import Axis
from hf_parallel.modeling.structure import ModelStructure
from hf_parallel.modeling.token_mixers import FusedLayer
from hf_parallel.plans.resolve import Rule, generic
from hf_parallel.tensor_parallel.column_row import ColumnRow, layers_of_regions
from hf_parallel.tensor_parallel.dropout import swap_dropout
from hf_parallel.tensor_parallel.replicated import NonParallel
from hf_parallel.tensor_parallel.sequence import SequenceParallel
from hf_parallel.tensor_parallel.style import Sharding
from hf_parallel.tensor_parallel.vocab import Head, Vocabulary
from hf_parallel.utils.patching import around_forward


def apply_rules(
    structure: ModelStructure, rules: Mapping[str, Rule], sharding: Sharding, sequence: SequenceParallel | None
) -> Sharding:
    """With `sequence`, the tokens are split between the layers of each block."""
    model, regions = structure.model, sequence_regions(structure, rules) if sequence else {}
    for name, rule in rules.items():
        module = model.get_submodule(name)
        if module in regions:
            regions[module].shard(module, sharding, sequence)
        else:
            rule.style.shard(module, sharding)
    ruled = {model.get_submodule(name) for name, rule in rules.items() if not isinstance(rule.style, NonParallel)}
    for layer, kind in structure.mixers.items():
        if kind.has(FusedLayer) and not ruled.isdisjoint(layer.modules()):  # It would take shards for whole weights.
            around_forward(layer, partial(kind.run, None))
            sharding.unfused.add(layer)
    if sequence:
        sequence.attach(structure.main_stacks[0], layers_of_regions(regions), sharding)
    if rules:
        swap_dropout(model, sharding)
    return sharding


def sequence_regions(structure: ModelStructure, rules: Mapping[str, Rule]) -> dict[nn.Module, ColumnRow]:
    """Those that can take and give a shard of the tokens: blocks and their layers, with the row layer right inside."""
    tops = {module for block in structure.main_stacks[0] for module in (block, *block.children())}
    styles = {structure.model.get_submodule(name): rule.style for name, rule in rules.items()}
    regions = {module: style for module, style in styles.items() if module in tops and isinstance(style, ColumnRow)}
    return {module: region for module, region in regions.items() if "." not in region.row}


def attach_head(structure: ModelStructure, rules: Mapping[str, Rule], axis: Axis) -> Head | None:
    """Take over the language-model head, if it is a plain one that no other style claims."""
    model, layer = structure.model, structure.head
    if type(layer) is not nn.Linear:
        return None
    around = [rule.style for name, rule in rules.items() if layer in model.get_submodule(name).modules()]
    if any(isinstance(style, Vocabulary) for style in around):
        return Head(layer, axis)
    is_free = all(isinstance(style, NonParallel) for style in around) and "forward" not in vars(layer)
    return Head(layer, Axis()) if is_free else None


def describe(rules: Mapping[str, Rule]) -> list[str]:
    return [*_lines(rules), "NonParallel (no rule): all other layers"]


def left_whole(rules: Mapping[str, Rule]) -> list[str]:
    """Describes the modules that were to be sharded, and cannot be."""
    return _lines({name: rule for name, rule in rules.items() if isinstance(rule.style, NonParallel) and rule.reason})


def _lines(rules: Mapping[str, Rule]) -> list[str]:
    """One for each style and reason, naming the modules that have it."""
    groups: dict[str, dict[str, None]] = defaultdict(dict)
    for name, rule in rules.items():
        groups[f"{rule.style.label} ({rule.reason})" if rule.reason else rule.style.label][generic(name)] = None
    return [f"{label}: {', '.join(names)}" for label, names in groups.items()]
