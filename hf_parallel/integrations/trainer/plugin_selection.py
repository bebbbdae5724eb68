"""Which plugin a trainer gets: `parallel_plugin=`, or else the flag, that of `install`, or the variable."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hf_parallel.plugin import ParallelPlugin

VARIABLE = "HF_PARALLEL_CONFIG"


class Automatic(ParallelPlugin):
    """Stands for the layout that the planner will choose, once there is a model."""


@dataclass
class _Defaults:
    flag: ParallelPlugin | None = None  # from the runner's command line
    parsed: ParallelPlugin | None = None  # from the arguments or the file that an `HfArgumentParser` has read
    installed: ParallelPlugin | None = None
    were_used: bool = False


defaults = _Defaults()


def plugin_from(spec: str | Mapping[str, Any]) -> ParallelPlugin:
    """A file of training arguments may hold the layout's fields themselves."""
    first, _, rest = str(spec).partition(",")
    if first.strip().lower() != "auto":
        return ParallelPlugin.from_spec(spec)
    plugin = Automatic.from_spec(rest.strip() or {})
    if plugin != Automatic(log_throughput=plugin.log_throughput, async_save=plugin.async_save):
        raise ValueError(
            f"`auto` chooses the whole layout, so only async_save and log_throughput may follow it, not {rest!r}."
        )
    return plugin


def checked(plugin: object, argument: str) -> ParallelPlugin | None:
    if plugin is not None and not isinstance(plugin, ParallelPlugin):
        raise TypeError(f"{argument} takes a ParallelPlugin, not {plugin!r}. For text, use ParallelPlugin.from_spec.")
    return plugin


def from_variable() -> ParallelPlugin | None:
    return plugin_from(spec) if (spec := os.environ.get(VARIABLE)) else None


def choose_plugin(given: object, args: object) -> ParallelPlugin | None:
    defaults.were_used = True
    return checked(given, "parallel_plugin") or plugin_of(args)


def plugin_of(args: object) -> ParallelPlugin | None:
    """What a trainer with these arguments gets, unless it is given another."""
    spec = getattr(args, "parallel_config", None)
    return defaults.flag or (plugin_from(spec) if spec else defaults.parsed) or defaults.installed or from_variable()
