"""The process behind `terrace-opt`, which test suites start thousands of times."""

import gc
import os


def opt() -> int:
    # Importing NumPy would otherwise start a thread for each core, which no pass uses.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.disable()  # Importing makes many objects and no garbage.
    from terrace.cli.opt import main

    status = main()
    gc.freeze()  # Nor is there any use in a last collection on the way out.
    return status
