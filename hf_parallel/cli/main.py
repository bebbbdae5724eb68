"""`hf-parallel`: choosing a command, and turning its refusals into one line."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from hf_parallel.distributed import failures, last_word

# Each is a module here, with `add_arguments(parser)` and `run(arguments) -> int`. Its docstring is its help.
_COMMANDS = {
    "check": "try this package on this machine, and measure its rates",
    "plan": "rank the layouts that fit a model on some devices",
    "trl": "run one of TRL's commands, such as sft or grpo, in a layout",
    "verify": "check that a layout gives one process's loss and gradients",
}
_BAD_INPUT = 2


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_BAD_INPUT, f"{self.prog}: {message} (see --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    if last_word.has_report():
        failures.install()
    words = list(sys.argv[1:] if argv is None else argv)
    parser = _Parser(prog="hf-parallel", description="Choose a layout, try it here, or train in it with TRL.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        options = commands.add_parser(name, help=summary, formatter_class=argparse.RawDescriptionHelpFormatter)
        if words[:1] == [name]:
            command = import_module(f"hf_parallel.cli.{name}")
            options.description = command.__doc__
            command.add_arguments(options)
    arguments = parser.parse_args(words)
    try:
        return command.run(arguments)
    except (ValueError, OSError) as error:
        message = f"hf-parallel {arguments.command}: {' '.join(str(error).split())}"
        if last_word.has_report():
            failures.exit_with(message, _BAD_INPUT)
        failures.show_traceback_if_wanted()
        print(message, file=sys.stderr)
        return _BAD_INPUT


if __name__ == "__main__":
    sys.exit(main())
