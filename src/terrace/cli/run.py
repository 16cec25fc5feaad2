"""`terrace run`: compile a program and call it once."""

import argparse
from pathlib import Path

from terrace.cli import files, flags
from terrace.cli.process import interruptible
from terrace.errors import Error

_EXAMPLES = """terrace run model.mlir
terrace run model.terrace --inputs in.npz --output out.npz
terrace run model.mlir --inputs data.npz --expect data.npz --target reference"""


def register(commands: flags.Commands) -> None:
    parser = flags.command(commands, "run", "compile a program and run it", _EXAMPLES, execute)
    flags.add_calling(parser)
    flags.keep_saved_options(parser)
    add = parser.add_argument
    add("-o", "--output", type=Path, metavar="Y.npz", help="save arrays result0, result1, ...")
    add("--expect", type=Path, metavar="Z.npz", help="fail unless the results match these")
    flags.add_tolerance(parser)


def execute(options: argparse.Namespace) -> None:
    from terrace.cli import arrays
    from terrace.cli.progress import progress
    from terrace.comparison import difference
    from terrace.program import Program

    if options.output:
        files.require_output(options.output, options.file)
    with progress("reading"):
        found = files.recall(options)
    signature = found.signature
    expected = []
    if options.expect:
        count = len(signature.type.results)
        expected = arrays.numbered(arrays.read(options.expect), "result", count, options.expect)
        if not count:
            raise Error(f"@{signature.name} has no results to compare", fix="leave out --expect")
    with arrays.inputs(signature, options) as arguments:
        with progress("compiling") as shown:
            program = found if isinstance(found, Program) else found.finish([shown])
        with interruptible():
            results = arrays.as_list(program(*arguments))
    named = {f"result{index}": result for index, result in enumerate(results)}
    named |= {f"arg{p.index}": arguments[p.index] for p in signature.parameters if p.is_buffer}
    problems = [
        f"{name} {problem}"
        for name, got, want in zip(named, results, expected, strict=False)
        if (problem := difference(got, arrays.like(want, got), options.tolerance))
    ]
    # Results that do not match are worth keeping, but not in place of a file that is there.
    if options.output and not (problems and options.output.exists()):
        arrays.write(options.output, named)
    for name, array in named.items():
        print(f"{name}: {arrays.summary(array)}")
    if problems:
        raise Error(
            f"the results do not match {options.expect}: " + "\n  ".join(problems),
            fix="`terrace check` with the same inputs shows whether the compiler is at fault",
        )
    if expected:
        print(f"the results match {options.expect}")
