"""Extra stacks, for threads that wait at a barrier and for deep recursion. One runs at a time."""

import threading
from collections.abc import Callable

import numpy as np


class _Abandoned(BaseException):
    """Unwinds a waiting thread after another has failed."""


class Coroutine:
    """A function on a stack of its own, which runs only while `resume` waits for it."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._go, self._paused = threading.Semaphore(0), threading.Semaphore(0)
        self._function, self._abandoned = function, False
        self._error: BaseException | None = None
        self.is_done = False
        try:
            threading.Thread(target=self._main, daemon=True).start()
        except RuntimeError:  # The system has no room for another stack.
            raise MemoryError from None

    def _main(self) -> None:
        try:
            self._sleep()
            with np.errstate(all="ignore"):
                self._function()
        except BaseException as error:
            self._error = error
        self.is_done = True
        self._paused.release()

    def _sleep(self) -> None:
        self._go.acquire()
        if self._abandoned:
            raise _Abandoned

    def pause(self) -> None:
        self._paused.release()
        self._sleep()

    def resume(self) -> None:
        self._go.release()
        self._paused.acquire()
        if self._error:
            raise self._error

    def abandon(self) -> None:
        self._abandoned = True
        self._go.release()
