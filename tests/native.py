"""Runs IR on buffers natively, with only `lower-affine` and outlining before the emitter."""

from arrays import assert_same_outcomes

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


def agree(text, *calls, **options):
    """Native code must leave the same results and arguments as the interpreter, for each call."""
    reference = terrace.compile(terrace.parse(text), target="reference")
    assert_same_outcomes(native(text, **options), reference, calls)
