"""Give an idle core the work that needs no kernel, while the passes keep this one busy.

That is starting LLVM's servers and compiling the runtime. Whatever fails here is done again, and
reported, by the step that needs it.
"""

import contextlib
import threading
from collections.abc import Generator

from terrace import system, target
from terrace.backends.cpu import memory, runtime, server, support
from terrace.ir import Operation

_OPS_PER_SERVER = 32
"""A smaller program has too few kernels for a second server."""


@contextlib.contextmanager
def preparing_for(module: Operation) -> Generator[None]:
    """Get ready to compile and link `module`, while the body lowers it."""
    worker = threading.Thread(target=_compile_runtime, daemon=True)
    if system.usable_cores() > 1:
        server.warm_up(min(1 + len(module.walk()) // _OPS_PER_SERVER, server.MOST_SPARES))
        with contextlib.suppress(RuntimeError):  # No more threads.
            if not support.KNOWN:
                worker.start()
    yield
    if worker.is_alive():
        worker.join()


def _compile_runtime() -> None:
    with contextlib.suppress(Exception):
        support.object_for(runtime.source(target.host().architecture))
        support.object_for(memory.source())
