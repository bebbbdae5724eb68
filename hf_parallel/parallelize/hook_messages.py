"""Noticing that one hook uses what another has kept, where a pipeline cannot carry it.

A value that is kept on one stage never reaches the next. One that is kept for the backward pass has by then been
replaced by a later micro-batch's. Hooks that only fill a common log are harmless, and are told apart by what they do.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import nn

from hf_parallel.utils.closures import Place, code_of, places_of, watching


@dataclass(frozen=True, eq=False)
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

    left_for: dict[str, tuple[str, bool]]  # for each hook, one that wrote where it can read, and if with the same code
    wrote: set[str]
    changed_a_tensor: set[str]


class HookMessages:
    def __init__(self, stages: int) -> None:
        self.seen, self._last_stage = Seen({}, set(), set()), stages - 1
        self.cleared: set[str] = set()  # those that change tensors, as all ranks have heard
        self._sites: dict[str, Site] = {}
        self._places: dict[str, dict[object, Place]] = {}

    def survey(self, sites: Sequence[Site]) -> None:
        self._sites, self.cleared = {site.name: site for site in sites}, set(self.seen.changed_a_tensor)
        hooked = {site.module for site in self._sites.values()}
        places: dict[str, dict[object, Place]] = {}
        for site in sites:  # Two lambdas on one module count as one.
            places.setdefault(site.name, {}).update(places_of([site.func, site.module], hooked))
        self._places = {}
        for name, site in self._sites.items():
            others = (other for other in self._sites.values() if self._are_apart(site, other))
            shared = {key for other in others for key in places[name].keys() & places[other.name].keys()}
            self._places[name] = {key: places[name][key] for key in shared}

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
        if written := written_since():
            self.seen.wrote.add(name)
        for other in self._sites.values() if written else ():
            if site.cannot_reach(other, self._last_stage) and not written.isdisjoint(self._places[other.name]):
                is_alike = code_of(site.func) == code_of(other.func)
                if other.name not in self.seen.left_for and not is_alike:
                    on_doubt()
                self.seen.left_for.setdefault(other.name, (name, is_alike))

    def _are_apart(self, one: Site, other: Site) -> bool:
        return one.cannot_reach(other, self._last_stage) or other.cannot_reach(one, self._last_stage)


def lost_message(seen: Sequence[Seen]) -> ValueError | None:
    """From what all ranks have seen. A hook that neither changes a tensor nor logs can only be waiting for a value."""
    for reader, (writer, is_alike) in (entry for each in seen for entry in each.left_for.items()):
        logs = is_alike or any(reader in each.wrote for each in seen)
        if not logs or any(reader in each.changed_a_tensor for each in seen):
            return out_of_reach(reader, writer)
    return None


def out_of_reach(reader: str, writer: str, what: str = "may use") -> ValueError:
    return ValueError(
        f"The hook {reader} {what} what the hook {writer} keeps. Under pp_size they run on different stages, or with "
        "other micro-batches in between. Use tp_size or dp_shard_size."
    )
