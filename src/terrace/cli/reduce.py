"""`terrace reduce`: shrink a program that fails, for a bug report or a test."""

import argparse
import contextlib
import os
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from terrace.cli import files, flags
from terrace.errors import Error, InputError
from terrace.files import replacing

if TYPE_CHECKING:
    from terrace import api
    from terrace.reduce import Case

_SUMMARY = "shrink a program that crashes the compiler or gets wrong results"
_EXAMPLES = """terrace reduce model.mlir -o small.mlir
terrace reduce model.mlir --inputs in.npz --target cuda-sim -o small.mlir
terrace reduce model.mlir --test 'grep -q linalg.matmul' -o small.mlir"""


def register(commands: flags.Commands) -> None:
    parser = flags.command(commands, "reduce", _SUMMARY, _EXAMPLES, execute)
    flags.add_calling(parser)
    flags.add_tolerance(parser)
    add = parser.add_argument
    add(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="SMALL.mlir",
        help="where the program goes; its inputs go beside it, in SMALL.npz",
    )
    add(
        "--test",
        type=_words,
        metavar="COMMAND",
        help="keep the programs for which `COMMAND FILE` exits with status 0",
    )
    add(
        "--timeout",
        type=flags.at_least(1, float),
        default=120,
        metavar="SECONDS",
        help="for one compilation, one run or one test command (default: 120)",
    )


def _words(command: str) -> list[str]:
    with contextlib.suppress(ValueError):
        if words := shlex.split(command):
            return words
    raise argparse.ArgumentTypeError(f"{command!r} is not a command")


def execute(given: argparse.Namespace) -> None:
    from terrace.cli.progress import progress
    from terrace.reduce import shrink

    _require_new_files(given)
    case, options = _read(given)
    fails = _by_command(case, given) if given.test else _by_failure(case, options, given)
    _write(case, given.output)
    with progress("reducing") as shown:

        def keep(smaller: "Case") -> None:
            _write(smaller, given.output)  # So that Ctrl-C loses nothing.
            shown.say(f"reducing: {smaller.size.ops} ops are left")

        small = shrink(case, fails, keep, given.timeout)
    print(f"reduced {case.size.ops} ops to {small.size.ops}, in {given.output}")
    if not given.test:
        print(f"to see it fail: {shlex.join(_check_command(small, options, given))}")


def _require_new_files(given: argparse.Namespace) -> None:
    output: Path = given.output
    if output.suffix == ".npz":
        raise InputError(f"{output} is where the inputs would go", fix="end its name in .mlir")
    files.require_output(output, given.file, given.inputs)
    files.require_output(output.with_suffix(".npz"), given.file, given.inputs)


def _read(given: argparse.Namespace) -> "tuple[Case, api.Options]":
    from terrace import api
    from terrace.cli import arrays
    from terrace.dialects.builtin import Module
    from terrace.ir.syntax import parse_file
    from terrace.reduce import Case
    from terrace.signature import Signature

    source, options = files.request(given)
    if files.is_saved(given):
        saved = files.saved(given)
        source, options = saved.module(), saved.completed(options)
    module = source if isinstance(source, Module) else parse_file(given.file)
    try:
        entry = api.choose_entry(module, options.entry)
        signature = Signature(entry, options.donate)
    except Error:
        if not given.test or given.entry or given.inputs:
            raise
        return Case(module, None), options  # The command may have no need to call it.
    with arrays.inputs(signature, given) as arguments:
        return Case.of(module, entry, arguments, options.donate), options


def _write(case: "Case", path: Path) -> None:
    from terrace.cli import arrays

    if case.entry:
        arrays.write(path.with_suffix(".npz"), {f"arg{i}": x for i, x in enumerate(case.arguments)})
    with replacing(path) as stream:
        stream.write(f"{str(case.module).rstrip()}\n".encode(errors="surrogateescape"))


def _by_failure(
    case: "Case", options: "api.Options", given: argparse.Namespace
) -> "Callable[[Case], bool]":
    from terrace.reduce.failures import failure, warm_up

    warm_up(options)
    first = failure(case, options, given.tolerance, given.timeout)
    if first is None:
        raise Error(
            f"there is nothing to reduce: {given.file} compiles, and agrees with the interpreter",
            fix="give the inputs and flags with which it fails, or say what to keep with --test",
        )
    if first.is_of_program:
        raise Error(
            f"the results cannot be compared, since {first.description}",
            fix="give other --inputs or a longer --timeout, or say what to keep with --test",
        )
    print(first.description, flush=True)

    def fails(candidate: "Case") -> bool:
        found = failure(candidate, options, given.tolerance, given.timeout)
        return found is not None and found.kind == first.kind

    return fails


def _by_command(case: "Case", given: argparse.Namespace) -> "Callable[[Case], bool]":
    def fails(candidate: "Case") -> bool:
        with tempfile.TemporaryDirectory(prefix="terrace-") as folder:
            _write(candidate, path := Path(folder, "candidate.mlir"))
            return _succeeds([*given.test, str(path)], given.timeout)

    if not fails(case):
        raise Error(
            f"`{shlex.join(given.test)}` does not accept {given.file} as terrace prints it",
            fix="make it exit with status 0, within --timeout, for the programs to keep",
        )
    return fails


def _succeeds(command: list[str], timeout: float) -> bool:
    nothing = subprocess.DEVNULL
    try:
        process = subprocess.Popen(
            command, stdin=nothing, stdout=nothing, stderr=nothing, start_new_session=True
        )
    except OSError as error:
        raise InputError(
            f"cannot run {command[0]}: {error.strerror}",
            fix="name a program; for pipes, write --test 'sh script.sh'",
        ) from None
    try:
        return process.wait(timeout) == 0
    except subprocess.TimeoutExpired:
        return False
    finally:
        if process.returncode is None:
            os.killpg(process.pid, signal.SIGKILL)  # With all that it started.
            process.wait()


def _check_command(case: "Case", options: "api.Options", given: argparse.Namespace) -> list[str]:
    words = ["terrace", "check", str(given.output)]
    valued = {
        "inputs": given.output.with_suffix(".npz"),
        "entry": options.entry,
        "target": None if given.target == "cpu" else given.target,
        "arch": given.arch,
        "kernel": given.kernel,
        "threads": given.threads,
        "tolerance": given.tolerance,
        "donate": ",".join(map(str, case.donate)) or None,
    }
    for flag, value in valued.items():
        words += [] if value is None else [f"--{flag}", str(value)]
    return words + [f"--{flag}" for flag in ("strict", "tf32") if getattr(given, flag)]
