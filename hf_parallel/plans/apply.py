"""Applying a resolved plan to a model, as `parallelize_module` does, and describing it."""

from collections import defaultdict
from collections.abc import Mapping

from torch import nn

from hf_parallel.distributed.mesh import Axis
from hf_parallel.modeling.structure import ModelStructure
from hf_parallel.plans.resolve import Rule, generic, members
from hf_parallel.tensor_parallel.column_row import ColumnRow
from hf_parallel.tensor_parallel.dropout import swap_dropout
from hf_parallel.tensor_parallel.replicated import NonParallel
from hf_parallel.tensor_parallel.sequence import SequenceParallel
from hf_parallel.tensor_parallel.style import Sharding
from hf_parallel.tensor_parallel.vocab import Head, Vocabulary


def apply_rules(
    structure: ModelStructure, rules: Mapping[str, Rule], sharding: Sharding, sequence: SequenceParallel | None
) -> Sharding:
    """With `sequence`, the tokens are split between the layers of each block."""
    model, blocks = structure.model, structure.stacks[0] if sequence else None
    tops = {module for block in blocks or () for module in (block, *block.children())}
    take_token_shards = set()
    for name, rule in rules.items():
        module = model.get_submodule(name)
        if isinstance(rule.style, ColumnRow) and module in tops:
            rule.style.shard(module, sharding, sequence)
            take_token_shards.update([module, *map(model.get_submodule, members(name, rule.style))])
        else:
            rule.style.shard(module, sharding)
    if sequence and blocks:
        sequence.attach(blocks, take_token_shards, sharding)
    if rules:
        swap_dropout(model, sharding)
    return sharding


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
    """One line for each style and reason, naming the modules that have it."""
    groups: dict[str, dict[str, None]] = defaultdict(dict)
    for name, rule in rules.items():
        groups[f"{rule.style.label} ({rule.reason})" if rule.reason else rule.style.label][generic(name)] = None
    lines = [f"{label}: {', '.join(names)}" for label, names in groups.items()]
    return [*lines, "NonParallel (no rule): all other layers"]
