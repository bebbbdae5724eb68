"""Running a script as Python would, with `install()` done and `--parallel_config` taken from its arguments."""

import os
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

from hf_parallel.distributed import failures

_FLAGS = ("--parallel_config", "--parallel-config")
_USAGE = """\
usage: accelerate launch --multi_gpu --num_processes N -m hf_parallel SCRIPT --parallel_config SPEC [its usual flags]

Runs a script that uses the Trainer, or a subclass such as TRL's, in the layout SPEC. The script needs no edit.

  SCRIPT  a Python file, or `-m` and the name of a module
  SPEC    a YAML or JSON file, a list like 'tp=2,pp=2,pp_schedule=zbv', or 'auto'; by default $HF_PARALLEL_CONFIG

See also `hf-parallel plan --help` and `hf-parallel verify --help`."""


def run_script(words: Sequence[str]) -> None:
    spec, words = _take_flag(list(words))
    if words[:1] in (["-h"], ["--help"]):
        return print(_USAGE)
    if not (words := words[1:] if (is_module := words[:1] == ["-m"]) else words):
        failures.exit_with(_USAGE)
    if not is_module and not Path(words[0]).exists():
        failures.exit_with(
            f"hf_parallel: there is no script {words[0]!r}. It comes first, before its flags (see --help)."
        )

    from hf_parallel.distributed import launch
    from hf_parallel.integrations.trainer.install import install
    from hf_parallel.integrations.trainer.plugin_selection import VARIABLE, defaults, plugin_from

    try:
        launch.prepare_environment()
        defaults.flag = None if spec is None else plugin_from(spec)
        install(defaults.flag)
    except ValueError as error:
        failures.exit_with(f"hf_parallel: {error}")
    sys.argv = words
    try:
        _run(words[0], is_module=is_module)
    except SystemExit as stop:
        if not isinstance(stop.code, str):
            raise
        failures.exit_with(stop.code)
    if (defaults.flag or defaults.parsed or os.environ.get(VARIABLE)) and not defaults.were_used:
        print("hf_parallel: the script built no Trainer, so the layout was not used.", file=sys.stderr)


def _run(name: str, *, is_module: bool) -> None:
    if is_module:
        runpy.run_module(name, run_name="__main__", alter_sys=True)
    else:
        if not sys.flags.safe_path:
            sys.path[0] = str(Path(name).resolve().parent)
        runpy.run_path(name, run_name="__main__")


def _take_flag(words: list[str]) -> tuple[str | None, list[str]]:
    """The last one counts, as with any other flag."""
    spec, rest = None, []
    while words:
        name, equals, value = (word := words.pop(0)).partition("=")
        if name not in _FLAGS:
            rest.append(word)
        elif equals or (words and not words[0].startswith("--")):
            spec = value if equals else words.pop(0)
        else:
            failures.exit_with(f"hf_parallel: {name} needs a value, such as pp=2 (see --help).")
    return spec, rest
