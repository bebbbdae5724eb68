"""`install()`: the stock Trainer, its subclasses and `HfArgumentParser` learn of plugins. Methods change in place.

Swapping the classes instead would miss subclasses that exist already, and put our name in `training_args.bin`.
"""

import argparse
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import cache, wraps
from importlib import import_module
from typing import Any
from unittest import mock

import transformers

from hf_parallel.distributed import launch
from hf_parallel.distributed.parallel_dims import ParallelDims
from hf_parallel.integrations.overrides import OVERRIDES, method_of_stock_class
from hf_parallel.integrations.trainer import trainer as _  # noqa: F401 - fills `OVERRIDES`
from hf_parallel.integrations.trainer.arguments import FLAG_HELP
from hf_parallel.integrations.trainer.plugin_selection import (
    checked,
    defaults,
    from_variable,
    plugin_from,
    plugin_of,
)
from hf_parallel.integrations.trainer.setup import taking_a_plugin
from hf_parallel.integrations.trl.generation_batch import derive_sizes
from hf_parallel.plugin import ParallelPlugin

_FIELD = "parallel_config"
_patches = ExitStack()


def install(plugin: ParallelPlugin | None = None) -> None:
    """Let `transformers.Trainer` and all its subclasses take `parallel_plugin=`, and use `plugin` by default.

    `HfArgumentParser` then takes `--parallel_config`, also in a file. A Trainer that gets no plugin from anywhere
    stays as it was. Calling this again only changes the default.
    """
    defaults.installed = checked(plugin, "install")
    if plugin is None:
        from_variable()  # A mistake in it shows now, and CPU ranks are joined before the script looks at them.
    _patch_once()


@cache
def _patch_once() -> None:
    _patch_trainers()
    _patch_parser(transformers.HfArgumentParser)
    with suppress(ImportError):  # TRL has its own copy, and its scripts pass over unknown options in silence.
        _patch_parser(import_module("trl.scripts._hf_argparser").HfArgumentParser)
        for name in ("GRPOConfig", "RLOOConfig"):
            _patch_generation_sizes(getattr(import_module("trl"), name))


def uninstall() -> None:
    """For tests, which share processes."""
    _patches.close()
    _patch_once.cache_clear()
    vars(defaults).update(vars(type(defaults)()))


def _patch(owner: type, name: str, value: Any) -> None:
    _patches.enter_context(mock.patch.object(owner, name, value))


def _patch_trainers() -> None:
    def on_new_subclass(kind: type, **options: Any) -> None:
        super(transformers.Trainer, kind).__init_subclass__(**options)
        _let_take_plugin(kind)

    for name in OVERRIDES:
        _patch(transformers.Trainer, name, method_of_stock_class(name))
    _patch(transformers.Trainer, "__init_subclass__", classmethod(on_new_subclass))
    for kind in set(_subclasses(transformers.Trainer)):
        _let_take_plugin(kind)


def _subclasses(kind: Any) -> Iterator[type]:
    for child in kind.__subclasses__():
        yield child
        yield from _subclasses(child)


def _let_take_plugin(kind: type) -> None:
    own = vars(kind).get("__init__")
    if own is not None and "parallel_plugin" not in inspect.signature(own).parameters:
        _patch(kind, "__init__", taking_a_plugin(own, is_trls=kind.__module__.startswith("trl.")))


def _patch_generation_sizes(config_class: type) -> None:
    @wraps(stock := vars(config_class)["__post_init__"])
    def __post_init__(self: Any) -> None:
        plugin = plugin_of(self)
        derive_sizes(self, stock, ParallelDims.of(plugin, launch.world_size()).size("dp") if plugin else None)

    _patch(config_class, "__post_init__", __post_init__)


def _patch_parser(parser_class: type) -> None:
    """The option is taken out again before the script's dataclasses are made, unless one of them has it itself."""

    def around(name: str, wrapper: Callable[..., Any]) -> None:
        stock = getattr(parser_class, name)
        _patch(parser_class, name, wraps(stock)(lambda self, *args, **kwargs: wrapper(self, stock, *args, **kwargs)))

    def initialise(parser: Any, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        stock(parser, *args, **kwargs)
        parser._takes_layout = f"--{_FIELD}" not in parser._option_string_actions
        if parser._takes_layout:
            flags = f"--{_FIELD}", f"--{_FIELD.replace('_', '-')}"
            parser.add_argument(*flags, default=argparse.SUPPRESS, metavar="SPEC", help=FLAG_HELP)

    def take_layout(parser: Any, values: dict[str, Any]) -> dict[str, Any]:
        if getattr(parser, "_takes_layout", False) and (spec := values.pop(_FIELD, None)):
            defaults.parsed = plugin_from(spec)
        return values

    def parse_flags(parser: Any, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        namespace, rest = stock(parser, *args, **kwargs)
        take_layout(parser, vars(namespace))
        return namespace, rest

    def parse_dict(parser: Any, stock: Callable[..., Any], args: Any, *more: Any, **kwargs: Any) -> Any:
        return stock(parser, take_layout(parser, dict(args)), *more, **kwargs)

    around("__init__", initialise)
    around("parse_known_args", parse_flags)
    around("parse_dict", parse_dict)
