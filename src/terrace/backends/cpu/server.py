"""Run LLVM in another process, where an assertion or a fatal error cannot end the user's.

Ctrl-C can then stop it, too, and what it leaks is given back. A server is a plain subprocess,
which works in scripts without a `__main__` guard and in daemonic processes. Two are kept for the
next compile, and leave by themselves when none comes. If none can start, LLVM runs in this process.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import pickle
import signal
import subprocess
import sys
from collections import deque
from typing import Any, cast

from terrace.backends.cpu import codegen
from terrace.errors import UnsupportedError

_MOST_REQUESTS = 200
"""Then a server is replaced, since llvmlite leaks some memory with each function."""

MOST_SPARES = 2

_GONE = OSError, EOFError, ValueError, pickle.PickleError
_spare: deque[Server] = deque()


class Server:
    """One process, for one thread at a time."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdin and process.stdout
        self.process, self._requests, self._answers = process, process.stdin, process.stdout
        self.has_greeted, self._served = False, 0

    def is_ready(self) -> bool:
        """Wait until it has started, or failed to."""
        if not self.has_greeted:
            self.has_greeted = self._answers.readline() == codegen.GREETING
        return self.has_greeted

    def ask(self, request: codegen.Request) -> Any:
        """The answer, or None if the process has ended. An error is raised as it was there."""
        try:
            if not self.is_ready():
                return None
            pickle.dump(request, self._requests)
            self._requests.flush()
            answer = pickle.load(self._answers)
        except _GONE:
            return None
        self._served += 1
        if isinstance(answer, Exception):
            raise answer
        return answer

    def release(self) -> None:
        """Keep it for the next compile, or end it. It must not be at work."""
        is_spent = self._served >= _MOST_REQUESTS or self.process.poll() is not None
        if is_spent or len(_spare) >= MOST_SPARES:
            self.close()
        else:
            _spare.append(self)

    def close(self) -> None:
        _end(self.process)


def _spawn(errors: int) -> subprocess.Popen[bytes] | None:
    # In an application that is frozen, or that embeds Python, `sys.executable` would start it anew.
    if getattr(sys, "frozen", False) or "python" not in os.path.basename(sys.executable or ""):
        return None
    # Imports ignore an entry that is no string, such as a `Path`.
    paths = [each for each in cast("list[object]", sys.path) if each and isinstance(each, str)]
    # A fork meanwhile would hold open a pipe that `Popen` waits on.
    with contextlib.suppress(OSError), codegen.LOCK:
        return subprocess.Popen(
            [sys.executable, "-P", "-S", codegen.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(paths)},
        )
    return None


def _end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(OSError), process:
        process.kill()
    process.wait()


def start() -> Server | None:
    """A new server, which may not be ready yet. None if no process can start."""
    return Server(process) if (process := _spawn(subprocess.DEVNULL)) else None


def spares() -> int:
    return len(_spare)


def warm_up(count: int) -> None:
    """Start servers until `count` are spare, and wait for none of them."""
    alive = [spare for _ in range(len(_spare)) if (spare := _take_spare())]
    for each in filter(None, [*alive, *(start() for _ in range(count - len(alive)))]):
        each.release()


def take() -> Server | None:
    """A spare server, or else a new one. It is the caller's to release or close."""
    return _take_spare() or start()


def _take_spare() -> Server | None:
    with contextlib.suppress(IndexError):
        while (spare := _spare.pop()).process.poll() is not None:
            spare.close()
        return spare
    return None


def answer(request: codegen.Request) -> Any:
    """What `codegen.answer` gives. If LLVM ends its process instead, that is a RuntimeError."""
    found = None
    if server := take():
        try:
            found = server.ask(request)
        finally:
            (server.close if found is None else server.release)()
    return _answer_again(request) if found is None else found


def _answer_again(request: codegen.Request) -> Any:
    """A server may have ended for reasons of its own. This one is new, and is asked why."""
    if not (process := _spawn(subprocess.PIPE)):
        return codegen.answer(request)
    try:
        output, complaint = process.communicate(pickle.dumps(request))
    finally:
        _end(process)
    if not output.startswith(codegen.GREETING):
        return codegen.answer(request)
    if (status := process.returncode) == -signal.SIGKILL:
        raise UnsupportedError(
            "the system killed LLVM while it compiled a kernel, most likely for lack of memory",
            fix="free some memory, or make the program's largest vectors and functions smaller",
        )
    if status:
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        words = complaint.decode(errors="replace").strip()[-500:]
        raise RuntimeError(f"LLVM crashed ({cause}){words and ': '}{words}")
    if isinstance(found := pickle.loads(output.removeprefix(codegen.GREETING)), Exception):
        raise found
    return found


@atexit.register
def dismiss() -> None:
    """End the spare servers. In a forked child, which cannot wait for them, it only forgets."""
    with contextlib.suppress(IndexError):
        while True:
            _spare.pop().close()


os.register_at_fork(after_in_child=dismiss)
