"""The disk cache of compiled kernels and programs.

Nothing here can fail or change a result: a missing, damaged or foreign entry is a miss, and a
folder that is full or read-only only costs speed. Processes share the folder without locks,
since an entry appears by an atomic rename and is never written again.

An entry is one file: a header (magic, format version, checksum, length, key), then the payload.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import mmap
import os
import struct
from pathlib import Path

from terrace import system
from terrace.backends.checksum import checksum
from terrace.errors import InputError
from terrace.version import VERSION

FORMAT = 2
DEFAULT_MEGABYTES = 4096

_MAGIC = b"terrace\0"
_HEADER = struct.Struct("<8sIIQ64s40x")  # 128 bytes, so that a mapped payload is aligned.
_SUFFIX = ".entry"
_BLOCK = 4096  # The least room that a file takes.

Bytes = bytes | bytearray | memoryview


def key(*parts: str | Bytes) -> str:
    """The name of what this very compiler makes from `parts`.

    The parts must hold everything else that the result depends on, the target among them.
    """
    digest = hashlib.sha256(_compiler_fingerprint())
    for part in parts:
        data = memoryview(part.encode(errors="surrogatepass") if isinstance(part, str) else part)
        digest.update(data.nbytes.to_bytes(8, "little"))
        digest.update(data)
    return digest.hexdigest()


@functools.cache
def _compiler_fingerprint() -> bytes:
    """Covers the compiler's source as well, since an edited checkout keeps its version number."""
    digest = hashlib.sha256(VERSION.encode())
    for folder, inner, names in os.walk(Path(__file__).parents[1]):
        inner[:] = sorted(set(inner) - {"__pycache__"})
        for name in sorted(name for name in names if name.endswith((".py", ".ll"))):
            with contextlib.suppress(OSError), open(f"{folder}/{name}", "rb", 0) as file:
                digest.update(file.read())
    return digest.digest()


class Cache:
    """A folder of at most about `limit` bytes, from which the longest unused entries go first."""

    def __init__(self, folder: Path, limit: int) -> None:
        self.folder = folder
        self.limit = limit
        self._unchecked = limit  # Bytes written since the last trim; the first write trims.

    def get(self, key: str) -> bytes | None:
        """The payload stored under `key`, or None."""
        payload = self.view(key)
        return None if payload is None else bytes(payload)

    def view(self, key: str) -> memoryview | None:
        """Like `get`, but memory-mapped: read-only, aligned to 64 bytes, valid after eviction."""
        path = self._path(key)
        try:
            with path.open("rb") as file:
                pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except (OSError, ValueError):  # An empty file cannot be mapped.
            return None
        system.advise_huge_pages(pages)
        entry = memoryview(pages)
        payload = entry[_HEADER.size :]
        if bytes(entry[: _HEADER.size]) != _header(key, [payload]):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return payload

    def put(self, key: str, *chunks: Bytes) -> None:
        """Store the concatenation of `chunks`, which are contiguous, if the folder allows it."""
        import tempfile

        views = [memoryview(chunk) for chunk in chunks]
        size = _BLOCK + sum(view.nbytes for view in views)
        if size > self.limit:
            return
        with contextlib.suppress(OSError):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._unchecked += size
            if self._unchecked > self.limit // 16:
                self._trim(self.limit - size)
            # The same suffix as an entry, so that what a killed writer leaves is evicted in time.
            handle, partial = tempfile.mkstemp(_SUFFIX, "partial-", self.folder)
            try:
                with os.fdopen(handle, "wb") as file:
                    file.writelines([_header(key, views), *views])
                os.replace(partial, self._path(key))
            finally:
                Path(partial).unlink(missing_ok=True)

    def _path(self, key: str) -> Path:
        return self.folder / (key + _SUFFIX)

    def _trim(self, room: int) -> None:
        self._unchecked = 0
        entries: list[tuple[int, int, Path]] = []
        for path in self.folder.glob("*" + _SUFFIX):
            with contextlib.suppress(OSError):  # Another process may be trimming too.
                status = path.stat()
                entries.append((status.st_mtime_ns, _BLOCK + status.st_size, path))
        for _, size, path in sorted(entries, reverse=True):
            room -= size
            if room < 0:
                with contextlib.suppress(OSError):
                    path.unlink()


def _header(key: str, chunks: list[memoryview]) -> bytes:
    length = sum(chunk.nbytes for chunk in chunks)
    return _HEADER.pack(_MAGIC, FORMAT, checksum(chunks), length, key.encode())


def keeps_programs() -> bool:
    """`TERRACE_CACHE_PROGRAMS=0` leaves only kernels to be cached."""
    return os.environ.get("TERRACE_CACHE_PROGRAMS") != "0" and default().limit > 0


def default() -> Cache:
    """The cache that `TERRACE_CACHE_DIR` and `TERRACE_CACHE_MB` describe at this moment."""
    megabytes = os.environ.get("TERRACE_CACHE_MB") or str(DEFAULT_MEGABYTES)
    if not megabytes.isdecimal():
        raise InputError(
            f"TERRACE_CACHE_MB is {megabytes!r}, which is not a size",
            fix="set it to a whole number of megabytes, or to 0 to store nothing",
        )
    return _open(system.cache_folder() / "compiled", int(megabytes) << 20)


_open = functools.cache(Cache)
