"""Seeded programs of the kind that people write by hand: loops over buffers, views and vectors.

Each copies its tensor arguments into buffers, takes some `steps`, and returns those buffers and a
log of every value that it made. Integers wrap round and floats are compiled strictly, so all
results are compared exactly. Importing a module of steps adds them to the table.
"""

import random
from dataclasses import replace

import numpy as np

from generated.case import Case
from generated.kernels import accesses, affine, control, scalars, vectors, views
from generated.kernels.program import LOG_ROWS, LOG_WIDTH, Program, Scope
from generated.models.numbers import FLOATS, Numbers
from generated.text import listed
from terrace import ExecutionError
from terrace.interpreter import Interpreter

__all__ = [
    "accesses",
    "affine",
    "control",
    "generate",
    "generate_faulty",
    "scalars",
    "vectors",
    "views",
]

_INTEGERS = ["i8", "i16", "i32", "i32", "i32", "i64"]
_SIZES = [1, 2, 3, 4, 4, 5, 6, 8, 8, 12, 17]


def generate(seed, for_upstream=False):
    """A program for upstream has only what its passes can lower, and only integers."""
    case = _generate(seed, for_upstream, strays=0)
    return replace(case, calls=case.calls[:2])


def generate_faulty(seed):
    """Some indices are out of range for some `%k`. The interpreter says for which."""
    case = _generate(seed, for_upstream=False, strays=0.15)
    interpreter, sound, faulty = Interpreter(case.module), [], []
    for arguments in case.calls:
        try:
            interpreter.call("main", arguments)
            sound.append(arguments)
        except ExecutionError:
            faulty.append(arguments)
    return replace(case, calls=sound, faulty_calls=faulty) if sound else generate(seed)


def _generate(seed, for_upstream, strays):
    rng = random.Random(seed)
    element = rng.choice(_INTEGERS if for_upstream else [*_INTEGERS, "f32", "f32", *FLOATS])
    p = Program(rng, element, for_upstream, strays)
    shapes = [rng.choices(_SIZES, k=rng.choice([1, 2, 2, 3])) for _ in range(rng.randint(1, 3))]
    buffers = [p.allocated(shape) for shape in shapes]
    for i, buffer in enumerate(buffers):
        copy = f"bufferization.materialize_in_destination %t{i} in writable {buffer.name}"
        p.lines.append(f"{copy} : ({buffer.tensor_type}, {buffer.type}) -> ()")
    log = p.allocated([LOG_ROWS, LOG_WIDTH], dynamic=0)
    p.lines.append(f"linalg.fill ins({p.number(0)} : {element}) outs({log.name} : {log.type})")
    p.log, p.scope = log, Scope(views=list(buffers), indices=["%k"])
    p.steps(rng.choice([3, 6, 12]))
    results = [*buffers, log]
    names = [
        p.emit(f"bufferization.to_tensor {b.name} restrict : {b.type} to {b.tensor_type}")
        for b in results
    ]
    parameters = listed(f"%t{i}: {buffer.tensor_type}" for i, buffer in enumerate(buffers))
    types = listed(buffer.tensor_type for buffer in results)
    head = f"func.func @main(%z: index, %k: index, {parameters}) -> ({types}) {{"
    text = "\n  ".join([head, *p.lines, f"return {listed(names)} : {types}"]) + "\n}\n"
    calls = [
        [np.array(0), np.array(k), *(Numbers.FRACTIONS.draw(rng, s, element) for s in shapes)]
        for k in p.shuffled(range(8))
    ]
    return Case(text, calls, [None] * len(results), strict=element in FLOATS, seed=seed)
