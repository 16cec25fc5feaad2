"""Compile many LLVM modules at once, in several servers where that pays.

llvmlite holds one lock, so threads alone do not help. Helpers only ever add speed: one takes
modules only when it is ready, and whatever it fails to deliver is asked for again.
"""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from queue import SimpleQueue

from terrace.backends.cpu import codegen, server

SECONDS_PER_MODULE = 0.01
SECONDS_PER_CHARACTER = 1.5e-6
SECONDS_PER_HELPER = 0.3
"""The work that justifies one more process, which takes half as long to start."""

MAX_HELPERS = 7  # Each holds its own LLVM in memory.


def helpers_for(modules: Sequence[str], cores: int) -> int:
    """How many processes beside the first are worth starting."""
    seconds = sum(SECONDS_PER_MODULE + SECONDS_PER_CHARACTER * len(ir) for ir in modules)
    return max(0, min(int(seconds / SECONDS_PER_HELPER), len(modules) - 1, cores - 1, MAX_HELPERS))


def compile_all(
    modules: Sequence[str], machine: codegen.Machine, helpers: int
) -> Iterator[tuple[int, bytes]]:
    """Yield each module's position and object code, in the order in which they finish."""
    requests = [("object_code", ir, tuple(machine)) for ir in modules]
    # Longest first, so that nobody is left with a long one at the end.
    waiting = deque(sorted(range(len(modules)), key=lambda index: -len(modules[index])))
    answers: SimpleQueue[tuple[int, bytes | None]] = SimpleQueue()

    def feed(helper: server.Server) -> None:
        with contextlib.suppress(IndexError, RuntimeError, MemoryError):
            while helper.is_ready():
                index, code = waiting.popleft(), None
                try:
                    if (code := helper.ask(requests[index])) is None:
                        return
                finally:
                    answers.put((index, code))

    with contextlib.ExitStack() as cleanup:
        for helper in filter(None, (server.start() for _ in range(helpers))):
            cleanup.callback(helper.close)
            with contextlib.suppress(RuntimeError):  # No more threads.
                feeder = threading.Thread(target=feed, args=(helper,), daemon=True)
                feeder.start()
                cleanup.callback(feeder.join)
                cleanup.callback(helper.process.kill)
        for _ in modules:
            try:
                index, code = (waiting.popleft(), None) if answers.empty() else answers.get()
            except IndexError:
                index, code = answers.get()
            yield index, code or server.answer(requests[index])
