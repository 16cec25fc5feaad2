"""Run every function of some MLIR files on a target and in the interpreter, on random inputs.

    python tools/try_functions.py [--target cuda-sim] [--every 10] FILE...

Other compilers' test files hold odd programs that no generator writes. Any of them may be refused.
A crash, a compiler bug, or an outcome other than the interpreter's is a fault, and the exit status
is then 1. A file may hold several modules, between lines of `// -----`.
"""

import argparse
import math
import sys
import traceback
from collections import Counter
from pathlib import Path

import numpy as np

import terrace
from terrace import api
from terrace.dialects import func
from terrace.ir.types import DYNAMIC, ShapedType
from terrace.outcome import interpreted, observe, usual_tolerance
from terrace.reduce.isolation import HUNG, isolated

SECONDS = 20
DYNAMIC_SIZE = 5
MOST_ELEMENTS = 1 << 18
FUNCTIONS_A_PROCESS = 200


def functions(paths):
    """The place, the module and the name of each function that is small enough to interpret."""
    for path in paths:
        lines = 0
        for text in path.read_text(errors="replace").split("// -----"):
            padding, lines = "\n" * lines, lines + text.count("\n")
            try:
                module = terrace.parse(padding + text, str(path))
            except terrace.Error:
                continue
            for op in module.body.entry:
                if isinstance(op, func.Func) and not op.is_external and is_small(op):
                    yield f"{op.location} @{op.sym_name}", module, op.sym_name


def is_small(function):
    types = [*function.function_type.inputs, *(v.type for op in function.walk() for v in op.values)]
    shapes = (type.shape for type in types if isinstance(type, ShapedType))
    return all(abs(math.prod(shape)) <= MOST_ELEMENTS for shape in shapes)


def random_argument(parameter, noise):
    """Small whole numbers, which serve as indices and sizes, and whose sums are exact."""
    declared = (DYNAMIC,) if parameter.shape is None else parameter.shape
    shape = [DYNAMIC_SIZE if size == DYNAMIC else size for size in declared]
    return np.asarray(
        noise.integers(0, 2 if parameter.dtype == bool else 4, shape), parameter.dtype
    )


def outcome(signature, call, seed):
    """What a call gives, or None for a fault at run time."""
    noise = np.random.default_rng(seed)
    arguments = [random_argument(parameter, noise) for parameter in signature.parameters]
    try:
        return observe(signature, signature.bind(arguments)[0], call)
    except terrace.ExecutionError:
        return None


def verdicts(module, name, target):
    """First that the interpreter has finished, and then a word for how the target did."""
    signature = api.prepare(module, api.Options("reference", name)).signature
    wanted = [outcome(signature, interpreted(module, signature, {}), seed) for seed in range(3)]
    yield "interpreted"
    program = terrace.compile(module, entry=name, target=target, threads=2)
    tolerance = usual_tolerance(module, api.Options())
    for seed, want in enumerate(wanted):
        if want is None:
            continue
        got = outcome(signature, program, seed)
        if problem := "a call fails" if got is None else got.difference(want, tolerance):
            yield f"FAULT with seed {seed}: {problem}"
            return
    yield "equal" if any(wanted) else "compiled"


def guarded(cases, target):
    for _, module, name in cases:
        try:
            yield from verdicts(module, name, target)
        except terrace.CompilerBugError as bug:
            yield f"FAULT: {bug.message}"
        except terrace.Error:
            yield "refused"
        except Exception:
            yield f"FAULT: {traceback.format_exc(-1)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--target", choices=["cpu", "cuda-sim"], default="cpu")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="only every Nth function")
    options = parser.parse_args()
    left, counts = list(functions(options.files))[:: options.every], Counter()

    def record(verdict):
        if verdict != "interpreted":
            place, _, _ = left.pop(0)
            counts[verdict.split()[0].rstrip(":")] += 1
            if verdict.startswith("FAULT"):
                print(f"{place}: {verdict}", flush=True)

    while left:
        cases = left[:FUNCTIONS_A_PROCESS]
        run = isolated(lambda cases=cases: guarded(cases, options.target), SECONDS, record)
        if run.accident == HUNG and run.reports[-1:] != ["interpreted"]:
            record("endless")  # The program itself may loop for ever.
        elif run.accident:
            record(f"FAULT: the process {run.accident}")
    print("functions:", ", ".join(f"{count} {word}" for word, count in counts.most_common()))
    return int(bool(counts["FAULT"]) or not counts["equal"])


if __name__ == "__main__":
    sys.exit(main())
