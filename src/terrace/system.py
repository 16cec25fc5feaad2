"""Everything that is particular to the operating system, which is Linux."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import mmap
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")
R = TypeVar("R")

ALIGNMENT = 64
"""Bytes in a cache line, and in the widest vector."""

HUGE_PAGE = 2 << 20

_MOST_COPIERS = 4
"""More threads than this gain little, as they share the GIL and the memory bus."""

FUTEX_SYSCALL = {"x86_64": 202, "aarch64": 98}
FUTEX_WAIT = 128  # Both with FUTEX_PRIVATE_FLAG.
FUTEX_WAKE = 129

NATIVE_LIBRARIES = ("libm.so.6", "libc.so.6", "libgcc_s.so.1")
"""Where generated code finds `sin`, `memcpy` and `__divti3`, beside the running program."""


def cache_folder() -> Path:
    """Where terrace keeps its own files, at this moment."""
    if not (folder := os.environ.get("TERRACE_CACHE_DIR")):
        import platformdirs

        folder = platformdirs.user_cache_dir("terrace")
    return Path(folder)


def cache_bytes(level: int, default: int, cpus: Path = Path("/sys/devices/system/cpu")) -> int:
    """The size of a core's data cache at `level`, or `default` where the kernel does not say."""
    for cache in sorted((cpus / "cpu0" / "cache").glob("index*")):
        if _read(cache / "level") == str(level) and _read(cache / "type") != "Instruction":
            kibibytes = _read(cache / "size").removesuffix("K")
            if kibibytes.isdigit() and int(kibibytes) > 0:
                return int(kibibytes) << 10
    return default


def usable_cores() -> int:
    """How many threads can run at once, given this process's affinity and its CPU quota."""
    return min([len(os.sched_getaffinity(0)), *cpu_quotas()])


def cpu_quotas(
    membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
) -> Iterator[int]:
    """The limits, in whole cores, of this process's control groups and of their ancestors."""
    for line in _read(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        path = Path(group.lstrip("/"))
        for folder in (root / controllers / ancestor for ancestor in (path, *path.parents)):
            if controllers:  # Version 1.
                limit = [_read(folder / "cpu.cfs_quota_us"), _read(folder / "cpu.cfs_period_us")]
            else:
                limit = _read(folder / "cpu.max").split()
            if len(limit) == 2 and all(part.isdigit() and int(part) > 0 for part in limit):
                yield math.ceil(int(limit[0]) / int(limit[1]))


def in_parallel(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`map`, on several threads, for work on memory that mostly runs without the GIL.

    If some items fail, the error is that of the first of them.
    """
    results: dict[int, R] = {}
    errors: dict[int, Exception] = {}
    waiting = deque(enumerate(items))

    def work() -> None:
        with contextlib.suppress(IndexError):  # Nothing is left.
            while not errors:
                index, item = waiting.popleft()
                try:
                    results[index] = function(item)
                except Exception as error:
                    errors[index] = error

    helpers: list[threading.Thread] = []
    try:
        with contextlib.suppress(RuntimeError):  # No more threads.
            for _ in range(min(len(items), usable_cores(), _MOST_COPIERS) - 1 if items[1:] else 0):
                (helper := threading.Thread(target=work)).start()
                helpers.append(helper)
        work()
    finally:
        waiting.clear()
        for helper in helpers:
            helper.join()
    if errors:
        raise errors[min(errors)]
    return [results[index] for index in range(len(items))]


def allocate(size: int) -> NDArray[np.uint8]:
    """`size` uninitialized bytes, aligned to `ALIGNMENT` and freed with the last view of them.

    A large block is aligned to huge pages and asks for them, which spares a kernel that strides
    through it most of its TLB misses. That takes a system call and the pages fault in afresh, so
    keep such a block between calls.
    """
    if size < HUGE_PAGE:
        alignment, block = ALIGNMENT, np.empty(size + ALIGNMENT, np.uint8)
    else:
        try:
            pages = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except (OSError, OverflowError) as error:
            raise MemoryError(f"cannot allocate {size} bytes") from error
        advise_huge_pages(pages)
        alignment, block = HUGE_PAGE, np.frombuffer(pages, np.uint8)
    start = -block.ctypes.data % alignment
    return block[start : start + size]


def advise_huge_pages(pages: mmap.mmap) -> None:
    """Ask for huge pages. A kernel that has none only costs speed."""
    with contextlib.suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)


def native_symbol(name: str) -> int | None:
    """The address of a function of the C library, libm or the compiler's support library."""
    for library in _native_libraries():
        with contextlib.suppress(AttributeError):
            return ctypes.cast(library[name], ctypes.c_void_p).value
    return None


def c_format(conversion: str, number: ctypes.c_int | ctypes.c_longlong | ctypes.c_double) -> str:
    """What `printf` makes of one conversion, which must fit `number`. Python's `%` differs."""
    snprintf, arguments = _native_libraries()[0].snprintf, (conversion.encode(), number)
    length: int = snprintf(None, ctypes.c_size_t(0), *arguments)
    text = ctypes.create_string_buffer(length + 1)
    snprintf(text, ctypes.c_size_t(len(text)), *arguments)
    return text.raw[:length].decode("latin-1")


@functools.cache
def _native_libraries() -> list[ctypes.CDLL]:
    libraries = [ctypes.CDLL(None)]
    for name in NATIVE_LIBRARIES:
        with contextlib.suppress(OSError):
            libraries.append(ctypes.CDLL(name))
    return libraries


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
