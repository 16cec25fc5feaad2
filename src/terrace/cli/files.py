"""The program that a command line names: MLIR in a file or on standard input, or a saved one."""

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from terrace.cli.process import standard_input
from terrace.errors import InputError
from terrace.files import require_writable

if TYPE_CHECKING:
    from terrace.api import Compilation, Options, Source
    from terrace.program import Program
    from terrace.reuse import Saved


def is_saved(given: argparse.Namespace) -> bool:
    """A pipe can be read only once, so it is not looked into."""
    from terrace.backends.saved import file
    from terrace.ir.syntax import read_file

    is_file = given.file != "-" and os.path.isfile(given.file)
    return is_file and file.is_saved(read_file(given.file), given.file)


def saved(given: argparse.Namespace) -> "Saved":
    from terrace.backends.saved import file
    from terrace.reuse import Saved

    return Saved(file.payload(file.read(given.file), given.file), given.file)


def _keywords(given: argparse.Namespace) -> dict[str, Any]:
    """The options of the compilation, with None for those that no flag set."""
    from terrace.backends.saved.contents import KEYWORDS

    return {name: getattr(given, name) or None for name in [*KEYWORDS, "threads"]}


def request(given: argparse.Namespace) -> "tuple[Source, Options]":
    """The source, and the options to compile it with."""
    from terrace import api

    if given.keeps_saved_options and is_saved(given):
        return Path(given.file), saved(given).options(_keywords(given))
    options = api.Options(
        given.target or "cpu",
        given.entry,
        given.threads,
        tuple(given.donate),
        given.arch,
        given.strict,
        given.tf32,
        kernel=given.kernel,
    )
    if given.file == "-":
        return api.parse(standard_input(), "<stdin>"), options
    return Path(given.file), options


def prepare(given: argparse.Namespace) -> "Compilation":
    """A compilation that has run no pass yet."""
    from terrace import api

    return api.prepare(*request(given))


def recall(given: argparse.Namespace) -> "Compilation | Program":
    """The same, or the program itself if the saved file or the cache holds its code."""
    if is_saved(given):
        from terrace import loading
        from terrace.backends.saved import file

        return loading.recall(file.read(given.file), given.file, _keywords(given))

    from terrace import api

    return api.recall(*request(given))


def require_output(path: Path, *sources: str | Path | None) -> None:
    """Refuse a place for results that cannot be written, or that holds one of the `sources`."""
    require_writable(path)
    if os.path.realpath(path) in [os.path.realpath(source) for source in sources if source]:
        raise InputError(
            f"this would overwrite {path}, which the command reads", fix="name another file"
        )
