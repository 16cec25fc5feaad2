"""Compile many LLVM modules at once: in several servers, and while the next ones are written.

llvmlite holds one lock, so threads alone do not help. Helpers only ever add speed: one takes
modules only when it is ready, and whatever it fails to deliver is asked for again.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Generator, Iterable, Sequence
from queue import PriorityQueue, SimpleQueue

from terrace.backends.cpu import codegen, server

SECONDS_PER_MODULE = 0.01
SECONDS_PER_CHARACTER = 1.5e-6
SECONDS_PER_HELPER = 0.3
"""The work that justifies one more process, which takes half as long to start."""

MAX_HELPERS = 7  # Each holds its own LLVM in memory.

_NO_MORE = 1, -1
"""Comes after every module in the queue."""


def helpers_for(modules: Sequence[str], cores: int, started: int = 0) -> int:
    """How many processes beside the first are worth using. The `started` ones cost nothing."""
    seconds = sum(SECONDS_PER_MODULE + SECONDS_PER_CHARACTER * len(ir) for ir in modules)
    worthwhile = max(int(seconds / SECONDS_PER_HELPER), started - 1)
    return min(worthwhile, len(modules) - 1, cores - 1, MAX_HELPERS)


def compile_all(
    modules: Iterable[str], machine: codegen.Machine, cores: int
) -> Generator[tuple[int, bytes]]:
    """Yield each module's position and object code, in the order in which they finish.

    Helpers are at work while `modules` is read, and nothing is yielded until its end.
    """
    batch, started = _Batch(machine), server.spares()
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(batch.dismiss_helpers)
        for ir in modules:
            batch.add(ir)
            if len(batch.helpers) < helpers_for(batch.modules, cores, started):
                batch.hire()
        batch.waiting.put(_NO_MORE)
        for _ in batch.modules:
            yield batch.next_object()
        batch.is_finished = True


class _Batch:
    def __init__(self, machine: codegen.Machine) -> None:
        self.modules: list[str] = []
        self.waiting: PriorityQueue[tuple[int, int]] = PriorityQueue()
        """Positions, longest module first, so that nobody is left with a long one at the end."""
        self.helpers: list[tuple[server.Server, threading.Thread]] = []
        self.is_finished = False
        self._machine = machine
        self._answers: SimpleQueue[tuple[int, bytes | None]] = SimpleQueue()

    def add(self, ir: str) -> None:
        self.modules.append(ir)
        self.waiting.put((-len(ir), len(self.modules) - 1))

    def hire(self) -> None:
        if helper := server.take():
            feeder = threading.Thread(target=self._feed, args=(helper,), daemon=True)
            self.helpers.append((helper, feeder))
            with contextlib.suppress(RuntimeError):  # No more threads.
                feeder.start()

    def next_object(self) -> tuple[int, bytes]:
        """One that a helper has made, or else the next that waits, or else the next to be made."""
        index = self._claim() if self._answers.empty() else None
        index, code = self._answers.get() if index is None else (index, None)
        return index, code or server.answer(self._request(index))

    def dismiss_helpers(self) -> None:
        self.waiting.put(_NO_MORE)
        for helper, feeder in self.helpers:
            is_idle = self.is_finished and helper.has_greeted
            if not is_idle:
                helper.process.kill()
            if feeder.is_alive():
                feeder.join()
            (helper.release if is_idle else helper.close)()

    def _request(self, index: int) -> codegen.Request:
        return "object_code", self.modules[index], tuple(self._machine)

    def _claim(self) -> int | None:
        """The position of a module that nobody has begun. None once there will be no more."""
        if (first := self.waiting.get()) is not _NO_MORE:
            return first[1]
        self.waiting.put(_NO_MORE)
        return None

    def _feed(self, helper: server.Server) -> None:
        with contextlib.suppress(RuntimeError, MemoryError):
            while helper.is_ready() and (index := self._claim()) is not None:
                code = None
                try:
                    if (code := helper.ask(self._request(index))) is None:
                        return
                finally:
                    self._answers.put((index, code))
