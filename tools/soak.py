"""Check that many calls, faults and compiles do not grow this process's memory.

    python tools/soak.py [--calls 100000] [--compiles 1000]

Growth is that of resident memory, and of open files and threads, after the first quarter of a run.
Every compile is of a program with new shapes, so no cache answers it.
"""

import argparse
import gc
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import terrace

CALLED = """func.func @main(%x: tensor<?xf32>, %i: index) -> (tensor<?xf32>, f32) {
  %a = math.exp %x : tensor<?xf32>
  %one = tensor.extract %a[%i] : tensor<?xf32>
  %b = tensor.insert %one into %x[%i] : tensor<?xf32>
  return %b, %one : tensor<?xf32>, f32
}"""
COMPILED = """func.func @main(%x: tensor<Nxf32>) -> tensor<Nxf32> {
  %y = arith.mulf %x, %x : tensor<Nxf32>
  return %y : tensor<Nxf32>
}"""


def usage():
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return resident, len(os.listdir("/proc/self/fd")) + len(os.listdir("/proc/self/task"))


def is_steady(what, count, step, allowed):
    """Run `step` `count` times. Memory may grow by `allowed` bytes."""
    start = time.process_time()
    for number in range(count):
        if number == count // 4:
            before = usage()
        step(number)
    grown, handles = (now - then for now, then in zip(usage(), before, strict=True))
    print(
        f"{count} {what}: {grown / 2**20:+.1f} MB on {before[0] >> 20}, {handles:+} files and"
        f" threads, {time.process_time() - start:.0f} s of CPU time"
    )
    return grown <= allowed and handles <= 0


def calls(count):
    program = terrace.compile(terrace.parse(CALLED), threads=2)
    small, large = np.zeros(100, "f4"), np.zeros(20000, "f4")

    def step(number):
        x = small if number % 7 else large
        try:
            assert program(x, 0 if number % 10 else len(x))[1] == 1 and number % 10
        except terrace.ExecutionError:
            assert not number % 10

    return is_steady("calls, every tenth with a fault", count, step, 1 << 20)


def compiles(count):
    def step(number):
        program = terrace.compile(terrace.parse(COMPILED.replace("N", str(number + 1))), threads=1)
        assert (program(np.full(number + 1, 3, "f4")) == 9).all()

    return is_steady("compiles", count, step, 4 << 20)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--compiles", type=int, default=1000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as os.environ["TERRACE_CACHE_DIR"]:
        return not all([calls(options.calls), compiles(options.compiles)])


if __name__ == "__main__":
    sys.exit(main())
