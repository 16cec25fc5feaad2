"""A judge of the interpreter itself: upstream's `mlir-opt` and `mlir-runner` run the case.

The arguments become constants of a driver function, which prints the bits of each result.
"""

import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np

from generated.case import Case
from generated.text import declared, listed, typed
from terrace import api
from terrace.ir.attributes import DenseElements
from terrace.ir.types import INDEX, FloatType, RankedTensorType, dtype_of, element_type

LLVM = Path("/usr/lib/llvm-22")
_LIBRARIES = [LLVM / f"lib/libmlir_{name}_utils.so.22.1" for name in ("runner", "c_runner")]
IS_INSTALLED = all(path.exists() for path in [LLVM / "bin/mlir-runner", *_LIBRARIES])

_PASSES = [
    "--convert-elementwise-to-linalg",
    "--one-shot-bufferize=bufferize-function-boundaries"
    " allow-return-allocs-from-loops function-boundary-type-conversion=identity-layout-map",
    "--scf-forall-to-for",
    "--convert-linalg-to-loops",
    "--convert-bufferization-to-memref",
    "--lower-vector-mask",
    "--lower-vector-multi-reduction",
    "--convert-vector-to-scf",
    "--affine-expand-index-ops",
    "--memref-expand",
    "--expand-strided-metadata",
    "--lower-affine",
    "--convert-scf-to-cf",
    "--arith-expand",
    "--convert-math-to-llvm",
    "--convert-math-to-libm",
    "--convert-vector-to-llvm",
    "--convert-to-llvm",
    "--reconcile-unrealized-casts",
]


_NOT_LOWERED = re.compile(r"tensor\.gather|linalg\.(pack|softmax)")
"""Upstream's passes have no way down for these."""


def joined(cases, seed):
    """The cases that upstream can run, as one. Starting its tools takes most of their time."""
    cases = [case for case in cases if not _NOT_LOWERED.search(case.text)]
    texts, parameters, calls, results = [], [], [], []
    for n, case in enumerate(cases):
        type = api.choose_entry(case.module, "main").function_type
        given = [_Value(f"%a{n}_{i}", each) for i, each in enumerate(type.inputs)]
        taken = [_Value(f"%r{n}_{i}", each) for i, each in enumerate(type.results)]
        texts.append(case.text.replace("@", f"@seed{case.seed}_"))
        call = f"func.call @seed{case.seed}_main({listed(v.name for v in given)}) : {type}"
        calls.append(f"{listed(value.name for value in taken)} = {call}")
        parameters += given
        results += taken
    head = f"func.func @main({declared(parameters)}) -> ({listed(v.type for v in results)}) {{"
    text = "\n".join([*texts, head, *calls, f"return {typed(results)}", "}"])
    arguments = [array for case in cases for array in case.calls[0]]
    return Case(text, [arguments], [x for case in cases for x in case.tolerances], seed=seed)


class _Value(NamedTuple):
    name: str
    type: object


def _constant(name, type, array):
    if isinstance(type, RankedTensorType):
        static = type.with_shape(array.shape)
        made = f"arith.constant {DenseElements(static, array)}"
        if not array.size:
            made = f"tensor.empty() : {static}"
        return f"{name}s = {made}\n{name} = tensor.cast {name}s : {static} to {type}"
    return f"{name} = arith.constant {array} : {type}"


def _printed(name, type):
    """Prints a result's sizes, and then its elements' bits, in lines of one number."""
    element, rank = element_type(type), getattr(type, "rank", 0)
    lines, indices = [], [f"{name}i{d}" for d in range(rank)]
    for d in range(rank):
        lines += [f"{name}d{d} = arith.constant {d} : index"]
        lines += [f"{name}n{d} = tensor.dim {name}, {name}d{d} : {type}"]
        lines += [f"vector.print {name}n{d} : index"]
    lines += [f"scf.for {i} = %zero to {name}n{d} step %one {{" for d, i in enumerate(indices)]
    value = name
    if element is not type:
        lines += [f"{(value := name + 'e')} = tensor.extract {name}[{listed(indices)}] : {type}"]
    if isinstance(element, FloatType):
        bits = f"i{8 * dtype_of(element).itemsize}"
        lines += [f"{name}b = arith.bitcast {value} : {element} to {bits}"]
        value, element = f"{name}b", bits
    if element is INDEX:
        lines += [f"{name}w = arith.index_cast {value} : index to i64"]
        value, element = f"{name}w", "i64"
    return "\n".join([*lines, f"vector.print {value} : {element}", *"}" * rank])


def _driver(type, arguments):
    given = [f"%a{i}" for i in range(len(arguments))]
    results = [f"%r{i}_" for i in range(len(type.results))]
    return "\n".join(
        [
            "func.func @driver() {",
            "%zero = arith.constant 0 : index\n%one = arith.constant 1 : index",
            *map(_constant, given, type.inputs, arguments),
            f"{listed(results)} = func.call @main({listed(given)}) : {type}",
            *map(_printed, results, type.results),
            "return\n}",
        ]
    )


def _run(command, text):
    return subprocess.run(command, input=text, capture_output=True, text=True, timeout=60)


def _results(text, type, arguments):
    lowered = _run([LLVM / "bin/mlir-opt", *_PASSES], f"{text}\n{_driver(type, arguments)}")
    assert not lowered.returncode, f"mlir-opt fails: {lowered.stderr}"
    flags = [
        "-O0",
        "-e=driver",
        "--entry-point-result=void",
        *(f"--shared-libs={x}" for x in _LIBRARIES),
    ]
    ran = _run([LLVM / "bin/mlir-runner", *flags], lowered.stdout)
    assert not ran.returncode, f"mlir-runner fails: {ran.stderr}"
    numbers, results = iter(map(int, ran.stdout.split())), []
    for result in type.results:
        shape = [next(numbers) for _ in range(getattr(result, "rank", 0))]
        dtype = dtype_of(element_type(result))
        bits = np.fromiter(numbers, np.int64, np.prod(shape, dtype=int))
        results.append(bits.astype(f"i{dtype.itemsize}").view(dtype).reshape(shape))
    return results


def on_mlir_runner(case):
    type = api.choose_entry(case.module, "main").function_type
    case.compare(lambda *arguments: _results(case.text, type, arguments))
