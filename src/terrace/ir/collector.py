"""Pausing Python's garbage collector while IR is built."""

import gc
import os
import threading
from collections.abc import Generator
from contextlib import contextmanager

_pausers: set[int] = set()
"""The threads that have turned it off."""


@contextmanager
def collector_paused() -> Generator[None]:
    """IR is many small linked objects, which the cyclic collector would scan over and over."""
    was_enabled, thread = gc.isenabled(), threading.get_ident()
    try:
        if was_enabled:
            _pausers.add(thread)
            gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()
            _pausers.discard(thread)


def _resume_collector() -> None:
    """In a forked child, the thread that would have done so may not exist."""
    if _pausers:
        _pausers.clear()
        gc.enable()


os.register_at_fork(after_in_child=_resume_collector)
