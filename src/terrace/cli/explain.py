"""`terrace explain`: say what the compiler decided, and why."""

import argparse
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from terrace.cli import colour, files, flags
from terrace.errors import InputError
from terrace.files import replacing

if TYPE_CHECKING:
    from terrace.api import Compilation
    from terrace.explain import Data

_EXAMPLES = """terrace explain model.mlir
terrace explain model.mlir --donate 0 --json
terrace explain model.mlir --after tile
terrace explain model.mlir --target cuda --html model.html"""
_SHOWN = 8


def register(commands: flags.Commands) -> None:
    summary = "list a program's copies, memory and kernels, with the reason for each"
    parser = flags.command(commands, "explain", summary, _EXAMPLES, execute)
    add, instead = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    instead("--json", action="store_true", help="print everything as JSON")
    instead("--after", metavar="PASS", help="print the IR after this pass, without its weights")
    add("--all", action="store_true", help="do not shorten long lists")
    add("--html", type=Path, metavar="PAGE", help="write a page with the IR after each pass")


def _report(compilation: "Compilation") -> "Data":
    from terrace import explain

    remarks = compilation.context.remarks
    if gpu := compilation.context.gpu:
        from terrace.backends.cuda.resources import with_resources

        remarks = list(with_resources(remarks, compilation.module, gpu))
    return explain.report(remarks, compilation.signature.name)


def execute(options: argparse.Namespace) -> None:
    from terrace import explain, page
    from terrace.cli.lowering import lower_to_kernels
    from terrace.cli.progress import progress

    if options.target == "reference":
        raise InputError(
            "the reference target interprets, and decides nothing", fix="use --target cpu"
        )
    if options.html:
        files.require_output(options.html, options.file)
    with progress("reading") as shown:
        compilation = files.prepare(options)
        recorder = page.Recorder(compilation.module) if options.html or options.after else None
        lower_to_kernels(compilation, [shown, recorder] if recorder else [shown])
        data = _report(compilation)
        if recorder and options.html:
            shown.say("writing the page")
            html = page.render(page.contents(compilation, recorder, data))
            with replacing(options.html) as stream:
                stream.write(html.encode())
    if options.html:
        print(f"note: wrote {options.html}; open it in a browser", file=sys.stderr)
    if recorder and options.after:
        print(recorder.text_after(options.after))
    elif options.json:
        print(json.dumps(data, indent=2))
    elif options.all or not options.html:
        colour.show(explain.render(data, None if options.all else _SHOWN), sys.stdout)
