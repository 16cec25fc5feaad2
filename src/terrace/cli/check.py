"""`terrace check`: run a program after every pass, and name the first that changes it."""

import argparse

from terrace.cli import files, flags
from terrace.cli.process import interruptible

_SUMMARY = "run a program after every pass, and name the first that changes its results"
_EXAMPLES = """terrace check model.mlir
terrace check model.mlir --inputs in.npz --strict"""


def register(commands: flags.Commands) -> None:
    parser = flags.command(commands, "check", _SUMMARY, _EXAMPLES, execute)
    flags.add_calling(parser)
    flags.add_tolerance(parser)


def execute(options: argparse.Namespace) -> None:
    from terrace.check import Stage, check
    from terrace.cli import arrays

    def report(stage: Stage) -> None:
        print(f"{stage.name:36} {stage.verdict}", flush=True)

    compilation = files.prepare(options)
    with arrays.inputs(compilation.signature, options) as arguments, interruptible():
        check(compilation, arguments, report, options.tolerance)
    if options.target != "reference":
        print("every stage gives the same results")
