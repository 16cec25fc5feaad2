"""From a saved file, or a pickle, to a `Program`."""

import importlib
import operator
import os
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from terrace import system
from terrace.backends.saved import file
from terrace.errors import InputError

if TYPE_CHECKING:
    from terrace.compilation import Compilation
    from terrace.externals import Externals
    from terrace.program import Program

_LARGE = 1 << 24


def load(
    path: str | os.PathLike[str],
    *,
    target: str | None = None,
    arch: str | None = None,
    threads: int | None = None,
    externals: "Externals | None" = None,
) -> "Program":
    """Open what `Program.save` wrote. It holds native code: trust it as you would a library.

    On another processor, or in another release, the program is compiled again from its IR.

    Args:
        target: As for `compile`, in place of the one that the program was saved with.
        arch: Likewise.
        threads: How many threads a call may use: by default one for each core.
        externals: The functions that the program was compiled with, which no file holds.
    """
    given = cast("object", path)
    if not isinstance(given, str | os.PathLike):
        raise InputError(
            f"terrace.load takes a path, not a {type(given).__name__}",
            fix="give the path of a file that `terrace compile` or Program.save wrote",
        )
    name = os.fspath(path)
    keywords = {"target": target, "arch": arch, "threads": threads, "externals": externals}
    return _finished(recall(file.read(name), name, keywords))


def from_pickle(data: bytes, keywords: Mapping[str, Any]) -> "Program":
    """Pickles call this by its name."""
    return _finished(recall(data, "the pickled program", keywords))


def recall(data: file.Bytes, name: str, keywords: Mapping[str, Any]) -> "Program | Compilation":
    """Like `api.recall`. The `keywords` that are not None replace those that were saved."""
    # In a fresh process, starting up takes about as long as checking the weights of a large model.
    check = partial(file.payload, data, name)
    work = [_start_up, check] if len(data) > _LARGE else [check]
    payload = system.in_parallel(operator.call, work)[-1]
    assert payload is not None

    from terrace.ir.collector import collector_paused
    from terrace.reuse import Saved

    with collector_paused():
        saved = Saved(payload, name)
        return saved.recall(saved.options(keywords))


def _start_up() -> None:
    from terrace.ir.collector import collector_paused

    with collector_paused():
        from terrace.backends import cache

        for module in "reuse", "backends.cpu.stored":
            importlib.import_module(f"terrace.{module}")
        cache.key()  # The first one reads all of terrace's own code.


def _finished(found: "Program | Compilation") -> "Program":
    from terrace.program import Program

    return found if isinstance(found, Program) else found.finish()
