"""A line that says what long work is under way, on a terminal only."""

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

        self._status = Console(stderr=True).status(self._doing, spinner="line")  # ASCII.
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
