"""The native runtime that compiled programs link against: one per process.

It is the thread pool (`pool.ll`), the bounds of a thread's stack (`stack.ll`) and the conversions
that LLVM calls on CPUs that have no instruction for them (`conversions.ll`). Host code starts a
launch with

    i32 @terrace_launch(ptr %task, ptr %arguments, i64 %tasks, i64 %scratch_bytes, i32 %threads)

which runs tasks 0 to `tasks` - 1 on at most `threads` threads, the calling one among them, and
returns when all have finished and their writes are visible. `task` is

    i32 (ptr %arguments, i64 %begin, i64 %end, ptr %scratch)

It runs the tasks of a non-empty range [begin, end) in rising order, and returns 0, or the
positive fault site of the first one that failed. `scratch` is `scratch_bytes` of the running
thread's own memory, aligned to 64 bytes, with arbitrary contents.

The launch returns 0, `OUT_OF_MEMORY`, or the fault site of the lowest failing task, whatever the
timing. Tasks after a failing one may or may not have run. No tasks (`tasks` <= 0) is fine, and
so are launches from several threads at once, from inside a task, and after `fork`.
"""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Iterable, Mapping
from importlib import resources

from terrace import system, target
from terrace.backends.cpu import codegen, jit, support

LAUNCH = "terrace_launch"
LAUNCH_DECLARATION = f"declare i32 @{LAUNCH}(ptr, ptr, i64, i64, i32)"

CLOCK = "terrace_nanoseconds"
"""`i64 ()`: a clock that never goes back."""

STACK_END = "terrace_stack_end"
"""`i64 ()`: the lowest address of the running thread's stack, or 0 if that is unknown."""

OUT_OF_MEMORY = -1
"""The status of a launch whose scratch memory could not be allocated."""

MAX_THREADS = 1024
"""A launch that asks for more gets this many."""

_CONVERSIONS = ("__extendhfsf2", "__truncsfhf2", "__truncdfhf2")
_PROVIDED = LAUNCH, CLOCK, STACK_END, *_CONVERSIONS
_PAUSE = {
    "x86_64": "call void @llvm.x86.sse2.pause()",
    "aarch64": "call void @llvm.aarch64.isb(i32 15)",
}


def load(
    objects: Iterable[bytes], exports: Iterable[str], imports: Mapping[str, int] | None = None
) -> jit.Library:
    """Link `objects`, compiled for this machine, with the runtime. See `jit.Library`."""
    with codegen.LOCK:
        runtime = _runtime()
    provided = {name: runtime.address(name) for name in _PROVIDED}
    return jit.Library(objects, exports, {**provided, **(imports or {})})


def source(architecture: str) -> str:
    """The runtime as one LLVM module."""
    files = resources.files("terrace.backends.cpu")
    return f"""{(files / "pool.ll").read_text()}
{(files / "stack.ll").read_text()}
{(files / "conversions.ll").read_text()}
@futex_syscall = internal constant i64 {system.FUTEX_SYSCALL[architecture]}
@futex_wait = internal constant i64 {system.FUTEX_WAIT}
@futex_wake = internal constant i64 {system.FUTEX_WAKE}

define internal void @pause() alwaysinline {{
  {_PAUSE[architecture]}
  ret void
}}
"""


@functools.cache
def _runtime() -> jit.Library:
    host = target.host()
    objects = [support.object_for(source(host.architecture))]
    library = jit.Library(objects, [*_PROVIDED, "terrace_start", "terrace_forked"], {})
    # Workers run this code until the process ends, which is after Python has freed its modules.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
    if ctypes.CFUNCTYPE(ctypes.c_int)(library.address("terrace_start"))():
        raise MemoryError("cannot create the thread pool's thread-local storage")
    os.register_at_fork(after_in_child=ctypes.CFUNCTYPE(None)(library.address("terrace_forked")))
    return library
