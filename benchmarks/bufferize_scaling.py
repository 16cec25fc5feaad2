"""Show that the time to bufferize grows in step with the program.

    python benchmarks/bufferize_scaling.py

For each kind of program, this times the pass on 1,000 ops and on 10,000, in CPU time, and takes
the best of a few runs. The exit status is 1 if a ratio is above 13.
"""

import argparse
import random
import sys
import time
from collections.abc import Callable

import terrace
from terrace.ir.collector import collector_paused
from terrace.ir.pipeline import Context
from terrace.transforms.bufferize import WHOLE_PROGRAM, one_shot_bufferize

LARGEST_RATIO = 13
T, HALF = "tensor<16xf32>", "tensor<8xf32>"


def chain(ops: int) -> str:
    """Rows of one tensor are inserted, one after another, into a single buffer."""
    whole, row = f"tensor<{ops}x4xf32>", "tensor<4xf32>"
    lines = [f"func.func @main(%x: {whole}) -> {whole} {{", f"%t0 = tensor.empty() : {whole}"]
    for i in range(ops):
        lines += (
            f"%s{i} = tensor.extract_slice %x[{i * 37 % ops}, 0] [1, 4] [1, 1] : {whole} to {row}",
            f"%t{i + 1} = tensor.insert_slice %s{i} into %t{i}[{i}, 0] [1, 4] [1, 1]"
            f" : {row} into {whole}",
        )
    return "\n".join([*lines, f"return %t{ops} : {whole}", "}"])


_STEPS = (
    "%t{n} = tensor.insert %f into {a}[%i] : {T}",
    "%t{n} = linalg.add ins({a}, {b} : {T}, {T}) outs({a} : {T}) -> {T}",
    "%t{n} = linalg.mul ins({a}, {b} : {T}, {T}) outs(%e : {T}) -> {T}",
    "%t{n} = arith.select %p, {a}, {b} : {T}",
    "%t{n} = func.call @poke({a}, %i, %f) : ({T}, index, f32) -> {T}",
    """%s{n} = tensor.extract_slice {a}[8] [8] [1] : {T} to {HALF}
    %u{n} = linalg.fill ins(%f : f32) outs(%s{n} : {HALF}) -> {HALF}
    %t{n} = tensor.insert_slice %u{n} into {a}[8] [8] [1] : {HALF} into {T}""",
    """%t{n} = scf.for %j = %i to %i step %i iter_args(%c = {a}) -> {T} {{
      %x = tensor.extract {b}[%j] : {T}
      %d = tensor.insert %x into %c[%j] : {T}
      scf.yield %d : {T}
    }}""",
    """%t{n} = scf.if %p -> {T} {{
      %d = tensor.insert %f into {a}[%i] : {T}
      scf.yield %d : {T}
    }} else {{
      scf.yield {b} : {T}
    }}""",
)


def mixed(ops: int) -> str:
    """Updates, slices, calls, loops and choices, each on the last tensor and a recent one."""
    choose = random.Random(0)
    lines = [
        f"func.func private @poke(%t: {T}, %i: index, %f: f32) -> {T} {{",
        f"%r = tensor.insert %f into %t[%i] : {T}\nreturn %r : {T}\n}}",
        f"func.func @main(%t0: {T}, %i: index, %f: f32, %p: i1) -> {T} {{",
        f"%e = tensor.empty() : {T}",
    ]
    for n in range(1, ops + 1):
        other = max(0, n - choose.randint(1, 6))
        step = choose.choice(_STEPS)
        lines.append(step.format(n=n, a=f"%t{n - 1}", b=f"%t{other}", T=T, HALF=HALF))
    return "\n".join([*lines, f"return %t{ops} : {T}", "}"])


def seconds(program: Callable[[int], str], ops: int, runs: int) -> float:
    original, times = terrace.parse(program(ops)), list[float]()
    for _ in range(runs):
        with collector_paused():  # As it is while compiling.
            module = original.clone()
            start = time.process_time()
            one_shot_bufferize(module, WHOLE_PROGRAM, Context(entry="main"))
            times.append(time.process_time() - start)
    return min(times)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ops", type=int, default=1000, help="the smaller size (default: 1000)")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    print(f"{'program':<10}{options.ops:>9,} ops{10 * options.ops:>9,} ops{'ratio':>8}")
    ratios: list[float] = []
    for program in chain, mixed:
        small, large = (seconds(program, n * options.ops, options.runs) for n in (1, 10))
        ratios.append(large / small)
        print(f"{program.__name__:<10}{small:>11.3f} s{large:>11.3f} s{ratios[-1]:>8.1f}")
    return int(max(ratios) > LARGEST_RATIO)


if __name__ == "__main__":
    sys.exit(main())
