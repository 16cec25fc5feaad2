"""What both commands do as processes: their standard streams, their exit status and Ctrl-C."""

import io
import os
import signal
import sys
from collections.abc import Callable, Generator
from contextlib import contextmanager

from terrace.cli import colour
from terrace.errors import Error, InputError


class UsageError(InputError):
    """A wrong command line."""


def exit_status(command: Callable[[], int | None]) -> int:
    """Run a command. Whatever a user can cause becomes a message and a status."""
    _prepare_streams()
    try:
        try:
            return command() or 0
        finally:
            sys.stdout.flush()  # What the program printed comes before any error.
    except Error as error:
        colour.show(error, sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except MemoryError:
        colour.show(Error("out of memory"), sys.stderr)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except OSError as error:
        # Python flushes once more on its way out, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):  # The reader, such as `head`, has seen enough.
            return 128 + signal.SIGPIPE
        colour.show(Error(str(error)), sys.stderr)
    return 1


def _prepare_streams() -> None:
    """A closed stream acts as the null device. Output is UTF-8 in any locale, as MLIR is."""
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode, encoding="utf-8"))  # noqa: SIM115
    if isinstance(output := sys.stdout, io.TextIOWrapper):
        output.reconfigure(encoding="utf-8", errors="surrogateescape")


def standard_input() -> bytes:
    if sys.stdin.isatty():
        print("reading MLIR from the terminal: end it with Ctrl-D, or see --help", file=sys.stderr)
    return sys.stdin.buffer.read()


@contextmanager
def interruptible() -> Generator[None]:
    """Let Ctrl-C end the process at once. Python would wait until native code returns."""
    before = signal.getsignal(signal.SIGINT)
    if not callable(before):  # It is ignored, or ends the process already.
        yield
        return
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
