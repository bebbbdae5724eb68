"""The style of each module, from the config's plan, the family's and the user's. Nothing is changed here."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel
from transformers import PreTrainedModel

from hf_parallel.config.parallel_config import STYLE_NAMES, suggest
from hf_parallel.modeling.experts import is_on_interface
from hf_parallel.modeling.introspection import embedding_of, parameter_slots
from hf_parallel.modeling.structure import ModelStructure
from hf_parallel.plans.mixers import MIXER_STYLES
from hf_parallel.plans.pairing import HEAD_NORM, pair
from hf_parallel.plans.registry import model_type_of, plan_for
from hf_parallel.tensor_parallel.attention import Attention
from hf_parallel.tensor_parallel.column_row import ColumnRow
from hf_parallel.tensor_parallel.experts import Experts
from hf_parallel.tensor_parallel.linear import Colwise, Rowwise
from hf_parallel.tensor_parallel.replicated import DataParallel, NonParallel
from hf_parallel.tensor_parallel.style import Style
from hf_parallel.tensor_parallel.vocab import EmbeddingFeatures, Vocabulary

BLOCK_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")  # in a module's name
_NAMED = dict(zip(STYLE_NAMES, (Colwise, Rowwise, DataParallel, NonParallel), strict=True))


@dataclass(frozen=True)
class Rule:
    style: Style
    reason: str | None = None  # why it is not the style that was planned


def resolve(model: nn.Module, overrides: Mapping[str, str | ParallelStyle], tp_size: int) -> dict[str, Rule]:
    """The rule of each module that has one, by name."""
    resolver = _Resolver(model, tp_size)
    plan = plan_for(model)
    has_config_plan = resolver.add_config_plans()
    resolver.add_mixers()
    resolver.lay_over(plan.styles, by_suffix=True, strict=plan.every_pattern_must_match)
    if has_config_plan or resolver.rules:
        resolver.add_experts()
    has_plan = bool(resolver.rules)
    resolver.add_vocabulary()
    resolver.lay_over(overrides, by_suffix=False, strict=True)
    resolver.settle_ties()
    resolver.settle_head_tables()
    resolver.settle_shared_keys()
    if not (has_plan or overrides) or all(isinstance(rule.style, NonParallel) for rule in resolver.rules.values()):
        linear = [generic(name) for name, module in resolver.modules.items() if isinstance(module, nn.Linear)]
        example = f" such as plan={{{linear[0]!r}: 'colwise'}}," if linear else ""
        raise ValueError(
            f"No layer of {type(model).__name__} can be sharded: no plan for {model_type_of(model)!r} names one. "
            f"Give it a plan,{example} or call register_plan; or use dp_shard_size={tp_size} in place of tp_size."
        )
    return {name: resolver.rules[name] for name in resolver.modules if name in resolver.rules}


def generic(name: str) -> str:
    return BLOCK_NUMBER.sub("*", name)


def is_within(name: str, parent: str) -> bool:
    return name == parent or name.startswith(f"{parent}.") or not parent


class _Resolver:
    def __init__(self, model: nn.Module, tp_size: int) -> None:
        self.model, self.tp_size = model, tp_size
        self.modules = dict(model.named_modules())
        self.rules: dict[str, Rule] = {}
        self._with_head_tables: set[str] = set()

    def add_config_plans(self) -> bool:
        """Returns whether they name any layer."""
        roles = {}
        for prefix, part in self.modules.items():
            if isinstance(part, PreTrainedModel) and part.base_model is part:
                for pattern, role in (part.config.base_model_tp_plan or {}).items():
                    roles.update(dict.fromkeys(self._matches(f"{prefix}.{pattern}".lstrip("."), by_suffix=False), role))
        for name, role in roles.items():
            if role.startswith(("colwise", "rowwise")) and not isinstance(self.modules[name], nn.Embedding):
                self._add_or_fall_back(name, _NAMED[role.partition("_")[0]]())
        self._pair({name: role for name, role in roles.items() if role in ("colwise", "rowwise", HEAD_NORM)})
        return bool(roles)

    def add_experts(self) -> None:
        for name, module in self.modules.items():
            if is_on_interface(module) and name not in self.rules and not self._whole_parent(name):
                if name.endswith(".base_layer"):
                    self.rules[name] = Rule(NonParallel(), "its experts have adapters")
                else:
                    self._add_or_fall_back(name, Experts())

    def add_mixers(self) -> None:
        """Only in Transformers' own models do the names of a layer's parts tell what its `forward` does."""
        structure = ModelStructure(self.model)
        for module, kind in structure.mixers.items():
            if type(module).__module__.startswith("transformers.models."):
                name, called = structure.names[module], {call.name for call in kind.calls} & MIXER_STYLES.keys()
                styles = MIXER_STYLES[min(called, key=list(MIXER_STYLES).index)] if called else ()
                if style := next((each for each in styles if not each.obstacle(module, self.tp_size)), None):
                    self._clear(name, style)
                    self.rules[name] = Rule(style)

    def add_vocabulary(self) -> None:
        ends: list[Any] = [embedding_of(self.model, "input"), embedding_of(self.model, "output")]
        weights = [end.weight for end in ends if getattr(getattr(end, "weight", None), "ndim", 0) == 2]
        for name, module in self.modules.items():
            # By weight, as T5 and BART have several embeddings on one. An adapter's base layer follows its wrapper.
            is_end = any(getattr(module, "weight", None) is weight for weight in weights)
            if is_end and name not in self.rules and not self._whole_parent(name):
                self._add_or_fall_back(name, Vocabulary())

    def lay_over(self, styles: Mapping[str, str | ParallelStyle], *, by_suffix: bool, strict: bool) -> None:
        chosen: dict[str, Style] = {}
        for pattern, style in styles.items():
            names = self._matches(pattern, by_suffix=by_suffix)
            if strict and not names:
                nearest = suggest(pattern, dict.fromkeys(map(generic, self.modules)))
                raise ValueError(f"The pattern {pattern!r} matches no module of {type(self.model).__name__}.{nearest}")
            chosen.update({name: self._style(name, style) for name in names})

        for name in sorted(chosen, key=lambda name: name.count(".")):
            style = chosen[name]
            if strict:
                self._check(name, style)
            if not self._is_planned(name, style):
                self._clear(name, style)
                self._add_or_fall_back(name, style)
        roles = {Colwise: "colwise", Rowwise: "rowwise"}
        self._pair({name: roles[type(style)] for name, style in chosen.items() if type(style) in roles})

    def settle_ties(self) -> None:
        """The modules that share a weight are all sharded by vocabulary, or it stays whole."""
        names = {module: name for name, module in self.modules.items()}
        users = defaultdict(list)
        for owner, slot, parameter in parameter_slots(self.model):
            if slot == "weight":
                users[parameter].append(names[owner])
        for tied in (group for group in users.values() if len(group) > 1):
            if all(name in self.rules and isinstance(self.rules[name].style, Vocabulary) for name in tied):
                continue
            for name in tied:
                self._clear_regions_around(name)
                for layer in (name, name.removesuffix(".base_layer")):
                    if layer in self.rules and not isinstance(self.rules[layer].style, DataParallel | NonParallel):
                        other = next(other for other in tied if other != name)
                        self.rules[layer] = Rule(NonParallel(), f"its weight is tied to {generic(other)}")

    def settle_head_tables(self) -> None:
        """A bias that one attention layer computes for each head goes to the others, so all or none are sharded."""
        styles = {name: rule.style for name, rule in self.rules.items() if name in self._with_head_tables}
        split = {name: style for name, style in styles.items() if isinstance(style, ColumnRow)}
        if whole := self._with_head_tables - split.keys():
            for name, region in split.items():
                self._dissolve(name, region, f"it shares a position bias with {min(whole)}")

    def settle_shared_keys(self) -> None:
        """An attention layer with no keys of its own takes another's, and needs all their heads."""
        attentions = [module for module in self.modules.values() if hasattr(module, "q_proj")]
        borrowers = {type(module) for module in attentions if getattr(module, "k_proj", None) is None}
        for name, rule in list(self.rules.items()):
            style = rule.style
            if isinstance(style, Attention) and "k_proj" in style.columns and type(self.modules[name]) in borrowers:
                self._dissolve(name, style, "later layers reuse its keys")

    def _matches(self, pattern: str, *, by_suffix: bool) -> list[str]:
        parts = pattern.split(".")
        tails = {name: name.split(".")[-len(parts) if by_suffix else 0 :] for name in self.modules}
        return [name for name, tail in tails.items() if len(tail) == len(parts) and all(map(fnmatchcase, tail, parts))]

    def _style(self, name: str, given: str | ParallelStyle) -> Style:
        module = self.modules[name]
        if isinstance(given, ColumnRow):  # A column may be a pattern, for families with a gated and a plain variant.
            inside = [inner for inner, _ in module.named_modules() if inner.count(".") == given.columns[0].count(".")]
            found = [[inner for inner in inside if fnmatchcase(inner, column)] or [column] for column in given.columns]
            return replace(given, columns=[column for columns in found for column in columns])
        if isinstance(given, Style):
            return given
        if isinstance(given, ColwiseParallel | RowwiseParallel):
            given = "colwise" if isinstance(given, ColwiseParallel) else "rowwise"
        if not isinstance(given, str):
            raise ValueError(
                f"{name} cannot have the style {type(given).__name__}, whose result we cannot vouch for. "
                f"The choices are {', '.join(STYLE_NAMES)}."
            )
        if given == "colwise" and isinstance(module, nn.Embedding):
            return EmbeddingFeatures()
        is_head = module is embedding_of(self.model, "output") and type(module) is nn.Linear
        by_vocabulary = given == ("rowwise" if isinstance(module, nn.Embedding) else "colwise" if is_head else None)
        return Vocabulary() if by_vocabulary else _NAMED[given]()

    def _check(self, name: str, style: Style) -> None:
        module = self.modules[name]
        reason = style.obstacle(module, self.tp_size)
        if isinstance(style, DataParallel) and isinstance(module, nn.ModuleList | nn.ModuleDict):
            raise ValueError(f"{name} is a container that is never called. Use the pattern '{generic(name)}.*'.")
        if (parent := self._whole_parent(name)) and isinstance(self.rules[parent].style, DataParallel):
            raise ValueError(f"{name} lies inside {parent}, which is DataParallel as a whole. Remove one of the two.")
        if reason:
            inner = next((f"{name}.{n}" for n, m in module.named_modules() if n and isinstance(m, nn.Linear)), None)
            choice = "'rowwise'" if isinstance(module, nn.Embedding) else "'data_parallel'"
            raise ValueError(
                f"{name} cannot be {style.label.partition(',')[0]}: {reason}. Use 'non_parallel' or {choice}"
                + (f", or name its linear layers, such as {generic(inner)!r}." if inner else ".")
            )

    def _is_planned(self, name: str, style: Style) -> bool:
        """Whether a region gives the layer this style already."""
        return any(region.members(owner).get(name) is type(style) for owner, region in self._regions_around(name))

    def _clear(self, name: str, style: Style) -> None:
        """Make room for `style`. A region claims only its own layers; any other style, all below it."""
        for claimed in style.members(name) if isinstance(style, ColumnRow) else [name]:
            self._clear_regions_around(claimed, *[name] * isinstance(style, ColumnRow))
            for inner in [inner for inner in self.rules if is_within(inner, claimed)]:
                del self.rules[inner]

    def _clear_regions_around(self, name: str, *coming: str) -> None:
        """`coming` names a module that is about to get a rule."""
        for owner, region in list(self._regions_around(name)):
            # Attention below a block does not disturb the feed-forward region that the block itself holds.
            elsewhere = any(is_within(name, other) and not is_within(owner, other) for other in (*self.rules, *coming))
            if not elsewhere or name in region.members(owner):
                self._dissolve(owner, region, f"{generic(name)} has a style of its own")

    def _regions_around(self, name: str) -> Iterator[tuple[str, ColumnRow]]:
        while name:
            name = name.rpartition(".")[0]
            if name in self.rules and isinstance(region := self.rules[name].style, ColumnRow):
                yield name, region

    def _whole_parent(self, name: str) -> str | None:
        whole = (other for other, rule in self.rules.items() if isinstance(rule.style, DataParallel | NonParallel))
        return next((other for other in whole if other != name and is_within(name, other)), None)

    def _add_or_fall_back(self, name: str, style: Style, reason: str | None = None) -> None:
        obstacle = style.obstacle(self.modules[name], self.tp_size)
        if isinstance(style, Attention) and style.head_tables:
            self._with_head_tables.add(name)
        if obstacle and isinstance(style, ColumnRow):
            self._dissolve(name, style, obstacle)
        else:
            self.rules[name] = Rule(NonParallel(), obstacle) if obstacle else Rule(style, reason)

    def _dissolve(self, owner: str, region: ColumnRow, reason: str) -> None:
        self.rules.pop(owner, None)
        for name, style in region.members(owner).items():
            if name in self.modules:
                self._add_or_fall_back(name, style(), reason)

    def _pair(self, roles: Mapping[str, str]) -> None:
        siblings: dict[str, dict[str, str]] = defaultdict(dict)
        for name, role in roles.items():
            owner, _, child = name.rpartition(".")
            siblings[owner][child] = role
        for owner, children in siblings.items():
            if owner not in self.rules and (region := pair(self.modules[owner], children)):
                self._clear(owner, region)
                self._add_or_fall_back(owner, region)
