"""`terrace explain`: say what the compiler decided, and why."""

import argparse
import json

from terrace.cli import flags
from terrace.errors import InputError

_EXAMPLES = """terrace explain model.mlir
terrace explain model.mlir --donate 0 --json"""
_SHOWN = 8


def register(commands: flags.Commands) -> None:
    summary = "list a program's copies, memory and kernels, with the reason for each"
    add = flags.command(commands, "explain", summary, _EXAMPLES, execute).add_argument
    add("--json", action="store_true", help="print everything as JSON")
    add("--all", action="store_true", help="do not shorten long lists")


def execute(options: argparse.Namespace) -> None:
    from terrace import explain
    from terrace.backends.binary import compile_kernels
    from terrace.backends.cuda.resources import with_resources
    from terrace.cli.progress import progress
    from terrace.ir.pipeline import Pipeline
    from terrace.road import CPU

    if options.target == "reference":
        raise InputError(
            "the reference target interprets, and decides nothing", fix="use --target cpu"
        )
    with progress("reading") as shown:
        compilation = flags.prepare(options)
        module, context = compilation.module, compilation.context
        if context.gpu:
            compilation.lower([shown])
            shown.say("assembling")
            context.remarks = list(with_resources(context.remarks, module, context.gpu))
        else:
            steps = (step for step in CPU.steps if step.pass_ is not compile_kernels)
            Pipeline(*steps).run(module, context, [shown])
    data = explain.report(context.remarks, compilation.signature.name)
    if options.json:
        print(json.dumps(data, indent=2))
    else:
        print(explain.render(data, None if options.all else _SHOWN))
