"""The `terrace` command.

Each subcommand is a module with `register(commands)`, which adds its parser through
`flags.command`. Those modules import the compiler only when they run, so `--help` is quick.
"""

import argparse
import sys
from collections.abc import Sequence

from terrace.cli import bench, check, compile, explain, reduce, run, tune
from terrace.cli.process import exit_status
from terrace.version import VERSION

COMMANDS = (run, explain, check, reduce, bench, tune, compile)

_EXAMPLES = """examples:
  terrace run model.mlir --inputs in.npz --output out.npz
  terrace explain model.mlir --html model.html
  terrace check model.mlir
  terrace bench model.mlir --threads 4

`terrace COMMAND --help` shows a command's options. The exit status is 0, 1 for bad input or a
mismatch, and 2 for a wrong command line."""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="terrace",
        description="Compile MLIR tensor programs to native code, and run them.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"terrace {VERSION}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in COMMANDS:
        command.register(commands)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    def command() -> int | None:
        options = _parser().parse_args(arguments)
        return options.execute(options)

    return exit_status(command)


if __name__ == "__main__":
    sys.exit(main())
