"""Compile many LLVM modules at once, in several processes where that pays.

llvmlite holds one lock, so threads do not help. The helpers are plain subprocesses, which work
in scripts without a `__main__` guard and in daemonic processes. They only ever add speed: this
process starts compiling at once, a helper takes modules only when it is ready, and whatever a
helper fails to deliver is compiled here.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from queue import SimpleQueue

from terrace.backends.cpu import codegen

SECONDS_PER_MODULE = 0.01
SECONDS_PER_CHARACTER = 1.5e-6
SECONDS_PER_HELPER = 0.3
"""The work that justifies one more process, which takes half as long to start."""

MAX_HELPERS = 7  # Each holds its own LLVM in memory.


def helpers_for(modules: Sequence[str], cores: int) -> int:
    """How many processes beside this one are worth starting."""
    seconds = sum(SECONDS_PER_MODULE + SECONDS_PER_CHARACTER * len(ir) for ir in modules)
    return max(0, min(int(seconds / SECONDS_PER_HELPER), len(modules) - 1, cores - 1, MAX_HELPERS))


def compile_all(
    modules: Sequence[str], machine: codegen.Machine, helpers: int
) -> Iterator[tuple[int, bytes]]:
    """Yield each module's position and object code, in the order in which they finish."""
    # Longest first, so that nobody is left with a long one at the end.
    waiting = deque(sorted(range(len(modules)), key=lambda index: -len(modules[index])))
    answers: SimpleQueue[tuple[int, bytes | None]] = SimpleQueue()

    def feed(server: subprocess.Popen[bytes]) -> None:
        assert server.stdin and server.stdout
        with contextlib.suppress(IndexError, OSError, EOFError, pickle.PickleError):
            pickle.load(server.stdout)
            while True:
                index, code = waiting.popleft(), None
                try:
                    pickle.dump((modules[index], tuple(machine)), server.stdin)
                    server.stdin.flush()
                    code = pickle.load(server.stdout)
                finally:
                    answers.put((index, code))

    with contextlib.ExitStack() as cleanup:
        for _ in range(helpers):
            with contextlib.suppress(OSError, RuntimeError):  # No more processes, or threads.
                server = _start_server()
                cleanup.callback(_close, server)
                feeder = threading.Thread(target=feed, args=(server,), daemon=True)
                feeder.start()
                cleanup.callback(feeder.join)
                cleanup.callback(server.kill)
        for _ in modules:
            try:
                index, code = (waiting.popleft(), None) if answers.empty() else answers.get()
            except IndexError:
                index, code = answers.get()
            yield index, code or codegen.object_code(modules[index], machine)


def _start_server() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable or "", "-P", codegen.__file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
    )


def _close(server: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(OSError), server:
        server.kill()
