"""`terrace explain`: say what the compiler decided, and why."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from terrace.cli import colour, flags
from terrace.errors import InputError

if TYPE_CHECKING:
    from terrace.api import Compilation
    from terrace.ir.pipeline import Observer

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


def _decide(compilation: "Compilation", observers: Sequence["Observer"]) -> None:
    """Take the road as far as there are remarks to be had."""
    from terrace.backends.binary import compile_kernels
    from terrace.backends.cuda.resources import with_resources
    from terrace.ir.pipeline import Pipeline
    from terrace.road import CPU

    module, context = compilation.module, compilation.context
    if context.gpu:
        compilation.lower(observers)
        context.remarks = list(with_resources(context.remarks, module, context.gpu))
    else:
        steps = (step for step in CPU.steps if step.pass_ is not compile_kernels)
        Pipeline(*steps).run(module, context, observers)


def _require_page_path(page: Path, source: str) -> None:
    from terrace.cli.files import require_writable

    require_writable(page)
    if os.path.realpath(page) == os.path.realpath(source):
        raise InputError(f"the page would replace the program {source}", fix="name another file")


def execute(options: argparse.Namespace) -> None:
    from terrace import explain, page
    from terrace.cli.files import replacing
    from terrace.cli.progress import progress

    if options.target == "reference":
        raise InputError(
            "the reference target interprets, and decides nothing", fix="use --target cpu"
        )
    if options.html:
        _require_page_path(options.html, options.file)
    with progress("reading") as shown:
        compilation = flags.prepare(options)
        recorder = page.Recorder(compilation.module) if options.html or options.after else None
        _decide(compilation, [shown, recorder] if recorder else [shown])
        data = explain.report(compilation.context.remarks, compilation.signature.name)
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
