"""Work that may crash or never end, done in a forked process."""

import faulthandler
import multiprocessing
import os
import resource
import signal
import sys
from collections.abc import Callable, Iterable
from typing import Any, Generic, NamedTuple, TypeVar

T = TypeVar("T")

HUNG = "did not end in time"
_LONGEST_WAIT = 2**31 // 1000
"""In seconds. The system counts milliseconds in 32 bits."""


class Run(NamedTuple, Generic[T]):
    reports: list[T]
    """All that the work yielded, also before an accident."""
    accident: str | None
    """How the process ended, if not by finishing: `HUNG`, or words such as `died of SIGSEGV`."""


def isolated(
    work: Callable[[], Iterable[T]], timeout: float, watch: Callable[[T], None] = lambda _: None
) -> Run[T]:
    """The work has `timeout` seconds for each thing that it yields, and its output is discarded."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def serve() -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Crashes are expected here.
        faulthandler.disable()
        silence = os.open(os.devnull, os.O_WRONLY)
        for descriptor in 1, 2:
            os.dup2(silence, descriptor)
        for report in work():
            sender.send(report)

    sys.stdout.flush()
    child = context.Process(target=serve)
    child.start()
    sender.close()
    reports: list[Any] = []
    try:
        while receiver.poll(min(timeout, _LONGEST_WAIT)):
            reports.append(receiver.recv())
            watch(reports[-1])
        return Run(reports, HUNG)
    except EOFError:
        child.join()
        return Run(reports, _accident(child.exitcode or 0))
    finally:
        child.kill()
        child.join()
        receiver.close()


def _accident(status: int) -> str | None:
    if status < 0:
        return f"died of {signal.Signals(-status).name}"
    return f"exited with status {status}" if status else None
