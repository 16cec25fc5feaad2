"""Run native code so that an access outside a buffer kills the process.

Each argument, weight, result, arena and task's scratch gets pages of its own, between two that
may not be touched, and lies flush against one of them. What the code may not write is read-only.
Alignment may leave up to 63 bytes before the later guard, where a write is noticed afterwards.
Fresh memory holds all ones, so that reading it before writing it makes a NaN.
"""

import ctypes
import mmap
from contextlib import contextmanager
from ctypes import CFUNCTYPE, c_int32, c_int64, c_uint64, c_void_p
from unittest import mock

import numpy as np

from terrace.backends.cpu import executable, link, memory, runtime
from terrace.system import ALIGNMENT

_PAGE, _FRESH, _NO_ACCESS = mmap.PAGESIZE, 0xFF, 0
_LARGEST = 1 << 32
_mprotect = CFUNCTYPE(c_int32, c_void_p, c_uint64, c_int32)(("mprotect", ctypes.CDLL(None)))
_Task = CFUNCTYPE(c_int32, c_void_p, c_int64, c_int64, c_void_p)
_Launch = CFUNCTYPE(c_int32, _Task, c_void_p, c_int64, c_int64, c_int32)


class Pages:
    """`data` is the buffer. It is unmapped when the last array over it has died."""

    def __init__(self, size, alignment, at_end):
        room = -(-size // _PAGE) * _PAGE
        whole = np.frombuffer(mmap.mmap(-1, room + 2 * _PAGE), np.uint8)
        self._inside, self._start = whole[_PAGE:-_PAGE], whole.ctypes.data + _PAGE
        self._inside[:] = _FRESH
        for guard in self._start - _PAGE, self._start + room:
            assert not _mprotect(guard, _PAGE, _NO_ACCESS)
        offset = (room - size) // alignment * alignment if at_end else 0
        self.data, self.address = self._inside[offset : offset + size], self._start + offset
        self._margins = self._inside[:offset], self._inside[offset + size :]

    def is_intact(self):
        return all((margin == _FRESH).all() for margin in self._margins)

    def forbid_writes(self):
        assert not _mprotect(self._start, self._inside.size, mmap.PROT_READ)


class Guards:
    """Stands in for the native allocator, and wraps the thread pool's launches."""

    def __init__(self):
        self.at_end = True
        """Which of its two guards a new buffer touches."""
        self.threads = None
        """If set, what each launch gets in place of the program's own number."""
        self.most_tasks, self.overrun = 0, False
        self._live, self._kept = {}, {}
        self._launch = _Launch(runtime._runtime().address(runtime.LAUNCH))
        self._callbacks = {
            "terrace_allocate": CFUNCTYPE(c_void_p, c_void_p, c_uint64, c_int64)(self._allocate),
            "terrace_release": CFUNCTYPE(None, c_void_p, c_void_p)(self._release),
            "terrace_keep": CFUNCTYPE(c_void_p, c_void_p, c_void_p)(self._keep),
            "terrace_finish": CFUNCTYPE(None, c_void_p)(self._finish),
            runtime.LAUNCH: _Launch(self._launch_with_scratch),
        }
        self.symbols = {k: ctypes.cast(f, c_void_p).value for k, f in self._callbacks.items()}

    @contextmanager
    def installed(self):
        """Programs that are linked meanwhile are guarded, for as long as this object lives."""
        contents = link._contents

        def guarded_contents(op):
            return self.place(contents(op), not op.constant, ALIGNMENT)

        with (
            mock.patch.object(memory, "allocator", lambda: self),
            mock.patch.object(executable, "_SMALL_BYTES", -1),  # Or NumPy would allocate those.
            mock.patch.object(link, "_contents", guarded_contents),
        ):
            yield

    def place(self, array, is_writable, alignment=1):
        pages = Pages(array.nbytes, alignment, self.at_end)
        copy = pages.data.view(array.dtype).reshape(array.shape)
        copy[...] = array
        if not is_writable:
            copy.flags.writeable = False
            pages.forbid_writes()
        return copy

    def recycle(self, address):
        del self._kept[address]

    def _allocate(self, _, size, alignment):
        if size > _LARGEST:
            return None
        pages = Pages(size, alignment, self.at_end)
        self._live[pages.address] = pages
        return pages.address

    def _around(self, pointer):
        for address, pages in list(self._live.items()):
            if address <= (pointer or 0) <= address + pages.data.size:
                return address
        return None

    def _release(self, _, pointer):
        if address := self._around(pointer):
            self._inspect(self._live.pop(address))

    def _keep(self, _, pointer):
        if address := self._around(pointer):
            self._kept[address] = self._live[address]
        return address

    def _finish(self, _):
        while self._live:
            self._inspect(self._live.popitem()[1])

    def _inspect(self, pages):
        if not pages.is_intact():
            self.overrun = True

    def _launch_with_scratch(self, task, arguments, tasks, size, threads):
        def with_scratch(arguments, begin, end, _):
            pages = Pages(size, ALIGNMENT, self.at_end)
            status = task(arguments, begin, end, pages.address)
            self._inspect(pages)
            return status

        self.most_tasks = max(self.most_tasks, tasks)
        chosen = _Task(with_scratch) if size else task
        return self._launch(chosen, arguments, tasks, 0, self.threads or threads)
