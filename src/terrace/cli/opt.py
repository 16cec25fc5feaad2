"""terrace-opt: reads MLIR, runs passes on it and prints it, with mlir-opt's flags."""

import argparse
import gc
import importlib
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from terrace.cli import colour, opt_passes
from terrace.cli.opt_diagnostics import Expectations
from terrace.cli.opt_observers import Dumper, Timer
from terrace.cli.process import UsageError, exit_status, standard_input
from terrace.errors import Error, InputError
from terrace.files import replacing
from terrace.ir import Operation, syntax
from terrace.ir.collector import collector_paused
from terrace.ir.pipeline import Context, Observer, Pipeline
from terrace.ir.syntax.names import suggestion
from terrace.ir.syntax.resources import Bytes
from terrace.version import VERSION

_MARKER = "// -----"
_SWITCHES = {
    "split-input-file": f"treat the parts between '{_MARKER}' lines as separate programs",
    "verify-diagnostics": "succeed if the errors are those that expected-error comments name",
    "allow-unregistered-dialect": "keep ops of unknown dialects, written in generic form",
    "mlir-print-op-generic": "print every op in generic form",
    "mlir-print-debuginfo": "print each op's location",
    "mlir-print-local-scope": "print affine maps in place, not as aliases",
    "mlir-print-ir-before-all": "print the IR to standard error before each pass",
    "mlir-print-ir-after-all": "print the IR to standard error after each pass",
    "mlir-print-ir-after-change": "after a pass, print the IR only if it changed",
    "mlir-timing": "print the time of each step to standard error",
    "mlir-disable-threading": "accepted for mlir-opt's sake: passes run on one thread anyway",
    "run-reproducer": "run the passes that a compiler bug's saved file names",
    "list-passes": "list the passes and their options",
}
_WITH_VALUES = "o", "pass-pipeline", "p", "load"
_EXAMPLES = """examples:
  terrace-opt model.mlir --canonicalize --cse -o clean.mlir
  terrace-opt model.mlir --one-shot-bufferize="bufferize-function-boundaries"
  terrace-opt --list-passes

Every flag may start with one dash or two."""


