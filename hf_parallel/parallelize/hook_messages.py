"""Noticing that one hook uses what another has kept, where a pipeline cannot carry it.

A value that is kept on one stage never reaches the next. One that is kept for the backward pass has by then been
replaced by a later micro-batch's. Hooks that only fill a common log are harmless, and are told apart by what they do.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from hf_parallel.utils.closures import Place, Reach, code_of, may_return_a_value, reach_of, watching
from hf_parallel.utils.log_statements import may_act_on
from hf_parallel.utils.pytree import tensors_in

APART = (
    "Under pp_size they run on different stages, or with other micro-batches in between. Use tp_size or dp_shard_size."
)


@dataclass(frozen=True)
class Site:
    """A user's hook, and when it runs."""

    func: Callable[..., Any]
    module: nn.Module
    name: str
    stage: int | None  # None outside the blocks: every stage runs what precedes them
    is_backward: bool

    def cannot_reach(self, other: "Site", last_stage: int) -> bool:
        theirs = last_stage if other.stage is None else other.stage
        return self.is_backward != other.is_backward or self.stage not in (None, theirs)


@dataclass(frozen=True)
class Seen:
    """On one rank. Hooks go by name."""

    # For each hook, one that has written where it can read: anything but figures, or figures with other code.
    left_for: dict[str, str] = field(default_factory=dict)
    awaited: dict[str, str] = field(default_factory=dict)  # those that it may be waiting for
    used: dict[str, str] = field(default_factory=dict)  # those whose figures its code may act on
    called: set[str] = field(default_factory=set)
    wrote: set[str] = field(default_factory=set)
    changed_a_tensor: set[str] = field(default_factory=set)


class HookMessages:
    def __init__(self, stages: int) -> None:
        self.seen, self._last_stage = Seen(), stages - 1
        self.cleared: set[str] = set()  # those that change tensors, as all ranks have heard
        self._surveyed: Sequence[Site] = ()
        self._sites: dict[str, Site] = {}
        self._places: dict[str, dict[object, Place]] = {}
        self._reaches: list[tuple[Site, Reach]] = []

    def survey(self, sites: Sequence[Site]) -> None:
        self.cleared = set(self.seen.changed_a_tensor)
        if sites == self._surveyed:
            return
        self._surveyed, self._sites = sites, {site.name: site for site in sites}
        places: dict[str, dict[object, Place]] = {}
        self._reaches = [(site, reach_of(site.func, site.module)) for site in sites]
        for site, reach in self._reaches:  # Two lambdas on one module count as one.
            places.setdefault(site.name, {}).update(reach.places)
        times = defaultdict(set)
        for site in sites:
            for key in places[site.name]:
                times[key].add((site.stage, site.is_backward))
        self._places = {n: {key: at for key, at in each.items() if len(times[key]) > 1} for n, each in places.items()}

    def shares(self, name: str) -> bool:
        return bool(self._places.get(name))

    def first_out_of_reach(self, name: str) -> str | None:
        """A hook whose kept values this one would lack."""
        site = self._sites.get(name)
        others = (other.name for other in self._sites.values() if site and other.cannot_reach(site, self._last_stage))
        return next(others, None)

    @contextmanager
    def watching(self, name: str, on_doubt: Callable[[], None]) -> Iterator[None]:
        """Around a hook's call. `on_doubt` is called if only other ranks can tell whether all is well."""
        written_since, site = watching(self._places[name]), self._sites[name]
        yield
        written, seen = written_since(), self.seen
        seen.called.add(name)
        if written:
            seen.wrote.add(name)
        for other, reach in self._reaches if written else ():
            keys = written.keys() & reach.places.keys()
            if not (keys and site.cannot_reach(other, self._last_stage)):
                continue
            has_tensors = any(tensor.ndim for key in keys for tensor in tensors_in(list(written[key])))
            is_alike, may_act = code_of(site.func) is code_of(other.func), may_return_a_value(code_of(other.func))
            if has_tensors or not is_alike:
                seen.left_for.setdefault(other.name, name)
            if (has_tensors and may_act if is_alike else has_tensors or may_act) and other.name not in seen.awaited:
                seen.awaited[other.name] = name
                on_doubt()
            names = frozenset(name for key in keys for name in reach.names[key])
            if other.name not in seen.used and may_act_on(names, code_of(other.func), tuple(reach.codes)):
                seen.used[other.name] = name
                on_doubt()


def lost_message(seen: Sequence[Seen]) -> ValueError | None:
    """From what all ranks have seen. A hook that neither changes a tensor nor logs may be waiting for a value."""
    called, wrote, changed = (
        {name for each in seen for name in getattr(each, kind)} for kind in ("called", "wrote", "changed_a_tensor")
    )
    lost = [(reader, writer) for each in seen for reader, writer in each.left_for.items() if reader in changed]
    lost += [entry for each in seen for entry in each.awaited.items() if entry[0] in called - wrote]
    lost += [entry for each in seen for entry in each.used.items()]
    return ValueError(f"The hook {lost[0][0]} may use what the hook {lost[0][1]} keeps. {APART}") if lost else None
