"""The native allocator (`memory.ll`): one per process.

    ptr  @terrace_allocate(ptr %call, i64 %bytes, i64 %alignment)   Null if there is no memory.
    void @terrace_release(ptr %call, ptr %inside)   Ignores memory that the call does not own.
    ptr  @terrace_keep(ptr %call, ptr %inside)      The allocation, now the caller's, or null.
    void @terrace_finish(ptr %call)                 Releases all that were not kept.
    void @terrace_recycle(ptr %allocation)          Releases one that was kept.

Large blocks are kept for reuse, up to `IDLE_LIMIT` bytes of them, since fresh pages cost a
memory-bound kernel more than its own work does.
"""

import ctypes
import functools
import mmap
from importlib import resources

from terrace.backends.cpu import codegen, jit, support

IDLE_LIMIT = 1 << 30
_IMPORTED = "terrace_allocate", "terrace_release", "terrace_keep", "terrace_finish"


def source() -> str:
    """The allocator as one LLVM module."""
    return f"""{(resources.files("terrace.backends.cpu") / "memory.ll").read_text()}
@huge_page_advice = internal constant i32 {mmap.MADV_HUGEPAGE}
@idle_limit = internal constant i64 {IDLE_LIMIT}
"""


class Allocator:
    def __init__(self) -> None:
        names = [*_IMPORTED, "terrace_recycle", "terrace_idle_bytes"]
        library = jit.Library([support.object_for(source())], names, {})
        # An array may die after Python has freed its modules.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
        self.symbols = {name: library.address(name) for name in _IMPORTED}
        self.recycle = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(library.address("terrace_recycle"))
        self.idle_bytes = ctypes.PYFUNCTYPE(ctypes.c_int64)(library.address("terrace_idle_bytes"))


def allocator() -> Allocator:
    with codegen.LOCK:
        return _allocator()


@functools.cache
def _allocator() -> Allocator:
    return Allocator()