class _Arguments(argparse.ArgumentParser):
    def __init__(self) -> None:
        super().__init__(
            "terrace-opt",
            usage="terrace-opt [FILE] [--PASS[='OPTION=VALUE ...']]... [flags]",
            description="Read MLIR, run passes in the order given, and print the result.",
            epilog=_EXAMPLES,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        self.add_argument("file", nargs="?", default="-", help="standard input if '-' or missing")
        self.add_argument("-o", "--o", metavar="FILE", default="-", help="write the result here")
        self.add_argument(
            "--pass-pipeline", "--p", metavar="TEXT", help="as in 'builtin.module(func.func(cse))'"
        )
        self.add_argument(
            "--load",
            metavar="PYTHON",
            action="append",
            default=[],
            help="import a module, or run a .py file, that defines dialects or passes",
        )
        for name, help in _SWITCHES.items():
            self.add_argument(f"--{name}", action="store_true", help=help)
        self.add_argument("--version", action="version", version=f"terrace-opt {VERSION}")

    def error(self, message: str) -> NoReturn:
        raise UsageError(message, fix="see terrace-opt --help")

    def split(self, argv: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
        """The tool's own flags, and the others, which must be passes, without their dashes."""
        own, passes = list[str](), list[str]()
        words = iter(argv)
        for word in words:
            flag = word.removeprefix("-").removeprefix("-")
            name, _, value = flag.partition("=")
            if not word.startswith("-") or word in ("-", "-h"):
                own.append(word)
            elif flag in _WITH_VALUES:
                own.append(
                    f"--{flag}" if (given := next(words, None)) is None else f"--{flag}={given}"
                )
            elif name in _SWITCHES and value in ("true", "1", "false", "0"):
                own += [f"--{name}"] if value in ("true", "1") else []
            elif name in (*_SWITCHES, *_WITH_VALUES, "help", "version"):
                own.append(f"--{flag}")
            else:
                passes.append(flag)
        return self.parse_args(own), passes


def _load(name: str) -> None:
    import runpy

    try:
        if name.endswith(".py"):
            runpy.run_path(name)
        else:
            importlib.import_module(name)
    except Exception as error:
        message = f"cannot load {name}: {type(error).__name__}: {error}"
        raise InputError(
            message, fix="give a .py file, or a module that Python can import"
        ) from None


def _pipeline(options: argparse.Namespace, flags: Sequence[str]) -> Pipeline:
    if options.pass_pipeline is not None:
        if flags:
            fix = f"move {flags[0]} into the pipeline's text"
            raise UsageError("--pass-pipeline cannot be mixed with pass flags", fix=fix)
        return opt_passes.parse_pipeline(options.pass_pipeline)
    for flag in flags:
        if opt_passes.find_pass(name := flag.partition("=")[0]) is None:
            known = [*opt_passes.all_passes(), *_SWITCHES, "pass-pipeline"]
            fix = suggestion(f"--{name}", (f"--{each}" for each in known))
            raise UsageError(
                f"there is no pass or flag --{name}", fix=fix or "see --list-passes and --help"
            )
    return Pipeline(*(opt_passes.step(*flag.partition("=")[::2]) for flag in flags))


def _chunks(data: Bytes) -> Iterator[tuple[bytes, int]]:
    """The parts between markers, each with the number of its first line."""
    line = 1
    for chunk in re.split(rf"{_MARKER}(?=[ \t\r]*$)".encode(), data[:], flags=re.MULTILINE):
        yield chunk, line
        line += chunk.count(b"\n")


class _Run:
    """One run of the tool, over one program or several."""

    def __init__(self, options: argparse.Namespace, pipeline: Pipeline) -> None:
        self.options, self.pipeline, self.timer = options, pipeline, Timer()
        self.name = "<stdin>" if options.file == "-" else options.file
        self.failed = False
        self.context = Context()

    def pieces(self, op: Operation) -> Iterator[str]:
        return syntax.op_pieces(
            op,
            generic=self.options.mlir_print_op_generic,
            debuginfo=self.options.mlir_print_debuginfo,
            aliases=not self.options.mlir_print_local_scope,
        )

    def output(self, data: Bytes) -> Iterator[str]:
        chunks = _chunks(data) if self.options.split_input_file else [(data, 1)]
        for position, (chunk, line) in enumerate(chunks):
            if position:
                gc.collect(0)  # The last program's IR is full of cycles.
                yield f"{_MARKER}\n"
            if module := self.transformed(chunk, line):
                with self.timer.timing("Output"):
                    yield from self.pieces(module)
                yield "\n\n"

    def transformed(self, data: Bytes, line: int) -> Operation | None:
        """The program after the passes, or None if an error has been dealt with."""
        options, context, errors = self.options, replace(self.context, remarks=[]), list[Error]()
        changes = options.mlir_print_ir_after_change
        after = options.mlir_print_ir_after_all or changes
        dumper = Dumper(self.pieces, options.mlir_print_ir_before_all, after, changes)
        observers: list[Observer] = [dumper, self.timer]
        try:
            with self.timer.timing("Parser"):
                module = syntax.parse_bytes(
                    data, self.name, options.allow_unregistered_dialect, line
                )
            self.pipeline.run(module, context, observers, verify_each=True)
        except Error as error:
            module, errors = None, [error]
        if options.verify_diagnostics:
            errors = Expectations(data, self.name, line).unmet(errors, context.remarks)
        for error in errors:
            colour.show(error, sys.stderr)
            self.failed = True
        return module


class _Discard(Exception):
    """Leaves the file that was to be replaced as it is."""


def _write(path: str, run: _Run, data: Bytes) -> None:
    pieces = (piece.encode(errors="surrogateescape") for piece in run.output(data))
    if path == "-":
        sys.stdout.buffer.writelines(pieces)
        sys.stdout.flush()  # Before the report of --mlir-timing.
        return
    with suppress(_Discard), replacing(Path(path)) as stream:
        stream.writelines(pieces)
        if run.failed:
            raise _Discard


def _main(argv: Sequence[str]) -> int:
    options, flags = _Arguments().split(argv)
    for name in options.load:
        _load(name)
    if options.list_passes:
        print(opt_passes.listing())
        return 0
    run = _Run(options, _pipeline(options, flags))
    data = standard_input() if options.file == "-" else syntax.read_file(options.file)
    if options.run_reproducer:
        from terrace.ir import reproducer

        passes, run.context = reproducer.read(data, run.name)
        run.pipeline = Pipeline(*opt_passes.parse_pipeline(passes).steps, *run.pipeline.steps)
    _write(options.o, run, data)
    if options.mlir_timing:
        print(run.timer.report(), file=sys.stderr)
    return int(run.failed)


def main(argv: Sequence[str] | None = None) -> int:
    with collector_paused():
        return exit_status(lambda: _main(sys.argv[1:] if argv is None else argv))
