"""Seeded loops that load and then compute, for software pipelining.

They run on their own or in a launch, free of races, on buffers that may alias. All that they
compute goes into a checksum, and most carry a valid schedule for `--test-scf-pipelining`.
Importing a module of steps adds them to the table.
"""

import random

import numpy as np

import terrace
from generated.case import Case
from generated.loops import accesses, control, schedules, threads
from generated.loops.program import BUFFER, ROW, TENSOR, THREADS, WIDTH, Program
from terrace.dialects import scf

__all__ = ["accesses", "control", "generate", "schedules", "threads"]

_BUFFERS = ["%input", "%own_a", "%own_b", "%own_c", "%board", "%sums"]


def generate(seed):
    rng = random.Random(seed)
    p, is_launched = Program(rng), rng.random() < 0.5
    with threads.launch(p) if is_launched else p.region():
        _work(p, "%thread" if is_launched else p.number(0))
    module = terrace.parse(_module(p, "\n".join(p.inner)))
    for loop in module.find(scf.For):
        if rng.random() < 0.8:
            schedules.give(loop, rng)
        if rng.random() < 0.8:  # So that the targets pipeline it too.
            schedules.ask(loop, rng.randint(2, 5))
    data = np.random.default_rng(seed).integers(-999, 999, (THREADS, WIDTH), np.int32)
    calls = [[np.array(0), np.array(n), data] for n in (rng.randint(0, 2), rng.randint(3, 7))]
    return Case(str(module), calls, seed=seed)


def _work(p, thread):
    """Each thread reads any row of `%input`, and changes only its own row of the others."""

    def row(buffer, at, kind):
        return p.emit(
            f"memref.subview {buffer}[{at}, 0] [1, {WIDTH}] [1, 1] : {BUFFER} to {ROW}", kind
        )

    p.scope.inputs += [row("%input", at, "input") for at in (thread, p.number(1))]
    p.scope.owned += [row(buffer, thread, "own") for buffer in _BUFFERS[1:4]]
    p.scope.indices += [thread]
    for _ in range(p.rng.choice([1, 1, 2])):
        p.steps(p.rng.choice([0, 0, 2]))
        control.loop(p)
    p.steps(p.rng.choice([0, 2]))
    total = p.checksum(p.number(0, "i32"))
    p.add(f"memref.store {total}, %sums[{thread}, {p.number(0)}] : {BUFFER}")


def _module(p, work):
    """`%own_b` may be `%own_a`. Only if `@work` is private can a pass see whether it is."""
    filled = [
        f"""{name} = memref.alloc() : {BUFFER}
        bufferization.materialize_in_destination %t in writable {name}
            : ({TENSOR}, {BUFFER}) -> ()"""
        for name in _BUFFERS
    ]
    read = [
        f"{x}_t = bufferization.to_tensor {x} restrict : {BUFFER} to {TENSOR}" for x in _BUFFERS
    ]
    given = ", ".join(_BUFFERS).replace("%own_b", p.rng.choice(["%own_a", "%own_b", "%either"]))
    marks = dict.fromkeys(["%input", "%own_c", "%board"], "{llvm.noalias}" * (p.rng.random() < 0.9))
    parameters = ", ".join(f"{name}: {BUFFER} {marks.get(name, '')}" for name in _BUFFERS)
    types, results = ", ".join([BUFFER] * len(_BUFFERS)), ", ".join([TENSOR] * len(_BUFFERS))
    return f"""
    {accesses.HELPERS}
    func.func {p.rng.choice(["", "private"])} @work(
        %z: index, %n: index, %t: {TENSOR}, {parameters}) {{
      {" ".join(p.constants.values())}
      {work}
      return
    }}
    func.func @main(%z: index, %n: index, %t: {TENSOR}) -> ({results}) {{
      {" ".join(filled)}
      %odd = arith.index_cast %n : index to i1
      %either = arith.select %odd, %own_a, %own_b : {BUFFER}
      call @work(%z, %n, %t, {given}) : (index, index, {TENSOR}, {types}) -> ()
      {" ".join(read)}
      return {", ".join(f"{name}_t" for name in _BUFFERS)} : {results}
    }}"""
