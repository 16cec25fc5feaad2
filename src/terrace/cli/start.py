"""The entry points of both commands. They import little until they can answer Ctrl-C quietly."""

import gc
import importlib
import os
import signal


def terrace() -> int:
    return _run("terrace.cli.main")


def opt() -> int:
    """Test suites start `terrace-opt` thousands of times, so it spares what it can."""
    # Importing NumPy would otherwise start a thread for each core, which no pass uses.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.disable()  # Importing makes many objects and no garbage.
    status = _run("terrace.cli.opt")
    gc.freeze()  # Nor is there any use in a last collection on the way out.
    return status


def _run(module: str) -> int:
    """Import a module and call its `main`."""
    was_interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal was_interrupted
        was_interrupted = True
        raise KeyboardInterrupt

    is_ignored = signal.getsignal(signal.SIGINT) is signal.SIG_IGN
    if not is_ignored:
        signal.signal(signal.SIGINT, interrupt)
    try:
        return importlib.import_module(module).main()
    except BaseException:
        # During an import, Ctrl-C may come out as an ImportError or a RuntimeError.
        if was_interrupted:
            return 128 + signal.SIGINT
        raise
    finally:
        if not is_ignored:  # Nothing is left to clean up.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
