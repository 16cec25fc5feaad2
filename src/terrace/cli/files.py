"""The file that a command reads, which may be a saved program, and those that it writes."""

import argparse
import os
from typing import TYPE_CHECKING

from terrace.cli import flags
from terrace.files import replacing, require_writable

if TYPE_CHECKING:
    from terrace.api import Compilation
    from terrace.program import Program

__all__ = ["accept_saved", "is_saved", "recall", "replacing", "require_writable"]


def accept_saved(parser: argparse.ArgumentParser) -> None:
    """Leave the target open, since a saved program has its own. `recall` settles it."""
    parser.set_defaults(target=None)


def is_saved(given: argparse.Namespace) -> bool:
    """A pipe can be read only once, so it is not looked into."""
    from terrace.backends.saved import file
    from terrace.ir.syntax import read_file

    is_file = given.file != "-" and os.path.isfile(given.file)
    return is_file and file.is_saved(read_file(given.file), given.file)


def recall(given: argparse.Namespace) -> "Compilation | Program":
    """`flags.recall`, except that a saved program's own options stand where no flag was given."""
    from terrace import loading
    from terrace.backends.saved import contents, file
    from terrace.program import Program

    if not is_saved(given):
        given.target = given.target or "cpu"
        return flags.recall(given)
    keywords = {
        name: getattr(given, name, None) or None for name in [*contents.KEYWORDS, "threads"]
    }
    found = loading.recall(file.read(given.file), given.file, keywords)
    given.target = found.target if isinstance(found, Program) else found.options.target
    return found
