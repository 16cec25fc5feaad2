"""The cache of whole programs, keyed by every byte of the file and all that bears on the code.

A program that calls back into Python, to print or for an external function, is never stored.
"""

import contextlib
import hashlib
import mmap
import threading
from collections.abc import Callable

import numpy as np

from terrace import system
from terrace.backends import cache
from terrace.backends.cpu import jit
from terrace.backends.saved.contents import Contents
from terrace.backends.saved.file import Bytes
from terrace.target import CpuTarget, host

_WINDOW = 1 << 24


class Entry:
    """The place in the cache for one file's program. `choices` are the options, as text."""

    def __init__(self, data: Bytes, target: CpuTarget, choices: str) -> None:
        self._data, self._digest = data, _digest(data)
        # Constants are folded by this machine's NumPy.
        machine = repr(host()), np.__version__
        code = repr(target), *jit.identity(target)
        self._key = cache.key("program", self._digest, choices, *code, *machine)

    def get(self) -> memoryview | None:
        """The payload, which is that of a saved program."""
        return cache.default().view(self._key)

    def keeper(self) -> Callable[[Contents], None]:
        """What stores the program. Ask for it right after parsing.

        The file is mapped, so a writer may have changed it between hashing and parsing. It is
        hashed again while the passes run, and nothing is stored if it differs.
        """
        again: list[bytes] = []
        hasher = threading.Thread(target=lambda: again.append(_digest(self._data)))
        if len(self._data) > _WINDOW:
            with contextlib.suppress(RuntimeError):  # No more threads.
                hasher.start()
        if hasher.ident is None:
            hasher.run()

        def keep(contents: Contents) -> None:
            if hasher.is_alive():
                hasher.join()
            if again == [self._digest]:
                cache.default().put(self._key, *contents.pieces())

        return keep


def _digest(data: Bytes) -> bytes:
    """A hash of each window, so that all cores can share the work."""

    def window(start: int) -> bytes:
        with memoryview(data) as view:
            digest = hashlib.sha256(view[start : start + _WINDOW]).digest()
        if isinstance(data, mmap.mmap):  # Or the whole file would count as this process's memory.
            data.madvise(mmap.MADV_DONTNEED, start, _WINDOW)
        return digest

    return b"".join(system.in_parallel(window, range(0, len(data), _WINDOW)))
