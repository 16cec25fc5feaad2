"""Long work: showing it, on a terminal only, and letting Ctrl-C end it."""

import signal
import sys
import threading
from collections.abc import Generator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from terrace.ir import Operation
from terrace.ir.pipeline import Observer, Step

if TYPE_CHECKING:
    from rich.status import Status

_QUIET_SECONDS = 0.5
"""Shorter work shows nothing, and does not pay for importing rich."""


class Progress(Observer):
    def __init__(self, doing: str) -> None:
        self._doing = doing
        self._status: Status | None = None

    def say(self, doing: str) -> None:
        self._doing = doing
        if self._status:
            self._status.update(doing)

    def before(self, step: Step, module: Operation) -> None:
        self.say(f"compiling: {step.name}")

    def show(self) -> None:
        from rich.console import Console

        self._status = Console(stderr=True).status(self._doing)
        self._status.start()

    def hide(self) -> None:
        if self._status:
            self._status.stop()


@contextmanager
def progress(doing: str) -> Generator[Progress]:
    shown = Progress(doing)
    if not sys.stderr.isatty():
        yield shown
        return
    timer = threading.Timer(_QUIET_SECONDS, shown.show)
    timer.start()
    try:
        yield shown
    finally:
        timer.cancel()
        timer.join()
        shown.hide()


@contextmanager
def interruptible() -> Generator[None]:
    """Let Ctrl-C end the process at once. Python would wait until native code returns."""
    before = signal.getsignal(signal.SIGINT)
    if before is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
