"""The `terrace` command.

Each subcommand is a module with `register(commands)`, which adds its parser through
`flags.command`. Those modules import the compiler only when they run, so `--help` is quick.
"""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

from terrace.cli import bench, check, colour, compile, explain, reduce, run, tune
from terrace.errors import Error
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
    try:
        options = _parser().parse_args(arguments)
        try:
            return options.execute(options) or 0
        finally:
            sys.stdout.flush()  # What the program printed comes before any error.
    except Error as error:
        colour.show(error, sys.stderr)
    except MemoryError:
        colour.show(Error("out of memory"), sys.stderr)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except OSError as error:
        # Python flushes once more on its way out, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return 128 + signal.SIGPIPE
        colour.show(Error(str(error)), sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main())
