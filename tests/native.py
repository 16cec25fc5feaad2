"""Runs IR on buffers natively, with only `lower-affine` and outlining before the emitter."""

import numpy as np

import terrace
from terrace import api
from terrace.backends.binary import compile_kernels
from terrace.transforms.lower_affine import lower_affine
from terrace.transforms.outline import outline_kernels
from terrace.transforms.sink import sink


def function(arguments, *lines):
    """A line is text, or (text, type) for an op whose result is returned."""
    returned = {f"%r{i}": line[1] for i, line in enumerate(lines) if isinstance(line, tuple)}
    body = [f"%r{i} = {x[0]}" if isinstance(x, tuple) else x for i, x in enumerate(lines)]
    types = ", ".join(returned.values())
    head = f"func.func @main({arguments}) -> ({types}) {{"
    constants = [f"%c{n} = arith.constant {n} : index" for n in range(4)]
    return "\n".join([head, *constants, *body, f"return {', '.join(returned)} : {types}", "}"])


def outlined(text, **options):
    compilation = api.prepare(terrace.parse(text, "test.mlir"), api.Options(**options))
    for step in lower_affine, sink, outline_kernels:
        step(compilation.module, context=compilation.context)
    return compilation


def native(text, **options):
    compilation = outlined(text, **options)
    compile_kernels(compilation.module, context=compilation.context)
    return compilation.link()


def assert_same(got, want):
    """Bit for bit, except that any NaN is as good as another."""
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if got.dtype.kind in "fV":
        got, want = got.astype(np.float64), want.astype(np.float64)
        np.testing.assert_array_equal(
            np.signbit(got) | np.isnan(got), np.signbit(want) | np.isnan(want)
        )
    np.testing.assert_array_equal(got, want)


def agree(text, *calls, **options):
    """Native code must leave the same results and arguments as the interpreter, for each call."""
    programs = native(text, **options), terrace.compile(terrace.parse(text), target="reference")
    for arguments in calls or [()]:
        outcomes = []
        for program in programs:
            given = [x.copy() if isinstance(x, np.ndarray) else x for x in arguments]
            results = program(*given)
            results = results if isinstance(results, tuple) else (results,)
            outcomes.append([*results, *(x for x in given if isinstance(x, np.ndarray))])
        for got, want in zip(*outcomes, strict=True):
            assert_same(got, want)
