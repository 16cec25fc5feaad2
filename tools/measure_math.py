"""Print the worst error and the speed of terrace's own f32 vector math, as a Markdown table.

    python tools/measure_math.py [--stride N] [--arch NAME] [FUNCTION...]

The sample is every Nth of the 2^32 bit patterns, and the right values are libm's in f64.
"""

import argparse
import ctypes
import time

import numpy as np

from terrace import target
from terrace.backends.cpu import jit, runtime, vecmath

OWN = ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "tanh", "erf", "sin", "cos")


def mapper(name, element, lanes, machine):
    """A function that applies `math.<name>` to arrays whose length is a multiple of `lanes`."""
    symbol, definitions = vecmath.define(name, element, lanes)
    scalar = {"f32": "float", "f64": "double"}[element]
    type_ = scalar if lanes == 1 else f"<{lanes} x {scalar}>"
    loop = f"""
define void @map(ptr %from, ptr %to, i64 %count) {{
entry:
  br label %loop
loop:
  %i = phi i64 [0, %entry], [%next, %loop]
  %x_at = getelementptr {scalar}, ptr %from, i64 %i
  %y_at = getelementptr {scalar}, ptr %to, i64 %i
  %x = load {type_}, ptr %x_at, align 4
  %y = call {type_} @{symbol}({type_} %x)
  store {type_} %y, ptr %y_at, align 4
  %next = add i64 %i, {lanes}
  %more = icmp ult i64 %next, %count
  br i1 %more, label %loop, label %done
done:
  ret void
}}"""
    library = runtime.load([jit.compile_object("\n".join(definitions) + loop, machine)], ["map"])
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)

    def apply(x):
        assert x.size and x.size % lanes == 0
        y = np.empty_like(x)
        signature(library.address("map"))(x.ctypes.data, y.ctypes.data, x.size)
        return y

    return apply


def ulps(got, exact):
    """Errors in units of the last place of f32. A wrong NaN, infinity or sign is infinite."""
    with np.errstate(all="ignore"):
        rounded = exact.astype(np.float32)
        unit = np.ldexp(1.0, np.maximum(np.frexp(exact)[1] - 24, -149))
        error = np.abs(got - exact) / np.where(exact == 0, 2.0**-149, unit)
    error = np.where(np.isfinite(rounded), error, np.where(got == rounded, 0, np.inf))
    error = np.where(np.isnan(got) | (np.signbit(got) != np.signbit(exact)), np.inf, error)
    return np.where(np.isnan(exact) & np.isnan(got), 0, error)


def worst_error(ours, exact, stride):
    worst, step = (0.0, 0.0), stride << 16
    for start in range(0, 1 << 32, step):
        x = np.arange(start, start + step, stride).astype(np.uint32).view(np.float32)
        with np.errstate(invalid="ignore"):
            errors = ulps(ours(x), exact(x.astype(np.float64)))
        worst = max(worst, (errors.max(), x[errors.argmax()]))
    return worst


def nanoseconds_per_element(ours):
    x = np.random.default_rng(0).uniform(0.1, 4, 1 << 15).astype(np.float32)
    times = []
    for _ in range(200):
        start = time.perf_counter_ns()
        ours(x)
        times.append(time.perf_counter_ns() - start)
    return min(times) / x.size


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("functions", nargs="*", default=OWN)
    parser.add_argument("--stride", type=int, default=61)
    parser.add_argument("--arch", default="native")
    options = parser.parse_args()
    machine = target.named(options.arch)
    if not machine.runs_on(target.host()):
        parser.error(f"this machine cannot run code for {options.arch}")
    print("| Function | Worst error (ULP) | At | ns an element |\n| --- | --- | --- | --- |")
    for name in options.functions:
        ours = mapper(name, "f32", machine.vector_bytes // 4, machine)
        error, where = worst_error(ours, mapper(name, "f64", 1, machine), options.stride)
        print(f"| `{name}` | {error:.2f} | {where!s} | {nanoseconds_per_element(ours):.2f} |")


if __name__ == "__main__":
    main()
